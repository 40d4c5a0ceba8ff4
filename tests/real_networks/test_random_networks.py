"""Any layer of ours, after any other, under any map: float32 computes what float64 does."""

import os

import gluon_cdopt as gc
from gluon_cdopt import _kernels, geometry, lipschitz, maps
from gluon_cdopt._gluon.blocks import named_parameters, walk
from tests.real_networks.float64 import EAGER, GRAPH, STATIC_GRAPH, assert_matches_float64
from tests.real_networks.random_networks import SETS, Dice, random_network

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import HybridBlock, rnn

# To search for faults, set RANDOM_NETWORKS to a few thousand.
SEEDS = range(int(os.environ.get("RANDOM_NETWORKS", 150)))


def draw(seed):
    dice = Dice(seed)
    mx.random.seed(seed)
    np.random.seed(seed)
    mx.npx.reset_np()
    if dice.chance(0.3):
        mx.npx.set_np()
    return dice, *random_network(dice)


def check_against_float64(seed, monkeypatch):
    dice, net, x = draw(seed)
    if dice.chance(0.5):
        # The cost models choose some ways to compute a layer only at larger sizes than these.
        monkeypatch.setattr(_kernels, "cheapest", lambda costs: dice.pick(sorted(costs)))
    if dice.chance(0.2):
        for param in net.collect_params().values():
            if param.grad_req == "write":
                param.grad_req = "add"
    graph = dice.pick([GRAPH, STATIC_GRAPH, {**STATIC_GRAPH, "static_shape": True}])
    # With static_shape, even a stock recurrent layer's backward pass sometimes fails outside training.
    is_recurrent = any(isinstance(layer, (rnn.RNN, rnn.LSTM, rnn.GRU)) for layer in net)
    must_train = is_recurrent and "static_shape" in graph
    train_modes = [True, dice.chance(0.7) or must_train]
    assert_matches_float64(net, x, dice.shuffled([EAGER, graph]), train_modes)


@pytest.mark.parametrize("seed", SEEDS)
def test_float32_outputs_and_gradients_match_float64(seed, monkeypatch):
    check_against_float64(seed, monkeypatch)


def exported_blocks(module):
    members = [getattr(module, name) for name in module.__all__]
    return {cls for cls in members if isinstance(cls, type) and issubclass(cls, HybridBlock)}


def classes_in(net):
    blocks = [block for _, block in walk(net)]
    blocks += [block for block, _ in named_parameters(net).values()]  # The maps hold parameters.
    sets = [row.manifold for row in gc.feasibility_report(net).values()]
    return set(map(type, blocks + sets))


def test_every_layer_set_and_map_is_in_a_network_that_is_checked(monkeypatch):
    missing = set(SETS).union(*map(exported_blocks, [gc, geometry, lipschitz, maps]))
    missing -= {lipschitz.MarginLoss, gc.manifolds.Euclidean}
    # A new class shifts all the draws. If the usual seeds then miss a rare one, a later seed stands in.
    for seed in range(1000):
        _, net, _ = draw(seed)
        found = missing & classes_in(net)
        if found and seed not in SEEDS:
            check_against_float64(seed, monkeypatch)
            monkeypatch.undo()
        missing -= found
        if not missing:
            break
    assert not missing, "add it to tests/real_networks/random_networks.py"
