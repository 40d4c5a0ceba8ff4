"""The activation of orthogonal recurrent networks."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from .. import _checks
from .._arrays import Tensor, as_kind, is_numpy_kind, legacy
from .._gluon.attaching import adopt_parameters
from .._gluon.tracing import describe, needs_shapes
from .._kernels import first_slice
from ._inputs import ChecksInputs, check_input, floating


class ModReLU(ChecksInputs):
    """``sign(x) * relu(abs(x) + bias)``, from ``(*, in_units)`` to the same shape.

    It changes the size of each entry, and keeps its sign. The bias starts at zero, where the layer is the
    identity. So, unlike tanh, it does not shrink the state that an orthogonal matrix carries through time.
    A recurrent cell takes it as its `activation`.

    This is the real form of the activation of Arjovsky, Shah and Bengio, "Unitary Evolution Recurrent
    Neural Networks" (2016).

    Parameters
    ----------
    in_units : int
        The length of the last axis. 0 is inferred at the first call, or from the cell's `hidden_size`.
    dtype : str or type
        float32 or float64.

    Attributes
    ----------
    bias : Parameter, shape (in_units,)
        Starts at zero.

    Examples
    --------
    >>> layer = ModReLU(3)
    >>> layer.initialize()
    >>> layer.bias.set_data(mx.nd.array([-1, -1, 1]))
    >>> layer(mx.nd.array([-3, 0.5, -2])).asnumpy()
    array([-2.,  0., -3.], dtype=float32)
    """

    _input_widths = {"in_units": 0}

    def __init__(self, in_units: int = 0, *, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        shape = (_checks.size("in_units", in_units, minimum=0),)
        dtype = _checks.float_dtype("dtype", dtype)
        self.bias = self.params.get("bias", shape=shape, dtype=dtype, init="zeros", allow_deferred_init=True)
        adopt_parameters(self)

    @property
    def in_units(self) -> int:
        return max(self.bias.shape[0], 0)  # After npx.set_np(), an unknown size is -1.

    def _infer_widths(self, inputs: tuple[Tensor, ...]) -> None:
        shape = describe(inputs[0], now=True).shape
        if not shape:
            raise ValueError(f"{self.name} cannot infer in_units from an input of shape {shape}: give it")
        self.bias.shape = shape[-1:]

    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor, bias: Tensor) -> Tensor:
        check_input(self, x, self.bias.dtype)
        values = floating(x, self.bias.dtype)
        magnitudes = F.relu(F.broadcast_add(F.abs(values), legacy(bias)))
        # If the input or the bias has width 1 and the other does not, the sum above broadcasts silently.
        # The signs then have width 1, so the product below fails, even in a cached graph.
        signs = F.sign(first_slice(values, -1) if self.in_units == 1 else values)
        return as_kind(F.elemwise_mul(F.BlockGrad(signs), magnitudes), is_numpy_kind(x))

    def __call__(self, *inputs: Tensor, name: str | None = None) -> Tensor:
        """Accept and ignore `name`, which Gluon's cells pass to their activation."""
        return super().__call__(*inputs)

    def reset(self) -> None:
        """Do nothing. Gluon's cells call this on each of their children before a sequence."""

    def __repr__(self) -> str:
        return f"ModReLU({self.in_units or None})"
