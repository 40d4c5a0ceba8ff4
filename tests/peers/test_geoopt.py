"""Our hyperbolic spaces beside geoopt's. Run by `make peers`."""

from gluon_cdopt.manifolds import Lorentz, PoincareBall
from tests.manifolds import tree
from tests.support import assert_close

import geoopt
import numpy as np
import pytest
import torch


def their_precision(cls, rate, seed=0):
    """The same batches and the same kind of start, with RiemannianAdam in float32."""
    space = geoopt.Lorentz() if cls is Lorentz else geoopt.PoincareBall()
    drawn = np.random.RandomState(seed).uniform(-0.07, 0.07, (tree.NODES, 6 if cls is Lorentz else 5))
    table = geoopt.ManifoldParameter(space.projx(torch.tensor(drawn, dtype=torch.float32)), manifold=space)
    optimizer = geoopt.optim.RiemannianAdam([table], lr=rate)
    for batch, share in tree.batches(seed):
        optimizer.param_groups[0]["lr"] = rate * share
        optimizer.zero_grad()
        points = table[torch.tensor(batch)]
        (-torch.log_softmax(-space.dist(points[:, :1], points[:, 1:]), 1)[:, 0]).mean().backward()
        optimizer.step()
    values = table.detach().double().numpy()
    return tree.mean_average_precision(tree.distances(cls, values)) if np.isfinite(values).all() else 0


@pytest.mark.parametrize("cls", [Lorentz, PoincareBall])
def test_distances(cls):
    ours, curvature = cls((7, 4), curvature=2), torch.tensor(2, dtype=torch.float64)
    theirs = geoopt.Lorentz(k=1 / curvature) if cls is Lorentz else geoopt.PoincareBall(c=curvature)
    x, y = (ours.project(values) for values in np.random.uniform(-0.3, 0.3, (2, 7, 4)))
    assert_close(ours.dist(x, y), theirs.dist(torch.tensor(x), torch.tensor(y)).detach().numpy(), 1e-9)


@pytest.mark.parametrize(("cls", "their_rate"), [(Lorentz, 0.01), (PoincareBall, 0.3)])
def test_a_tree_embeds_no_worse_than_in_geoopt(cls, their_rate):
    """Their rate is the best of 0.01, 0.03, 0.1, 0.3, 1 and 3."""
    assert tree.embed(cls) >= their_precision(cls, their_rate) > 0.7
