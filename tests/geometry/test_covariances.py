"""The layers on covariance matrices, beyond what `tests/nn/test_contract.py` asks of every layer."""

import gluon_cdopt as gc
from gluon_cdopt.geometry import BiMap, CovariancePooling, LogEig, ReEig, matrix_function
from tests.geometry import formulas
from tests.geometry.support import differentiated
from tests.support import TOLERANCE, array, assert_close, assert_gradient, normal, numpy, ready, sequential

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

with_formulas = pytest.mark.parametrize(
    ("cls", "formula"), [(ReEig, formulas.reeig), (LogEig, formulas.logeig)]
)


def with_eigenvalues(eigenvalues):
    """A diagonal matrix, whose equal eigenvalues are exactly so, and a rotation of it."""
    rotation, _ = np.linalg.qr(np.random.standard_normal((len(eigenvalues),) * 2))
    return np.stack([np.diag(eigenvalues), (rotation * eigenvalues) @ rotation.T])


@with_formulas
@pytest.mark.parametrize(
    "eigenvalues",
    [
        [2, 2, 2, 2],
        [1, 1, 1, 3],
        [1, 1 + 1e-6, 1 + 1e-3, 3],
        [0, 0, 2, 2],
        [-1, 0.05, 0.2, 0.2],
        [0, 0, 0, 0],
    ],
    ids=str,
)
def test_gradients_at_equal_and_close_eigenvalues(cls, formula, eigenvalues, hybrid, dtype):
    X = with_eigenvalues(eigenvalues)
    result, head, (gradient,) = differentiated(cls(floor=0.1), [X], hybrid, dtype)
    assert_close(result, formula(X, 0.1), TOLERANCE[dtype])
    assert_gradient(gradient, lambda X: np.vdot(head, formula(X, 0.1)), X, max(TOLERANCE[dtype], 1e-7))


def test_reeig_before_logeig_changes_nothing(dtype):
    """ReEig leaves several eigenvalues at the floor, to rounding: on either side of LogEig's kink."""
    X = with_eigenvalues([0, 0, 0.05, 1, 2])
    result, head, (gradient,) = differentiated(sequential(ReEig(0.1), LogEig(0.1)), [X], dtype=dtype)
    assert_close(result, formulas.logeig(X, 0.1), TOLERANCE[dtype])
    assert_gradient(
        gradient, lambda X: np.vdot(head, formulas.logeig(X, 0.1)), X, max(TOLERANCE[dtype], 1e-7)
    )


def test_logeig_agrees_with_scipy_at_a_real_size(dtype):
    X = formulas.covariance_pooling(np.random.standard_normal((2, 64, 200)))
    result, head, (gradient,) = differentiated(LogEig(), [X], True, dtype)
    assert_close(result, formulas.logm(X), TOLERANCE[dtype])
    limit = max(TOLERANCE[dtype], 1e-7)
    assert_gradient(gradient, lambda X: np.vdot(head, formulas.logm(formulas.symmetric(X))), X, limit)


@pytest.mark.parametrize("size", [0, 1e-4, 1, 1e4])
def test_fewer_samples_than_channels_stay_finite(size, hybrid, dtype):
    net = sequential(CovariancePooling(), BiMap(24), ReEig(), BiMap(16), LogEig())
    net.cast(dtype)
    net.initialize(ctx=mx.cpu(1))
    result, _, (gradient,) = differentiated(
        net, [size * np.random.standard_normal((4, 32, 5))], hybrid, dtype
    )
    for values in result, gradient, net[1].weight.grad(), net[3].weight.grad():
        assert np.isfinite(numpy(values)).all()


def test_the_gradient_through_a_singular_covariance():
    x = np.random.standard_normal((2, 8, 3))
    _, head, (gradient,) = differentiated(sequential(CovariancePooling(), LogEig()), [x])
    assert_gradient(
        gradient, lambda x: np.vdot(head, formulas.logeig(formulas.covariance_pooling(x))), x, 1e-5
    )


@with_formulas
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_spoils_only_itself(cls, formula, value, hybrid):
    X = with_eigenvalues([1, 2, 3])
    X[0, 0, 2] = value
    result = numpy(ready(cls(), hybrid)(array(X)))
    assert np.isnan(result[0]).all()
    assert_close(result[1], formula(X[1]))


@with_formulas
def test_only_the_symmetric_part_counts(cls, formula):
    X = np.random.standard_normal((4, 4)) + 3 * np.eye(4)
    assert_close(cls()(array(X)), formula(formulas.symmetric(X)))


def test_a_matrix_too_large_for_float32_is_refused(hybrid):
    layer = ready(LogEig(), hybrid)
    with pytest.raises(ValueError, match=f"{layer.name} got matrices of side 2896.*float64"):
        layer(mx.nd.eye(2896))


def test_a_function_of_the_users(mode, hybrid):
    def root(X):
        return matrix_function(X, lambda x: x.sqrt(), lambda low, high: 1 / (low.sqrt() + high.sqrt()))

    X = with_eigenvalues([2, 2, 5])
    result, head, (gradient,) = differentiated(root, [X], hybrid)
    assert_close(result, formulas.sqrtm(X), 1e-10)
    assert_gradient(gradient, lambda X: np.vdot(head, formulas.sqrtm(formulas.symmetric(X))), X, 1e-7)


@pytest.mark.parametrize("center", [False, True])
def test_one_graph_pools_any_number_of_positions(center, mode):
    net = ready(sequential(CovariancePooling(center)), hybrid=True)
    for shape in (2, 3, 7), (4, 3, 5, 6), (1, 2, 2, 3, 2), (2, 3, 1):
        x = normal(*shape)
        assert_close(net(x), formulas.covariance_pooling(numpy(x), center))


def test_a_large_mean_does_not_swamp_the_covariance():
    x = array(1e4 + np.random.standard_normal((2, 3, 500)))
    assert_close(CovariancePooling()(x), formulas.covariance_pooling(numpy(x)))


def test_pooling_first_equals_the_mean_of_a_bilinear_layer():
    bilinear, x = ready(gc.ManifoldBilinear(4, 4, 3)), normal(2, 9, 4)
    dense = ready(nn.Dense(3, in_units=16))
    dense.weight.set_data(bilinear.weight.data().reshape((3, 16)))
    dense.bias.set_data(bilinear.bias.data())
    assert_close(dense(CovariancePooling(center=False)(x.swapaxes(1, 2))), bilinear(x, x).mean(axis=1))


def test_bimap_does_not_transpose():
    layer, X = ready(BiMap(2)), normal(3, 4, 4)
    assert_close(layer(X), formulas.bimap(numpy(X), numpy(layer.weight)))


def test_bimap_finds_the_principal_subspace(mode, hybrid):
    X, layer = array(with_eigenvalues([9, 4, 1, 0.5, 0.1])[1]), ready(sequential(BiMap(2), LogEig()), hybrid)
    trainer = mx.gluon.Trainer(layer.collect_params(), "sgd", {"learning_rate": 0.1})
    for _ in range(150):
        with mx.autograd.record():
            loss = -(layer(X) * array(np.eye(2))).sum()
        loss.backward()
        trainer.step(1)
    assert_close(np.linalg.eigvalsh(numpy(layer[0](X))), [4, 9], 1e-3)
