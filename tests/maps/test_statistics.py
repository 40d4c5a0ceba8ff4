"""Which `BatchNorm` layers hold their running statistics behind an adapter."""

import copy
import pickle

import gluon_cdopt as gc
from gluon_cdopt import maps
from gluon_cdopt._gluon import blocks
from tests.maps.support import adapt, freeze_all
from tests.support import assert_close, count_calls, normal, numpy, ready, sequential

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import Trainer, nn


def network(hybrid=False, norm=nn.BatchNorm, **options):
    mx.random.seed(0)
    layers = nn.Dense(4, in_units=6), norm(in_channels=4, **options), nn.Dense(2, in_units=4)
    return ready(sequential(*layers), hybrid)


def moves(net):
    """Whether a training pass moves the statistics. Just then, it must normalize by the batch."""
    x, before = normal(8, 6) + 3, numpy(net[1].running_var) + numpy(net[1].running_mean)
    inferred = numpy(net(x))
    x.attach_grad()
    with mx.autograd.record():
        y = net(x)
    y.backward()
    has_moved = not np.array_equal(numpy(net[1].running_var) + numpy(net[1].running_mean), before)
    assert has_moved != np.allclose(numpy(y), inferred, atol=1e-6)
    return has_moved


@pytest.mark.parametrize("has_idle_trainer", [False, True])
@pytest.mark.parametrize(
    ("options", "frozen", "is_held"),
    [
        ({}, ["gamma", "beta"], True),
        ({}, ["gamma"], False),
        ({}, [], False),
        ({"scale": False}, ["beta"], True),
        ({"scale": False, "center": False}, ["gamma", "beta"], False),
        ({"use_global_stats": True}, [], True),
    ],
)
def test_a_layer_is_held_if_the_user_froze_it_and_the_file_serves_either_way(
    options, frozen, is_held, has_idle_trainer, mode, hybrid, tmp_path
):
    net, other, x = network(hybrid, **options), network(**options), normal(8, 6) + 3
    assert moves(net) != ("use_global_stats" in options)
    freeze_all(net[2])
    for name in frozen:
        getattr(net[1], name).grad_req = "null"
    adapter = gc.parametrize(net, "2.weight", maps.LowRank(2))
    if has_idle_trainer:
        Trainer(net.collect_params(), "sgd")
    adapt(net, adapter, x)
    assert moves(net) != is_held
    adapter.save(tmp_path / "task")
    gc.load_adapter(other, tmp_path / "task")
    assert_close(other(x), net(x), 1e-6)


@pytest.mark.parametrize("norm", [nn.BatchNorm, gc.lipschitz.BatchCentering])
@pytest.mark.parametrize("end", ["unfrozen", "removed", "merged", "freeze"])
def test_the_hold_ends_with_the_last_map_or_when_the_layer_is_unfrozen(end, norm, mode, hybrid):
    net = freeze_all(network(norm=norm))
    net[1].hybridize(hybrid)  # Its graph holds none of the maps.
    gc.parametrize(net, "0.weight", maps.LowRank(2))
    gc.parametrize(net[2], "weight", maps.LowRank(2))
    gc.unparametrize(net, "0.weight")
    assert not moves(net)
    if end == "unfrozen":
        net[1].beta.grad_req = "write"
    elif end == "freeze":
        original, net = net, gc.freeze(net)
        assert not moves(original)
    else:
        gc.unparametrize(net[2], "weight", merge=end == "merged")
    assert moves(net)


def test_a_layer_that_is_frozen_later_behaves_as_stock(hybrid):
    net = network(hybrid)
    gc.parametrize(net, "0.weight", maps.LowRank(2))
    assert moves(freeze_all(net))


def test_the_users_own_use_global_stats_outlives_the_maps():
    net = freeze_all(network(use_global_stats=True))
    gc.parametrize(net, "0.weight", maps.LowRank(2))
    gc.unparametrize(net, "0.weight")
    assert not moves(net)


def test_the_hold_survives_copies_loading_and_disabled(tmp_path):
    net, loaded = freeze_all(network()), freeze_all(network())
    adapter = gc.parametrize(net, "0.weight", maps.LowRank(2))
    adapter.save(tmp_path / "task")
    gc.load_adapter(loaded, tmp_path / "task")
    for twin in copy.deepcopy(net), pickle.loads(pickle.dumps(net)), loaded:
        assert not moves(twin)
        gc.unparametrize(twin, "0.weight")
        assert moves(twin)
    with adapter.disabled():
        assert not moves(net)


@pytest.mark.parametrize("has_run_alone", [False, True])
def test_maps_that_trained_inside_a_larger_block_are_saved_only_with_it(has_run_alone, hybrid, tmp_path):
    net, other, x = network(), network(), normal(8, 6) + 3
    net[2].hybridize(hybrid)
    adapter = gc.parametrize(net[2], "weight", maps.LowRank(2))
    if has_run_alone:
        adapt(net[2], adapter, normal(8, 4))
    net(x)
    adapter.save(tmp_path / "task")  # Inference moves no statistics.
    adapt(net, adapter, x)
    for save in adapter.save, adapter.save_peft:
        with pytest.raises(ValueError, match="running_mean.*Give parametrize the whole network"):
            save(tmp_path / "refused")
    whole = maps.Adapter(net)
    whole.update(adapter)
    whole.save(tmp_path / "task")
    gc.load_adapter(other, tmp_path / "task")
    assert_close(other(x), net(x), 1e-6)


def test_a_larger_block_whose_statistics_cannot_move_does_not_stop_a_save(tmp_path):
    net = network(use_global_stats=True)
    adapter = gc.parametrize(net[2], "weight", maps.LowRank(2))
    adapt(net, adapter, normal(8, 6))
    adapter.save(tmp_path / "task")
    assert (tmp_path / "task").exists()


def test_no_training_pass_walks_the_network(hybrid, monkeypatch):
    net, x = freeze_all(network(hybrid)), normal(8, 6)
    adapter = gc.parametrize(net, "[02].weight", maps.LowRank(2))
    net(x)
    walks = count_calls(monkeypatch, blocks, "walk")
    adapt(net, adapter, x)
    assert not walks
