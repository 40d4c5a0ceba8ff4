"""Writing ONNX nodes as formulas."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ._graph import Lengths, Value

# The start of the name of every node that `Builder.require` adds. ONNX Runtime's error quotes that name.
REFUSAL = "invalid input"

_BOOLEAN_RESULTS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN"}
_INTEGER_RESULTS = {"ArgMax", "ArgMin", "Shape", "Size"}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor in the ONNX graph. Arithmetic on it adds nodes to its builder."""

    builder: Builder
    name: str
    dtype: np.dtype

    def astype(self, dtype: Any) -> Tensor:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        result = self.builder.add("Cast", self, to=helper.np_dtype_to_tensor_dtype(dtype))
        return dataclasses.replace(result, dtype=dtype)

    def __add__(self, other: Any) -> Tensor:
        return self.builder.add("Add", self, other)

    def __radd__(self, other: Any) -> Tensor:
        return self.builder.add("Add", other, self)

    def __sub__(self, other: Any) -> Tensor:
        return self.builder.add("Sub", self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return self.builder.add("Sub", other, self)

    def __mul__(self, other: Any) -> Tensor:
        return self.builder.add("Mul", self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return self.builder.add("Mul", other, self)

    def __truediv__(self, other: Any) -> Tensor:
        return self.builder.add("Div", self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return self.builder.add("Div", other, self)

    def __neg__(self) -> Tensor:
        return self.builder.add("Neg", self)

    def __lt__(self, other: Any) -> Tensor:
        return self.builder.add("Less", self, other)

    def __le__(self, other: Any) -> Tensor:
        return self.builder.add("LessOrEqual", self, other)

    def __gt__(self, other: Any) -> Tensor:
        return self.builder.add("Greater", self, other)

    def __ge__(self, other: Any) -> Tensor:
        return self.builder.add("GreaterOrEqual", self, other)

    def __and__(self, other: Tensor) -> Tensor:
        return self.builder.add("And", self, other)

    def __invert__(self) -> Tensor:
        return self.builder.add("Not", self)

    def equals(self, other: Any) -> Tensor:
        return self.builder.add("Equal", self, other)


class Builder:
    """Collects the nodes and the constants of an ONNX graph.

    Attributes
    ----------
    nodes : list of onnx.NodeProto
    constants : dict
        NumPy arrays by name.
    tensors : dict
        For the name of each MXNet value that has been converted, its tensor.
    """

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.tensors: dict[str, Tensor] = {}
        self._axes_by_lengths: dict[Lengths, tuple[Tensor, int]] = {}

    def define(self, value: Value, tensor: Tensor) -> None:
        """Record that `tensor` holds MXNet's `value`."""
        self.tensors[value.name] = tensor
        for axis, lengths in enumerate(value.axes):
            self._axes_by_lengths.setdefault(lengths, (tensor, axis))

    def constant(self, values: Any, dtype: Any = np.int64, name: str = "") -> Tensor:
        name = name or f"constant:{len(self.constants)}"
        self.constants[name] = np.asarray(values, dtype)
        return Tensor(self, name, np.dtype(dtype))

    def add(self, op: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Add a node that has one output.

        Besides tensors, an input may be a number, which takes the dtype of the first tensor; a list of
        integers, such as axes; or None, for an optional input that is left out.
        """
        return self.add_many(op, inputs, 1, **attributes)[0]

    def add_many(self, op: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[Tensor]:
        """Add a node that has `count` outputs."""
        dtype = next(x.dtype for x in inputs if isinstance(x, Tensor))
        names = ["" if x is None else self._as_tensor(x, dtype).name for x in inputs]
        outputs = [f"{op}:{len(self.nodes)}:{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        if op in _BOOLEAN_RESULTS:
            dtype = np.dtype(bool)
        elif op in _INTEGER_RESULTS:
            dtype = np.dtype(np.int64)
        return [Tensor(self, name, dtype) for name in outputs]

    def _as_tensor(self, x: Any, dtype_of_a_number: np.dtype) -> Tensor:
        if isinstance(x, Tensor):
            return x
        return self.constant(x, np.int64 if isinstance(x, (list, tuple)) else dtype_of_a_number)

    def where(self, condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
        """One of the two choices may be a number."""
        dtype = if_true.dtype if isinstance(if_true, Tensor) else if_false.dtype
        choices = [self._as_tensor(x, dtype) for x in (if_true, if_false)]
        if dtype.kind == "b":  # ONNX Runtime cannot choose between booleans.
            return self.where(condition, *(x.astype(np.int32) for x in choices)).astype(bool)
        return dataclasses.replace(self.add("Where", condition, *choices), dtype=dtype)

    def length(self, x: Tensor, axis: int) -> Tensor:
        """The length of an axis when the file runs, with shape (1,)."""
        return self.add("Gather", self.add("Shape", x), [axis])

    def matching_length(self, lengths: Lengths) -> Tensor:
        """The length of the first axis so far that had these `lengths` in the probes."""
        if lengths not in self._axes_by_lengths:
            raise NotImplementedError("its shape does not follow from the shapes that come before it")
        return self.length(*self._axes_by_lengths[lengths])

    def shape(self, lengths: Iterable[int | Tensor]) -> Tensor:
        """A shape from numbers, and from lengths that are known only when the file runs."""
        lengths = list(lengths)
        if not any(isinstance(length, Tensor) for length in lengths):
            return self.constant(lengths)
        parts = [length if isinstance(length, Tensor) else [length] for length in lengths]
        return self.add("Concat", *parts, axis=0)

    def reshape(self, x: Tensor, lengths: Iterable[int | Tensor]) -> Tensor:
        """As in ONNX, a length of 0 keeps that of `x`, and one of -1 is inferred."""
        return self.add("Reshape", x, self.shape(lengths))

    def unsqueeze(self, x: Tensor, axes: Iterable[int]) -> Tensor:
        axes = list(axes)
        return self.add("Unsqueeze", x, axes) if axes else x

    def swap_axes(self, x: Tensor, rank: int, first: int, second: int) -> Tensor:
        order = list(range(rank))
        order[first], order[second] = order[second], order[first]
        return self.add("Transpose", x, perm=order)

    def along_axis(self, vector: Tensor, axis: int, rank: int) -> Tensor:
        """`vector`, shaped to broadcast along `axis` of a tensor that has `rank` axes."""
        return self.unsqueeze(vector, range(1, rank - axis % rank))

    def positions(self, x: Tensor, axis: int) -> Tensor:
        """The vector 0, 1, ..., as long as an axis of `x`."""
        return self.add("Range", 0, self.reshape(self.length(x, axis), []), 1)

    def full_like(self, x: Tensor, number: float, dtype: Any) -> Tensor:
        return self.add("Expand", self.constant(number, dtype), self.add("Shape", x))

    def reduce(self, kind: str, x: Tensor, axes: Iterable[int], keepdims: bool = True) -> Tensor:
        """`kind` completes the name of an ONNX operator, as "Mean" does for ReduceMean."""
        axes = sorted(axes)
        if not axes:  # To ONNX, no axes would mean all of them.
            return x
        if kind == "Sum":
            return self.add("ReduceSum", x, axes, keepdims=int(keepdims))
        return self.add(f"Reduce{kind}", x, axes=axes, keepdims=int(keepdims))

    def require(self, x: Tensor, condition: Tensor, rule: str) -> Tensor:
        """`x`, unless an entry of `condition` is false: then the file raises an error that quotes `rule`.

        This serves where MXNet refuses an input and ONNX would answer. ONNX has no assertion, so we look up
        the shape of `x` in a table of one row, at the number of false entries.
        """
        failures = self.add("ReduceSum", (~condition).astype(np.int64), keepdims=0)
        table = self.unsqueeze(self.add("Shape", x), [0])
        shape = self.add("Gather", table, failures, name=f"{REFUSAL}: {rule} (node {len(self.nodes)})")
        return self.add("Reshape", x, shape)
