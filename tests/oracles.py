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
        parts = T(X) @ X - eye(X), X @ T(X) @ unit(X) - unit(X)
        return np.concatenate([part.reshape(*X.shape[:-2], -1) for part in parts], axis=-1)

    def A(X):
        G, P = T(X) @ X, unit(X) @ unit(X).T
        return X @ (1.5 * eye(X) - G / 2 + (G - 2 * eye(X)) @ T(X) @ P @ X) + P @ X

    return Formulas(C, A)


def formulas(manifold_class, B=None, e_vec=None):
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
    }[manifold_class.__name__]


def variable_of_rows(manifold_class, matrix):
    """The default layout's variable, and whether it is the transpose of `matrix`."""
    is_flat = manifold_class.__name__ in ("Euclidean", "Sphere", "Oblique", "Symmetric", "SkewSymmetric")
    turned = not is_flat and matrix.shape[1] >= matrix.shape[0]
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
