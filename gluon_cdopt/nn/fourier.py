"""The Fourier transform as a layer."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from .. import _checks
from .._arrays import Constant, Tensor, as_kind, is_numpy_kind, operators
from .._gluon.tracing import describe, needs_shapes
from .._kernels import linear
from ._inputs import ChecksInputs, floating, restore_leading_axes
from ._mkldnn import safe_to_reshape

# Up to this length, one product with the whole Fourier matrix is the fastest form, and the matrix is small.
MAX_DIRECT = 1024

Complex = tuple[Tensor, Tensor]  # The real and the imaginary part.


def _roots(rows: int, columns: int, order: int) -> np.ndarray:
    """``exp(-2 pi i j k / order)`` in row `j` and column `k`."""
    return np.exp(-2j * np.pi / order * (np.outer(np.arange(rows), np.arange(columns)) % order))


class _Factor:
    """A fixed complex array."""

    def __init__(self, values: np.ndarray) -> None:
        self.real, self.imaginary = Constant(values.real, "fourier"), Constant(values.imag, "fourier")

    def times(self, z: Complex, product: Callable[[Tensor, Tensor], Tensor] | None = None) -> Complex:
        """The product with `z`: by default, entry by entry."""
        (a, b), product = z, product or operators(z[0]).broadcast_mul
        c, d = self.real.like(a), self.imaginary.like(a)
        return product(a, c) - product(b, d), product(a, d) + product(b, c)


class _CooleyTukey:
    """The transform of rows of length ``p * q``, by transforms of length `p` and then `q`."""

    def __init__(self, p: int, q: int) -> None:
        self.p, self.q, self.twiddles = p, q, _Factor(_roots(q, p, p * q)[None])
        self.matrices = {size: _Factor(_roots(size, size, size)) for size in {p, q}}

    def __call__(self, z: Complex) -> Complex:
        a, b = (part.reshape((-1, self.p, self.q)) for part in z)
        z = self._of_columns(self.twiddles.times(self._of_columns((a, b), self.p, self.q)), self.q, self.p)
        a, b = (part.transpose((0, 2, 1)).reshape((-1, self.p * self.q)) for part in z)
        return a, b

    def _of_columns(self, z: Complex, length: int, count: int) -> Complex:
        """From ``(rows, length, count)`` to ``(rows, count, length)``."""
        a, b = (part.transpose((0, 2, 1)).reshape((-1, length)) for part in z)
        a, b = self.matrices[length].times((a, b), lambda x, matrix: linear(x, matrix, length))
        return a.reshape((-1, count, length)), b.reshape((-1, count, length))


class _Bluestein:
    """For a length `n` with no useful factors: rows whose first ``n // 2`` entries are its transform's.

    Since ``2 j k = (j + k)^2 - j^2 - k^2``, the transform is a correlation, and can be padded to any length.
    """

    def __init__(self, n: int) -> None:
        side = math.isqrt(n + n // 2) + 1
        chirp = np.exp(-1j * np.pi / n * (np.arange(side**2) ** 2 % (2 * n)))[None]
        self.padding, self.transform = side**2 - n, _CooleyTukey(side, side)
        self.unchirp, self.spectrum = _Factor(chirp.conj()), _Factor(np.fft.ifft(chirp))

    def __call__(self, z: Complex) -> Complex:
        F = operators(z[0])
        zeros = F.zeros_like(z[0].slice_axis(axis=1, begin=0, end=self.padding))
        z = self.unchirp.times((F.concat(z[0], zeros, dim=1), F.concat(z[1], zeros, dim=1)))
        return self.unchirp.times(self.transform(self.spectrum.times(self.transform(z))))


class HalfFourier(ChecksInputs):
    """The leading half of the Fourier coefficients, from ``(*, n)`` to ``(*, n // 2, 2)``.

    The last axis holds the real and imaginary parts of ``numpy.fft.fft(x)[..., :n // 2]``. MXNet has
    no FFT on a CPU, so this is a product with an `n` by `n` matrix, or for a long signal a few
    products with small ones, whose memory grows only as `n`.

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
    _in_stages: Callable[[Complex], Complex] | None = None

    def __init__(self, in_units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.in_units = n = _checks.size("in_units", in_units)
        if n < 2:
            raise ValueError(f"in_units must be at least 2 for there to be a coefficient, got {n}")
        factor = max(p for p in range(1, math.isqrt(n) + 1) if n % p == 0)
        if n <= MAX_DIRECT:
            roots = _roots(n // 2, n, n)
            self._basis = Constant(np.stack([roots.real, roots.imag], axis=1).reshape(-1, n), "fourier")
        else:
            self._in_stages = (
                _CooleyTukey(factor, n // factor) if n // factor <= MAX_DIRECT else _Bluestein(n)
            )

    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        dtype = describe(x, now=True).dtype
        if dtype == np.float16:
            raise ValueError(f"{self.name} computes in float32 or float64, but its input is float16")
        signals, half = floating(x, "float64" if dtype == np.float64 else "float32"), self.in_units // 2
        rows, legacy_ops = safe_to_reshape(signals).reshape((-1, self.in_units)), operators(signals)
        if self._in_stages is None:
            rows = linear(rows, self._basis.like(signals), 2 * half)
        else:
            parts = self._in_stages((rows, legacy_ops.zeros_like(rows)))
            halves = (part.slice_axis(axis=1, begin=0, end=half).expand_dims(2) for part in parts)
            rows = legacy_ops.concat(*halves, dim=2)
        return as_kind(restore_leading_axes(rows.reshape((-1, half, 2)), signals), is_numpy_kind(x))

    def __repr__(self) -> str:
        return f"HalfFourier({self.in_units} -> {self.in_units // 2} x 2)"
