"""Gluon's dense and embedding layers."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from mxnet.gluon import nn
from mxnet.ndarray import NDArray

from .._arrays import Tensor, as_kind, in_current_mode, is_numpy_kind, legacy
from .._gluon import blocks
from .._gluon.parameter import Unmapped, folds
from .._gluon.stand_ins import folded, folds_in
from .._gluon.tracing import needs_shapes
from .._kernels import MAX_ENTRIES_FOR_STOCK_DENSE, add_to_rows, trained_linear
from ._base import FeedforwardTwin, StockTwin
from ._folding import effective, fold
from ._inputs import check_input, count_rows, restore_leading_axes


@folds_in(nn.Dense)
def _dense(
    stock: Any, layer: nn.Dense, F: ModuleType, x: Tensor, weight: Unmapped, bias: Any = None
) -> Tensor:
    inputs, (units, width), flatten = legacy(x), weight.param.shape, blocks.flattens_input(layer)
    check_input(layer, inputs, weight.param.dtype)
    if isinstance(inputs, NDArray) and (inputs.size // len(inputs) if flatten else inputs.shape[-1]) != width:
        raise ValueError(f"{layer.name} has in_units={width}, but its input has shape {inputs.shape}")
    rows = count_rows(inputs, width)
    mapping = fold(weight, rows, axis=0)
    if mapping is None and max(rows, width) * units <= MAX_ENTRIES_FOR_STOCK_DENSE:
        return stock(layer, F, x, in_current_mode(effective(weight)), bias)
    samples = inputs if flatten else inputs.reshape((-1, width))
    y = trained_linear(samples, weight.raw if mapping else effective(weight), (units, width), flatten)
    y = mapping(y) if mapping else y
    if bias is not None:
        y = add_to_rows(y, legacy(bias), (rows, units))
    y = as_kind(y if flatten else restore_leading_axes(y, inputs), is_numpy_kind(x))
    return y if layer.act is None else layer.act(y)


@folds_in(nn.Embedding)
def _embedding(stock: Any, layer: nn.Embedding, F: ModuleType, x: Tensor, weight: Unmapped) -> Tensor:
    check_input(layer, x)
    constraint = weight.param.constraint
    if not constraint.is_row_wise:
        return stock(layer, F, x, in_current_mode(effective(weight)))
    # Only the rows that are looked up need A.
    options = {**blocks.operator_options(layer), "sparse_grad": blocks.has_sparse_gradient(weight.param)}
    vectors = F.Embedding(legacy(x), weight.raw, name="fwd", **options)
    rows = vectors.reshape((-1, constraint.weight_shape[1]))
    mapped = constraint.for_rows(len(rows) if isinstance(rows, NDArray) else -1).A(rows)
    return as_kind(F.reshape_like(mapped, vectors), is_numpy_kind(x))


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

    @folds
    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor, weight: Any) -> Tensor:
        check_input(self, x)
        return folded(super().hybrid_forward.__func__, self, F, x, weight)
