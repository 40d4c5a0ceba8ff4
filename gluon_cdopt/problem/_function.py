"""The user's objective and the manifolds' formulas, as functions of the one flat vector that SciPy takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from .. import _checks
from .._arrays import from_numpy, in_current_mode, legacy
from ..manifolds import Manifold
from ..manifolds._short_cuts import inheritance_depth

# A point counts as nearby at this share of another's norm from it.
NEARBY = 0.01


def flatten(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parts])


def length(x: np.ndarray) -> float:
    return float(np.linalg.norm(x))


def _excess(manifold: Manifold, X: np.ndarray) -> np.ndarray:
    """``X - project(X)``."""
    # The checks in `project` cost far more than a closed form, so call that directly, unless a subclass
    # has overridden `project` and so may not use it.
    cls = type(manifold)
    if inheritance_depth(cls, "closed_form_projection") <= inheritance_depth(cls, "project"):
        projected = manifold.closed_form_projection(X)
        if projected is not None:
            return X - projected
    return X - manifold.project(X)


@dataclass
class FlatFunction:
    """A problem's functions of `x`, a float64 vector that holds the variables of all its manifolds in turn.

    `is_list` says whether the user gave a list of manifolds, and so expects a list of arrays.
    """

    manifolds: list[Manifold]
    is_list: bool
    objective: Callable[[Any], Any]
    grad: Callable[[Any], Any] | None

    @property
    def size(self) -> int:
        return sum(math.prod(manifold.var_shape) for manifold in self.manifolds)

    def parts(self, x: np.ndarray) -> Iterator[tuple[Manifold, np.ndarray]]:
        """Each manifold with its variable, as a view of `x`."""
        start = 0
        for manifold in self.manifolds:
            end = start + math.prod(manifold.var_shape)
            yield manifold, x[start:end].reshape(manifold.var_shape)
            start = end

    def shaped(self, x: np.ndarray) -> Any:
        """A copy of `x` as the user sees it: an array of the manifold's shape, or a list of them."""
        return self._list_or_single([X.copy() for _, X in self.parts(x)])

    def flat(self, name: str, value: Any) -> np.ndarray:
        """The inverse of `shaped`, for a `value` from the user. An error calls it `name`."""
        parts = value if self.is_list else [value]
        arrays = [_checks.real_array(name, part) for part in parts]
        expected = [manifold.var_shape for manifold in self.manifolds]
        received = [array.shape for array in arrays]
        if received != expected:
            raise ValueError(f"{name} must have the shapes {expected}, got {received}")
        return flatten(arrays)

    def _list_or_single(self, parts: list[Any]) -> Any:
        return parts if self.is_list else parts[0]

    def A(self, x: np.ndarray) -> np.ndarray:
        return flatten(manifold.A(X) for manifold, X in self.parts(x))

    def C(self, x: np.ndarray) -> np.ndarray:
        return flatten(manifold.C(X) for manifold, X in self.parts(x))

    def project(self, x: np.ndarray) -> np.ndarray:
        return flatten(manifold.project(X) for manifold, X in self.parts(x))

    def drift(self, x: np.ndarray) -> float:
        """How far `x` is from feasible: ``||C||``, or for a set with inequalities the distance to it.

        Such a set may have any scale, so that distance is relative to the norm of the projection.
        """
        residuals = []
        for manifold, X in self.parts(x):
            if manifold.has_inequalities:
                excess = _excess(manifold, X)
                residuals.append(excess / max(1, length(X - excess)))
            else:
                residuals.append(manifold.C(X))
        return length(flatten(residuals))

    def excess(self, x: np.ndarray) -> np.ndarray:
        """``x - project(x)`` in the sets with inequalities, and zero in the other manifolds."""
        return flatten(
            _excess(manifold, X) if manifold.has_inequalities else 0 * X for manifold, X in self.parts(x)
        )

    def penalty(self, x: np.ndarray, shift: np.ndarray) -> tuple[float, np.ndarray]:
        """The penalty without its factor beta, and its gradient.

        A manifold adds ``||C(x)||^2 / 2``. A set with inequalities adds ``||excess(x + shift)||^2 / 2``.
        """
        excess = self.excess(x + shift)
        value = excess @ excess / 2
        gradients = []
        for manifold, part in self.parts(x):
            if manifold.has_inequalities:
                gradients.append(np.zeros_like(part))  # Its gradient is the excess, which is added below.
                continue
            X = from_numpy(part)
            X.attach_grad()
            with mx.autograd.record():
                residual = manifold.C(X)
            residual.backward(residual.detach())
            value += length(residual.asnumpy()) ** 2 / 2
            gradients.append(X.grad.asnumpy())
        return value, flatten(gradients) + excess

    def evaluate(self, x: np.ndarray, apply_A: bool = True) -> tuple[float, np.ndarray]:
        """The objective at ``A(x)``, or without `apply_A` at `x`, and its gradient with respect to `x`.

        Outside the objective's domain, the value is infinite and the gradient is NaN.
        """
        variables = [from_numpy(part) for _, part in self.parts(x)]
        for X in variables:
            X.attach_grad()
        try:
            with mx.autograd.record(), np.errstate(all="ignore"):
                points = list(variables)
                if apply_A:
                    points = [manifold.A(X) for manifold, X in zip(self.manifolds, variables)]
                if self.grad is None:
                    value, loss = self._record_mxnet_objective(points)
                else:
                    value, loss = self._record_numpy_objective(points, self.grad)
            if loss is not None:
                loss.backward()
                gradient = flatten(X.grad.asnumpy() for X in variables)
                if np.isfinite(gradient).all():
                    return value, gradient
        except np.linalg.LinAlgError:
            pass  # A factorization that fails says that the point is outside the domain.
        except mx.MXNetError as error:
            if "potrf" not in str(error):  # MXNet's Cholesky factorization.
                raise
        return math.inf, np.full(x.size, np.nan)

    def _record_mxnet_objective(self, points: list[NDArray]) -> tuple[float, NDArray | None]:
        """The objective's value, and a scalar to call `backward` on: None if the value is not finite."""
        result = self.objective(self._list_or_single(in_current_mode(points)))
        if isinstance(result, float) and not math.isfinite(result):
            return result, None
        if not isinstance(result, NDArray) or result.size != 1:
            received = f"shape {result.shape}" if isinstance(result, NDArray) else type(result).__name__
            raise TypeError(f"objective must return one number as an MXNet array, got {received}")
        value = result.asnumpy().item()
        if not math.isfinite(value):
            return value, None
        return value, legacy(result) * 1  # One more operator, so that even a constant has been recorded.

    def _record_numpy_objective(
        self, points: list[NDArray], grad: Callable[[Any], Any]
    ) -> tuple[float, NDArray | None]:
        """The same, where the user gave the gradient `G`. The scalar is ``<points, G>``, with `G` fixed."""
        x = flatten(point.asnumpy() for point in points)
        value = _checks.real_array("objective(X)", self.objective(self.shaped(x)))
        if value.size != 1:
            raise TypeError(f"objective must return one number, got shape {value.shape}")
        if not np.isfinite(value):
            return math.inf, None
        gradient = self.flat("grad(X)", grad(self.shaped(x)))
        products = [(X * from_numpy(G)).sum() for X, (_, G) in zip(points, self.parts(gradient))]
        return value.item(), sum(products)

    def gradient_scale(self, x: np.ndarray) -> float:
        """The typical norm of the objective's own gradient around a feasible `x`. It is never zero.

        The gradient may vanish at `x` itself, so this also measures how fast it changes nearby.
        """
        _, gradient = self.evaluate(x, apply_A=False)
        direction = np.random.RandomState(0).standard_normal(x.size) / math.sqrt(x.size)
        scales = [length(gradient)]
        for typical_norm in {1.0, length(x)}:
            # Take shorter and shorter steps, until one stays in the objective's domain.
            for step in NEARBY * typical_norm * 0.1 ** np.arange(8):
                value, nearby_gradient = self.evaluate(self.project(x + step * direction), apply_A=False)
                if math.isfinite(value):
                    scales.append(length(nearby_gradient - gradient) / NEARBY)
                    break
        return max(scales) or 1.0

    def slope(self, x: np.ndarray, gradient: np.ndarray, scale: float) -> float:
        """The norm of the projected gradient, the part that no inequality blocks, divided by `scale`."""
        if not np.isfinite(gradient).all():
            return math.inf
        step = NEARBY * (length(x) or 1) / max(scale, length(gradient))
        projected_gradient = gradient + self.excess(x - step * gradient) / step
        return length(projected_gradient) / scale
