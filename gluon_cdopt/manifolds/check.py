"""Numerical checks of a manifold's contract."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from numpy.linalg import norm

from .. import _checks
from .._arrays import from_numpy
from ..errors import InfeasibleWeightError
from .base import Manifold

# The step of `check_manifold`'s finite differences.
STEP = 1e-5
# A slope that is off by this share is wrong beyond any rounding, even float32's.
GROSS_ERROR = 0.05


def check_manifold(manifold: Manifold, tolerance: float = 1e-6) -> dict[str, float]:
    """Verify, in float64, what constraint dissolving needs of a manifold.

    It checks that `project` gives a feasible point and leaves such a point alone, that ``A(X) = X``
    there, and that ``J_A J_C = 0``, which says that no small step changes ``C(A(X))`` to first order.

    No `A` can meet the last condition at the boundary of a set with `has_inequalities`. For such a set
    it checks instead that `C` is not zero outside, and that `project` gives the nearest point, on which
    training and `Problem` rely.

    The test points are fixed, and no random number is taken from your stream.

    Parameters
    ----------
    manifold : Manifold
        An instance.
    tolerance : float
        The largest relative error that passes.

    Returns
    -------
    dict of str to float
        Each check's relative error.

    Raises
    ------
    ValueError
        Naming each check that fails, and by how much.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> list(check_manifold(Stiefel((5, 2))))
    ['C(project(X)) = 0', 'project keeps a feasible X', 'A(X) = X', 'J_A J_C = 0']
    """
    if not isinstance(manifold, Manifold):
        raise TypeError(f"manifold must be a Manifold instance, such as Stiefel((5, 2)); got {manifold!r}")
    tolerance = _checks.number("tolerance", tolerance)
    random = np.random.RandomState(0)
    # A boundary may lie at any distance from the origin, so try starts of many norms.
    start_norms = (0.1, 1, 3, 10, 100, 1000) if manifold.has_inequalities else (1, 1, 1)
    trials = [_measure_errors(manifold, start_norm, random) for start_norm in start_norms]
    errors = {}
    for name in trials[0]:
        errors[name] = float(np.max([trial[name] for trial in trials]))  # Unlike max, it keeps a NaN.
    failures = [f"{name} fails by {error:.3g}" for name, error in errors.items() if not error <= tolerance]
    if failures:
        raise ValueError(f"{manifold!r} breaks its contract (tolerance {tolerance:g}): {'; '.join(failures)}")
    return errors


def _measure_errors(manifold: Manifold, start_norm: float, random: np.random.RandomState) -> dict[str, Any]:
    """Each check's relative error, at the projection of one random start."""
    start = start_norm * _normalized(random.standard_normal(manifold.var_shape))
    direction = _normalized(random.standard_normal(manifold.var_shape))
    try:
        X = manifold.project(start)
    except InfeasibleWeightError as error:
        raise ValueError(f"{manifold!r} breaks its contract: project fails: {error}") from error

    size = max(1.0, float(norm(X)))
    errors: dict[str, Any] = {
        "C(project(X)) = 0": norm(manifold.C(X)) / size,
        "project keeps a feasible X": norm(manifold.project(X) - X) / size,
        "A(X) = X": norm(manifold.A(X) - X) / size,
    }
    step = STEP * direction
    if not manifold.has_inequalities:
        change_with_A, change_without_A = _changes_of_C(manifold, X, step)
        errors["J_A J_C = 0"] = change_with_A / max(change_without_A, STEP * 1e-3)
        return errors

    distance = norm(start - X)
    is_seen_by_C = norm(manifold.C(start)) > 1e-9 * distance
    errors["C(X) != 0 outside"] = 0.0 if is_seen_by_C else distance / start_norm
    # If X is not the nearest point, a neighbour should be nearer, above all one toward the start.
    neighbours = [manifold.project(point) for point in (X + step, X - step, X + 0.1 * (start - X))]
    gains = [float(distance - norm(start - neighbour)) for neighbour in neighbours]
    errors["project is nearest"] = max(0.0, *gains) / size
    return errors


def require_sound_A(manifold: Manifold, dtype: Any) -> None:
    """Raise `ValueError` if a user's `A` is grossly wrong. Every layer and `Problem` calls this.

    Unlike `check_manifold`, it computes in `dtype`, since the user's code may work in no other.
    """
    is_built_in = all(method.__module__.startswith(f"{__package__}.") for method in (manifold.A, manifold.C))
    is_derived_from_C = type(manifold).A is Manifold.A
    if is_built_in or is_derived_from_C:
        return
    faults = _faults_of_A(manifold, dtype)
    if faults:
        raise ValueError(
            f"the A of {manifold!r} is wrong, and training would end elsewhere: {'; '.join(faults)}. "
            "check_manifold measures it. Mend A, or delete it to have one derived from C"
        )


def _faults_of_A(manifold: Manifold, dtype: Any) -> list[str]:
    """What is grossly wrong with `A` at one feasible point, as clauses for an error message."""
    noise, random_direction = np.random.RandomState(0).standard_normal((2, *manifold.var_shape))
    start = _normalized(noise).astype(dtype)
    try:
        X = manifold.project(start)
    except InfeasibleWeightError:
        return []  # If there is no feasible point at all, initializing the weight will say so.

    size = max(1.0, float(norm(X)))
    precision = np.finfo(dtype).eps
    if not norm(manifold.A(X) - X) <= precision**0.25 * size:
        return ["it moves a feasible point"]
    if manifold.has_inequalities:
        return []

    # In many dimensions a random direction is nearly tangent, so add two that tend to leave the manifold.
    direction = _normalized(random_direction) + _normalized(start - X) + _normalized(X)
    # The best length for a finite difference is not known, so a test need pass at only one of three.
    steps = [(scale * precision ** (1 / 3) * size * direction).astype(dtype) for scale in (1, 0.1, 10)]
    faults = []
    if not any(_shrinks_violation(manifold, X, step) for step in steps):
        faults.append("it leaves a small violation as large as it was, where it should square it")
    if not any(_gradient_matches_slope(manifold, X, step) for step in steps):
        faults.append("autograd's gradient is not its slope, as when it calls asscalar, asnumpy or detach")
    return faults


def _shrinks_violation(manifold: Manifold, X: np.ndarray, step: np.ndarray) -> bool:
    change_with_A, change_without_A = _changes_of_C(manifold, X, step)
    return change_with_A <= GROSS_ERROR * change_without_A


def _changes_of_C(manifold: Manifold, X: np.ndarray, step: np.ndarray) -> tuple[float, float]:
    """How much ``C(A(.))`` changes from ``X - step`` to ``X + step``, and how much ``C(.)`` does."""
    ahead = X + step
    behind = X - step
    with_A = manifold.C(manifold.A(ahead)) - manifold.C(manifold.A(behind))
    without_A = manifold.C(ahead) - manifold.C(behind)
    return float(norm(with_A)), float(norm(without_A))


def _gradient_matches_slope(manifold: Manifold, X: np.ndarray, step: np.ndarray) -> bool:
    """Whether autograd and a central difference agree on how ``<step, A(X)>`` changes along `step`."""
    point = from_numpy(X)
    point.attach_grad()
    with mx.autograd.record():
        # The second term lets backward run even if A has cut its result off from the point.
        product = (manifold.A(point) * from_numpy(step)).sum() + 0 * point.sum()
    product.backward()
    by_autograd = np.vdot(step, point.grad.asnumpy())
    by_difference = np.vdot(step, manifold.A(X + step) - manifold.A(X - step)) / 2
    return bool(abs(by_autograd - by_difference) <= GROSS_ERROR * np.vdot(step, step))


def _normalized(values: np.ndarray) -> np.ndarray:
    """`values` scaled to norm one. Zeros stay zeros."""
    return values / (norm(values) or 1)
