"""Gluon's recurrent layers and cells, with each gate's hidden-to-hidden block on a manifold."""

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
    """Zeros of `shape`, where 0 stands for the batch, with the dtype and context of `one_per_sample`."""
    F = operators(one_per_sample)
    zeros = F.zeros_like(one_per_sample).reshape(tuple(1 if size else -1 for size in shape))
    axes = tuple(axis for axis, size in enumerate(shape) if size)
    return F.broadcast_axis(zeros, axis=axes, size=tuple(shape[axis] for axis in axes))


def _initial_states(layer: Any, inputs: Tensor, time_axis: int | None) -> list[Tensor]:
    """Zero states made from the input: Gluon's own are float32, and have no batch size as np symbols."""
    F = operators(inputs)
    sample = F.slice_axis(legacy(inputs), axis=-1, begin=0, end=1)
    if time_axis is not None:
        sample = F.slice_axis(sample, axis=time_axis, begin=0, end=1)
    return [_zeros_for_batch(F.BlockGrad(sample), info["shape"]) for info in layer.state_info(0)]


class _Fused(StockTwin):
    _constrained_suffix = "h2h_weight"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        activation = self._stock_signature.bind_partial(*args).arguments.get("activation", "relu")
        if (activation := kwargs.get("activation", activation)) not in ("relu", "tanh"):
            raise ValueError(
                f"the activation of a fused layer is 'relu' or 'tanh', got {activation!r}. "
                "ManifoldRNNCell takes others, such as ModReLU()"
            )
        super().__init__(*args, **kwargs)

    def __call__(self, inputs: Tensor, states: Any = None, *args: Any, **kwargs: Any) -> Any:
        require_input(self, inputs, self._weights[0].dtype)
        if states is None and isinstance(inputs, Symbol):
            zeros = in_current_mode(_initial_states(self, inputs, blocks.time_axis(self)))
            return super().__call__(inputs, zeros, *args, **kwargs)[0]
        return super().__call__(inputs, states, *args, **kwargs)


class _Cell(StockTwin):
    """Gluon's cells know only legacy arrays and float32, so their boundary is converted here."""

    _constrained_suffix = "h2h_weight"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        width = self.h2h_weight.shape[1]
        # Told now, because the body of a foreach has no shapes to infer it from.
        for activation in (block for _, block in blocks.walk(self) if isinstance(block, ModReLU)):
            if activation.in_units not in (0, width):
                raise ValueError(f"hidden_size={width} needs ModReLU({width}) or ModReLU(), got {activation}")
            activation.bias.shape = (width,)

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
        is_list = isinstance(inputs, (list, tuple))
        if length < 1:
            raise ValueError(f"{self.name} cannot unroll an empty sequence, got length={length}")
        first = inputs[0] if is_list else inputs
        require_input(self, first, self.h2h_weight.dtype)
        if states is None:
            states = _initial_states(self, first, None if is_list else layout.find("T"))
        if not isinstance(first, Symbol) and not self.i2h_weight.has_data:
            # Finish deferred initialization in the caller's array mode.
            step = first if is_list else first.slice_axis(layout.find("T"), 0, 1).squeeze(layout.find("T"))
            self(*in_current_mode([step, states]))
        # A hybridized cell's own graph would recompute A at every step.
        with blocks.running_eagerly(self), mx.util.np_array(False):
            result = super().unroll(length, inputs, states, layout, merge_outputs, valid_length)
        return in_current_mode(result)


class ManifoldRNN(_Fused, rnn.RNN):
    """An Elman network whose hidden-to-hidden weights lie on a manifold.

    It maps ``(T, N, input_size)`` to ``(T, N, directions * hidden_size)``. In every layer and direction,
    the square ``h2h_weight`` block is constrained.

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

    It maps ``(T, N, input_size)`` to ``(T, N, directions * hidden_size)``. In every layer and direction,
    each of the 4 gates' square ``h2h_weight`` block is constrained.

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

    It maps ``(T, N, input_size)`` to ``(T, N, directions * hidden_size)``. In every layer and direction,
    each of the 3 gates' square ``h2h_weight`` block is constrained.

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

    It maps ``(N, input_size)`` and the states to ``(N, hidden_size)`` and the new states. `unroll`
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
    """One step of an LSTM, with each gate's square block of `h2h_weight` on a manifold.

    It maps ``(N, input_size)`` and the states to ``(N, hidden_size)`` and the new states. `unroll`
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
    """One step of a GRU, with each gate's square block of `h2h_weight` on a manifold.

    It maps ``(N, input_size)`` and the states to ``(N, hidden_size)`` and the new states. `unroll`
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
