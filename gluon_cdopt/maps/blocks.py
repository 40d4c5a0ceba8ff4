"""The ready-made maps."""

from __future__ import annotations

import math
from numbers import Real
from types import ModuleType
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from .. import _checks, transfers
from .._arrays import Tensor, as_kind, from_numpy, in_current_mode, is_numpy_kind, legacy
from .._gluon.copying import Layer
from .._gluon.parameter import ManifoldParameter, raw_array
from ..constraint import ManifoldClass
from ..manifolds import Euclidean, SpecialOrthogonal
from ..network import constrain


class _Map(Layer):
    def _add(self, name: str, shape: tuple[int, ...], init: Any) -> Parameter:
        param = self.params.get(name, shape=shape, init=init, allow_deferred_init=True)
        return ManifoldParameter.adopt(param)

    def hybrid_forward(self, F: ModuleType, weight: Tensor, **params: Tensor) -> Tensor:
        own = {name: legacy(value) for name, value in params.items()}
        return as_kind(self._map(F, legacy(weight), **own), is_numpy_kind(weight))


class _UnitColumns(mx.init.Initializer):
    """Random columns with a norm near one, so that a rate moves the weight as far at any width."""

    def _init_weight(self, name: str, values: NDArray) -> None:
        values = legacy(values)
        mx.nd.random.normal(scale=len(values) ** -0.5, shape=values.shape, dtype=values.dtype, out=values)


class _Identities(mx.init.Initializer):
    def _init_weight(self, name: str, values: NDArray) -> None:
        legacy(values)[:] = np.broadcast_to(np.eye(values.shape[-1]), values.shape)


class LowRank(_Map):
    """``W + alpha / rank * U V'``, which starts as `W` (Hu et al., 2021).

    `u` has shape ``(outputs, rank)`` and `v` ``(inputs, rank)``.

    Parameters
    ----------
    rank : int
    alpha : float, optional
        By default, `rank`.
    manifold_class : type
        With another than `Euclidean`, the update is ``U S V'``: `u` and `v` lie on that manifold, and `s`,
        of shape ``(rank, rank)``, is free. `Stiefel` gives them orthonormal columns.

    Examples
    --------
    >>> from gluon_cdopt import parametrize
    >>> layer = mx.gluon.nn.Dense(6, in_units=8)
    >>> layer.initialize()
    >>> [param.shape for param in parametrize(layer, "weight", LowRank(2)).values()]
    [(6, 2), (8, 2)]
    """

    def __init__(
        self, rank: int, alpha: float | None = None, manifold_class: ManifoldClass = Euclidean, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.rank = _checks.size("rank", rank)
        self.alpha = self.rank if alpha is None else _checks.number("alpha", alpha)
        is_free = manifold_class is Euclidean
        self.u = self._add("u", (0, self.rank), "zeros" if is_free else _UnitColumns())
        self.v = self._add("v", (0, self.rank), _UnitColumns())
        if not is_free:
            self.s = self._add("s", (self.rank, self.rank), "zeros")
            constrain(self, ["u", "v"], manifold_class, weight_var_transfer=transfers.identity)

    def infer_shape(self, weight: NDArray) -> None:
        self.u.shape, self.v.shape = ((size, self.rank) for size in weight.shape)

    def _map(self, F: ModuleType, weight: Tensor, u: Tensor, v: Tensor, s: Tensor | None = None) -> Tensor:
        left = (u if s is None else F.dot(u, s)) * (self.alpha / self.rank)
        return F.elemwise_add(weight, F.dot(left, v, transpose_b=True))

    def __repr__(self) -> str:
        return f"LowRank({self.rank})"


class Rotation(_Map):
    """``W R``, with `R` block-diagonal and orthogonal, which starts as `W` (Qiu et al., 2023).

    It keeps ``W W'``: the lengths of the rows, and the angles between them. `blocks` has shape
    ``(inputs / block_size, block_size, block_size)``.

    Parameters
    ----------
    block_size : int
        It must divide the number of inputs, which for a convolution is channels times kernel entries.

    Examples
    --------
    >>> from gluon_cdopt import parametrize
    >>> layer = mx.gluon.nn.Dense(6, in_units=8)
    >>> layer.initialize()
    >>> [param.shape for param in parametrize(layer, "weight", Rotation(4)).values()]
    [(2, 4, 4)]
    """

    def __init__(self, block_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.block_size = size = _checks.size("block_size", block_size)
        self.blocks = self._add("blocks", (0, size, size), _Identities())
        constrain(self, "blocks", SpecialOrthogonal, weight_var_transfer=transfers.identity)

    def infer_shape(self, weight: NDArray) -> None:
        count, rest = divmod(weight.shape[1], self.block_size)
        if rest:
            raise ValueError(f"block_size={self.block_size} does not divide the width, {weight.shape[1]}")
        self.blocks.shape = (count, self.block_size, self.block_size)

    def _map(self, F: ModuleType, weight: Tensor, blocks: Tensor) -> Tensor:
        count, size, _ = self.blocks.shape
        slabs = weight.reshape((-1, count, size)).transpose((1, 0, 2))
        return F.batch_dot(slabs, blocks).transpose((1, 0, 2)).reshape((-1, count * size))

    def __repr__(self) -> str:
        return f"Rotation({self.block_size})"


class WeightNorm(_Map):
    """Each row's direction times a learned length, which starts as its own (Salimans and Kingma, 2016).

    `length` has shape ``(outputs,)``. A row of zeros has no direction, and is refused.

    Examples
    --------
    >>> weight_norm = WeightNorm()
    >>> weight_norm.initialize()
    >>> weight_norm(mx.nd.array([[3, 4]])).asnumpy().round(5), weight_norm.length.data().asnumpy()
    (array([[3., 4.]], dtype=float32), array([5.], dtype=float32))
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.length = self._add("length", (0,), "ones")

    def infer_shape(self, weight: NDArray) -> None:
        lengths = np.linalg.norm(weight.asnumpy().astype(np.float64), axis=1)
        if not lengths.all():
            raise ValueError(f"row {lengths.argmin()} is zero, and has no direction")
        if raw_array(self.length) is None:
            self.length.set_data(in_current_mode(from_numpy(lengths, weight.dtype)))

    def _map(self, F: ModuleType, weight: Tensor, length: Tensor) -> Tensor:
        norms = weight.square().sum(axis=1, keepdims=True).sqrt()
        return F.broadcast_mul(weight, length.reshape((-1, 1)) / norms)

    def __repr__(self) -> str:
        return "WeightNorm()"


class Scale(_Map):
    """Each row times a learned number. On unit rows it makes a cosine classifier.

    `scale` has shape ``(outputs,)``.

    Parameters
    ----------
    init : float
        Where the numbers start.

    Examples
    --------
    >>> scale = Scale(10)
    >>> scale.initialize()
    >>> scale(mx.nd.array([[1, 2]])).asnumpy()
    array([[10., 20.]], dtype=float32)
    """

    def __init__(self, init: float = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(init, bool) or not isinstance(init, Real) or not math.isfinite(init):
            raise ValueError(f"init must be a finite number, got {init!r}")
        self.scale: Parameter = self._add("scale", (0,), mx.init.Constant(float(init)))

    def infer_shape(self, weight: NDArray) -> None:
        self.scale.shape = weight.shape[:1]

    def _map(self, F: ModuleType, weight: Tensor, scale: Tensor) -> Tensor:
        return F.broadcast_mul(weight, scale.reshape((-1, 1)))

    def __repr__(self) -> str:
        return "Scale()"
