"""ManifoldBilinear and ManifoldBiaffine."""

from gluon_cdopt import ManifoldBiaffine, ManifoldBilinear, transfers
from gluon_cdopt.manifolds import GeneralizedStiefel, Oblique, SpecialOrthogonal, Sphere, Stiefel
from tests.nn.cases import Parent, biaffine, bilinear
from tests.oracles import effective_row_major, effective_rows
from tests.support import array, assert_close, assert_gradient, normal, nudge, numpy, ready, snapshot

import mxnet as mx
import numpy as np
import pytest
import scipy.linalg
import scipy.stats


def test_any_leading_axes_on_one_block(mode, hybrid):
    net = ready(Parent(ManifoldBilinear(20, 30, 40, manifold_class=Sphere)), hybrid)
    for leading in (128,), (), (2, 3), (1,), (2, 1, 3):
        x1, x2 = normal(*leading, 20), normal(*leading, 30)
        assert_close(net(x1, x2), bilinear(numpy(x1), numpy(x2), **snapshot(net.layer)))


# Shapes that favour each order of contraction, in one piece and in several, and each place for A.
SHAPES = [(9, 3, 8, 2), (9, 8, 3, 2), (9, 2, 3, 12), (1, 9, 7, 5), (3, 130, 140, 70), (300, 140, 60, 150)]
SHAPES += [(5, 4, 6, 8), (5, 32, 32, 128), (5, 32, 64, 32)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("manifold_class", [Sphere, Oblique, Stiefel])
@pytest.mark.parametrize("per_output", [False, True])
def test_every_fast_path_equals_the_plain_formula(shape, manifold_class, per_output, hybrid, processor):
    batch, in1, in2, out = shape
    transfer, effective = (
        (transfers.per_output, effective_rows) if per_output else (None, effective_row_major)
    )
    layer = ready(
        ManifoldBilinear(in1, in2, out, False, None, "float64", manifold_class, 0, transfer), hybrid
    )
    nudge(layer.weight)
    x1, x2, head = (normal(batch, width, dtype="float64") for width in (in1, in2, out))

    def plain(weight):
        return np.einsum(
            "nki,ni->nk", np.tensordot(numpy(x2), effective(manifold_class, weight), (1, 2)), numpy(x1)
        )

    x2.attach_grad()
    with mx.autograd.record():
        output = layer(x1, x2)
    output.backward(head)
    partial = np.tensordot(numpy(x1), effective(manifold_class, numpy(layer.weight)), (1, 1))
    assert_close(x2.grad, np.einsum("nk,nkj->nj", numpy(head), partial), 1e-10)
    for result in output, layer(x1, x2):
        assert_close(result, plain(numpy(layer.weight)), 1e-10)
    assert_gradient(layer.weight.grad(), lambda w: np.vdot(numpy(head), plain(w)), numpy(layer.weight), 1e-7)


def test_attributes():
    layer = ready(
        ManifoldBilinear(2, 3, 40, bias=False, device=mx.cpu(1), dtype=np.float64, manifold_class=Stiefel)
    )
    assert (layer.in1_features, layer.in2_features, layer.out_features, layer.bias) == (2, 3, 40, None)
    weight = layer.weight.data(mx.cpu(1))
    assert (weight.shape, weight.dtype, layer.manifold.var_shape) == ((40, 2, 3), np.float64, (40, 6))
    assert ready(ManifoldBilinear(2, 3, 4, device=mx.cpu(1)), ctx=mx.cpu(0)).bias.list_ctx() == [mx.cpu(0)]


def test_the_start_is_the_projection_of_a_uniform_draw(mode):
    weights = []
    for keywords in {}, {"manifold_class": Stiefel}:
        mx.random.seed(1)
        layer = ready(ManifoldBilinear(16, 50, 400, **keywords), init=mx.init.Xavier())
        weights.append(numpy(layer.weight).reshape(800, 400))
    for values in weights[0], numpy(layer.bias):
        assert scipy.stats.kstest(values.ravel(), "uniform", (-0.25, 0.5)).pvalue > 1e-3
    assert_close(weights[1], scipy.linalg.polar(weights[0])[0], 1e-6)


def test_integer_inputs(mode, hybrid):
    layer, x = ready(ManifoldBilinear(2, 2, 3), hybrid), np.array([[1, 2], [3, 4]])
    assert_close(layer(array(x, "int32"), array(x, "int64")), bilinear(x, x, **snapshot(layer)))


@pytest.mark.parametrize(
    "shapes",
    [
        ((4, 6), (8, 4)),
        ((4, 6), (4, 8)),
        ((4, 3), (5, 4)),
        ((2, 3, 3), (3, 2, 4)),
        ((1, 3), (4, 4)),
        ((3,), (1, 4)),
    ],
)
@pytest.mark.parametrize("has_run", [False, True])
def test_wrong_inputs_are_never_reshaped(shapes, has_run, mode, hybrid):
    net = ready(Parent(ManifoldBilinear(3, 4, 5, manifold_class=Sphere)), hybrid)
    good = normal(4, 3), normal(4, 4)
    if has_run:
        net(*good)
    with pytest.raises((ValueError, mx.MXNetError), match="_features=|leading.axes|input_width_must_match"):
        net(*(normal(*shape) for shape in shapes)).asnumpy()
    assert net(*good).asnumpy().shape == (4, 5)


def reshaping(shape, var_shape, back):
    return lambda _: (lambda w: w.reshape(shape), back, var_shape)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"penalty_param": -1}, "penalty_param"),
        ({"penalty_param": float("nan")}, "penalty_param"),
        ({"penalty_param": float("inf")}, "penalty_param"),
        ({"manifold_class": Sphere((24,))}, "manifold_class must be a Manifold class"),
        ({"manifold_class": "sphere"}, "manifold_class must be a Manifold class"),
        ({"manifold_class": Sphere, "manifold_args": {"radius": 2}}, "radius"),
        ({"manifold_class": GeneralizedStiefel}, "'B'"),
        ({"manifold_class": SpecialOrthogonal}, "square"),
        ({"dtype": "float16"}, "float16"),
        ({"dtype": int}, "float32 or float64"),
        ({"device": "cpu"}, "device"),
        (
            {"weight_var_transfer": reshaping((6, 4), (4, 6), lambda x: x.reshape((4, 2, 3)))},
            "says var_shape",
        ),
        (
            {"weight_var_transfer": reshaping((6, 4), (6, 4), lambda x: x.T.reshape((4, 2, 3)))},
            "not invertible",
        ),
        ({"weight_var_transfer": lambda shape: shape}, "must return"),
    ],
)
def test_bad_arguments_fail_at_construction(keywords, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ManifoldBilinear(2, 3, 4, **keywords)


def test_a_refused_change_loses_nothing():
    layer = ready(ManifoldBilinear(2, 3, 4, manifold_class=Sphere, penalty_param=2))
    with pytest.raises(ValueError, match="penalty_param"):
        layer.penalty_param = -1
    with pytest.raises(ValueError, match="float16"):
        layer.cast("float16")
    assert (layer.penalty_param, layer.weight.data().dtype) == (2, np.float32)


@pytest.mark.parametrize("options", [{}, {"linear": False}, {"bias": False}], ids=str)
def test_biaffine_takes_any_lengths_on_one_block(options, mode, hybrid):
    net = ready(Parent(ManifoldBiaffine(3, 4, 2, **options)), hybrid)
    for batch, first, second in (2, 5, 6), (1, 1, 9), (3, 4, 1):
        x1, x2 = normal(batch, first, 3), normal(batch, second, 4)
        assert_close(net(x1, x2), biaffine(numpy(x1), numpy(x2), **snapshot(net.layer)))
    for shapes in ((2, 5, 3), (3, 5, 4)), ((2, 5, 6), (2, 5, 4)), ((2, 3), (2, 4)):
        with pytest.raises((ValueError, mx.MXNetError)):
            net(*(normal(*shape) for shape in shapes)).asnumpy()
