"""Resuming from checkpoints, and opening what each release saved."""

from gluon_cdopt import ManifoldTrainer
from gluon_cdopt._kernels import MAX_COLUMNS_WITHOUT_PROBES
from tests import resumable
from tests.support import ROOT, array, assert_close, assert_same_weights, load_export, ready, run_python

import mxnet as mx
import numpy as np
import pytest

RELEASES = sorted((ROOT / "tests/released").iterdir())
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda f: f.name)
since_0_2 = pytest.mark.parametrize("folder", RELEASES[1:], ids=lambda f: f.name)
since_0_3 = pytest.mark.parametrize("folder", RELEASES[2:], ids=lambda f: f.name)


@pytest.mark.parametrize(("width", "optimizer"), [(4, "adam"), (MAX_COLUMNS_WITHOUT_PROBES + 2, "sgd")])
def test_ten_steps_and_ten_more_in_a_new_process_equal_twenty(width, optimizer, mode, tmp_path):
    net, trainer = resumable.first_half(tmp_path, width, optimizer)
    run_python("-m", "tests.resumable", "resume", tmp_path, width, optimizer, mode)
    uninterrupted = resumable.train(net, trainer, resumable.BATCHES[10:])
    assert_same_weights(dict(np.load(tmp_path / "final.npz")), uninterrupted, 1e-6)


@each_release
def test_a_released_checkpoint_gives_the_same_outputs(folder):
    net = resumable.penalized()
    net.load_parameters(str(folder / "checkpoint.params"))
    assert_close(net(array(resumable.BATCHES[0])), np.load(folder / "net-output.npy"))


@each_release
def test_a_released_checkpoint_is_served_by_default(folder):
    net = ready(resumable.Network(4))
    net.load_parameters(str(folder / "checkpoint.params"))
    # Before 0.3.0 the raw weights drifted further, so their first use projects them.
    tolerance = 1e-3 if folder.name < "0.3.0" else 1e-5
    assert_close(net(array(resumable.BATCHES[0])), np.load(folder / "net-output.npy"), tolerance)


@since_0_3
def test_muons_states_resume(folder):
    net, trainer = resumable.start(4, "muon")
    net.load_parameters(str(folder / "muon.params"))
    trainer.load_states(str(folder / "muon.states"))
    weights = resumable.train(net, trainer, resumable.BATCHES[3:4])
    assert_same_weights(weights, dict(np.load(folder / "muon-next.npz")), 1e-5)


@each_release
def test_a_released_trainer_state_resumes(folder):
    expected, fresh = dict(np.load(folder / "final.npz")), resumable.start(4, "adam")
    fresh[0].load_parameters(str(folder / "checkpoint.params"))
    ends = resumable.second_half(folder), resumable.train(*fresh, resumable.BATCHES[10:])
    resumed, restarted = (sum(np.sum((end[name] - expected[name]) ** 2) for name in end) for end in ends)
    assert resumed < restarted / 100  # Not zero, since releases restore at different moments.


@each_release
def test_a_released_trainer_state_is_read_as_gluon_reads_it(folder):
    def resume(trainer_class):
        net = resumable.penalized()
        net.load_parameters(str(folder / "checkpoint.params"))
        trainer = trainer_class(net.collect_params(), "adam")
        trainer.load_states(str(folder / "trainer.states"))
        return resumable.train(net, trainer, resumable.BATCHES[10:])

    assert_same_weights(resume(ManifoldTrainer), resume(mx.gluon.Trainer))


@each_release
@pytest.mark.parametrize("prefix", ["net", "frozen"])
def test_a_released_export_runs(folder, prefix):
    output = load_export(folder, prefix=prefix)(array(resumable.BATCHES[0]))
    assert_close(output, np.load(folder / f"{prefix}-output.npy"))


@since_0_2
def test_a_stock_trainers_states_resume(folder):
    net, trainer = resumable.start(4, "adam", mx.gluon.Trainer)
    net.load_parameters(str(folder / "stock.params"))
    trainer.load_states(str(folder / "stock.states"))
    weights, expected = (
        resumable.train(net, trainer, resumable.BATCHES[3:4]),
        np.load(folder / "stock-next.npz"),
    )
    assert trainer.optimizer.num_update == 4
    for name in filter(lambda name: name.endswith("bias"), weights):  # The others are now restored too.
        assert_close(weights[name], expected[name], 2e-4)


@since_0_2
def test_a_far_checkpoint_predicts_what_it_did_under_the_penalty_alone(folder, hybrid):
    net = resumable.penalized()
    net.hybridize(hybrid)
    net.load_parameters(str(folder / "far.params"))
    assert_close(net(array(resumable.BATCHES[0])), np.load(folder / "far-output.npy"))
