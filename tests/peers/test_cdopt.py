"""Our values and gradients beside CDOpt's. Run by `make peers`."""

from gluon_cdopt import ManifoldBilinear
from gluon_cdopt import manifolds as m
from tests.manifolds.cases import INDEFINITE, POSITIVE, over
from tests.support import array, assert_close, nudge, numpy, ready

import cdopt
import mxnet as mx
import numpy as np
import pytest
import torch

THEIRS = {
    m.Euclidean: cdopt.manifold_torch.euclidean_torch,
    m.Sphere: cdopt.manifold_torch.sphere_torch,
    m.Oblique: cdopt.manifold_torch.oblique_torch,
    m.Stiefel: cdopt.manifold_torch.stiefel_torch,
    m.Grassmann: cdopt.manifold_torch.grassmann_torch,
    m.GeneralizedStiefel: cdopt.manifold_torch.generalized_stiefel_torch,
    m.Hyperbolic: cdopt.manifold_torch.hyperbolic_torch,
    m.SymplecticStiefel: cdopt.manifold_torch.symp_stiefel_torch,
    m.StiefelRange: cdopt.manifold_torch.stiefel_range_constraint_torch,
}


@pytest.mark.parametrize("cls", [m.Euclidean, m.Sphere, m.Oblique, m.Stiefel])
@pytest.mark.parametrize("sizes", [(4, 5, 3), (2, 3, 10)], ids=["tall", "wide"])
def test_bilinear_outputs_and_gradients(cls, sizes, mode, hybrid):
    ours = ready(ManifoldBilinear(*sizes, dtype="float64", manifold_class=cls), hybrid)
    theirs = cdopt.nn.Bilinear_cdopt(*sizes, dtype=torch.float64, manifold_class=THEIRS[cls])
    nudge(ours.weight)
    theirs.weight.data, theirs.bias.data = torch.tensor(numpy(ours.weight)), torch.tensor(numpy(ours.bias))
    *values, head = (np.random.standard_normal((7, size)) for size in sizes)
    inputs, tensors = (
        [array(x, "float64") for x in values],
        [torch.tensor(x, requires_grad=True) for x in values],
    )
    for x in inputs:
        x.attach_grad()
    with mx.autograd.record():
        output = ours(*inputs)
    output.backward(array(head, "float64"))
    expected = theirs(*tensors)
    expected.backward(torch.tensor(head))
    assert_close(output, expected.detach().numpy(), 1e-12)
    gradients = [ours.weight.grad(), ours.bias.grad(), *(x.grad for x in inputs)]
    for gradient, tensor in zip(gradients, [theirs.weight, theirs.bias, *tensors]):
        assert_close(gradient, tensor.grad.numpy(), 1e-12)


@over(
    [
        *[(cls, (6, 2), {}) for cls in THEIRS if cls is not m.GeneralizedStiefel],
        (m.Stiefel, (3, 6, 2), {}),
        (m.GeneralizedStiefel, (6, 3), {"B": POSITIVE}),
        (m.Hyperbolic, (6, 3), {"B": INDEFINITE}),
        (m.StiefelRange, (4, 2), {"e_vec": np.array([[0.6], [0], [0.8], [0]])}),
    ]
)
@pytest.mark.parametrize("method", ["A", "C"])
def test_the_maps_of_every_manifold(cls, shape, args, method):
    theirs = THEIRS[cls](
        shape, **{name: torch.tensor(value) for name, value in args.items()}, dtype=torch.float64
    )
    X = np.random.standard_normal(shape)
    expected = torch.as_tensor(getattr(theirs, method)(torch.tensor(X))).detach().numpy()
    assert_close(getattr(cls(shape, **args), method)(X).ravel(), expected.ravel(), 1e-12)
