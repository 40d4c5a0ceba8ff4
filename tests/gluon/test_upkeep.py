"""The constraint holds, whatever assigns, updates or loads the weight."""

import copy

import gluon_cdopt as gc
from gluon_cdopt._host import editing
from gluon_cdopt.manifolds import (
    Lorentz,
    Oblique,
    SkewSymmetric,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
    Symmetric,
)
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


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_set_data_refuses_what_is_not_finite(bad):
    net = stiefel()
    before = snapshot(net)
    with pytest.raises(gc.InfeasibleWeightError, match=net[0].weight.name):
        net[0].weight.set_data(np.diag([1, 1, 1, bad]))
    assert_same_weights(snapshot(net), before)


def read_under_record(net, folder):
    with mx.autograd.record():
        net[0].weight.data()


def step_on_an_earlier_gradient(net, folder):
    net[0].weight.data()._fresh_grad = True
    mx.gluon.Trainer(net.collect_params(), "sgd").step(1)


def record_a_pass(net, folder=None):
    with mx.autograd.record():
        net(normal(2, 4))


# These raise on an unusable weight. A copy and a pickle are uses too, but carry such a weight over.
USES = {
    "inference": lambda net, folder: served(net),
    "a recorded pass": record_a_pass,
    "a recorded read": read_under_record,
    "a step": step_on_an_earlier_gradient,
    "a save": lambda net, folder: net.save_parameters(str(folder / "net")),
    "an export": lambda net, folder: net.export(str(folder / "net")),
    "freeze": lambda net, folder: gc.freeze(net),
    "effective_weight": lambda net, folder: gc.effective_weight(net[0].weight),
}
COPIES = {
    "a copy": lambda net, folder: copy.deepcopy(net[0]),
    "a pickle": lambda net, folder: repickled(net[0]),
}
LOOKS = {
    "data": lambda net: net[0].weight.data(),
    "list_data": lambda net: net[0].weight.list_data(),
    "raw_weight": lambda net: gc.raw_weight(net[0].weight),
    "report": gc.feasibility_report,
    "feasibility": lambda net: net[0].feasibility(),
    "penalty": lambda net: net[0].quad_penalty(),
    "plot": gc.plot.singular_values,
    "a new trainer": lambda net: mx.gluon.Trainer(net.collect_params(), "sgd"),
    "cast": lambda net: net.cast("float64"),
    "reset_ctx": lambda net: net.collect_params().reset_ctx(mx.cpu(0)),
}
over_uses = pytest.mark.parametrize("use", USES.values(), ids=USES)


def warmed():
    net = stiefel(hybrid=True)
    served(net)
    return net


@pytest.mark.parametrize("use", [*USES.values(), *COPIES.values()], ids=[*USES, *COPIES])
def test_a_use_stores_the_projection(use, mode, tmp_path):
    net = warmed()
    in_place(net[0].weight, 2 * np.eye(4))
    use(net, tmp_path)
    assert_close(net[0].weight, np.eye(4))


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
@pytest.mark.parametrize("scale", [0, 2])
def test_looking_changes_nothing(look, scale, mode):
    net = warmed()
    net[0].weight.set_data(scale * np.eye(4))
    look(net)
    assert_close(net[0].weight.data(), scale * np.eye(4), 0)


def test_a_report_shows_what_a_use_would_get_or_an_unusable_weight_as_it_lies():
    net = stiefel()
    net[0].weight.set_data(2 * np.eye(4))
    assert gc.feasibility_report(net)["0.weight"].raw < 1e-5
    net[0].weight.set_data(np.zeros((4, 4)))
    assert gc.feasibility_report(net)["0.weight"].raw == pytest.approx(2)


@over_uses
@pytest.mark.parametrize("bad", [0, np.nan])
def test_a_value_with_no_projection_is_refused_and_can_be_mended(use, bad, tmp_path):
    net = warmed()
    in_place(net[0].weight, np.diag([2, 2, 2, bad]))
    for _ in range(2):
        with pytest.raises(gc.InfeasibleWeightError, match=f"{net[0].weight.name}|0.weight"):
            use(net, tmp_path)
    np.testing.assert_array_equal(numpy(net[0].weight), np.diag([2, 2, 2, bad]))
    net[0].weight.data()[3, 3] = 2
    assert_close(served(net), np.eye(4))


def test_a_moving_average_through_kept_arrays_is_served_on_the_manifold(mode, hybrid):
    average = stiefel(hybrid)
    kept = average[0].weight.data()
    for _ in range(3):
        served(average)
        other = stiefel()[0].weight.data()
        expected = polar(0.7 * numpy(kept) + 0.3 * numpy(other))
        kept[:] = 0.7 * kept + 0.3 * other
        assert_close(served(average), expected, 1e-4)


def test_a_write_through_a_kept_array_after_a_step_is_seen_by_a_recorded_pass(hybrid):
    net = stiefel(hybrid)
    kept, trainer = net[0].weight.data(), mx.gluon.Trainer(net.collect_params(), "sgd")
    with mx.autograd.record():
        net(normal(2, 4)).backward()
    trainer.step(2)
    kept[:] = 2 * np.eye(4)
    with mx.autograd.record():
        assert_close(served(net), np.eye(4))


@pytest.mark.parametrize("route", ["in place", "set_data"])
def test_five_models_have_equal_shares_in_their_average(route, mode):
    average, weights = stiefel(False, 3, 6), [stiefel(False, 3, 6)[0].weight.data() for _ in range(5)]
    param = average[0].weight
    param.set_data(np.zeros((3, 6)))
    for weight in weights:
        if route == "in place":
            param.data()[:] += weight / 5
        else:
            param.set_data(param.data() + weight / 5)
    assert_close(served(average, 6), polar(sum(map(numpy, weights))))


def test_a_feasible_weight_can_be_copied_row_by_row(mode):
    net, source = stiefel(), stiefel()[0].weight.data()
    for row in range(4):
        net[0].weight.data()[row] = source[row]
    served(net)
    assert_close(net[0].weight, source, 0)


def test_a_weight_in_shared_memory_is_checked_at_every_use():
    net = sequential(gc.ManifoldDense(4, use_bias=False, in_units=4, manifold_class=Stiefel))
    net.initialize(ctx=mx.Context("cpu_shared"))
    gc.effective_weight(net[0].weight, mx.Context("cpu_shared"))
    with editing(net[0].weight.list_data()[0]) as values:  # As another process would, past the engine.
        values[...] = 2 * np.eye(4)
    assert_close(gc.effective_weight(net[0].weight, mx.Context("cpu_shared")), np.eye(4))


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


def test_project_accepts_a_write_through_dlpack():
    net = stiefel()
    lent = mx.nd.from_dlpack(net[0].weight.data().to_dlpack_for_write())
    served(net)
    lent[:] = 2 * np.eye(4)
    lent.wait_to_read()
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
    checks = count_calls(monkeypatch, gc.constraint.Constraint, "project_if_needed")
    reads = count_calls(monkeypatch, mx.nd.NDArray, "asnumpy")
    net[0].weight.data(), net(x), net(x)
    assert checks == reads == []
    in_place(net[0].weight, np.eye(4)[::-1]), net(x)
    assert checks and reads


@pytest.mark.parametrize("cls", [Oblique, gc.manifolds.SpectralBall])
def test_a_kernel_that_inference_lays_out_anew_is_not_checked_for_ever(cls, hybrid, monkeypatch):
    net, x = ready(gc.ManifoldConv2D(32, 3, manifold_class=cls), hybrid), normal(1, 16, 3, 3)
    for _ in range(3):
        net(x).wait_to_read()
    checks = count_calls(monkeypatch, gc.constraint.Constraint, "project_if_needed")
    for _ in range(2):
        net(x).wait_to_read()
    assert not checks


@pytest.mark.parametrize("kind", ["dense", "stacked", "sparse", "two contexts"])
def test_a_step_counts_as_the_check(kind, hybrid, monkeypatch):
    layers = [gc.ManifoldEmbedding(9, 4, sparse_grad=kind == "sparse", manifold_class=Oblique)]
    layers += [gc.ManifoldDense(4, manifold_class=Stiefel) for _ in range(5 if kind == "stacked" else 1)]
    net = ready(sequential(*layers), hybrid, ctx=[mx.cpu(0), mx.cpu(1)] if kind == "two contexts" else None)
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
    for step in range(3):
        if step == 1:
            checks = count_calls(monkeypatch, gc.constraint.Constraint, "project_if_needed")
        with mx.autograd.record():
            net(array([1, 2])).backward()
        trainer.step(2)
    assert not checks


@pytest.mark.parametrize("layer", [nn.Conv1D, nn.Conv3D])
def test_a_kernel_that_inference_has_used_takes_writes(layer):
    net, x = ready(layer(32, 3)), normal(2, 16, *[5] * (1 if layer is nn.Conv1D else 3))
    net(x).wait_to_read()
    gc.constrain(net, "weight", Stiefel)
    net(x).wait_to_read()
    values = np.random.standard_normal(net.weight.shape)
    net.weight.set_data(array(values))
    net(x)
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


@over_uses
def test_every_use_of_a_far_checkpoint_raises_and_changes_nothing(use, tmp_path):
    net = warmed()
    net.load_parameters(checkpoint(FAR[0], tmp_path))
    with pytest.raises(gc.InfeasibleWeightError, match="project"):
        use(net, tmp_path)
    assert_close(net[0].weight, FAR[0], 0)


@pytest.mark.parametrize("cls", [Symmetric, SkewSymmetric, Lorentz])
def test_a_plain_checkpoint_is_far_although_a_of_it_is_feasible(cls, tmp_path):
    net, values = stiefel(manifold_class=cls), np.random.standard_normal((4, 4))
    net.load_parameters(checkpoint(values, tmp_path))
    for use in served, gc.freeze, lambda net: gc.unconstrain(net, "0.weight"):
        with pytest.raises(gc.InfeasibleWeightError, match="project"):
            use(net)
    frozen = gc.freeze(net, tolerance=10)
    assert np.abs(net[0].C(numpy(frozen[0].weight))).max() < 1e-5
    net[0].restore = False
    assert_close(served(net), net[0].A(values))
    net[0].restore = True
    with pytest.raises(gc.InfeasibleWeightError):
        served(net)


def test_a_far_checkpoint_is_ended_by_another_load_and_not_by_a_write_in_place(tmp_path):
    net = stiefel()
    net.load_parameters(checkpoint(FAR[0], tmp_path))
    net[0].weight.data()[:] *= 0.999
    net.cast("float32")
    with pytest.raises(gc.InfeasibleWeightError):
        served(net)
    net.load_parameters(checkpoint(np.eye(4), tmp_path))
    assert_close(served(net), np.eye(4))


def test_a_checkpoint_with_nan_loads_whole_and_is_not_served(tmp_path):
    net = stiefel()
    net.load_parameters(checkpoint(np.full((4, 4), np.nan), tmp_path))
    with pytest.raises(gc.InfeasibleWeightError, match="NaN.*another checkpoint"):
        served(net)


@pytest.mark.parametrize(
    "accept",
    [gc.project, lambda net: net[0].weight.set_data(net[0].weight.data())],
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


def test_a_near_checkpoint_counts_as_written(hybrid, tmp_path):
    net, near = stiefel(hybrid), np.float32(1.04) * np.eye(4)
    net.load_parameters(checkpoint(near, tmp_path))
    assert_close(net[0].weight.data(), near, 1e-7)
    assert_close(served(net), np.eye(4))
    assert_close(net[0].weight, np.eye(4), 1e-3)
    net.load_parameters(checkpoint(near, tmp_path))
    net[0].weight.data()[:] *= 3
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


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize(
    ("name", "bad"), [("weight_map.u", np.nan), ("weight_map.u", np.inf), ("bias", np.nan)]
)
def test_a_diverged_map_or_bias_overwrites_no_file(writer, name, bad, tmp_path):
    layer = ready(nn.Dense(4, in_units=4), hybrid=True)
    gc.parametrize(layer, "weight", gc.maps.LowRank(2))
    served(layer)
    param = layer._collect_params_with_prefix()[name]
    param.data()[0] = bad
    with pytest.raises(gc.InfeasibleWeightError, match=param.name):
        writer(layer, str(tmp_path / "net"))
    assert not list(tmp_path.iterdir())


def test_a_diverged_map_is_merged_into_no_weight():
    net = ready(sequential(nn.Dense(4, in_units=4), nn.Dense(4, in_units=4)))
    gc.parametrize(net, "*.weight", gc.maps.LowRank(2))
    named = net._collect_params_with_prefix()
    named["0.weight_map.u"].data()[:] = 1
    named["1.weight_map.u"].data()[:] = np.nan
    before = snapshot(net)
    for merge in gc.freeze, lambda net: gc.unparametrize(net, "*.weight"):
        with pytest.raises(gc.InfeasibleWeightError, match="1.weight.*NaN"):
            merge(net)
    np.testing.assert_equal(snapshot(net), before)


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


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_of_an_unfinished_weight_can_be_finished_in_place(kind, tmp_path):
    net = stiefel()
    net[0].weight.data()[:] = 0
    layer = COPIES[kind](net, tmp_path)
    layer.weight.data()[:] += 2 * mx.nd.eye(4)
    assert_close(gc.effective_weight(layer.weight), np.eye(4))
