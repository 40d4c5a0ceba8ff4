"""The package's own exception and warning."""

from __future__ import annotations


class InfeasibleWeightError(ValueError):
    """A weight is too far from its manifold for the requested operation.

    Parameters
    ----------
    message : str
        The cause and the remedy.
    violation : float
        The measured ``||C(W)||_F``, kept as the attribute ``violation``. NaN for a non-finite weight.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Sphere
    >>> try:
    ...     Sphere((2,)).project([0, 0])
    ... except InfeasibleWeightError as error:
    ...     print(error.violation)
    1.0
    """

    def __init__(self, message: str, violation: float = float("nan")) -> None:
        super().__init__(message)
        self.violation = violation


class ManifoldWarning(UserWarning):
    """A constrained weight starts at random where its initializer gave zeros, or is stuck in training.

    The message names the parameter, what was measured, and the remedy. It is given once for each
    parameter and cause.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", ManifoldWarning)  # Stop at the first one.
    """
