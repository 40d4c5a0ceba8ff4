"""The frozen copy of a network that is exported: running it on NumPy arrays, and tracing it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, rnn
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .._arrays import from_numpy, in_current_mode
from .._checks import Shape
from ..network import freeze
from ._graph import Batch, numbered


class FrozenNetwork:
    """A frozen copy of `net`, with its inputs and outputs as flat collections of NumPy arrays.

    Attributes
    ----------
    block : Block
        The copy.
    dtype : numpy.dtype
        That of its weights.
    example : dict
        The arrays of `inputs`, under the names that they have in the file.
    """

    def __init__(self, net: Block, inputs: Sequence[Any]) -> None:
        self.block = freeze(net)
        self.block.apply(_leave_the_batch_size_open)
        params = list(self.block.collect_params().values())
        float_dtypes = [param.dtype for param in params if np.dtype(param.dtype).kind == "f"]
        self.dtype = np.dtype(float_dtypes[0] if float_dtypes else "float32")
        self._context = params[0].list_ctx()[0] if params else mx.cpu()
        self._nesting = inputs
        arrays = [_as_numpy(array, self.dtype) for value in inputs for array in _flattened(value)]
        self.example = dict(zip(numbered("data", len(arrays)), arrays))

    def run(self, batch: Batch) -> list[np.ndarray]:
        outputs = self._call(self._as_mxnet(batch))
        return [output.asnumpy() for output in _output_arrays(outputs)]

    def runs_at(self, shapes: dict[str, Shape]) -> bool:
        """Whether the network takes inputs of these shapes."""
        # Ones are safe as tokens, as lengths and as divisors.
        batch = {name: np.ones(shape, self.example[name].dtype) for name, shape in shapes.items()}
        try:
            self.run(batch)
        except (AssertionError, IndexError, ValueError, mx.MXNetError):
            return False
        return True

    def trace(self) -> tuple[Symbol, dict[str, np.ndarray]]:
        """The network as one symbol, and the values of that symbol's weights by name."""
        self.run(self.example)  # A wrong input gets the network's own error here.
        whole = _Hybrid(self._call)
        whole.params.update(self.block.collect_params())
        whole.hybridize()
        try:
            whole(*self._as_mxnet(self.example))
        except (AssertionError, AttributeError, NotImplementedError, TypeError, ValueError) as error:
            raise TypeError(f"only a network that can be hybridized can be exported: {error}") from error
        with tempfile.TemporaryDirectory() as folder:
            whole.export(f"{folder}/net")
            symbol = mx.sym.load(f"{folder}/net-symbol.json")
            saved = dict(mx.nd.load(f"{folder}/net-0000.params"))
        # Each key starts with "arg:" or "aux:".
        return symbol, {key.partition(":")[2]: array.asnumpy() for key, array in saved.items()}

    def _as_mxnet(self, batch: Batch) -> list[NDArray]:
        return in_current_mode([from_numpy(array, ctx=self._context) for array in batch.values()])

    def _call(self, inputs: Sequence[Any]) -> Any:
        return self.block(*_nested_like(self._nesting, iter(inputs)))


class _Hybrid(HybridBlock):
    """Makes one graph of any function that takes symbols, such as a `Sequential` of hybrid layers."""

    def __init__(self, function: Callable[[Sequence[Any]], Any]) -> None:
        super().__init__(prefix="")
        self._function = function

    def hybrid_forward(self, F: ModuleType, *inputs: Any) -> Any:
        return self._function(inputs)


def _leave_the_batch_size_open(block: Block) -> None:
    """Let a stock recurrent layer make its own initial states when it is traced after `npx.set_np()`.

    Gluon writes an unknown batch size as 0. To `mx.np` that means empty, and unknown is -1.
    """
    if not (isinstance(block, (rnn.RNN, rnn.LSTM, rnn.GRU)) and mx.npx.is_np_shape()):
        return
    stock_begin_state = block.begin_state

    def begin_state(batch_size: int = 0, *args: Any, **kwargs: Any) -> Any:
        return stock_begin_state(batch_size or -1, *args, **kwargs)

    block.begin_state = begin_state


def _as_numpy(value: Any, float_dtype: np.dtype) -> np.ndarray:
    """One input of the example. Lists and NumPy's floats take the network's dtype; the rest keep theirs."""
    array = value.asnumpy() if isinstance(value, NDArray) else np.asarray(value)
    if array.dtype.kind not in "biuf" or not array.size:
        raise TypeError(f"each input must be an array of numbers that is not empty, got {value!r}")
    if isinstance(value, NDArray):
        return array
    if isinstance(value, np.ndarray) and array.dtype.kind != "f":
        return array
    return array.astype(float_dtype)


def _is_nested(value: Any) -> bool:
    """Whether `value` is a list of arrays, such as an LSTM's states, and not one array written as a list."""
    if not isinstance(value, (list, tuple)):
        return False
    return any(isinstance(item, (NDArray, np.ndarray)) or _is_nested(item) for item in value)


def _flattened(value: Any) -> list[Any]:
    if not _is_nested(value):
        return [value]
    return [array for item in value for array in _flattened(item)]


def _output_arrays(outputs: Any) -> list[NDArray]:
    """The arrays among nested outputs. A list may be empty, as the states of a `DropoutCell` are."""
    if isinstance(outputs, (list, tuple)):
        return [array for item in outputs for array in _output_arrays(item)]
    return [outputs]


def _nested_like(template: Sequence[Any], arrays: Iterator[Any]) -> list[Any]:
    """Undo `_flattened`: put `arrays` into lists as those of `template` are."""
    return [_nested_like(item, arrays) if _is_nested(item) else next(arrays) for item in template]
