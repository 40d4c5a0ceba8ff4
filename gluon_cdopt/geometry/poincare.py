"""Layers on points of the Poincare ball."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from ..authoring import Tensor, check_number, check_size
from ..manifolds import PoincareBall
from ._base import GeometricLayer, WeightedLayer

# Under a square root, this keeps the gradient finite at zero.
TINY = 2.0**-100
# A layer's output stops this share of the radius short of the rim, 7.6 radii from the centre. Each layer
# magnifies rounding errors by about the inverse: at 1e-5, float32 scores were off by up to 20% after three.
MARGIN = 1e-3
# The hyperbolic sine of this is far past the ball's rim, and its square still fits in float32.
LARGEST_SINH_ARGUMENT = 30


def _checked_curvature(curvature: float) -> float:
    return check_number("curvature (its size, without the minus sign)", curvature)


def _into_the_ball(vectors: Tensor, curvature: float) -> Tensor:
    # `expmap0` takes vectors of any width, so the ball's own shape does not matter.
    return PoincareBall(1, curvature).expmap0(vectors, MARGIN)


def _norms(x: Tensor, keepdims: bool = True) -> Tensor:
    return (x.square().sum(axis=-1, keepdims=keepdims) + TINY).sqrt()


class ToPoincare(GeometricLayer):
    """Takes ordinary features into the Poincare ball, from ``(*, width)`` to the same shape.

    It is the exponential map at the centre, `PoincareBall.expmap0`. A vector longer than
    ``3.8 / sqrt(curvature)`` stops at 0.999 of the ball's radius, and then only its direction counts.

    Parameters
    ----------
    curvature : float
        Positive: the space has curvature ``-curvature``, and the ball has radius ``1 / sqrt(curvature)``.
    **kwargs
        Those of `mxnet.gluon.HybridBlock`.

    Examples
    --------
    >>> ToPoincare()(mx.nd.array([[0, 0.5], [100, 0]])).asnumpy().round(5)
    array([[0.     , 0.46212],
           [0.999  , 0.     ]], dtype=float32)
    """

    def __init__(self, curvature: float = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.curvature = _checked_curvature(curvature)

    def _compute(self, F: ModuleType, x: Tensor) -> Tensor:
        return _into_the_ball(x, self.curvature)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(curvature={self.curvature:g})"


class _Hyperplanes(WeightedLayer):
    """One hyperplane of the ball for each row of `weight`, and the signed distances to them.

    The formulas are those of Shimizu, Mukuta and Harada, "Hyperbolic Neural Networks++" (2021).
    """

    def __init__(
        self, units: int, in_units: int, curvature: float, dtype: Any, weight_initializer: Any, **kwargs: Any
    ) -> None:
        super().__init__(units, in_units, dtype, weight_initializer, **kwargs)
        self.curvature = _checked_curvature(curvature)
        self.bias = self.params.get("bias", shape=(units,), dtype=self.weight.dtype, init="zeros")

    def _scores(self, F: ModuleType, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """The signed distance to each hyperplane, times twice the norm of its row of `weight`."""
        root = math.sqrt(self.curvature)
        # The root makes a point outside the ball NaN. The plain quotient would be negative, and plausible.
        conformal_factor = 2 * (1 - self.curvature * x.square().sum(axis=-1, keepdims=True)).rsqrt().square()
        weight_norms = _norms(weight, keepdims=False)
        offsets = 2 * root * bias

        def outer(for_each_point: Tensor, for_each_hyperplane: Tensor) -> Tensor:
            # On a CPU, the gradient of a broadcast takes several times as long as that of this product.
            return F.dot(for_each_point, for_each_hyperplane.reshape((1, -1)))

        # On the hyperboloid, the sinh of the distance is an inner product of the point with a unit normal.
        products = self._times_weight(F, x, weight)
        space_term = products * outer(conformal_factor, root * F.cosh(offsets) / weight_norms)
        height_term = outer(conformal_factor - 1, F.sinh(offsets))
        ones = F.ones_like(F.BlockGrad(conformal_factor))
        return F.arcsinh(space_term - height_term) * outer(ones, weight_norms * (2 / root))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_units or None} -> {self.units}, curvature={self.curvature:g})"


class PoincareLogits(_Hyperplanes):
    """A score for each class, from points of the ball ``(*, in_units)`` to ``(*, classes)``.

    Each class has a hyperplane of the hyperbolic space, which in the ball is a piece of a sphere that meets
    the rim at right angles. The score is the signed distance to it, times ``2 * |weight[k]|``. This is the
    logistic regression of Ganea, Becigneul and Hofmann, "Hyperbolic Neural Networks" (2018), with the
    parameters of Shimizu, Mukuta and Harada, "Hyperbolic Neural Networks++" (2021), which need no constraint.

    A point outside the ball gives NaN.

    Parameters
    ----------
    classes : int
    in_units : int
        The width of the points. With 0, it is inferred at the first call.
    curvature : float
        That of the ball which the input lies in.
    dtype : str or type
        float32 or float64.
    weight_initializer : str or Initializer, optional
    **kwargs
        Those of `mxnet.gluon.HybridBlock`.

    Attributes
    ----------
    weight : Parameter, shape (classes, in_units)
        Hyperplane `k` is perpendicular to the line through the centre along ``weight[k]``.
    bias : Parameter, shape (classes,)
        Hyperplane `k` crosses that line at the signed distance ``2 * bias[k]`` from the centre.
        It starts at zero.

    Examples
    --------
    This point is at a distance of 3 from the vertical axis:

    >>> layer = PoincareLogits(1, in_units=2)
    >>> layer.initialize()
    >>> layer.weight.set_data(mx.nd.array([[0.5, 0]]))
    >>> layer(mx.nd.array([[np.tanh(1.5), 0]])).asnumpy().round(4).tolist()
    [[3.0]]
    """

    def __init__(
        self,
        classes: int,
        in_units: int = 0,
        curvature: float = 1,
        *,
        dtype: Any = None,
        weight_initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            check_size("classes", classes), in_units, curvature, dtype, weight_initializer, **kwargs
        )

    def _compute(self, F: ModuleType, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self._scores(F, x, weight, bias)


class PoincareDense(_Hyperplanes):
    """A dense layer from the ball to the ball, from ``(*, in_units)`` to ``(*, units)``.

    In an ordinary dense layer, output `k` is a score for the input, and also the signed distance from the
    output to the `k`-th coordinate hyperplane. This layer does the same in hyperbolic space, with the scores
    of `PoincareLogits` (Shimizu, Mukuta and Harada, 2021). It is not linear, so it needs no activation.

    A stack of these is sensitive to the learning rate: with Adam, start at 0.001.
    The output stops at 0.999 of the ball's radius. A point outside the ball gives NaN.

    Parameters
    ----------
    units : int
        The width of the output.
    in_units : int
        The width of the input. With 0, it is inferred at the first call.
    curvature : float
        That of the balls which the input and the output lie in.
    dtype : str or type
        float32 or float64.
    weight_initializer : str or Initializer, optional
    **kwargs
        Those of `mxnet.gluon.HybridBlock`.

    Attributes
    ----------
    weight : Parameter, shape (units, in_units)
    bias : Parameter, shape (units,)
        Both are as in `PoincareLogits`.

    Examples
    --------
    Half of the identity matrix leaves every point where it is:

    >>> layer = PoincareDense(2, in_units=2)
    >>> layer.initialize()
    >>> layer.weight.set_data(mx.nd.eye(2) / 2)
    >>> layer(mx.nd.array([[0.5, -0.25]])).asnumpy().round(4).tolist()
    [[0.5, -0.25]]
    """

    def __init__(
        self,
        units: int,
        in_units: int = 0,
        curvature: float = 1,
        *,
        dtype: Any = None,
        weight_initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(check_size("units", units), in_units, curvature, dtype, weight_initializer, **kwargs)

    def _compute(self, F: ModuleType, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        root = math.sqrt(self.curvature)
        distances = root * self._scores(F, x, weight, bias)
        # On the unit hyperboloid, each coordinate is the sinh of the distance to its coordinate hyperplane.
        coordinates = F.sinh(_without_overflow(F, distances))
        norms = _norms(coordinates)
        tangent = F.broadcast_mul(coordinates, F.arcsinh(norms) / norms / (2 * root))
        return _into_the_ball(tangent, self.curvature)


def _without_overflow(F: ModuleType, distances: Tensor) -> Tensor:
    """Move all entries of a row toward zero by one amount, until none is above `LARGEST_SINH_ARGUMENT`.

    That scales the large hyperbolic sines alike, and beside them the others vanish. So the row's direction
    is kept, which is all that counts so far past the rim.
    """
    excess = F.relu(F.abs(distances).max(axis=-1, keepdims=True) - LARGEST_SINH_ARGUMENT)
    shift = F.broadcast_maximum(F.broadcast_minimum(distances, excess), -excess)
    return distances - F.BlockGrad(shift)
