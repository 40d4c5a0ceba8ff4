"""Resuming from checkpoints, and opening what each release saved."""

from gluon_cdopt._kernels import MAX_COLUMNS_WITHOUT_PROBES
from tests import resumable
from tests.support import ROOT, array, assert_close, assert_same_weights, load_export, ready, run_python

import numpy as np
import pytest

each_release = pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests/released").iterdir()), ids=lambda f: f.name
)


@pytest.mark.parametrize(("width", "optimizer"), [(4, "adam"), (MAX_COLUMNS_WITHOUT_PROBES + 2, "sgd")])
def test_ten_steps_and_ten_more_in_a_new_process_equal_twenty(width, optimizer, mode, tmp_path):
    net, trainer = resumable.first_half(tmp_path, width, optimizer)
    run_python("-m", "tests.resumable", "resume", tmp_path, width, optimizer, mode)
    uninterrupted = resumable.train(net, trainer, resumable.BATCHES[10:])
    assert_same_weights(dict(np.load(tmp_path / "final.npz")), uninterrupted, 1e-6)


@each_release
def test_a_released_checkpoint_gives_the_same_outputs(folder):
    net = ready(resumable.Network(4))
    net.load_parameters(str(folder / "checkpoint.params"))
    assert_close(net(array(resumable.BATCHES[0])), np.load(folder / "net-output.npy"))


@each_release
def test_a_released_trainer_state_resumes(folder):
    assert_same_weights(resumable.second_half(folder), dict(np.load(folder / "final.npz")), 1e-4)


@each_release
@pytest.mark.parametrize("prefix", ["net", "frozen"])
def test_a_released_export_runs(folder, prefix):
    output = load_export(folder, prefix=prefix)(array(resumable.BATCHES[0]))
    assert_close(output, np.load(folder / f"{prefix}-output.npy"))
