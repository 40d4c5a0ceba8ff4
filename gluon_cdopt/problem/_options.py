"""SciPy's methods, and the options that each is run with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import _checks

# SciPy's defaults, tightened for an objective whose gradient has been scaled to about one.
DEFAULTS: dict[str, dict[str, float]] = {
    "l-bfgs-b": {"ftol": 1e-14, "gtol": 1e-8, "maxfun": 40_000},
    "cg": {"gtol": 1e-7},
    "bfgs": {"gtol": 1e-7},
    "newton-cg": {"xtol": 1e-9},
    "trust-ncg": {"gtol": 1e-7},
    "trust-krylov": {"gtol": 1e-7},
    "trust-constr": {"gtol": 1e-7, "maxiter": 5000},
    "trust-exact": {"gtol": 1e-7},
}
USES_HESSIAN_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")
USES_WHOLE_HESSIAN = ("bfgs", "trust-exact")
# Those methods hold several square matrices, of 200 MB each at this size, and an iteration takes cubic time.
MAX_SIZE_FOR_WHOLE_HESSIAN = 5000
# Arguments of scipy.optimize.minimize that `solve` refuses, each with what to do instead. Passed on as
# options, they would be ignored.
REFUSED = {
    "bounds": "choose a set that has them, such as Simplex or SpectralBall, or subclass Manifold",
    "constraints": "subclass Manifold, and write them as its C",
    "jac": "give the gradient to Problem, as grad",
    "args": "bind them to the objective with functools.partial",
    "hess": "Hessian products are differences of gradients",
    "hessp": "Hessian products are differences of gradients",
}


def checked_method(method: Any, size: int) -> str:
    """The name of `method` in lower case, if it can solve a problem of `size` unknowns."""
    name = str(method).lower()
    if name not in DEFAULTS:
        raise ValueError(f"method must be one of {', '.join(DEFAULTS)}; got {method!r}")
    if name in USES_WHOLE_HESSIAN and size > MAX_SIZE_FOR_WHOLE_HESSIAN:
        raise ValueError(
            f"method {method!r} holds a whole Hessian, so it takes at most {MAX_SIZE_FOR_WHOLE_HESSIAN:,} "
            f"unknowns; this problem has {size:,}. Use 'L-BFGS-B' or 'trust-krylov'"
        )
    return name


def checked_options(method: str, tol: Any, options: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the user set, by `options`, by keyword or by `tol`. As in SciPy, `tol` yields."""
    if not (options is None or isinstance(options, Mapping)):
        raise TypeError(f"options must be a dict, such as {{'maxiter': 100}}; got {options!r}")
    given: dict[str, Any] = {}
    for name, value in [*(options or {}).items(), *keywords.items()]:
        if value is None:
            continue
        if name in REFUSED:
            raise TypeError(f"solve does not take {name}: {REFUSED[name]}")
        if name in given:
            raise TypeError(f"{name} is given twice, in options and as a keyword")
        given[name] = value
    if tol is not None:
        name = "xtol" if method == "newton-cg" else "gtol"
        given.setdefault(name, _checks.number("tol", tol, allow_zero=True))
    return given
