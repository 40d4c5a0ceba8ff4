"""ManifoldBilinear and ManifoldBiaffine."""

from gluon_cdopt import ManifoldBiaffine, ManifoldBilinear, effective_weight, transfers
from gluon_cdopt.manifolds import FixedRank, GeneralizedStiefel, SpecialOrthogonal, Sphere, Stiefel
from tests.nn.cases import Parent, biaffine, bilinear
from tests.support import (
    array,
    assert_close,
    normal,
    numpy,
    ready,
    sequential,
    snapshot,
)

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


class Pair(mx.gluon.HybridBlock):
    def __init__(self, container):
        super().__init__()
        self.container = container

    def hybrid_forward(self, F, x):
        return self.container([2 * x, x + 1])


@pytest.mark.parametrize(("cls", "formula"), [(ManifoldBilinear, bilinear), (ManifoldBiaffine, biaffine)])
@pytest.mark.parametrize("container", [tuple, list])
@pytest.mark.parametrize("width", [3, 0])
def test_a_sequential_hands_on_a_pair(cls, formula, container, width, mode, hybrid):
    layer, x = cls(width, width, 4), normal(2, 5, 3)
    net = ready(sequential(Pair(container), layer), hybrid)
    assert_close(net(x), formula(2 * numpy(x), numpy(x) + 1, **snapshot(layer)))


@pytest.mark.parametrize(("cls", "formula"), [(ManifoldBilinear, bilinear), (ManifoldBiaffine, biaffine)])
def test_one_block_takes_two_arrays_a_pair_or_one_array(cls, formula, mode, hybrid):
    layer, x1, x2 = ready(cls(3, 3, 4), hybrid), normal(2, 5, 3), normal(2, 5, 3)
    for inputs, second in ((x1, x2), x2), (((x1, x2),), x2), ((x1,), x1), (([x1, x2],), x2):
        assert_close(layer(*inputs), formula(numpy(x1), numpy(second), **snapshot(layer)))


def test_what_is_no_pair_is_refused(hybrid):
    layer, x = ready(ManifoldBilinear(3, 4, 5), hybrid), normal(2, 3)
    for inputs in ((x, x, x),), ([],), (x, x, x):
        with pytest.raises((TypeError, ValueError), match="takes 2 MXNet array"):
            layer(*inputs)
    with pytest.raises(ValueError, match="in2_features=4"):
        layer(x)


@pytest.mark.parametrize("cls", [ManifoldBilinear, ManifoldBiaffine])
@pytest.mark.parametrize("width", [3, 0])
def test_initializers(cls, width, mode):
    keywords = {"weight_initializer": mx.init.Constant(2), "bias_initializer": "ones"}
    layer = ready(cls(width, 2, 6, manifold_class=Sphere, **keywords))
    layer(normal(1, 1, 3), normal(1, 1, 2))
    assert_close(layer.weight, np.full((6, 3, 2), 1 / 6))
    assert_close(layer.bias, np.ones(6))


def test_an_inferred_width_sets_the_default_start(hybrid):
    layer = ready(ManifoldBilinear(0, 50, 400), hybrid, init=mx.init.Xavier())
    layer(normal(1, 16), normal(1, 50))
    for param in layer.weight, layer.bias:
        assert scipy.stats.kstest(numpy(param).ravel(), "uniform", (-0.25, 0.5)).pvalue > 1e-3


def trained_matrices(cls, transfer, **constraint):
    """Each ``weight[k]`` of a layer, with shape (3, 5, 4), after a few steps."""
    layer = ready(cls(5, 4, 3, weight_var_transfer=transfer, **constraint))
    trainer = mx.gluon.Trainer(layer.collect_params(), "sgd", {"learning_rate": 0.01})
    for _ in range(3):
        with mx.autograd.record():
            loss = layer(normal(2, 6, 5), normal(2, 6, 4)) ** 2
        loss.backward()
        trainer.step(2)
    return numpy(effective_weight(layer.weight))


@pytest.mark.parametrize("cls", [ManifoldBilinear, ManifoldBiaffine])
def test_identity_constrains_each_outputs_matrix(cls):
    for matrix in trained_matrices(cls, transfers.identity, manifold_class=Stiefel):
        assert_close(matrix.T @ matrix, np.eye(4), 1e-3)
    low_rank = trained_matrices(cls, transfers.identity, manifold_class=FixedRank, manifold_args={"rank": 2})
    assert np.linalg.matrix_rank(low_rank, tol=1e-5).tolist() == [2, 2, 2]


def test_per_output_constrains_the_outputs_matrices_as_flat_vectors():
    matrices = trained_matrices(ManifoldBilinear, transfers.per_output, manifold_class=Stiefel)
    vectors = matrices.reshape(3, -1)
    assert_close(vectors @ vectors.T, np.eye(3), 1e-3)
    assert np.abs(matrices[0].T @ matrices[0] - np.eye(4)).max() > 0.5
