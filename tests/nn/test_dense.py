"""What is particular to the dense layer."""

import gluon_cdopt as gc
from gluon_cdopt import manifolds as m
from tests.manifolds.cases import POSITIVE
from tests.oracles import effective_rows
from tests.support import (
    assert_close,
    load_export,
    normal,
    nudge,
    numpy,
    ready,
    sequential,
    snapshot,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

# For a dense layer with six inputs: the manifold, the units and the manifold's arguments.
CATALOGUE = [
    *[(cls, 2, {}) for cls in (m.Grassmann, m.Hyperbolic, m.SymplecticStiefel, m.StiefelRange)],
    *[(cls, 6, {}) for cls in (m.SpecialOrthogonal, m.Symmetric, m.SkewSymmetric, m.SymplecticStiefel)],
    *[(cls, 3, {}) for cls in (m.SpectralBall, m.Simplex, m.Lorentz, m.PoincareBall)],
    *[(cls, 6, {}) for cls in (m.PositiveDefinite, m.DoublyStochastic, m.ComplexStiefel)],
    (m.FixedRank, 4, {"rank": 2}),
    (m.GeneralizedStiefel, 3, {"B": POSITIVE}),
    (m.StiefelRange, 8, {"e_vec": list(range(8))}),
]


@pytest.mark.parametrize(("cls", "units", "args"), CATALOGUE)
def test_every_manifold_defers_casts_moves_and_exports(cls, units, args, mode, tmp_path):
    layer = gc.ManifoldDense(units, use_bias=False, manifold_class=cls, manifold_args=args)
    net = ready(sequential(layer), hybrid=True)
    with mx.autograd.record():
        output = net(normal(4, 6))
    output.backward()
    assert list(net.collect_params().values()) == [layer.weight]
    assert layer.feasibility() <= 1e-5 * np.linalg.norm(numpy(layer.weight))
    nudge(layer.weight)
    for dtype, ctx, tolerance in ("float32", mx.cpu(0), 1e-5), ("float64", mx.cpu(1), 1e-12):
        if dtype == "float64":
            net.cast(dtype)
            net.collect_params().reset_ctx(ctx)
        x = normal(4, 6, dtype=dtype, ctx=ctx)
        expected = numpy(x) @ effective_rows(cls, numpy(layer.weight), **args).T
        assert_close(net(x), expected, tolerance)
        net.export(str(tmp_path / "net"))
        assert_close(load_export(tmp_path)(x.copyto(mx.cpu())), expected, tolerance)


@pytest.mark.parametrize("width", [6, 1024])
@pytest.mark.parametrize("flatten", [True, False])
def test_a_dense_layer_refuses_a_multiple_of_its_width(width, flatten, hybrid, processor):
    net = ready(sequential(gc.ManifoldDense(3, flatten=flatten, manifold_class=m.Stiefel)), hybrid)
    net(normal(4, width))
    for shape in (4, 2 * width), (4, 2, width if flatten else width // 2):
        with pytest.raises((ValueError, mx.MXNetError)):
            net(normal(*shape)).asnumpy()


def test_a_deferred_shape_with_no_feasible_point_is_refused_every_time(hybrid):
    net = ready(sequential(gc.ManifoldDense(3, manifold_class=m.SymplecticStiefel)), hybrid)
    for _ in range(2):
        with pytest.raises(ValueError, match="cannot constrain .*weight.*must be even"):
            net(normal(2, 6))


def test_layers_that_share_a_weight_share_its_constraint(mode, hybrid):
    first = gc.ManifoldDense(4, manifold_class=m.Sphere, penalty_param=2)
    net = ready(
        sequential(first, gc.ManifoldDense(4, params=first.params), nn.Dense(4, params=first.params)), hybrid
    )
    x = normal(2, 4)
    net(x)
    nudge(first.weight)
    W = effective_rows(m.Sphere, snapshot(first)["weight"])
    assert_close(net(x), numpy(x) @ W.T @ W.T @ W.T)
    assert_close(gc.get_quad_penalty(net), 2 * first.quad_penalty())
    with pytest.raises(ValueError, match="already on Sphere"):
        gc.ManifoldDense(4, params=first.params, manifold_class=m.Stiefel)
