"""Many small parameters as one array, where starting an operator for each costs more than its arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from .._kernels import MAX_STACK, SMALL_ARRAY
from ..constraint import Constraint


def _constraint(param: Parameter) -> Constraint | None:
    return param.constraint if getattr(param, "is_constrained", False) else None


def stackable(params: Iterable[Parameter]) -> list[list[Parameter]]:
    """`params` in groups: small ones that agree in shape, dtype and constraint, and each other by itself."""
    groups: list[list[Parameter]] = []
    open_groups: dict[Any, list[list[Parameter]]] = {}
    for param in params:
        shape, own = tuple(param._shape or ()), _constraint(param)
        size, is_dense = math.prod(shape), param._stype == param._grad_stype == "default"
        if not (shape and 0 < size <= SMALL_ARRAY and is_dense and (own is None or own.can_stack)):
            groups.append([param])
            continue
        dtype = np.dtype(param._data[0].dtype if param._data else param.dtype)
        candidates = open_groups.setdefault((shape, dtype, own and (own.name, own.layout)), [])
        for group in candidates:
            if (len(group) + 1) * size <= MAX_STACK and (own is None or own.matches(group[0].constraint)):
                group.append(param)
                break
        else:
            groups.append([param])
            candidates.append(groups[-1])
    return groups


class Bundle:
    """The arrays of a group from `stackable`: one parameter's own, or a stack along a new first axis."""

    def __init__(self, params: list[Parameter]) -> None:
        self.params, self.is_stack = params, len(params) > 1
        self.is_sparse = params[0]._grad_stype != "default"

    def _joined(self, arrays: list[NDArray]) -> NDArray:
        return mx.nd.stack(*arrays) if self.is_stack else arrays[0]

    def _weights(self) -> list[NDArray]:
        return [param._data[0].as_nd_ndarray() for param in self.params]

    def gradient(self, copy: int = 0) -> NDArray:
        return self._joined([param._grad[copy].as_nd_ndarray() for param in self.params])

    def weight(self) -> NDArray:
        """The first context's values. What is written to a stack counts only after `store`."""
        return self._joined(self._weights())

    def store(self, weight: NDArray) -> None:
        if self.is_stack:
            mx.nd.split(weight, len(self.params), axis=0, squeeze_axis=True, out=self._weights())
