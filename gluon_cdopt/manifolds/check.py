"""Numerical checks of a manifold's contract."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np

from .. import _checks
from .._arrays import from_numpy
from ..errors import InfeasibleWeightError
from .base import Manifold

STEP = 1e-5
# A share of a slope that no rounding explains, in float32 either.
GROSS_ERROR = 0.05


def check_manifold(manifold: Manifold, tolerance: float = 1e-6) -> dict[str, float]:
    """Verify, in float64, what constraint dissolving needs of a manifold.

    The checks are that `project` gives a feasible point and keeps it, that ``A(X) = X`` there, and
    that ``J_A J_C = 0``: to first order, no small step changes ``C(A(X))``. No `A` can do
    that at the boundary of a set with `has_inequalities`. There the checks are instead that `C` is not
    zero outside, and that `project` gives the nearest point, on which training and `Problem` rely.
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
    # A boundary may lie at any distance.
    sizes = (0.1, 1, 3, 10, 100, 1000) if manifold.has_inequalities else (1, 1, 1)
    trials = [_measure(manifold, size, random) for size in sizes]
    errors = {name: float(np.max([trial[name] for trial in trials])) for name in trials[0]}
    failures = [f"{name} fails by {error:.3g}" for name, error in errors.items() if not error <= tolerance]
    if failures:
        raise ValueError(f"{manifold!r} breaks its contract (tolerance {tolerance:g}): {'; '.join(failures)}")
    return errors


def _measure(manifold: Manifold, start_size: float, random: np.random.RandomState) -> dict[str, float]:
    C, A, norm = manifold.C, manifold.A, np.linalg.norm
    start, direction = (noise / norm(noise) for noise in random.standard_normal((2, *manifold.var_shape)))
    start = start_size * start
    try:
        X = manifold.project(start)
    except InfeasibleWeightError as error:
        raise ValueError(f"{manifold!r} breaks its contract: project fails: {error}") from error
    size = max(1.0, float(norm(X)))
    ahead, behind = X + STEP * direction, X - STEP * direction
    errors: dict[str, Any] = {
        "C(project(X)) = 0": norm(C(X)) / size,
        "project keeps a feasible X": norm(manifold.project(X) - X) / size,
        "A(X) = X": norm(A(X) - X) / size,
    }
    if manifold.has_inequalities:
        distance = norm(start - X)
        errors["C(X) != 0 outside"] = distance / start_size * (not norm(C(start)) > 1e-9 * distance)
        # From a projection that is not the nearest point, a move toward the start gets nearer.
        others = map(manifold.project, (ahead, behind, X + 0.1 * (start - X)))
        errors["project is nearest"] = max(0.0, *(float(distance - norm(start - Y)) for Y in others)) / size
    else:
        slope_of_C = max(float(norm(C(ahead) - C(behind))), STEP * 1e-3)
        errors["J_A J_C = 0"] = norm(C(A(ahead)) - C(A(behind))) / slope_of_C
    return {name: float(error) for name, error in errors.items()}


def require_sound_A(manifold: Manifold, dtype: Any) -> None:
    """Refuse a user's `A` that is grossly wrong. It runs in `dtype` alone, which may be all it takes."""
    if all(method.__module__.startswith(f"{__package__}.") for method in (manifold.A, manifold.C)):
        return
    if type(manifold).A is Manifold.A:  # It is derived from C.
        return
    noise, direction = np.random.RandomState(0).standard_normal((2, *manifold.var_shape))
    start = (noise / np.linalg.norm(noise)).astype(dtype)
    try:
        X = manifold.project(start)
    except InfeasibleWeightError:
        return  # The weight's own start will say whether there is a feasible point.
    size, rounding = max(1.0, float(np.linalg.norm(X))), np.finfo(dtype).eps
    if not np.linalg.norm(manifold.A(X) - X) <= rounding**0.25 * size:
        faults = ["it moves a feasible point"]
    elif manifold.has_inequalities:
        return
    else:
        # In many dimensions, a random direction hardly leaves the manifold.
        direction = sum(part / (np.linalg.norm(part) or 1) for part in (direction, start - X, X))
        steps = [(share * rounding ** (1 / 3) * size * direction).astype(dtype) for share in (1, 0.1, 10)]
        faults = [
            fault for fault, test in _FIRST_ORDER.items() if not any(test(manifold, X, h) for h in steps)
        ]
    if faults:
        raise ValueError(
            f"the A of {manifold!r} is wrong, and training would end elsewhere: {'; '.join(faults)}. "
            "check_manifold measures it. Mend A, or delete it to have one derived from C"
        )


def _dissolves(manifold: Manifold, X: np.ndarray, step: np.ndarray) -> bool:
    C, A, norm = manifold.C, manifold.A, np.linalg.norm
    return bool(norm(C(A(X + step)) - C(A(X - step))) <= GROSS_ERROR * norm(C(X + step) - C(X - step)))


def _has_its_gradient(manifold: Manifold, X: np.ndarray, step: np.ndarray) -> bool:
    point = from_numpy(X)
    point.attach_grad()
    with mx.autograd.record():
        product = (manifold.A(point) * from_numpy(step)).sum() + 0 * point.sum()
    product.backward()
    slope = np.vdot(step, manifold.A(X + step) - manifold.A(X - step)) / 2
    return bool(abs(np.vdot(step, point.grad.asnumpy()) - slope) <= GROSS_ERROR * np.vdot(step, step))


_FIRST_ORDER = {
    "it leaves a small violation as large as it was, where it should square it": _dissolves,
    "autograd's gradient is not its slope, as when it calls asscalar, asnumpy or detach": _has_its_gradient,
}
