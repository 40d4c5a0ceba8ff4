"""Layers that make covariance matrices, and transform them as symmetric positive definite matrices."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from ..authoring import Shape, Tensor, check_flag, check_number, check_size, describe, is_constrained
from ..manifolds import Stiefel, operators
from ..manifolds._eigenvalues import log_slope, matrix_function
from ..network import constrain
from ._base import GeometricLayer, WeightedLayer

# Added to a sum of lengths that may be zero, so that one may divide by it.
TINY = 2.0**-100
# Beyond this side, MXNet's float32 eigendecomposition asks LAPACK for too little workspace, and fails.
LARGEST_FLOAT32_SIDE = 2894


def _require_square(layer: GeometricLayer, shape: Shape) -> None:
    if len(shape) < 2 or shape[-2] != shape[-1]:
        raise ValueError(f"{layer.name} needs square matrices, (*, n, n), but its input has shape {shape}")


class CovariancePooling(GeometricLayer):
    """The covariance of the channels over all positions, from ``(B, C, *)`` to ``(B, C, C)``.

    It is the mean of the outer products, so it divides by the number of positions, and not by one less.
    With no more positions than channels the result is singular, which `ReEig` and `LogEig` allow for.

    Parameters
    ----------
    center : bool
        Whether each channel's mean is subtracted first. With False, the result is the matrix of second
        moments, which is known as bilinear pooling.
    **kwargs
        Those of `mxnet.gluon.HybridBlock`.

    Examples
    --------
    >>> signals = mx.nd.array([[[1, 3], [5, 1]]])
    >>> CovariancePooling()(signals).asnumpy().tolist()
    [[[1.0, -2.0], [-2.0, 4.0]]]
    """

    def __init__(self, center: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.center = check_flag("center", center)

    def _check_shape(self, shape: Shape) -> None:
        if len(shape) < 3:
            raise ValueError(
                f"{self.name} needs a batch, channels and at least one axis of positions, (B, C, *), "
                f"but its input has shape {shape}"
            )

    def _compute(self, F: ModuleType, x: Tensor) -> Tensor:
        # The first reshape names three axes, so that a cached graph also fails on an input with two.
        samples = x.reshape((0, 0, 0, -1)).reshape((0, 0, -1))
        if self.center:
            samples = F.broadcast_sub(samples, samples.mean(axis=2, keepdims=True))
        # The positions are counted in the graph, which then serves inputs of any size.
        ones = F.ones_like(F.BlockGrad(samples.slice_axis(axis=1, begin=0, end=1)))
        sums = F.batch_dot(samples, samples, transpose_b=True)
        return F.broadcast_div(sums, ones.sum(axis=2, keepdims=True))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(center={self.center})"


class BiMap(WeightedLayer):
    """``W X W'``, from ``(*, in_units, in_units)`` to ``(*, units, units)``.

    The rows of `W` are orthonormal, so a positive definite matrix stays positive definite: it becomes the
    covariance within a learned subspace. The layer is from Huang and Van Gool, "A Riemannian Network for
    SPD Matrix Learning" (2017).

    Parameters
    ----------
    units : int
        The side of the output, which is at most that of the input.
    in_units : int
        The side of the input. With 0, it is inferred at the first call.
    dtype : str or type
        float32 or float64.
    weight_initializer : str or Initializer, optional
        Its draw is projected onto the manifold.
    **kwargs
        Those of `mxnet.gluon.HybridBlock`.

    Attributes
    ----------
    weight : Parameter, shape (units, in_units)
        Constrained to `Stiefel`.

    Examples
    --------
    >>> layer = BiMap(2)
    >>> layer.initialize()
    >>> layer(3 * mx.nd.eye(5)).asnumpy().round(4) + 0
    array([[3., 0.],
           [0., 3.]], dtype=float32)
    """

    def __init__(
        self,
        units: int,
        in_units: int = 0,
        *,
        dtype: Any = None,
        weight_initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(check_size("units", units), in_units, dtype, weight_initializer, **kwargs)
        if self.in_units:
            self._require_no_growth(self.in_units)
        if not is_constrained(self.weight):  # A shared weight already is.
            constrain(self, "weight", Stiefel)

    def _require_no_growth(self, side: int) -> None:
        if side < self.units:
            raise ValueError(
                f"{self.name} cannot make matrices of side units={self.units} from ones of side {side}, "
                f"since they would be singular. Choose units of at most {side}"
            )

    def _check_shape(self, shape: Shape) -> None:
        _require_square(self, shape)
        self._require_no_growth(shape[-1])
        super()._check_shape(shape)

    def _compute(self, F: ModuleType, x: Tensor, weight: Tensor) -> Tensor:
        # A transposition must know the rank, so all the leading axes are merged into one.
        stack = x.reshape((-1, 0, 0), reverse=True)
        for _ in range(2):  # The first pass gives W X', and the second W X W'.
            stack = self._times_weight(F, stack, weight).transpose((0, 2, 1))
        # The leading axes of `x` come back. One more is lent to it, because it may have none.
        template = F.BlockGrad(x.slice_axis(axis=-1, begin=0, end=1)).expand_dims(0)
        leading_axes = {"lhs_begin": 0, "lhs_end": 1, "rhs_begin": 0, "rhs_end": -2}
        return F.reshape_like(stack, template, **leading_axes).squeeze(axis=0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_units or None} -> {self.units})"


class _FlooredEigenvalues(GeometricLayer):
    """A function of the eigenvalues that first raises them to a floor. By itself, it does only that."""

    def __init__(self, floor: float = 1e-4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.floor = check_number("floor", floor)

    def _check_shape(self, shape: Shape) -> None:
        _require_square(self, shape)

    def _function(self, eigenvalues: Tensor) -> Tensor:
        return operators(eigenvalues).maximum(eigenvalues, self.floor)

    def _slope(self, low: Tensor, high: Tensor) -> Tensor:
        """The share of the interval from `low` to `high` that lies above the floor."""
        F = operators(low)
        above, below = F.relu(high - self.floor), F.relu(self.floor - low)
        return above / (above + below + TINY)

    def _compute(self, F: ModuleType, x: Tensor) -> Tensor:
        shape, dtype = describe(x)
        if shape is not None and shape[-1] > LARGEST_FLOAT32_SIDE and dtype == "float32":
            raise ValueError(
                f"{self.name} got matrices of side {shape[-1]}, but in float32 MXNet can decompose only "
                f"sides up to {LARGEST_FLOAT32_SIDE}. Reduce them with a BiMap first, or use float64"
            )
        return matrix_function(x, self._function, self._slope)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(floor={self.floor:g})"


class ReEig(_FlooredEigenvalues):
    """Raises each eigenvalue to at least `floor`, from ``(*, n, n)`` to the same shape.

    It is the ReLU of networks on positive definite matrices (Huang and Van Gool, 2017). It reads the
    symmetric part of its input, and its gradient is exact at repeated eigenvalues too.

    Parameters
    ----------
    floor : float
        Positive.
    **kwargs
        Those of `mxnet.gluon.HybridBlock`.

    Examples
    --------
    >>> ReEig(floor=0.5)(mx.nd.array([[3, 0], [0, -1]])).asnumpy().tolist()
    [[3.0, 0.0], [0.0, 0.5]]
    """


class LogEig(_FlooredEigenvalues):
    """The matrix logarithm of what `ReEig` gives, from ``(*, n, n)`` to the same shape.

    The logarithms of positive definite matrices fill a flat space, so ordinary layers can follow. This layer
    applies the floor itself, in the same eigendecomposition: a `ReEig` just before it only costs time. It
    reads the symmetric part of its input, and its gradient is exact at repeated eigenvalues too.

    Parameters
    ----------
    floor : float
        Positive. Smaller eigenvalues are raised to it first.
    **kwargs
        Those of `mxnet.gluon.HybridBlock`.

    Examples
    --------
    >>> LogEig()(mx.nd.array([[np.e, 0], [0, 0]])).asnumpy().round(2)
    array([[ 1.  ,  0.  ],
           [ 0.  , -9.21]], dtype=float32)
    """

    def _function(self, eigenvalues: Tensor) -> Tensor:
        return super()._function(eigenvalues).log()

    def _slope(self, low: Tensor, high: Tensor) -> Tensor:
        # The chain rule holds for slopes as it does for derivatives.
        floored = super()._function
        return log_slope(floored(low), floored(high)) * super()._slope(low, high)
