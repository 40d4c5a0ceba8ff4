"""Fixed arrays inside formulas that run on arrays and on symbols."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any, ClassVar

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from . import _checks
from ._ops import Tensor, from_numpy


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

    # MXNet has no operator that holds data, so the Gluon side supplies the graph input.
    _graph_input: ClassVar[Callable[[Constant, Symbol], Symbol]]

    def __init__(self, value: Any, name: str = "constant") -> None:
        self.value = _checks.real_array(name, value)
        if not np.isfinite(self.value).all():
            raise ValueError(f"{name} must be finite, but holds NaN or infinity")
        self.value.flags.writeable = False
        digest = hashlib.sha256(repr(self.value.shape).encode() + self.value.tobytes()).hexdigest()
        self.name = f"{name}_{digest[:12]}"
        self._copies: dict[tuple[str, mx.Context], NDArray] = {}

    def like(self, X: Tensor) -> Tensor:
        """The constant as a legacy array or symbol with the dtype and context of `X`."""
        return self._graph_input(X) if isinstance(X, Symbol) else self._array(X.dtype, X.context)

    def _array(self, dtype: Any, ctx: mx.Context) -> NDArray:
        key = (np.dtype(dtype).name, ctx)
        if key not in self._copies:
            self._copies[key] = from_numpy(self.value, dtype, ctx)
        return self._copies[key]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copies": {}}
