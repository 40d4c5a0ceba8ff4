"""Gluon's dense and embedding layers."""

from __future__ import annotations

import functools
from types import ModuleType

from mxnet.gluon import nn
from mxnet.ndarray import NDArray

from .._gluon.blocks import flattens_input
from .._gluon.parameter import FoldsConstraint
from .._ops import Tensor, add_to_rows, as_kind, in_current_mode, is_numpy_kind, legacy, trained_linear
from ..manifolds import Oblique
from ._base import StockTwin
from ._folding import folded, manifold_of_rows
from ._inputs import count_rows, floating, restore_leading_axes


class ManifoldDense(FoldsConstraint, StockTwin, nn.Dense):
    """A dense layer whose weight lies on a manifold: ``activation(x @ A(weight).T + bias)``.

    It maps ``(N, in_units)`` to ``(N, units)``. `weight` has shape ``(units, in_units)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Dense`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldDense(4, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((2, 8))).shape
    (2, 4)
    """

    def hybrid_forward(self, F: ModuleType, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        inputs = floating(x, self.weight.dtype)
        if not (self.weight.is_constrained and self.weight.has_shape):
            return super().hybrid_forward(F, in_current_mode(inputs), self.weight.effective(weight), bias)
        units, width = self.weight.shape
        flatten, rows = flattens_input(self), count_rows(inputs, width)
        if isinstance(inputs, NDArray) and not flatten and inputs.shape[-1] != width:
            raise ValueError(f"{self.name} has in_units={width}, but its input has shape {inputs.shape}")
        samples = inputs if flatten else inputs.reshape((-1, width))
        product = functools.partial(trained_linear, samples, shape=(units, width), flatten=flatten)
        y = folded(self.weight, legacy(weight), product, rows)
        if bias is not None:
            y = add_to_rows(y, legacy(bias), (rows, units))
        y = as_kind(y if flatten else restore_leading_axes(y, inputs), is_numpy_kind(x))
        return y if self.act is None else self.act(y)


class ManifoldEmbedding(FoldsConstraint, StockTwin, nn.Embedding):
    """An embedding whose table lies on a manifold; `Oblique` gives every token norm one.

    It maps indices ``(*)`` to ``(*, output_dim)``. `weight` has shape ``(input_dim, output_dim)``.
    Under a constraint the gradient is dense, whatever `sparse_grad` says.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Embedding`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Oblique
    >>> layer = ManifoldEmbedding(10, 4, manifold_class=Oblique)
    >>> layer.initialize()
    >>> layer(mx.nd.array([3, 7])).norm(axis=1).asnumpy().round(5)
    array([1., 1.], dtype=float32)
    """

    def hybrid_forward(self, F: ModuleType, x: Tensor, weight: Tensor) -> Tensor:
        if type(manifold_of_rows(self.weight)) is not Oblique:
            return super().hybrid_forward(F, x, self.weight.effective(weight))
        # A acts on each row by itself, so only the rows that are looked up need it.
        rows = legacy(super().hybrid_forward(F, x, weight))
        factors = 2 / (1 + F.sum(F.square(rows), axis=-1, keepdims=True))
        return as_kind(F.broadcast_mul(rows, factors), is_numpy_kind(x))
