"""The geometric layers and the geodesics as the papers write them, in NumPy and SciPy, in float64."""

from gluon_cdopt.manifolds import Lorentz, Oblique, PoincareBall, PositiveDefinite

import numpy as np
import scipy.linalg


def dot(x, y):
    return np.sum(x * y, axis=-1, keepdims=True)


def norm(x):
    return np.sqrt(dot(x, x))


def symmetric(X):
    return (X + X.swapaxes(-1, -2)) / 2


def for_each_matrix(function):
    return np.vectorize(function, signature="(n,n)->(n,n)")


logm, expm, sqrtm = map(for_each_matrix, [scipy.linalg.logm, scipy.linalg.expm, scipy.linalg.sqrtm])


def covariance_pooling(x, center=True):
    samples = x.reshape(*x.shape[:2], -1)
    if center:
        return np.stack([np.cov(channels, bias=True) for channels in samples])
    return np.einsum("bip,bjp->bij", samples, samples) / samples.shape[2]


def bimap(X, weight):
    return weight @ X @ weight.T


def reeig(X, floor=1e-4):
    eigenvalues, vectors = np.linalg.eigh(symmetric(X))
    return (vectors * np.maximum(eigenvalues, floor)[..., None, :]) @ vectors.swapaxes(-1, -2)


def logeig(X, floor=1e-4):
    return logm(reeig(X, floor))


def moebius_add(x, y, c):
    xy, xx, yy = c * dot(x, y), c * dot(x, x), c * dot(y, y)
    return ((1 + 2 * xy + yy) * x + (1 - xx) * y) / (1 + 2 * xy + xx * yy)


def conformal_factor(x, c):
    return 2 / (1 - c * dot(x, x))


def to_poincare(x, curvature=1, margin=1e-3):
    lengths = np.sqrt(curvature) * norm(x)
    return x * np.minimum(np.tanh(lengths), 1 - margin) / np.maximum(lengths, 1e-300)


def poincare_logits(x, weight, bias, curvature=1):
    """By Ganea et al.'s formula, from a point `p` on each hyperplane and the normal `a` there."""
    c, root = curvature, np.sqrt(curvature)
    p = np.tanh(root * bias)[:, None] * weight / norm(weight) / root
    a = weight * 2 / conformal_factor(p, c)
    moved = moebius_add(-p, x[..., None, :], c)
    distances = np.arcsinh(root * conformal_factor(moved, c) * dot(moved, a) / norm(a)) / root
    return (conformal_factor(p, c) * norm(a) * distances)[..., 0]


def poincare_dense(x, weight, bias, curvature=1):
    root = np.sqrt(curvature)
    w = np.sinh(root * poincare_logits(x, weight, bias, curvature))
    return w / np.maximum(1 + np.sqrt(1 + dot(w, w)), norm(w) / 0.999) / root


class ObliqueFormulas:
    def dist(self, x, y):
        return np.arccos(dot(x / norm(x), y / norm(y)))[..., 0]

    def tangent(self, x, v):
        return v - dot(x, v) * x / dot(x, x)

    def expmap(self, x, v):
        v = self.tangent(x, v)
        return np.cos(norm(v)) * x / norm(x) + np.sin(norm(v)) * v / norm(v)

    def logmap(self, x, y):
        toward = self.tangent(x, y)
        return self.dist(x, y)[..., None] * toward / norm(toward)


class LorentzFormulas:
    c = 2

    def product(self, x, y):
        return dot(x[..., 1:], y[..., 1:]) - x[..., :1] * y[..., :1]

    def point(self, x):
        rest = x[..., 1:]
        return np.concatenate([np.sqrt(1 / self.c + dot(rest, rest)), rest], axis=-1)

    def tangent(self, x, v):
        x, v = np.broadcast_arrays(self.point(x), v)
        return np.concatenate([dot(x[..., 1:], v[..., 1:]) / x[..., :1], v[..., 1:]], axis=-1)

    def dist(self, x, y):
        return np.arccosh(-self.c * self.product(self.point(x), self.point(y)))[..., 0] / np.sqrt(self.c)

    def expmap(self, x, v):
        v = self.tangent(x, v)
        radii = np.sqrt(self.c * self.product(v, v))
        return np.cosh(radii) * self.point(x) + np.sinh(radii) * v / radii

    def logmap(self, x, y):
        x, y = self.point(x), self.point(y)
        toward = y + self.c * self.product(x, y) * x
        return self.dist(x, y)[..., None] * toward / np.sqrt(self.product(toward, toward))


class PoincareBallFormulas:
    c = 2

    def tangent(self, x, v):
        return v

    def dist(self, x, y):
        root = np.sqrt(self.c)
        return 2 / root * np.arctanh(root * norm(moebius_add(-x, y, self.c)))[..., 0]

    def expmap(self, x, v):
        return moebius_add(x, to_poincare(conformal_factor(x, self.c) * v / 2, self.c, margin=0), self.c)

    def logmap(self, x, y):
        toward = moebius_add(-x, y, self.c)
        return self.dist(x, y)[..., None] / conformal_factor(x, self.c) * toward / norm(toward)


class PositiveDefiniteFormulas:
    def tangent(self, x, v):
        return symmetric(v)

    def whitened(self, x, y):
        whitening = np.linalg.inv(sqrtm(symmetric(x)))
        return whitening @ symmetric(y) @ whitening

    def dist(self, x, y):
        return np.linalg.norm(logm(self.whitened(x, y)), axis=(-2, -1))

    def expmap(self, x, v):
        root = sqrtm(symmetric(x))
        return root @ expm(self.whitened(x, v)) @ root

    def logmap(self, x, y):
        root = sqrtm(symmetric(x))
        return root @ logm(self.whitened(x, y)) @ root


GEODESICS = {
    Oblique: ObliqueFormulas(),
    Lorentz: LorentzFormulas(),
    PoincareBall: PoincareBallFormulas(),
    PositiveDefinite: PositiveDefiniteFormulas(),
}
