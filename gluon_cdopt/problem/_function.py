"""The objective and its penalty, as functions of one flat float64 vector."""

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

PROBE = 0.01  # How far, relative to a point's norm, its neighbourhood is sampled.


def flatten(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parts])


def length(x: np.ndarray) -> float:
    return float(np.linalg.norm(x))


def _excess(manifold: Manifold, X: np.ndarray) -> np.ndarray:
    """``X - project(X)``. The closed form spares the checks of `project`, which cost far more than it."""
    owner = next(c for c in type(manifold).__mro__ if {"project", "closed_form_projection"} & vars(c).keys())
    nearest = manifold.closed_form_projection(X) if "closed_form_projection" in vars(owner) else None
    return X - (manifold.project(X) if nearest is None else nearest)


@dataclass
class FlatFunction:
    manifolds: list[Manifold]
    is_list: bool
    objective: Callable[[Any], Any]
    grad: Callable[[Any], Any] | None

    @property
    def size(self) -> int:
        return sum(math.prod(m.var_shape) for m in self.manifolds)

    def parts(self, x: np.ndarray) -> Iterator[tuple[Manifold, np.ndarray]]:
        ends = np.cumsum([math.prod(m.var_shape) for m in self.manifolds])[:-1]
        return ((m, part.reshape(m.var_shape)) for m, part in zip(self.manifolds, np.split(x, ends)))

    def shaped(self, x: np.ndarray) -> Any:
        """`x` as the user sees it."""
        return self._unlisted([part.copy() for _, part in self.parts(x)])

    def flat(self, name: str, value: Any) -> np.ndarray:
        arrays = [_checks.real_array(name, part) for part in (value if self.is_list else [value])]
        expected, received = [m.var_shape for m in self.manifolds], [array.shape for array in arrays]
        if received != expected:
            raise ValueError(f"{name} must have the shapes {expected}, got {received}")
        return flatten(arrays)

    def each(self, method: str, x: np.ndarray) -> np.ndarray:
        """Apply every manifold's "A", "C" or "project" to its part."""
        return flatten(getattr(m, method)(part) for m, part in self.parts(x))

    def drift(self, x: np.ndarray) -> float:
        """``||C||`` of the equalities. A set with inequalities has any scale, so its share is relative."""
        shares = []
        for m, X in self.parts(x):
            share = _excess(m, X) if m.has_inequalities else m.C(X)
            shares.append(share / max(1, length(X - share)) if m.has_inequalities else share)
        return length(flatten(shares))

    def excess(self, x: np.ndarray) -> np.ndarray:
        """``x - project(x)`` in the sets with inequalities, and zero elsewhere."""
        return flatten(_excess(m, X) if m.has_inequalities else 0 * X for m, X in self.parts(x))

    def penalty(self, x: np.ndarray, shift: np.ndarray) -> tuple[float, np.ndarray]:
        """Half of ``||C(x)||^2``, or with inequalities of ``||excess(x + shift)||^2``, and its gradient."""
        excess = self.excess(x + shift)
        value, gradients = excess @ excess / 2, []
        for m, part in self.parts(x):
            if m.has_inequalities:
                gradients.append(np.zeros_like(part))
                continue
            X = from_numpy(part)
            X.attach_grad()
            with mx.autograd.record():
                residual = m.C(X)
            residual.backward(residual.detach())
            value += length(residual.asnumpy()) ** 2 / 2
            gradients.append(X.grad.asnumpy())
        return value, flatten(gradients) + excess

    def evaluate(self, x: np.ndarray, dissolved: bool = True) -> tuple[float, np.ndarray]:
        """The objective at ``A(x)``, or at `x`, and its gradient. Where it is undefined, it is infinite."""
        variables = [from_numpy(part) for _, part in self.parts(x)]
        for X in variables:
            X.attach_grad()
        try:
            with mx.autograd.record(), np.errstate(all="ignore"):
                points = [m.A(X) if dissolved else X for m, X in zip(self.manifolds, variables)]
                value, recorded = self._by_autograd(points) if self.grad is None else self._by_grad(points)
            if recorded is not None:
                recorded.backward()
                gradient = flatten(X.grad.asnumpy() for X in variables)
                if np.isfinite(gradient).all():
                    return value, gradient
        except (np.linalg.LinAlgError, mx.MXNetError) as error:
            if isinstance(error, mx.MXNetError) and "potrf" not in str(error):
                raise  # Only a failed factorization says that the point is outside the domain.
        return math.inf, np.full(x.size, np.nan)

    def _by_autograd(self, points: list[NDArray]) -> tuple[float, NDArray | None]:
        result = self.objective(self._unlisted(in_current_mode(points)))
        if isinstance(result, float) and not math.isfinite(result):
            return result, None
        if not isinstance(result, NDArray) or result.size != 1:
            received = f"shape {result.shape}" if isinstance(result, NDArray) else type(result).__name__
            raise TypeError(f"objective must return one number as an MXNet array, got {received}")
        value = result.asnumpy().item()
        return value, legacy(result) * 1 if math.isfinite(value) else None

    def _by_grad(self, points: list[NDArray]) -> tuple[float, NDArray | None]:
        """The objective's value, and a recorded scalar that has its gradient."""
        x = flatten(point.asnumpy() for point in points)
        value = _checks.real_array("objective(X)", self.objective(self.shaped(x)))
        if value.size != 1:
            raise TypeError(f"objective must return one number, got shape {value.shape}")
        if not np.isfinite(value):
            return math.inf, None
        gradients = self.parts(self.flat("grad(X)", self.grad(self.shaped(x))))  # type: ignore[misc]
        return value.item(), sum((X * from_numpy(g)).sum() for X, (_, g) in zip(points, gradients))

    def steepness(self, x: np.ndarray) -> float:
        """The size of the Euclidean gradient around a feasible `x`, even where it vanishes at `x` itself."""
        gradient = self.evaluate(x, dissolved=False)[1]
        direction = np.random.RandomState(0).standard_normal(x.size) / math.sqrt(x.size)
        sizes = [length(gradient)]
        for reach in {1.0, length(x)}:
            for step in PROBE * reach * 0.1 ** np.arange(8):
                value, nearby = self.evaluate(self.each("project", x + step * direction), dissolved=False)
                if math.isfinite(value):
                    sizes.append(length(nearby - gradient) / PROBE)
                    break
        return max(sizes) or 1.0

    def slope(self, x: np.ndarray, gradient: np.ndarray, scale: float) -> float:
        """The norm of the part of `gradient` that no inequality blocks, over `scale`."""
        if not np.isfinite(gradient).all():
            return math.inf
        step = PROBE * (length(x) or 1) / max(scale, length(gradient))
        return length(gradient + self.excess(x - step * gradient) / step) / scale

    def _unlisted(self, parts: list[Any]) -> Any:
        return parts if self.is_list else parts[0]
