"""Each manifold's C and A in NumPy, written from the formulas and sharing no code with the package."""

from typing import Callable, NamedTuple

import numpy as np


class Formulas(NamedTuple):
    C: Callable
    A: Callable


def T(X):
    return X.swapaxes(-1, -2)


def eye(X):
    return np.eye(X.shape[-1])


def Q(size):
    return np.kron([[0, 1], [-1, 0]], np.eye(size // 2))


def _quadratic(form):
    def C(X):
        return T(X) @ form(X.shape[-2]) @ X - eye(X)

    return Formulas(C, lambda X: X @ (eye(X) - C(X) / 2))


def _symplectic_residual(X):
    return Q(X.shape[-1]) @ T(X) @ Q(X.shape[-2]) @ X + eye(X)


def _range(e_vec):
    def unit(X):
        e = np.ones(X.shape[-2]) if e_vec is None else np.ravel(e_vec)
        return e[:, None] / np.linalg.norm(e)

    def C(X):
        return _flat(X, T(X) @ X - eye(X), X @ T(X) @ unit(X) - unit(X))

    def A(X):
        G, P = T(X) @ X, unit(X) @ unit(X).T
        return X @ (1.5 * eye(X) - G / 2 + (G - 2 * eye(X)) @ T(X) @ P @ X) + P @ X

    return Formulas(C, A)


def _flat(X, *parts):
    return np.concatenate([part.reshape(*X.shape[:-2], -1) for part in parts], axis=-1)


def _positive(X):
    return np.maximum(X, 0)


def _singular_values(X):
    return np.linalg.svd(X, compute_uv=False)


def _row_norms(X):
    return np.linalg.norm(X, axis=-1, keepdims=True)


def _definite(floor):
    def C(X):
        return _flat(X, (X - T(X)) / 2, _positive(floor - np.linalg.eigvalsh((X + T(X)) / 2)))

    return Formulas(C, lambda X: (X + T(X)) / 2)


def _doubly_stochastic():
    def A(X):
        centring = eye(X) - 1 / X.shape[-1]
        return centring @ X @ centring + 1 / X.shape[-1]

    return Formulas(lambda X: _flat(X, _positive(-X), X.sum(-1) - 1, X.sum(-2) - 1), A)


def _lorentz(curvature):
    def A(X):
        return np.concatenate([np.hypot(curvature**-0.5, _row_norms(X[..., 1:])), X[..., 1:]], axis=-1)

    return Formulas(lambda X: X[..., :1] / A(X)[..., :1] - 1, A)


def _complex():
    def averaged(X):  # The real form of a complex matrix commutes with that of i.
        return (X + Q(X.shape[-2]) @ X @ Q(X.shape[-1]).T) / 2

    C, A = _quadratic(np.eye)
    return Formulas(lambda X: _flat(X, C(X), X - averaged(X)), lambda X: A(averaged(X)))


def formulas(manifold_class, B=None, e_vec=None, min_eigenvalue=1e-6, rank=None, radius=1, curvature=1):
    weighted = _quadratic(lambda n: np.roll(np.eye(n), n // 2, axis=0) if B is None else np.array(B))
    return {
        "Euclidean": Formulas(lambda X: np.zeros(1), lambda X: X),
        "Sphere": Formulas(lambda X: np.sum(X * X)[None] - 1, lambda X: 2 * X / (1 + np.sum(X * X))),
        "Oblique": Formulas(
            lambda X: np.sum(X * X, -1, keepdims=True) - 1,
            lambda X: 2 * X / (1 + np.sum(X * X, -1, keepdims=True)),
        ),
        "Stiefel": _quadratic(np.eye),
        "Grassmann": _quadratic(np.eye),
        "SpecialOrthogonal": _quadratic(np.eye),
        "GeneralizedStiefel": weighted,
        "Hyperbolic": weighted,
        "SymplecticStiefel": Formulas(
            _symplectic_residual, lambda X: X @ (eye(X) + _symplectic_residual(X) / 2)
        ),
        "StiefelRange": _range(e_vec),
        "Symmetric": Formulas(lambda X: X - T(X), lambda X: (X + T(X)) / 2),
        "SkewSymmetric": Formulas(lambda X: X + T(X), lambda X: (X - T(X)) / 2),
        "PositiveDefinite": _definite(min_eigenvalue),
        "FixedRank": Formulas(
            lambda X: _singular_values(X) * (np.arange(min(X.shape[-2:])) >= rank), lambda X: X
        ),
        "SpectralBall": Formulas(lambda X: _positive(_singular_values(X)[..., ::-1] - radius), lambda X: X),
        "Simplex": Formulas(
            lambda X: np.concatenate([_positive(-X), X.sum(-1, keepdims=True) - 1], axis=-1),
            lambda X: 2 * X / (1 + X.sum(-1, keepdims=True) ** 2),
        ),
        "DoublyStochastic": _doubly_stochastic(),
        "Lorentz": _lorentz(curvature),
        "PoincareBall": Formulas(lambda X: _positive(_row_norms(X) - 0.99999 / curvature**0.5), lambda X: X),
        "ComplexStiefel": _complex(),
    }[manifold_class.__name__]


TALL = {
    "ComplexStiefel",
    "GeneralizedStiefel",
    "Grassmann",
    "Hyperbolic",
    "SpecialOrthogonal",
    "Stiefel",
    "StiefelRange",
    "SymplecticStiefel",
}


def variable_of_rows(manifold_class, matrix):
    """The default layout's variable, and whether it is the transpose of `matrix`."""
    turned = manifold_class.__name__ in TALL and matrix.shape[1] >= matrix.shape[0]
    return (matrix.T if turned else matrix), turned


def effective_rows(manifold_class, weight, **manifold_args):
    """A(W) for a weight whose first axis counts the outputs."""
    X, turned = variable_of_rows(manifold_class, weight.reshape(len(weight), -1))
    mapped = formulas(manifold_class, **manifold_args).A(X)
    return (mapped.T if turned else mapped).reshape(weight.shape)


def effective_row_major(manifold_class, weight):
    """A(W) in the bilinear layers' default layout."""
    X, A = weight.reshape(-1, len(weight)), formulas(manifold_class).A
    return (A(X.T).T if X.shape[0] < X.shape[1] else A(X)).reshape(weight.shape)
