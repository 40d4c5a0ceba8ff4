"""Opening what each release pickled."""

import pickle

from gluon_cdopt import ManifoldTrainer, feasibility_report, freeze, get_quad_penalty, unconstrain
from gluon_cdopt.lipschitz import lipschitz_bound
from gluon_cdopt.manifolds import GeneralizedStiefel, Stiefel
from tests import pickled
from tests.oracles import effective_rows
from tests.support import (
    ROOT,
    array,
    assert_close,
    assert_same_weights,
    leave_to_the_penalty,
    normal,
    nudge,
    numpy,
    restore_again,
    snapshot,
)

import mxnet as mx
import numpy as np
import pytest

RELEASES = sorted((ROOT / "tests/released").iterdir())
BLOCKS = [
    *pickled.BLOCKS,
    *pickled.BLOCKS_SINCE_0_2,
    *pickled.BLOCKS_SINCE_0_3,
    *pickled.TRAINERS,
    "certified-frozen",
]
SINCE_0_2 = {*pickled.BLOCKS_SINCE_0_2, "certified-frozen", "certified-deferred"}
SINCE_0_2 |= {"bare-sets", "margin-loss", "problem", "movements"}
SINCE_0_3 = {*pickled.BLOCKS_SINCE_0_3, *pickled.WHOLE_TRAINERS}
MISSING = {"0.1.0": SINCE_0_2 | SINCE_0_3, "0.2.0": SINCE_0_3}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def load(request):
    def load(name):
        if name in MISSING.get(request.param.name, ()):
            pytest.skip("that release had no such object")
        return pickle.loads((request.param / "pickles" / f"{name}.pickle").read_bytes())

    return load


def mark_plain_parameters(net):
    """Gluon's own parameters come out of any pickle unknown to autograd."""
    for layer in net[0], net[3]:
        layer.weight._init_grad(), layer.bias._init_grad()


def assert_trains(block, inputs):
    trainer = ManifoldTrainer(block.collect_params(), "sgd", {"learning_rate": 0.3})
    before = snapshot(block)
    with mx.autograd.record():
        loss = (block(*inputs) - 1) ** 2 + get_quad_penalty(block)
    loss.backward()
    trainer.step(len(loss))
    # Of `BatchCentering`'s parameters, beta has no effect, and the others take no gradient.
    trained = [name for name in before if not name.endswith(("beta", "gamma", "running_var"))]
    assert all(np.any(snapshot(block)[name] != before[name]) for name in trained)
    assert all(row.effective <= 1e-3 for row in feasibility_report(block).values())


@pytest.mark.parametrize("name", [*BLOCKS, "hybridized"])
def test_a_block_computes_and_trains(load, name, hybrid):
    saved = load(name)
    block, inputs = saved["block"], [array(values) for values in saved["inputs"]]
    assert_same_weights(snapshot(block), saved["weights"])
    assert list(feasibility_report(block)) == saved["constrained"]
    leave_to_the_penalty(block)  # Its weights were pickled off their manifolds, and were served so.
    assert_close(get_quad_penalty(block), saved["penalty"])
    block.hybridize(hybrid)
    assert_close(block(*inputs), saved["output"])
    restore_again(block)
    if name in pickled.TRAINERS:
        mark_plain_parameters(block)
    assert_trains(block, inputs)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_prints_pickles_again_and_sheds_its_constraints(load, name):
    saved = load(name)
    leave_to_the_penalty(saved["block"])
    block, inputs = pickle.loads(pickle.dumps(saved["block"])), [array(x) for x in saved["inputs"]]
    assert type(block).__name__ in repr(block)
    assert_close(block(*inputs), saved["output"])
    frozen = freeze(block)
    for path in saved["constrained"]:
        unconstrain(block, path)
    assert_close(block(*inputs), frozen(*inputs))


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_served_by_default_to_within_a_percent(load, name):
    saved = load(name)
    block, inputs = saved["block"], [array(x) for x in saved["inputs"]]
    assert_close(block(*inputs), saved["output"], 0.01)


@pytest.mark.parametrize("name", pickled.WHOLE_TRAINERS)
def test_a_pickled_trainer_takes_the_step_that_it_would_have(load, name):
    saved = load(name)
    block, trainer = pickle.loads(saved["pickle"])
    pickled.train(block, trainer, saved["x"], steps=1)
    assert isinstance(trainer, pickled.WHOLE_TRAINERS[name][0])
    assert_same_weights(snapshot(block), saved["next"], 1e-5)


@pytest.mark.parametrize("initialized", [False, True])
def test_a_deferred_block_finds_its_shapes(load, initialized, hybrid):
    net, x = load("deferred")[initialized], normal(4, 6)
    if not initialized:
        net.initialize()
    net.hybridize(hybrid)
    net(x)
    assert [row.raw < 1e-5 for row in feasibility_report(net).values()] == [True, True]
    nudge(net[0].weight), nudge(net[1].weight)
    first = effective_rows(GeneralizedStiefel, numpy(net[0].weight), B=pickled.METRIC)
    assert_close(net(x), np.tanh(numpy(x) @ first.T) @ effective_rows(Stiefel, numpy(net[1].weight)).T)
    restore_again(net)
    assert_trains(net, [x])


@pytest.mark.parametrize("name", pickled.TRAINERS)
def test_the_trainer_that_came_along_with_a_block_keeps_its_state(load, name):
    saved = load(name)
    block, x = saved["block"], array(saved["inputs"][0])
    trainer = block[0].weight._trainer
    assert isinstance(trainer, pickled.TRAINERS[name])
    assert (trainer.optimizer.num_update, trainer.learning_rate) == (3, 0.002)
    assert len(trainer._updaters[0].states) == len(snapshot(block))
    leave_to_the_penalty(block)
    assert_close(block(x), saved["output"])


def test_a_certified_network_keeps_its_bound(load):
    saved, frozen = load("certified"), load("certified-frozen")["block"]
    for net in saved["block"], frozen:
        assert lipschitz_bound(net, saved["inputs"][0].shape) == pytest.approx(saved["bound"], rel=0.01)


@pytest.mark.parametrize("initialized", [False, True])
def test_a_deferred_certified_network_finds_its_shapes(load, initialized, hybrid):
    net, x = load("certified-deferred")[initialized], normal(2, 3, 6, 6)
    if not initialized:
        net.initialize()
    net.hybridize(hybrid)
    assert net(x).shape == (2, 3)
    assert_close(np.linalg.norm(numpy(net[0](x))), np.linalg.norm(numpy(x)))
    assert_trains(net, [x])


def test_a_margin_loss(load):
    loss, logits, expected = load("margin-loss")
    assert_close(loss(array(logits), array([0, 3, 1])), expected)


def test_a_problem_and_its_result(load):
    problem, result = load("problem")
    assert result.success and result.fun == pytest.approx(1)
    assert_close(problem.solve([1, 1, 1]).x, result.x)


def test_what_constrain_returned(load):
    movements, expected = load("movements")
    assert movements == expected and "no values yet" in repr(movements)


@pytest.mark.parametrize(
    ("name", "cases"), [("manifolds", pickled.MANIFOLDS), ("bare-sets", pickled.MANIFOLDS_SINCE_0_2)]
)
def test_bare_manifolds(load, name, cases, mode):
    for saved, (cls, shape, args) in zip(load(name), cases):
        manifold, X = saved["manifold"], saved["X"]
        assert (type(manifold), manifold.var_shape) == (cls, shape)
        assert_close(manifold.A(X), saved["A"], 1e-12)
        assert_close(manifold.C(X), saved["C"], 1e-12)
        assert_close(manifold.project(X), cls(shape, **args).project(X), 1e-12)


def test_a_report(load):
    saved = load("report")
    assert {name: (row.raw, row.effective) for name, row in saved["report"].items()} == saved["rows"]
    assert "GeneralizedStiefel((6, 6))" in str(saved["report"])


def test_layouts(load):
    weight = np.arange(24).reshape(2, 3, 4)
    by_output, row_major = load("layouts")
    assert_close(by_output[0](array(weight)), weight.swapaxes(0, 1).reshape(3, 8), 0)
    assert_close(row_major[0](array(weight.reshape(6, 2, 2))), weight.reshape(4, 6).T, 0)


def test_the_next_release_can_write_its_own(tmp_path):
    pickled.write(tmp_path / "pickles")
    written = {path.name for path in (tmp_path / "pickles").iterdir()}
    assert written >= {path.name for path in (RELEASES[-1] / "pickles").iterdir()}
    saved = pickle.loads((tmp_path / "pickles/constants.pickle").read_bytes())
    assert_close(saved["block"](array(saved["inputs"][0])), saved["output"])
