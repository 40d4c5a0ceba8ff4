"""The Fourier transform as a layer.

MXNet has no complex numbers, and no FFT on a CPU. So a complex array is a pair of real ones here, and the
transform is made of matrix products.
"""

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

# Up to this length, one product with the whole Fourier matrix is fastest, and that matrix is small.
MAX_DIRECT_LENGTH = 1024

Complex = tuple[Tensor, Tensor]  # The real and the imaginary part.


def _roots_of_unity(rows: int, columns: int, order: int) -> np.ndarray:
    """``exp(-2 pi i j k / order)`` in row `j` and column `k`."""
    exponents = np.outer(np.arange(rows), np.arange(columns)) % order  # Small angles are more accurate.
    return np.exp(-2j * np.pi / order * exponents)


def _on_both_parts(function: Callable[[Tensor], Tensor], z: Complex) -> Complex:
    real, imaginary = z
    return function(real), function(imaginary)


class _Factor:
    """A fixed complex array to multiply by."""

    def __init__(self, values: np.ndarray) -> None:
        self.real = Constant(values.real, "fourier")
        self.imaginary = Constant(values.imag, "fourier")

    def times(self, z: Complex, product: Callable[[Tensor, Tensor], Tensor] | None = None) -> Complex:
        """`z` times this array. `product` multiplies two real arrays: by default, entry by entry."""
        a, b = z
        c = self.real.like(a)
        d = self.imaginary.like(a)
        if product is None:
            product = operators(a).broadcast_mul
        return product(a, c) - product(b, d), product(a, d) + product(b, c)


class _CooleyTukey:
    """The Fourier transform of rows of length ``p * q``, by one step of Cooley and Tukey's algorithm.

    Each row is read as a `p` by `q` matrix. Its columns are transformed, the result is multiplied by the
    twiddle factors, and then its rows are transformed.
    """

    def __init__(self, p: int, q: int) -> None:
        self.p = p
        self.q = q
        self.twiddles = _Factor(_roots_of_unity(q, p, p * q)[None])
        self.matrices = {size: _Factor(_roots_of_unity(size, size, size)) for size in {p, q}}

    def __call__(self, z: Complex) -> Complex:
        p, q = self.p, self.q
        z = _on_both_parts(lambda x: x.reshape((-1, p, q)), z)
        z = self._transform_columns(z, length=p, count=q)
        z = self.twiddles.times(z)
        z = self._transform_columns(z, length=q, count=p)
        return _on_both_parts(lambda x: x.transpose((0, 2, 1)).reshape((-1, p * q)), z)

    def _transform_columns(self, z: Complex, length: int, count: int) -> Complex:
        """Transform the columns of ``(n, length, count)``, and give them as rows: ``(n, count, length)``."""
        z = _on_both_parts(lambda x: x.transpose((0, 2, 1)).reshape((-1, length)), z)
        z = self.matrices[length].times(z, lambda x, matrix: linear(x, matrix, length))
        return _on_both_parts(lambda x: x.reshape((-1, count, length)), z)


class _Bluestein:
    """Bluestein's algorithm, for a length `n` with no useful factors, such as a prime.

    Since ``2 j k = (j + k)^2 - j^2 - k^2``, the transform is a correlation with the *chirp*
    ``exp(-pi i j^2 / n)``, between two products with the chirp's conjugate. A correlation can be padded
    to any length, so it is computed by `_CooleyTukey` at a length that is a square.

    The result's rows have that length. Only their first ``n // 2`` entries are the transform's.
    """

    def __init__(self, n: int) -> None:
        side = math.isqrt(n + n // 2) + 1  # j + k stays below n + n // 2, so the correlation does not wrap.
        exponents = np.arange(side**2) ** 2 % (2 * n)
        chirp = np.exp(-1j * np.pi / n * exponents)[None]
        self.padding = side**2 - n
        self.transform = _CooleyTukey(side, side)
        self.unchirp = _Factor(chirp.conj())
        self.spectrum = _Factor(np.fft.ifft(chirp))

    def __call__(self, z: Complex) -> Complex:
        real, _ = z
        F = operators(real)
        zeros = F.zeros_like(real.slice_axis(axis=1, begin=0, end=self.padding))
        z = _on_both_parts(lambda x: F.concat(x, zeros, dim=1), z)
        z = self.unchirp.times(z)
        z = self.transform(self.spectrum.times(self.transform(z)))  # The correlation with the chirp.
        return self.unchirp.times(z)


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
    # The algorithm for a long signal. A short one has the whole matrix, `_basis`, instead.
    _in_stages: Callable[[Complex], Complex] | None = None

    def __init__(self, in_units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        n = _checks.size("in_units", in_units)
        if n < 2:
            raise ValueError(f"in_units must be at least 2 for there to be a coefficient, got {n}")
        self.in_units = n

        # Of all the ways to write n as p * q, take the one whose factors are closest.
        p = max(divisor for divisor in range(1, math.isqrt(n) + 1) if n % divisor == 0)
        q = n // p
        if n <= MAX_DIRECT_LENGTH:
            roots = _roots_of_unity(n // 2, n, n)
            interleaved = np.stack([roots.real, roots.imag], axis=1).reshape(-1, n)
            self._basis = Constant(interleaved, "fourier")
        elif q <= MAX_DIRECT_LENGTH:
            self._in_stages = _CooleyTukey(p, q)
        else:
            self._in_stages = _Bluestein(n)

    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        dtype = describe(x, now=True).dtype
        if dtype == np.float16:
            raise ValueError(f"{self.name} computes in float32 or float64, but its input is float16")
        signals = floating(x, "float64" if dtype == np.float64 else "float32")
        rows = safe_to_reshape(signals).reshape((-1, self.in_units))

        half = self.in_units // 2
        if self._in_stages is None:
            coefficients = linear(rows, self._basis.like(signals), 2 * half)
        else:
            z = self._in_stages((rows, operators(rows).zeros_like(rows)))
            z = _on_both_parts(lambda part: part.slice_axis(axis=1, begin=0, end=half).expand_dims(2), z)
            coefficients = operators(rows).concat(*z, dim=2)
        coefficients = coefficients.reshape((-1, half, 2))
        return as_kind(restore_leading_axes(coefficients, signals), is_numpy_kind(x))

    def __repr__(self) -> str:
        return f"HalfFourier({self.in_units} -> {self.in_units // 2} x 2)"
