"""The constraint holds, whatever assigns, updates or loads the weight."""

import copy

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Oblique, SpecialOrthogonal, Sphere, Stiefel
from tests.support import (
    array,
    assert_close,
    assert_same_weights,
    count_calls,
    load_export,
    normal,
    numpy,
    ready,
    repickled,
    sequential,
    snapshot,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn


def polar(W):
    U, _, Vt = np.linalg.svd(W, full_matrices=False)
    return U @ Vt


def stiefel(hybrid=False, units=4, in_units=4, **keywords):
    keywords = {"manifold_class": Stiefel, **keywords}
    return ready(sequential(gc.ManifoldDense(units, use_bias=False, in_units=in_units, **keywords)), hybrid)


def served(net, width=4):
    return numpy(net(array(np.eye(width)))).T


def in_place(param, values):
    param.data()[:] = array(values)


def through_raw_weight(param, values):
    gc.raw_weight(param)[:] = array(values)


def through_list_data(param, values):
    param.list_data()[0][:] = array(values)


WRITES = {
    "set_data": lambda param, values: param.set_data(array(values)),
    "a list": lambda param, values: param.set_data(np.asarray(values).tolist()),
    "NumPy": lambda param, values: param.set_data(np.asarray(values)),
    "in place": in_place,
    "raw_weight": through_raw_weight,
    "list_data": through_list_data,
}
over_writes = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@over_writes
@pytest.mark.parametrize("grad_req", ["write", "null"])
def test_an_assigned_row_reads_as_its_direction(write, grad_req, mode, hybrid):
    table = ready(gc.ManifoldEmbedding(1, 2, manifold_class=Oblique), hybrid)
    table.weight.grad_req = grad_req
    table(array([0]))
    write(table.weight, [[3, 4]])
    assert_close(table(array([0])), [[0.6, 0.8]])


@over_writes
@pytest.mark.parametrize("scales", [[2, 2, 2, 2], [2, 1, 1, 1], [3**0.5, 1, 1, 1], [1e-3] * 4, [1.01] * 4])
def test_a_value_is_judged_by_its_raw_form(write, scales, hybrid):
    net = stiefel(hybrid)
    write(net[0].weight, np.diag(scales))
    assert_close(served(net), np.eye(4))
    assert_close(net[0].weight, np.eye(4), 1e-3)


def test_a_reflection_is_not_served_as_a_rotation():
    net = stiefel(manifold_class=SpecialOrthogonal)
    net[0].weight.set_data(array(np.diag([-0.9, 1, 1, 1])))
    assert_close(served(net), np.eye(4))


@over_writes
def test_a_value_within_tolerance_stays_bit_for_bit(write):
    net, values = stiefel(), (np.eye(4) * 1.0002).astype("float32")
    write(net[0].weight, values)
    served(net)
    assert_close(net[0].weight, values, 0)


@pytest.mark.parametrize("bad", [0, np.nan])
def test_a_value_with_no_projection_is_refused_and_can_be_mended(bad, hybrid):
    table, rows = ready(gc.ManifoldEmbedding(2, 2, manifold_class=Oblique), hybrid), array([0, 1])
    before = numpy(table(rows))
    with pytest.raises(gc.InfeasibleWeightError, match=f"{table.weight.name}.*restore=False"):
        table.weight.set_data(array([[3, 4], [bad, bad]]))
    assert_close(table(rows), before, 0)
    table.weight.data()[1] = bad
    for _ in range(2):
        with pytest.raises(gc.InfeasibleWeightError, match=table.weight.name):
            table(rows)
    table.weight.data()[1] = array([0, 2])
    assert_close(table(rows), [before[0], [0, 1]])


@pytest.mark.parametrize("keeps_arrays", [False, True])
def test_a_hand_written_loop_ends_at_the_optimum(keeps_arrays, mode, hybrid):
    net, target, x = stiefel(hybrid, 3, 6), np.random.standard_normal((3, 6)), array(np.eye(6))
    kept = net[0].weight.data()
    for _ in range(120):
        with mx.autograd.record():
            loss = ((net(x) - array(target.T)) ** 2).sum()
        loss.backward()
        weight = kept if keeps_arrays else net[0].weight.data()
        weight[:] = weight - 0.1 * weight.grad
    assert_close(served(net, 6), polar(target), 1e-3)


def test_an_average_of_weights_is_served_on_the_manifold(mode, hybrid):
    average, other = stiefel(hybrid, 3, 6), stiefel(hybrid, 3, 6)
    expected = polar(0.6 * numpy(average[0].weight) + 0.4 * numpy(other[0].weight))
    average[0].weight.data()[:] = 0.6 * average[0].weight.data() + 0.4 * other[0].weight.data()
    assert_close(served(average, 6), expected)


def test_a_weight_stays_put_between_a_forward_pass_and_its_backward_pass():
    net = stiefel(penalty_param=1)
    in_place(net[0].weight, 2 * np.eye(4))
    with mx.autograd.record():
        first = gc.raw_weight(net[0].weight) * 1
        loss = net(normal(2, 4)).sum() + gc.get_quad_penalty(net)
    loss.backward()
    assert_close(first, np.eye(4)), assert_close(net[0].weight, first, 0)


def test_project_accepts_a_write_that_cannot_be_seen():
    net = stiefel()
    kept = net[0].weight.data()
    served(net)
    kept[:] = array(2 * np.eye(4))
    assert gc.project(net) == {"0.weight": pytest.approx(0.5)}
    assert_close(served(net), np.eye(4))


def test_project_moves_every_weight_or_none():
    net = sequential(stiefel(restore=False), stiefel(restore=False))
    net[0][0].weight.set_data(array(2 * np.eye(4))), net[1][0].weight.set_data(array(np.ones((4, 4))))
    before = snapshot(net)
    with pytest.raises(gc.InfeasibleWeightError, match=net[1][0].weight.name):
        gc.project(net)
    assert_same_weights(snapshot(net), before)


def test_without_restoring_a_is_applied_wherever_the_weight_lies(hybrid):
    net = stiefel(hybrid, restore=False)
    net[0].weight.set_data(array(2 * np.eye(4)))
    assert_close(served(net), -np.eye(4))
    assert not net[0].restore and not net[0].weight.restore
    net[0].restore = True
    assert_close(served(net), np.eye(4))
    with pytest.raises(TypeError, match="restore must be True or False"):
        net[0].restore = "no"


@pytest.mark.parametrize("before", ["initialized", "trained", "loaded", "assigned"])
def test_inference_on_an_untouched_weight_makes_no_check_and_no_read(before, hybrid, monkeypatch, tmp_path):
    net, x = stiefel(hybrid), normal(2, 4)
    if before == "trained":
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
        with mx.autograd.record():
            net(x).backward()
        trainer.step(2)
    elif before == "loaded":
        net.save_parameters(str(tmp_path / "net")), net.load_parameters(str(tmp_path / "net"))
    elif before == "assigned":
        in_place(net[0].weight, np.eye(4))
    if before in ("loaded", "assigned"):
        net(x)
    checks = count_calls(monkeypatch, gc.constraint.Constraint, "restored")
    reads = [count_calls(monkeypatch, mx.nd.NDArray, name) for name in ("asnumpy", "wait_to_read")]
    net(x), net(x)
    assert [checks, *reads] == [[], [], []]
    in_place(net[0].weight, np.eye(4)[::-1]), net(x)
    assert checks and any(reads)


@pytest.mark.parametrize("layer", [nn.Conv1D, nn.Conv3D])
def test_a_kernel_that_inference_has_used_takes_writes(layer):
    net, x = ready(layer(32, 3)), normal(2, 16, *[5] * (1 if layer is nn.Conv1D else 3))
    net(x).wait_to_read()
    gc.constrain(net, "weight", Stiefel)
    net(x).wait_to_read()
    values = np.random.standard_normal(net.weight.shape)
    net.weight.set_data(array(values))
    assert_close(numpy(net.weight).reshape(32, -1), polar(values.reshape(32, -1)))


# Loading


def checkpoint(values, folder):
    plain = ready(sequential(nn.Dense(4, use_bias=False, in_units=4)))
    plain[0].weight.set_data(array(values))
    plain.save_parameters(str(folder / "plain"))
    return str(folder / "plain")


FAR = [np.diag([0.5, 1, 1, 1]), 2 * np.eye(4), np.diag([2, 1, 1, 1])]


@pytest.mark.parametrize("values", FAR)
@pytest.mark.parametrize("in_units", [0, 4])
def test_a_far_checkpoint_loads_whole_and_is_not_served(values, in_units, mode, hybrid, tmp_path):
    net = stiefel(hybrid, in_units=in_units)
    net.load_parameters(checkpoint(values, tmp_path))
    net[0].weight.data(), gc.feasibility_report(net), mx.gluon.Trainer(net.collect_params(), "sgd")
    net.collect_params().reset_ctx(mx.cpu(0))
    for duplicate in net, copy.deepcopy(net[0]), repickled(net[0]), net:
        with pytest.raises(gc.InfeasibleWeightError, match=rf"{net[0].weight.name}.*project.*restore=False"):
            served(duplicate)
    with pytest.raises(gc.InfeasibleWeightError), mx.autograd.record(train_mode=False):
        served(net)
    with pytest.raises(gc.InfeasibleWeightError, match="project"):
        gc.freeze(net)
    assert_close(net[0].weight, values, 0)


def record_a_pass(net):
    with mx.autograd.record():
        net(normal(2, 4))


@pytest.mark.parametrize(
    "accept",
    [gc.project, record_a_pass, lambda net: net[0].weight.set_data(net[0].weight.data())],
)
def test_a_far_checkpoint_can_be_accepted(accept, hybrid, tmp_path):
    net = stiefel(hybrid)
    net.load_parameters(checkpoint(FAR[0], tmp_path))
    accept(net)
    assert_close(served(net), np.eye(4))


def test_training_other_weights_does_not_accept_a_frozen_one(tmp_path):
    net = stiefel()
    net.load_parameters(checkpoint(FAR[0], tmp_path))
    net[0].weight.grad_req = "null"
    with pytest.raises(gc.InfeasibleWeightError):
        record_a_pass(net)


def test_a_near_checkpoint_is_served_as_loaded(hybrid, tmp_path):
    net, scale = stiefel(hybrid), np.float32(1.05)
    net.load_parameters(checkpoint(scale * np.eye(4), tmp_path))
    for _ in range(2):
        assert_close(served(net), scale * (1.5 - scale**2 / 2) * np.eye(4))
        assert_close(net[0].weight.data(), scale * np.eye(4), 1e-7)
    net[0].weight.data()[:] *= 1.01
    assert_close(served(net), np.eye(4))


# Saving

WRITERS = {
    "save_parameters": lambda net, path: net.save_parameters(path),
    "collect_params": lambda net, path: net.collect_params().save(path),
    "export": lambda net, path: net.export(path),
    "save": lambda net, path: net.save(path),
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("fault", ["nan", "nan without restoring", "far"])
def test_a_bad_weight_overwrites_no_file(writer, fault, tmp_path):
    net, folder = stiefel(hybrid=True, restore=fault != "nan without restoring"), tmp_path / "out"
    served(net), folder.mkdir()
    writer(net, str(folder / "net"))
    for file in folder.iterdir():
        file.write_text("the last good one")
    if fault == "far":
        net.load_parameters(checkpoint(FAR[0], tmp_path))
    else:
        net[0].weight.data()[0] = np.nan
    with pytest.raises(gc.InfeasibleWeightError, match=net[0].weight.name):
        writer(net, str(folder / "net"))
    assert {file.read_text() for file in folder.iterdir()} == {"the last good one"}


def test_what_is_saved_after_a_write_is_on_the_manifold(tmp_path):
    net = stiefel(hybrid=True)
    kept = net[0].weight.data()
    served(net)
    kept[:] = array(2 * np.eye(4))
    net.export(str(tmp_path / "net"))
    assert_close(served(load_export(tmp_path)), np.eye(4))


def test_a_deep_checkpoint_serves_in_stock_layers(tmp_path):
    net = ready(
        sequential(*[gc.ManifoldDense(8, in_units=8, manifold_class=Stiefel) for _ in range(20)]), True
    )
    trainer, x, y = mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01}), *normal(2, 16, 8)
    for _ in range(30):
        with mx.autograd.record():
            loss = (net(x) - y) ** 2
        loss.backward()
        trainer.step(16)
    net.save_parameters(str(tmp_path / "net"))
    plain = sequential(*[nn.Dense(8) for _ in range(20)])
    plain.load_parameters(str(tmp_path / "net"))
    for ours, theirs in zip(net, plain):
        effective = numpy(gc.effective_weight(ours.weight))
        assert np.linalg.norm(numpy(theirs.weight) - effective) <= 1e-3 * np.linalg.norm(effective)
    assert np.linalg.norm(numpy(plain(x) - net(x))) <= 0.01 * np.linalg.norm(numpy(net(x)))


def test_copies_that_were_written_apart_are_saved_as_one_feasible_weight(tmp_path):
    layer = gc.ManifoldDense(1, in_units=2, use_bias=False, manifold_class=Sphere)
    layer.initialize(ctx=[mx.cpu(0), mx.cpu(1)])
    for data, row in zip(layer.weight.list_data(), np.eye(2)):
        data[:] = row
    layer.save_parameters(str(tmp_path / "layer"))
    assert_close(mx.nd.load(str(tmp_path / "layer"))["weight"], [[0.5**0.5] * 2])
