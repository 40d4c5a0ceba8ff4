"""Our geodesics and hyperbolic layers beside geoopt's. Run by `make peers`."""

from gluon_cdopt.geometry import LogEig, PoincareDense, PoincareLogits, ToPoincare
from gluon_cdopt.manifolds import Lorentz, Oblique, PoincareBall, PositiveDefinite
from tests.geometry.formulas import GEODESICS
from tests.geometry.support import differentiated, every_method, every_space, points, space, tangents
from tests.manifolds import tree
from tests.support import array, assert_close, numpy, ready

import geoopt
import mxnet as mx
import numpy as np
import pytest
import torch


def their_precision(cls, rate, seed=0):
    """The same batches and the same kind of start, with RiemannianAdam in float32."""
    manifold = geoopt.Lorentz() if cls is Lorentz else geoopt.PoincareBall()
    drawn = np.random.RandomState(seed).uniform(-0.07, 0.07, (tree.NODES, 6 if cls is Lorentz else 5))
    table = geoopt.ManifoldParameter(manifold.projx(torch.tensor(drawn, dtype=torch.float32)), manifold)
    optimizer = geoopt.optim.RiemannianAdam([table], lr=rate)
    for batch, share in tree.batches(seed):
        optimizer.param_groups[0]["lr"] = rate * share
        optimizer.zero_grad()
        rows = table[torch.tensor(batch)]
        loss = -torch.log_softmax(-manifold.dist(rows[:, :1], rows[:, 1:]), 1)[:, 0]
        loss.mean().backward()
        optimizer.step()
    values = table.detach().double().numpy()
    return tree.mean_average_precision(tree.distances(cls, values)) if np.isfinite(values).all() else 0


def their_space(cls):
    curvature = torch.tensor(2, dtype=torch.float64)
    return {
        Oblique: geoopt.Sphere(),
        Lorentz: geoopt.Lorentz(k=1 / curvature),
        PoincareBall: geoopt.PoincareBall(c=curvature),
        PositiveDefinite: geoopt.SymmetricPositiveDefinite("AIM"),
    }[cls]


def their_derivatives(function, values, head):
    """The result, and the gradient of each argument."""
    arguments = [torch.tensor(value, requires_grad=True) for value in values]
    result = function(*arguments)
    result.backward(torch.tensor(head))
    return result.detach().numpy(), [argument.grad.numpy() for argument in arguments]


@every_space
@every_method
def test_geodesics(cls, method):
    """Off a manifold each library has its own formulas, so derivatives are compared along it."""
    x = points(cls, 7)
    second = tangents(cls, x) if method == "expmap" else points(cls, 7)
    result, head, gradients = differentiated(getattr(space(cls), method), [x, second])
    expected, their_gradients = their_derivatives(getattr(their_space(cls), method), [x, second], head)
    assert_close(result, expected, 1e-9)

    dx, d_second = tangents(cls, x), tangents(cls, x if method == "expmap" else second)
    if method == "expmap":  # The vector must turn with the point, to stay tangent.
        ahead, behind = (GEODESICS[cls].tangent(x + h * dx, second) for h in (1e-6, -1e-6))
        d_second += (ahead - behind) / 2e-6
    ours, theirs = (np.vdot(g[0], dx) + np.vdot(g[1], d_second) for g in (gradients, their_gradients))
    assert ours == pytest.approx(theirs, abs=1e-8)


def assert_same_function(ours, theirs, x):
    result, head, (gradient,) = differentiated(ours, [x])
    expected, (their_gradient,) = their_derivatives(theirs, [x], head)
    assert_close(result, expected, 1e-9)
    assert_close(gradient, their_gradient, 1e-9)


def test_to_poincare():
    assert_same_function(ToPoincare(2), their_space(PoincareBall).expmap0, np.random.uniform(-1, 1, (7, 4)))


def test_logeig():
    def their_logarithm(X):
        return geoopt.linalg.sym_logm(geoopt.linalg.sym(X))

    assert_same_function(LogEig(), their_logarithm, points(PositiveDefinite, 7))


def test_logits_are_distances_to_their_hyperplanes():
    layer, ball = ready(PoincareLogits(5, 3, 2, dtype="float64"), ctx=mx.cpu(1)), their_space(PoincareBall)
    layer.bias.set_data(array(np.random.uniform(-0.3, 0.3, 5), "float64"))
    normals, offsets = torch.tensor(numpy(layer.weight)), torch.tensor(numpy(layer.bias))
    feet = ball.expmap0(offsets[:, None] * torch.nn.functional.normalize(normals))

    def scores(x):
        return 2 * ball.dist2plane(x[:, None], feet, normals, signed=True, scaled=True)

    assert_same_function(layer, scores, points(PoincareBall, 7))


def test_a_dense_layers_output_is_at_its_scores_from_the_coordinate_hyperplanes():
    dense = ready(PoincareDense(5, 3, 2, dtype="float64"))
    dense.bias.set_data(array(np.random.uniform(-0.3, 0.3, 5), "float64"))
    x, axes = array(points(PoincareBall, 7), "float64"), torch.eye(5, dtype=torch.float64)
    output = torch.tensor(numpy(dense(x)))
    distances = their_space(PoincareBall).dist2plane(output[:, None], 0 * axes, axes, signed=True)
    assert_close(
        PoincareLogits(5, 3, 2, dtype="float64", params=dense.params)(x), distances.detach().numpy(), 1e-9
    )


@pytest.mark.parametrize(("cls", "their_rate"), [(Lorentz, 0.01), (PoincareBall, 0.3)])
def test_a_tree_embeds_no_worse_than_in_geoopt(cls, their_rate):
    """Their rate is the best of 0.01, 0.03, 0.1, 0.3, 1 and 3."""
    assert tree.embed(cls) >= their_precision(cls, their_rate) > 0.7
