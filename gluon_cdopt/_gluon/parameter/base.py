"""What a parameter carries, and questions that can be asked of any parameter, ours or stock."""

from __future__ import annotations

import warnings
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from ..._arrays import legacy
from ...constraint import Constraint
from ...errors import ManifoldWarning
from .. import deconvolution
from .upkeep import Upkeep


class Base(Parameter):
    """The constraint, the maps, and the facts about its layers that a weight needs."""

    # The blocks that the weight passes through after A, in order.
    maps: tuple[Any, ...] = ()
    # The biases of the layers that use this weight.
    biases: tuple[Parameter, ...] = ()
    # Whether it is the kernel of a convolution with several groups.
    is_grouped_kernel = False
    # Whether it is handed to the stock Deconvolution, which swaps its axes in place while it runs.
    is_swapped_while_in_use = False

    _constraint: Constraint
    # Gluon's own attributes.
    _data: Any
    _deferred_init: tuple[Any, ...]
    _grad: Any
    _grad_stype: str
    _var: Symbol | None

    def _start_caches(self) -> None:
        """Set all that a copy or a pickle leaves behind."""
        self.upkeep = Upkeep()
        self._gradient_aliases: dict[mx.Context, tuple[NDArray, NDArray]] = {}
        self._var_signature: Any = None
        self._warned: set[str] = set()

    @property
    def is_constrained(self) -> bool:
        return not self._constraint.is_free

    @property
    def is_plain(self) -> bool:
        """Whether its effective weight is its raw weight."""
        return self._constraint.is_free and not self.maps

    @property
    def is_kept_feasible(self) -> bool:
        """Whether it is constrained, with ``restore=True``."""
        return self._constraint.restore and not self._constraint.is_free

    @property
    def has_shape(self) -> bool:
        return has_shape(self)

    @property
    def has_data(self) -> bool:
        return self._data is not None

    @property
    def declared(self) -> Constraint:
        """The constraint as the user gave it, which can be read before the weight's shape is known."""
        return self._constraint

    @property
    def constraint(self) -> Constraint:
        """The constraint, fitted to the weight's shape."""
        if not self._constraint.weight_shape:
            if not self.has_shape:
                raise ValueError(
                    f"the shape of {self.name} is not known yet: run one batch through the network, "
                    "or give the layer its input size"
                )
            fit(self._constraint, self)
        return self._constraint

    def warn(self, cause: str, message: str) -> None:
        """Give a `ManifoldWarning`, once for each cause."""
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"{self.name} {message}", ManifoldWarning, stacklevel=3)

    def _wait_until_unswapped(self) -> None:
        if self.is_swapped_while_in_use:
            deconvolution.wait_until_readable()

    def _mean_of_copies(self) -> NDArray:
        """A new array on the CPU, with the mean over the contexts. Equal copies give their exact value."""
        self._wait_until_unswapped()
        with mx.autograd.pause():
            first, *others = (copy.copyto(mx.cpu()) for copy in legacy(self._data))
            if all(np.array_equal(first.asnumpy(), other.asnumpy()) for other in others):
                return first
            return mx.nd.add_n(first, *others) / len(self._data)


def fit(constraint: Constraint, param: Parameter) -> None:
    try:
        constraint.fit(tuple(map(int, param._shape)), param.dtype)
    except ValueError as error:
        note = constraint.layout_note(param._shape)
        raise ValueError(f"cannot constrain {param.name} of shape {param._shape}: {error}{note}") from error


def raw_array(param: Parameter) -> Any:
    """The raw weight on the first context, unchecked, as a legacy array; None if there is none yet."""
    return None if param._data is None else legacy(param._data[0])


def has_shape(param: Parameter) -> bool:
    return bool(param._shape) and min(param._shape) > 0


def is_constrained(param: Parameter) -> bool:
    """Whether a parameter has a constraint, as one that a layer shares with another may have already.

    Examples
    --------
    >>> is_constrained(mx.gluon.Parameter("weight"))
    False
    """
    return isinstance(param, Base) and param.is_constrained


def is_plain(param: Parameter) -> bool:
    return not isinstance(param, Base) or param.is_plain


def is_kept_feasible(param: Parameter) -> bool:
    return isinstance(param, Base) and param.is_kept_feasible


def require_data(param: Parameter) -> None:
    if param._data is None:
        remedy = "run one batch through the network" if param._deferred_init else "call initialize()"
        raise ValueError(f"{param.name} is not initialized yet: {remedy} first")


def forget_variable(param: Parameter) -> None:
    """Have the next trace make a new symbol for `param`."""
    param._var = None
    # Making a variable turns a constant initializer's array into a list, on which it fails the next time.
    if isinstance(param.init, mx.init.Constant) and isinstance(param.init._kwargs["value"], list):
        param.init._kwargs["value"] = np.array(param.init._kwargs["value"])
