"""What the geometric layers take, and how they refuse the rest."""

import copy

import gluon_cdopt as gc
from gluon_cdopt.geometry import (
    BiMap,
    CovariancePooling,
    LogEig,
    PoincareDense,
    PoincareLogits,
    ReEig,
    ToPoincare,
)
from tests.nn.cases import GEOMETRY, GEOMETRY_WITH_WEIGHTS, Parent, over
from tests.support import array, assert_close, normal, numpy, ready, repickled, sequential

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

WRONG_SHAPES = [
    (CovariancePooling, (), (2, 3, 4), (2, 3), "at least one axis of positions"),
    (BiMap, (2,), (2, 4, 4), (2, 3, 4), "needs square matrices"),
    (BiMap, (2, 4), (2, 4, 4), (2, 8, 8), "has in_units=4"),
    (BiMap, (3,), (2, 4, 4), (2, 2, 2), "would be singular"),
    (ReEig, (), (2, 4, 4), (2, 8, 4), "needs square matrices"),
    (LogEig, (), (2, 4, 4), (2, 1, 4), "needs square matrices"),
    (LogEig, (), (2, 4, 4), (4,), "needs square matrices"),
    (PoincareDense, (3, 4), (2, 4), (2, 8), "has in_units=4"),
    (PoincareLogits, (3, 4), (2, 4), (2, 1), "has in_units=4"),
]


@pytest.mark.parametrize(("cls", "arguments", "right", "wrong", "cause"), WRONG_SHAPES)
def test_a_wrong_shape_names_the_layer_and_spoils_nothing(cls, arguments, right, wrong, cause, mode, hybrid):
    net, x = ready(Parent(cls(*arguments)), hybrid), normal(*right) / 10
    with pytest.raises(ValueError, match=f"{net.layer.name} .*{cause}"):
        net(normal(*wrong))
    expected = numpy(net(x))
    with pytest.raises((ValueError, mx.MXNetError), match=net.layer.name):  # Now from the cached graph.
        numpy(net(normal(*wrong)))
    assert_close(net(x), expected, 0)


@over(GEOMETRY)
def test_an_empty_batch_is_refused(case, hybrid):
    mx.npx.set_np()
    net = ready(Parent(case.build()), hybrid)
    with pytest.raises(ValueError, match=f"{net.layer.name} cannot take an empty input"):
        net(case.inputs()[0][:0])


@over(GEOMETRY_WITH_WEIGHTS)
def test_another_float_than_the_weights_is_refused(case, hybrid):
    net = ready(Parent(case.build()), hybrid)
    with pytest.raises(ValueError, match=f"{net.layer.name} computes in float32, but its input is float64"):
        net(*case.inputs("float64"))


@pytest.mark.parametrize("given", ["uint8", "int64", "float16"])
def test_integers_and_half_precision_count_as_float32(given, mode, hybrid):
    values = np.random.randint(256, size=(2, 3, 3))
    for layer in CovariancePooling(), LogEig(), ToPoincare():
        result = ready(Parent(layer), hybrid)(array(values, given))
        assert result.dtype == np.float32
        assert_close(result, layer(array(values)))


@over(GEOMETRY[1:])
def test_one_graph_serves_any_leading_axes(case, mode):
    net, (x,) = ready(Parent(case.build()), hybrid=True), case.inputs()
    whole = numpy(net(x))
    assert_close(net(x[0]), whole[0])
    assert_close(net(x[0][1]), whole[0, 1])


def test_widths_are_inferred_through_a_whole_network(mode, hybrid, dtype):
    net = sequential(CovariancePooling(), BiMap(5), ReEig(), BiMap(3), LogEig(), nn.Flatten())
    net.add(ToPoincare(), PoincareDense(4), PoincareLogits(2))
    net.cast(dtype)
    result = ready(net, hybrid)(normal(2, 6, 20, dtype=dtype))
    assert (result.shape, result.dtype) == ((2, 2), np.dtype(dtype))
    assert [repr(net[index]) for index in (1, 3, 7, 8)] == [
        "BiMap(6 -> 5)",
        "BiMap(5 -> 3)",
        "PoincareDense(9 -> 4, curvature=1)",
        "PoincareLogits(4 -> 2, curvature=1)",
    ]
    assert max(row.raw for row in gc.feasibility_report(net).values()) < 1e-5


@over(GEOMETRY_WITH_WEIGHTS)
def test_a_weight_can_be_shared(case, hybrid):
    first, inputs = case.build(), case.inputs()
    second = case.cls(**case.arguments, params=first.params)
    assert_close(ready(Parent(second), hybrid)(*inputs), first(*inputs))


@over(GEOMETRY)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, repickled])
def test_a_layer_that_has_run_hybridized_can_be_copied(case, duplicate):
    layer, inputs = ready(case.build(), hybrid=True), case.inputs()
    expected = layer(*inputs)
    assert_close(duplicate(layer)(*inputs), expected, 0)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: CovariancePooling("no"), "center must be True or False"),
        (lambda: BiMap(5, 4), "would be singular"),
        (lambda: BiMap(2, -1), "in_units must be"),
        (lambda: BiMap(2, dtype="float16"), "dtype must be float32 or float64"),
        (lambda: ReEig(0), "floor must be a finite number above 0"),
        (lambda: LogEig(float("nan")), "floor must be"),
        (lambda: ToPoincare(-1), "without the minus sign"),
        (lambda: PoincareDense(2, curvature=0), "curvature"),
    ],
)
def test_bad_arguments_are_refused_at_construction(build, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        build()


def test_a_graph_that_was_traced_on_floats_takes_integers_into_the_ball(mode):
    net = ready(sequential(ToPoincare()), hybrid=True)
    expected = net(array([[1, 2, 3]]))
    assert_close(net(array([[1, 2, 3]], "int32")), expected)


def test_a_function_of_eigenvalues_can_follow_a_wide_conv3d():
    def squared(F, x):
        return gc.geometry.matrix_function(x, lambda values: values * values, lambda low, high: low + high)

    net = ready(sequential(nn.Conv3D(24, 3, padding=1), nn.HybridLambda(squared)))
    x, gradients = normal(2, 8, 2, 4, 4), []
    for hybrid in False, True:
        net.hybridize(hybrid)
        with mx.autograd.record():
            y = net(x)
        y.backward()
        gradients.append(numpy(net[0].weight.grad()))
    assert_close(*gradients)
