"""Muon: steps along orthogonalized momentum."""

from __future__ import annotations

import math
import re
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from .. import _checks
from .._gluon.blocks import has_sparse_gradient
from .._gluon.parameter import is_constrained
from .._host import editing, on_host
from ..constraint import Constraint

DEFAULT_RATE = 0.02
# Jordan et al. (2024): five passes of a s + b s^3 + c s^5 take each singular value s above 0.002 near 1.
PASSES = 5
QUINTIC = (3.4445, -4.775, 2.0315)


@mx.optimizer.Optimizer.register
class Muon(mx.optimizer.Optimizer):
    """Orthogonalized momentum for matrices (Jordan et al. 2024), and Adam for the rest. Its name is "muon".

    A matrix steps along its Nesterov momentum with the singular values brought near 1, so the spectral
    norm of a step is about `learning_rate`, whatever the matrix's shape. A matrix whose gradient is all
    zeros takes no such step. A constrained weight's matrices are those of its layout, each
    gate and each member of a batch by itself. Any other weight is one matrix, with a row for each index
    of its first axis. Vectors, tables, probabilities and hyperbolic points take Adam's step.

    Parameters
    ----------
    learning_rate : float
        0.02, unless an `lr_scheduler` gives the rate.
    momentum : float
        From 0 to below 1.
    adam_ratio : float
        Adam's rate, as a multiple of `learning_rate`.
    tables : str
        A regular expression. A weight is a table if its gradient is sparse, or if this is found in its
        name. The default finds Gluon's automatic names for embeddings, and prefixes such as "word_emb_".
    beta1, beta2, epsilon, lazy_update
        Those of `mxnet.optimizer.Adam`.
    **kwargs
        Those of `mxnet.optimizer.Optimizer`. `wd` is decoupled: a step shrinks a weight by its rate
        times `wd`, whatever the gradient.

    Examples
    --------
    >>> from gluon_cdopt import ManifoldDense
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldDense(4, in_units=8, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> trainer = mx.gluon.Trainer(layer.collect_params(), "muon")
    >>> with mx.autograd.record():
    ...     loss = layer(mx.nd.ones((2, 8)))
    >>> loss.backward()
    >>> trainer.step(2)
    """

    def __init__(
        self,
        learning_rate: float | None = None,
        momentum: float = 0.9,
        adam_ratio: float = 0.1,
        tables: str = r"(?i)emb(ed|edding)?s?\d*(_weight)?$",
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        lazy_update: bool = True,
        **kwargs: Any,
    ) -> None:
        if learning_rate is not None:
            learning_rate = _checks.number("learning_rate", learning_rate, allow_zero=True)
        elif kwargs.get("lr_scheduler") is None:
            learning_rate = DEFAULT_RATE
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum = _decay_rate("momentum", momentum)
        self.beta1 = _decay_rate("beta1", beta1)
        self.beta2 = _decay_rate("beta2", beta2)
        self.adam_ratio = _checks.number("adam_ratio", adam_ratio, allow_zero=True)
        self.epsilon = _checks.number("epsilon", epsilon)
        self.lazy_update = lazy_update
        try:
            self.tables = re.compile(tables)
        except (re.error, TypeError) as error:
            raise ValueError(f"tables must be a regular expression, got {tables!r}: {error}") from None

    def create_state(self, index: Any, weight: NDArray) -> Any:
        """One array, the momentum, for matrices; for the rest, Adam's pair of mean and second moment."""
        if self._holds_matrices(index, weight):
            return mx.nd.zeros_like(weight)
        stype = weight.stype if self.lazy_update else "default"
        return tuple(mx.nd.zeros(weight.shape, weight.context, weight.dtype, stype) for _ in range(2))

    def update(self, index: Any, weight: NDArray, grad: NDArray, state: Any) -> None:
        """Step `weight` in place."""
        self._update_count(index)
        rate, decay = self._get_lr(index), self._get_wd(index)
        scaling = {"rescale_grad": self.rescale_grad, "clip_gradient": self.clip_gradient or -1}
        if isinstance(state, NDArray):
            direction = self._direction(index, grad, state, scaling)
            mx.nd.sgd_update(weight, direction, lr=rate, wd=decay, out=weight)
            return
        rate, count = rate * self.adam_ratio, self._index_update_count[index]
        shared = {"lazy_update": self.lazy_update, "out": weight}
        if decay:  # The gradient only says which rows of a sparse table to shrink.
            mx.nd.sgd_update(weight, grad, lr=rate, wd=decay, rescale_grad=0, **shared)
        rate *= math.sqrt(1 - self.beta2**count) / (1 - self.beta1**count)
        averaging = {"beta1": self.beta1, "beta2": self.beta2, "epsilon": self.epsilon}
        mx.nd.adam_update(weight, grad, *state, lr=rate, **averaging, **scaling, **shared)

    def _constraint(self, index: Any) -> Constraint | None:
        param = self.param_dict.get(index)
        return param.constraint if is_constrained(param) else None

    def _holds_matrices(self, index: Any, weight: NDArray) -> bool:
        param, constraint = self.param_dict.get(index), self._constraint(index)
        name = self.idx2name.get(index, str(index)) if param is None else param.name
        is_sparse = weight.stype != "default" or (param is not None and has_sparse_gradient(param))
        if is_sparse or self.tables.search(name):
            return False
        if constraint is None:
            return 1 < len(weight) < weight.size
        manifold = constraint.working_manifold
        # Rows that are probabilities or points are no linear map, and mixing them would move the optimum.
        holds_points = manifold.one_rate_per_block and not manifold.is_spectral
        return len(manifold.var_shape) >= 2 and min(manifold.var_shape[-2:]) > 1 and not holds_points

    def _direction(self, index: Any, grad: NDArray, average: NDArray, scaling: dict[str, float]) -> NDArray:
        """Update the momentum, `average`, and return the orthogonalized direction of the step."""
        # With these, the operator gives momentum * average + gradient, rescaled and clipped, in one pass.
        options = {"lr": -1, "wd": self.momentum - 1, "lazy_update": False, **scaling}
        mx.nd.sgd_update(average, grad, out=average, **options)
        nesterov = mx.nd.sgd_update(average, grad, **options)
        grad = grad if grad.stype == "default" else grad.tostype("default")
        constraint = self._constraint(index)
        if constraint is None:
            return _orthogonalized(nesterov.flatten(), grad.reshape((len(grad), -1))).reshape(grad.shape)
        pairs = zip(constraint.variables(nesterov), constraint.variables(grad))
        return constraint.weight([_orthogonalized(matrices, gradients) for matrices, gradients in pairs])

    def __reduce_ex__(self, protocol: Any) -> Any:
        if protocol == 0:  # How a distributed kvstore sends an optimizer to its servers.
            raise ValueError(
                "Muon cannot run on a kvstore's servers, which see each weight as flat pieces. "
                "Use gluon_cdopt.ManifoldTrainer with kvstore='dist_sync', which updates on the workers"
            )
        return super().__reduce_ex__(protocol)


def _decay_rate(name: str, value: Any) -> float:
    rate = _checks.number(name, value, allow_zero=True)
    if rate >= 1:
        raise ValueError(f"{name} must be below 1, got {value!r}")
    return rate


def _orthogonalized(matrices: NDArray, gradients: NDArray) -> NDArray:
    """The same singular vectors over the last two axes, with singular values near 1. It works in place.

    A matrix with no gradient becomes zero. Its momentum only fades, and would give full steps for ever.
    """
    has_gradient = on_host([gradients])[0].any(axis=(-2, -1), keepdims=True)
    with editing(matrices) as values:
        wide = values if values.shape[-2] <= values.shape[-1] else values.swapaxes(-1, -2)
        X = wide.astype(np.result_type(wide.dtype, np.float32), copy=False)
        # Scaling by the largest entry first keeps the squares from overflowing, or vanishing.
        tiny = np.finfo(X.dtype).tiny
        X /= np.maximum(X.max((-2, -1), keepdims=True), -X.min((-2, -1), keepdims=True)) + tiny
        G = X @ X.swapaxes(-1, -2)
        squared_norms = np.einsum("...ii", G)[..., None, None] + tiny
        G /= squared_norms
        # The passes act on the small Gram matrix, and their product then acts once on X.
        a, b, c = QUINTIC
        identity = np.eye(G.shape[-1], dtype=G.dtype)
        product = None
        for remaining in reversed(range(PASSES)):
            factor = a * identity + b * G + c * (G @ G)
            product = factor if product is None else factor @ product
            if remaining:
                G = factor @ G @ factor
        wide[...] = (product * (has_gradient / np.sqrt(squared_norms))) @ X
    return matrices
