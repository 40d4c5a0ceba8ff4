"""Gluon's dense and embedding layers."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from mxnet.gluon import nn
from mxnet.ndarray import NDArray

from .._arrays import Tensor, as_kind, is_numpy_kind, legacy
from .._gluon import blocks
from .._gluon.folding import LazyWeight, folded_product_of
from .._gluon.tracing import needs_shapes
from .._kernels import MAX_ENTRIES_FOR_STOCK_DENSE, add_to_rows, trained_linear
from ..maps import side_paths
from ._base import FeedforwardTwin, StockTwin
from ._folding import fold
from ._inputs import check_input, count_rows, floating, restore_leading_axes
from ._mkldnn import safe_to_reshape


class ManifoldDense(FeedforwardTwin, nn.Dense):
    """A dense layer whose weight lies on a manifold: ``activation(x @ A(weight).T + bias)``.

    It maps ``(N, in_units)`` to ``(N, units)``. `weight` has shape ``(units, in_units)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Dense`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldDense(4, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((2, 8))).shape
    (2, 4)
    """


class ManifoldEmbedding(StockTwin, nn.Embedding):
    """An embedding whose table lies on a manifold; `Oblique` gives every token norm one.

    It maps indices ``(*)`` to ``(*, output_dim)``. `weight` has shape ``(input_dim, output_dim)``.
    With a row-wise manifold, `sparse_grad` works as in Gluon; with any other the gradient is dense.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Embedding`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Oblique
    >>> layer = ManifoldEmbedding(10, 4, manifold_class=Oblique)
    >>> layer.initialize()
    >>> layer(mx.nd.array([3, 7])).norm(axis=1).asnumpy().round(5)
    array([1., 1.], dtype=float32)
    """

    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor, weight: Tensor) -> Tensor:
        check_input(self, x)
        return super().hybrid_forward(F, x, weight)


@folded_product_of(nn.Dense, ManifoldDense)
def _dense(layer: nn.Dense, F: ModuleType, x: Tensor, weight: LazyWeight, bias: Any = None) -> Tensor | None:
    units, width = weight.param.shape
    flatten = blocks.flattens_input(layer)
    check_input(layer, x, weight.param.dtype)
    inputs = floating(safe_to_reshape(legacy(x)), weight.param.dtype)
    if isinstance(inputs, NDArray):
        given_width = inputs.size // len(inputs) if flatten else inputs.shape[-1]
        if given_width != width:
            raise ValueError(f"{layer.name} has in_units={width}, but its input has shape {inputs.shape}")
    rows = count_rows(inputs, width)
    if weight.param.maps:
        y = side_paths.dense(inputs, weight, legacy(bias), rows, flatten)
    else:
        y = _constrained_dense(inputs, weight, legacy(bias), rows, flatten)
    if y is None:
        return None
    y = as_kind(y, is_numpy_kind(x))
    return y if layer.act is None else layer.act(y)


def _constrained_dense(
    inputs: Tensor, weight: LazyWeight, bias: Tensor | None, rows: int, flatten: bool
) -> Tensor | None:
    units, width = weight.param.shape
    factor = fold(weight, rows, axis=0)
    if factor is None and max(rows, width) * units <= MAX_ENTRIES_FOR_STOCK_DENSE:
        return None
    samples = inputs if flatten else inputs.reshape((-1, width))
    if factor is None:
        y = trained_linear(samples, weight.effective(), (units, width), flatten)
    else:
        y = factor(trained_linear(samples, weight.raw, (units, width), flatten))
    if bias is not None:
        y = add_to_rows(y, bias, (rows, units))
    return y if flatten else restore_leading_axes(y, inputs)


@folded_product_of(nn.Embedding, ManifoldEmbedding)
def _embedding(layer: nn.Embedding, F: ModuleType, x: Tensor, weight: LazyWeight) -> Tensor | None:
    """Where each row is constrained by itself, only the rows that are looked up need `A`."""
    check_input(layer, x)
    if weight.param.maps:
        y = side_paths.embedding(legacy(x), weight, count_rows(x, 1), blocks.operator_options(layer))
        return as_kind(y, is_numpy_kind(x))
    constraint = weight.param.constraint
    if not constraint.is_row_wise:
        return None
    options = {**blocks.operator_options(layer), "sparse_grad": blocks.has_sparse_gradient(weight.param)}
    vectors = F.Embedding(legacy(x), weight.raw, name="fwd", **options)
    rows = vectors.reshape((-1, constraint.weight_shape[1]))
    count = len(rows) if isinstance(rows, NDArray) else -1
    effective_rows = constraint.for_rows(count).A(rows)
    return as_kind(F.reshape_like(effective_rows, vectors), is_numpy_kind(x))
