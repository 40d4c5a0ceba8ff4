"""The two array modes, and constants in formulas.

Everything is computed with legacy operators, on `NDArray` and `Symbol` alike; `mx.np` values are
converted at the boundary.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, ClassVar, Union

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol
from mxnet.symbol.numpy import _Symbol as NumpySymbol

from . import _checks

Tensor = Union[NDArray, Symbol]
# While a block is traced: the function that makes a `Constant` an input of its graph.
constant_inputs: ContextVar[Callable[[Constant, Symbol], Symbol] | None] = ContextVar(
    "constant_inputs", default=None
)


def operators(X: Tensor) -> ModuleType:
    """The operator namespace for `X`, so that one `C` or `A` serves eager and hybridized blocks.

    Parameters
    ----------
    X : NDArray or Symbol

    Returns
    -------
    module
        `mxnet.symbol` for a symbol, otherwise `mxnet.ndarray`.

    Examples
    --------
    >>> X = mx.nd.ones((3, 2))
    >>> operators(X).dot(X, X, transpose_a=True).shape
    (2, 2)
    """
    return mx.sym if isinstance(X, Symbol) else mx.nd


def is_numpy_kind(x: Any) -> bool:
    return isinstance(x, (mx.np.ndarray, NumpySymbol))


def as_kind(value: Any, numpy_kind: bool) -> Any:
    """View a tensor, or each one in a nested list, as `mx.np` or as legacy. None passes through."""
    if isinstance(value, (list, tuple)):
        return type(value)(as_kind(item, numpy_kind) for item in value)
    if value is None:
        return None
    return value.as_np_ndarray() if numpy_kind else value.as_nd_ndarray()


def legacy(value: Any) -> Any:
    """A view of an array or symbol, or of each one in a list, for the operators of `mx.nd` and `mx.sym`.

    Examples
    --------
    >>> type(legacy(mx.nd.ones(2).as_np_ndarray())).__name__
    'NDArray'
    """
    return value if type(value) is NDArray else as_kind(value, False)


def in_current_mode(value: Any) -> Any:
    """The reverse of `legacy`: after ``npx.set_np()`` a view as `mx.np`, and otherwise a legacy one.

    Examples
    --------
    >>> mx.npx.set_np()
    >>> type(in_current_mode(mx.nd.ones(2))).__name__
    'ndarray'
    """
    return as_kind(value, mx.npx.is_np_array())


def from_numpy(values: np.ndarray, dtype: Any = None, ctx: mx.Context | None = None) -> NDArray:
    return mx.nd.array(values, dtype=values.dtype if dtype is None else dtype, ctx=ctx)


def as_float_array(name: str, value: Any) -> NDArray:
    """A legacy float array from an MXNet array, a NumPy array or a list; integers become float32."""
    if not isinstance(value, NDArray):
        is_double = getattr(value, "dtype", None) == np.float64
        return from_numpy(_checks.real_array(name, value), "float64" if is_double else "float32")
    if not np.issubdtype(value.dtype, np.floating):
        return legacy(value).astype("float32")
    _checks.float_dtype(f"the dtype of {name}", value.dtype)
    return legacy(value)


def any_array(method: Callable[[Any, Tensor], Tensor], shape_attribute: str) -> Callable[[Any, Any], Any]:
    """Let a method on legacy tensors take any kind of array, check its shape, and answer in kind."""

    @functools.wraps(method)
    def wrapper(self: Any, X: Any) -> Any:
        if isinstance(X, Symbol):
            return as_kind(method(self, legacy(X)), is_numpy_kind(X))
        array = as_float_array(f"the argument of {method.__name__}", X)
        expected = getattr(self, shape_attribute)
        if array.shape != expected:
            raise ValueError(f"{method.__name__} of {self!r} needs shape {expected}, got {array.shape}")
        result = method(self, array)
        if isinstance(X, NDArray):
            return as_kind(result, is_numpy_kind(X))
        if isinstance(X, np.ndarray):
            return result.asnumpy()
        return in_current_mode(result)

    return wrapper


def needs_gradient(x: Tensor) -> bool:
    return isinstance(x, Symbol) or mx.autograd.is_recording()


def stop_gradient(x: Tensor) -> Tensor:
    return mx.sym.BlockGrad(x) if isinstance(x, Symbol) else x.detach()


def as_floats(x: Tensor) -> Tensor:
    """`x` as a legacy tensor of floats, even in a graph that meets another dtype after it was traced."""
    # Dividing by 1 in mx.np turns integers into float32, and keeps any float type.
    return legacy(x.as_np_ndarray() / 1)


def gradient_only(x: Tensor) -> Tensor:
    """Zeros, with the gradient of `x`."""
    return operators(x).elemwise_sub(x, stop_gradient(x))


class Constant:
    """A fixed array for use in a manifold's `C` or `A`.

    It follows the dtype and context of whatever it meets. In a hybridized block it becomes an input
    of the graph that `export` writes out; it is in no checkpoint and no trainer.

    Parameters
    ----------
    value : list, NumPy array or MXNet array
        Finite real numbers, of any shape.
    name : str
        What error messages and graphs call it.

    Attributes
    ----------
    value : numpy.ndarray
        A read-only float64 copy.
    name : str
        Its variable's name in a symbol that is built outside a Gluon block.

    Examples
    --------
    >>> Constant([[1, 2], [3, 4]]).like(mx.nd.ones((1,), dtype="float64")).dtype
    <class 'numpy.float64'>
    """

    # Set by `_gluon/constants.py`, since a block must be able to feed the constant to its graph.
    _install_patches: ClassVar[Callable[[], None]]
    _live: ClassVar[weakref.WeakSet[Constant]] = weakref.WeakSet()

    def __init__(self, value: Any, name: str = "constant") -> None:
        self.value = _checks.real_array(name, value)
        if not np.isfinite(self.value).all():
            raise ValueError(f"{name} must be finite, but holds NaN or infinity")
        self.value.flags.writeable = False
        digest = hashlib.sha256(repr(self.value.shape).encode() + self.value.tobytes()).hexdigest()
        self.name = f"{name}_{digest[:12]}"
        self._copies: dict[tuple[str, mx.Context], NDArray] = {}
        self._live.add(self)
        Constant._install_patches()

    @classmethod
    def _named(cls, name: str) -> Constant | None:
        """The constant behind a symbol's variable. Its name is a digest of its values."""
        return next((constant for constant in cls._live if constant.name == name), None)

    def like(self, X: Tensor) -> Tensor:
        """The constant as a legacy array or symbol with the dtype and context of `X`."""
        if not isinstance(X, Symbol):
            return self._array(X.dtype, X.context)
        as_input = constant_inputs.get()
        if as_input is None:  # The symbol is being built outside any block.
            return mx.sym.var(self.name, shape=self.value.shape)
        return as_input(self, X)

    def _array(self, dtype: Any, ctx: mx.Context) -> NDArray:
        key = (np.dtype(dtype).name, ctx)
        if key not in self._copies:
            self._copies[key] = from_numpy(self.value, dtype, ctx)
        return self._copies[key]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copies": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._live.add(self)
        Constant._install_patches()
