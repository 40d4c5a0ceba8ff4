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
from .._arrays import Tensor, as_kind, from_numpy, in_current_mode, is_numpy_kind, legacy, operators
from .._gluon.copying import Layer
from .._gluon.parameter import ManifoldParameter, raw_array
from ..constraint import ManifoldClass
from ..manifolds import Euclidean, SpecialOrthogonal
from ..network import constrain

# A shorter row has no direction that float32 can differentiate.
SHORTEST_ROW = 1e-12


class ReadyMadeMap(Layer):
    """A map that can be built again from its `settings`, and that knows the shapes of its parameters."""

    def settings(self) -> dict[str, Any]:
        """The arguments that it was built with."""
        raise NotImplementedError

    def set_shapes(self, outputs: int, inputs: int) -> None:
        """Give its parameters the shapes for a matrix of this size."""
        raise NotImplementedError

    def _map(self, F: ModuleType, weight: Tensor, *args: Any, **params: Any) -> Tensor:
        """The mapped matrix, from legacy tensors."""
        raise NotImplementedError

    def _add(self, name: str, shape: tuple[int, ...], init: Any) -> ManifoldParameter:
        param = self.params.get(name, shape=shape, init=init, allow_deferred_init=True)
        return ManifoldParameter.adopt(param)

    def infer_shape(self, weight: NDArray) -> None:
        self.set_shapes(*weight.shape)

    def hybrid_forward(self, F: ModuleType, weight: Tensor, **params: Tensor) -> Tensor:
        own = {name: legacy(value) for name, value in params.items()}
        return as_kind(self._map(F, legacy(weight), **own), is_numpy_kind(weight))


class _UnitColumns(mx.init.Initializer):
    """Random columns with a norm near one, so that a learning rate moves the weight as far at any width."""

    def _init_weight(self, name: str, values: NDArray) -> None:
        values = legacy(values)
        mx.nd.random.normal(scale=len(values) ** -0.5, shape=values.shape, dtype=values.dtype, out=values)


class _Identities(mx.init.Initializer):
    def _init_weight(self, name: str, values: NDArray) -> None:
        legacy(values)[:] = np.broadcast_to(np.eye(values.shape[-1]), values.shape)


class LowRank(ReadyMadeMap):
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

    def settings(self) -> dict[str, Any]:
        has_core = "s" in self._reg_params
        manifold_class = self.u.declared.manifold_class if has_core else Euclidean
        return {"rank": self.rank, "alpha": float(self.alpha), "manifold_class": manifold_class}

    def set_shapes(self, outputs: int, inputs: int) -> None:
        self.u.shape = (outputs, self.rank)
        self.v.shape = (inputs, self.rank)

    def left_factor(self, u: Tensor, s: Tensor | None = None) -> Tensor:
        """The matrix that multiplies ``V'`` in the update."""
        left = u if s is None else operators(u).dot(u, s)
        return left if self.alpha == self.rank else left * (self.alpha / self.rank)

    def _map(self, F: ModuleType, weight: Tensor, u: Tensor, v: Tensor, s: Tensor | None = None) -> Tensor:
        update = F.dot(self.left_factor(u, s), v, transpose_b=True)
        # With elemwise_add, the update's gradient is wrong beside a weight that is frozen or accumulates.
        return F.add_n(weight, update)

    def __repr__(self) -> str:
        arguments = [str(self.rank)]
        if self.alpha != self.rank:
            arguments.append(f"alpha={self.alpha:g}")
        if self.u.is_constrained:
            arguments.append(f"manifold_class={self.u.declared.name}")
        return f"LowRank({', '.join(arguments)})"


class Rotation(ReadyMadeMap):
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
        self.block_size = _checks.size("block_size", block_size)
        self.blocks = self._add("blocks", (0, self.block_size, self.block_size), _Identities())
        constrain(self, "blocks", SpecialOrthogonal, weight_var_transfer=transfers.identity)

    def settings(self) -> dict[str, Any]:
        return {"block_size": self.block_size}

    def set_shapes(self, outputs: int, inputs: int) -> None:
        count, rest = divmod(inputs, self.block_size)
        if rest:
            raise ValueError(f"block_size={self.block_size} does not divide the width, {inputs}")
        self.blocks.shape = (count, self.block_size, self.block_size)

    def rotate(self, rows: Tensor, blocks: Tensor, inverse: bool = False) -> Tensor:
        """``rows @ R``, or ``rows @ R.T`` if `inverse`, for a matrix of `rows`."""
        count, size, _ = self.blocks.shape
        slabs = rows.reshape((-1, count, size)).transpose((1, 0, 2))
        rotated = operators(rows).batch_dot(slabs, blocks, transpose_b=inverse)
        return rotated.transpose((1, 0, 2)).reshape((-1, count * size))

    def _map(self, F: ModuleType, weight: Tensor, blocks: Tensor) -> Tensor:
        return self.rotate(weight, blocks)

    def __repr__(self) -> str:
        return f"Rotation({self.block_size})"


class WeightNorm(ReadyMadeMap):
    """Each row's direction times a learned length, which starts as its own (Salimans and Kingma, 2016).

    `length` has shape ``(outputs,)``. Until training begins, it follows a weight that is loaded or assigned.
    A weight with a row of zeros is refused, since that row has no direction. One that becomes zero later
    reads as zero, and can grow again.

    Examples
    --------
    >>> weight_norm = WeightNorm()
    >>> weight_norm.initialize()
    >>> weight_norm(mx.nd.array([[3, 4]])).asnumpy().round(5), weight_norm.length.data().asnumpy()
    (array([[3., 4.]], dtype=float32), array([5.], dtype=float32))
    """

    # What `start_from` last gave to `length`.
    _start: np.ndarray | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.length = self._add("length", (0,), "ones")

    def settings(self) -> dict[str, Any]:
        return {}

    def set_shapes(self, outputs: int, inputs: int) -> None:
        self.length.shape = (outputs,)

    def infer_shape(self, weight: NDArray) -> None:
        is_zero = ~weight.asnumpy().any(axis=1)
        if is_zero.any():
            raise ValueError(f"row {is_zero.argmax()} is zero, and has no direction")
        if not self.length.has_data:
            self.start_from(weight)

    def start_from(self, weight: NDArray) -> None:
        """Take the lengths that the rows have, so that the map leaves `weight` as it is."""
        norms = np.linalg.norm(weight.asnumpy().astype(np.float64), axis=1)
        # With a length of zero too, a row of zeros would get no gradient.
        self._start = np.where(norms < SHORTEST_ROW, 1, norms).astype(weight.dtype)
        self.length.set_data(in_current_mode(from_numpy(self._start)))

    def is_at_start(self) -> bool:
        """Whether `length` has been neither trained nor loaded since `start_from`."""
        if self._start is None or not self.length.has_data:
            return False
        lengths = raw_array(self.length).asnumpy()
        return np.array_equal(lengths, self._start.astype(lengths.dtype), equal_nan=True)

    def _map(self, F: ModuleType, weight: Tensor, length: Tensor) -> Tensor:
        squares = weight.square().sum(axis=1, keepdims=True)
        # A row without a direction is divided by one, which keeps it and its gradient finite.
        norms = (squares + (squares < SHORTEST_ROW**2)).sqrt()
        return F.broadcast_mul(weight, length.reshape((-1, 1)) / norms)

    def __repr__(self) -> str:
        return "WeightNorm()"


class Scale(ReadyMadeMap):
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

    def settings(self) -> dict[str, Any]:
        return {"init": self.scale.init.value}

    def set_shapes(self, outputs: int, inputs: int) -> None:
        self.scale.shape = (outputs,)

    def _map(self, F: ModuleType, weight: Tensor, scale: Tensor) -> Tensor:
        return F.broadcast_mul(weight, scale.reshape((-1, 1)))

    def __repr__(self) -> str:
        init = self.scale.init.value
        return "Scale()" if init == 1 else f"Scale({init:g})"


READY_MADE = (LowRank, Rotation, Scale, WeightNorm)
