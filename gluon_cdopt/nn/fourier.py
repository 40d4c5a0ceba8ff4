"""The Fourier transform as a layer."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from .. import _checks
from .._arrays import Constant, Tensor, as_kind, is_numpy_kind
from .._gluon.tracing import describe, needs_shapes
from .._kernels import linear
from ._inputs import ChecksInputs, floating, restore_leading_axes


class HalfFourier(ChecksInputs):
    """The leading half of the Fourier coefficients, from ``(*, n)`` to ``(*, n // 2, 2)``.

    The last axis holds the real and imaginary parts of ``numpy.fft.fft(x)[..., :n // 2]``. MXNet has
    no FFT on a CPU, so this is a product with an `n` by `n` matrix.

    Parameters
    ----------
    in_units : int
        The signal's length `n`, at least 2.

    Examples
    --------
    >>> HalfFourier(4)(mx.nd.array([0, 1, 0, -1])).asnumpy().round(6).tolist()[1]
    [0.0, -2.0]
    """

    _input_widths = {"in_units": 0}

    def __init__(self, in_units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.in_units = n = _checks.size("in_units", in_units)
        if n < 2:
            raise ValueError(f"in_units must be at least 2 for there to be a coefficient, got {n}")
        angles = -2 * np.pi / n * (np.outer(np.arange(n // 2), np.arange(n)) % n)
        self._basis = Constant(np.stack([np.cos(angles), np.sin(angles)], axis=1).reshape(-1, n), "fourier")

    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        dtype = describe(x, now=True).dtype
        if dtype == np.float16:
            raise ValueError(f"{self.name} computes in float32 or float64, but its input is float16")
        signals, half = floating(x, "float64" if dtype == np.float64 else "float32"), self.in_units // 2
        rows = linear(signals.reshape((-1, self.in_units)), self._basis.like(signals), 2 * half)
        return as_kind(restore_leading_axes(rows.reshape((-1, half, 2)), signals), is_numpy_kind(x))

    def __repr__(self) -> str:
        return f"HalfFourier({self.in_units} -> {self.in_units // 2} x 2)"
