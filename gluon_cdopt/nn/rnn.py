"""Gluon's recurrent layers and cells, with each gate's hidden-to-hidden matrix on a manifold."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import mxnet as mx
from mxnet.gluon import rnn
from mxnet.symbol import Symbol

from .._arrays import Tensor, in_current_mode, legacy, operators
from .._gluon import blocks
from ._base import StockTwin
from ._inputs import require_input
from .modrelu import ModReLU


def _zeros_for_batch(one_per_sample: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Zeros of `shape`, in which 0 stands for the batch size.

    The batch size, the dtype and the context are taken from `one_per_sample`, which has one entry for each
    sample. That works in a graph too, where none of them is known yet.
    """
    F = operators(one_per_sample)
    known_axes = tuple(axis for axis, size in enumerate(shape) if size)
    known_sizes = tuple(shape[axis] for axis in known_axes)
    batch_axis_alone = tuple(1 if size else -1 for size in shape)
    zeros = F.zeros_like(one_per_sample).reshape(batch_axis_alone)
    return F.broadcast_axis(zeros, axis=known_axes, size=known_sizes)


def _initial_states(layer: Any, inputs: Tensor, time_axis: int | None) -> list[Tensor]:
    """Zero states for a layer or a cell. `time_axis` is None if `inputs` is a single step.

    Gluon's own default states are always float32, and as `mx.np` symbols they lack a batch size.
    """
    F = operators(inputs)
    one_per_sample = F.slice_axis(legacy(inputs), axis=-1, begin=0, end=1)
    if time_axis is not None:
        one_per_sample = F.slice_axis(one_per_sample, axis=time_axis, begin=0, end=1)
    return [_zeros_for_batch(F.BlockGrad(one_per_sample), info["shape"]) for info in layer.state_info(0)]


class _Fused(StockTwin):
    """What the twins of `RNN`, `LSTM` and `GRU` share. Those layers run a whole sequence in one operator."""

    _constrained_suffix = "h2h_weight"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = {**self._stock_signature.bind_partial(*args).arguments, **kwargs}
        activation = arguments.get("activation", "relu")
        if activation not in ("relu", "tanh"):
            raise ValueError(
                f"the activation of a fused layer is 'relu' or 'tanh', got {activation!r}. "
                "ManifoldRNNCell takes others, such as ModReLU()"
            )
        super().__init__(*args, **kwargs)

    def __call__(self, inputs: Tensor, states: Any = None, *args: Any, **kwargs: Any) -> Any:
        require_input(self, inputs, self._weights[0].dtype)
        if states is None and isinstance(inputs, Symbol):
            zeros = in_current_mode(_initial_states(self, inputs, blocks.time_axis(self)))
            outputs, _ = super().__call__(inputs, zeros, *args, **kwargs)
            return outputs  # Gluon returns the new states only to a caller who gave states.
        return super().__call__(inputs, states, *args, **kwargs)


class _Cell(StockTwin):
    """What the twins of Gluon's cells share.

    The stock cells work only on `mx.nd` arrays, and make float32 states. So each method here converts its
    arguments, calls the stock one outside NumPy mode, and converts the result back.
    """

    _constrained_suffix = "h2h_weight"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A ModReLU cannot infer its width inside F.contrib.foreach, whose body has no shapes. So set it now.
        width = self.h2h_weight.shape[1]
        for _, block in blocks.walk(self):
            if not isinstance(block, ModReLU):
                continue
            if block.in_units not in (0, width):
                raise ValueError(f"hidden_size={width} needs ModReLU({width}) or ModReLU(), got {block}")
            block.bias.shape = (width,)

    def begin_state(self, batch_size: int = 0, func: Any = mx.nd.zeros, **kwargs: Any) -> list[Tensor]:
        kwargs.setdefault("dtype", self.h2h_weight.dtype)
        return in_current_mode(super().begin_state(batch_size, func, **kwargs))

    def hybrid_forward(self, F: ModuleType, inputs: Tensor, states: list[Tensor], **params: Tensor) -> Any:
        require_input(self, inputs, self.h2h_weight.dtype)
        params = {name: legacy(value) for name, value in params.items()}
        with mx.util.np_array(False):
            result = super().hybrid_forward(F, legacy(inputs), legacy(states), **params)
        return in_current_mode(result)

    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: Any = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: Tensor | None = None,
    ) -> Any:
        inputs, states, valid_length = legacy([inputs, begin_state, valid_length])
        if length < 1:
            raise ValueError(f"{self.name} cannot unroll an empty sequence, got length={length}")
        # The inputs are a list of steps, or one tensor with a time axis.
        is_list = isinstance(inputs, (list, tuple))
        example = inputs[0] if is_list else inputs
        time_axis = None if is_list else layout.find("T")
        require_input(self, example, self.h2h_weight.dtype)
        if states is None:
            states = _initial_states(self, example, time_axis)

        if not isinstance(example, Symbol) and not self.i2h_weight.has_data:
            # Run one step now, so that deferred parameters are created in the caller's array mode.
            first_step = example if is_list else example.slice_axis(time_axis, 0, 1).squeeze(time_axis)
            self(*in_current_mode([first_step, states]))

        # Run eagerly, since a hybridized cell's own graph would compute A again at every step.
        with blocks.running_eagerly(self), mx.util.np_array(False):
            result = super().unroll(length, inputs, states, layout, merge_outputs, valid_length)
        return in_current_mode(result)


class ManifoldRNN(_Fused, rnn.RNN):
    """An Elman network whose hidden-to-hidden weights lie on a manifold.

    It takes ``(T, N, input_size)`` to ``(T, N, directions * hidden_size)``. In every layer and direction,
    the square matrix ``h2h_weight`` is constrained.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.rnn.RNN`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldRNN(4, num_layers=2, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((5, 2, 3))).shape
    (5, 2, 4)
    """


class ManifoldLSTM(_Fused, rnn.LSTM):
    """An LSTM whose hidden-to-hidden weights lie on a manifold.

    It takes ``(T, N, input_size)`` to ``(T, N, directions * hidden_size)``. In every layer and direction,
    ``h2h_weight`` stacks the square matrices of 4 gates, and each is constrained by itself.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.rnn.LSTM`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldLSTM(4, num_layers=2, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((5, 2, 3))).shape
    (5, 2, 4)
    """


class ManifoldGRU(_Fused, rnn.GRU):
    """A GRU whose hidden-to-hidden weights lie on a manifold.

    It takes ``(T, N, input_size)`` to ``(T, N, directions * hidden_size)``. In every layer and direction,
    ``h2h_weight`` stacks the square matrices of 3 gates, and each is constrained by itself.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.rnn.GRU`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldGRU(4, num_layers=2, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((5, 2, 3))).shape
    (5, 2, 4)
    """


class ManifoldRNNCell(_Cell, rnn.RNNCell):
    """One step of an Elman network, with `h2h_weight` on a manifold.

    It takes ``(N, input_size)`` and the states to ``(N, hidden_size)`` and the new states. `unroll`
    computes `A` once for the sequence.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.rnn.RNNCell`. The `activation` may also be a `ModReLU`, with which an
        orthogonal cell remembers for much longer than with tanh or ReLU.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldRNNCell(4, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer.unroll(5, mx.nd.ones((2, 5, 3)), merge_outputs=True)[0].shape
    (2, 5, 4)
    """


class ManifoldLSTMCell(_Cell, rnn.LSTMCell):
    """One step of an LSTM, with each gate's square matrix in `h2h_weight` on a manifold.

    It takes ``(N, input_size)`` and the states to ``(N, hidden_size)`` and the new states. `unroll`
    computes `A` once for the sequence.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.rnn.LSTMCell`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldLSTMCell(4, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer.unroll(5, mx.nd.ones((2, 5, 3)), merge_outputs=True)[0].shape
    (2, 5, 4)
    """


class ManifoldGRUCell(_Cell, rnn.GRUCell):
    """One step of a GRU, with each gate's square matrix in `h2h_weight` on a manifold.

    It takes ``(N, input_size)`` and the states to ``(N, hidden_size)`` and the new states. `unroll`
    computes `A` once for the sequence.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.rnn.GRUCell`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldGRUCell(4, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer.unroll(5, mx.nd.ones((2, 5, 3)), merge_outputs=True)[0].shape
    (2, 5, 4)
    """
