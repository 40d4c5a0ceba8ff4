"""The trainer that keeps constrained weights on their manifolds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from . import _checks
from ._gluon.parameter import ManifoldParameter, is_constrained
from ._gluon.trainer import LocalUpdateTrainer
from ._ops import squared_norms
from .errors import InfeasibleWeightError

# A gradient up to this size is quicker to read back whole than to reduce first.
MAX_ENTRIES_TO_READ = 65536


class ManifoldTrainer(LocalUpdateTrainer):
    """A `gluon.Trainer` that keeps every constrained weight feasible, with no penalty to tune.

    After the optimizer's update it caps each constrained weight's step, and moves the weight back
    toward its manifold if it has drifted. Other parameters update as under the stock trainer.

    Parameters
    ----------
    params, optimizer, optimizer_params, kvstore, compression_params, update_on_kvstore
        As in `mxnet.gluon.Trainer`. Updating on the kvstore, and ``dist_async``, are refused.
    tolerance : float
        The bound on ``||C(A(W))||_F`` of each constrained weight after each step.
    max_step : float
        The longest step, as a fraction of the norm of the matrix (or oblique row) that it moves.

    Raises
    ------
    FloatingPointError
        From `step` or `update`, if a gradient is not finite. No weight or optimizer state has changed.
    InfeasibleWeightError
        If a weight starts where it cannot be repaired, such as at zero.

    Examples
    --------
    >>> from gluon_cdopt import ManifoldDense, feasibility_report
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldDense(4, in_units=8, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> trainer = ManifoldTrainer(layer.collect_params(), "sgd", {"learning_rate": 100})
    >>> with mx.autograd.record():
    ...     loss = layer(mx.nd.ones((2, 8)))
    >>> loss.backward()
    >>> trainer.step(2)
    >>> feasibility_report(layer)["weight"].effective <= 1e-3
    True
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        kvstore: Any = "device",
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
        *,
        tolerance: float = 1e-3,
        max_step: float = 0.05,
    ) -> None:
        self._tolerance = _checks.number("tolerance", tolerance)
        self._max_step = _checks.number("max_step", max_step)
        store_type = str(getattr(kvstore, "type", kvstore)).lower()
        if update_on_kvstore or "async" in store_type:
            setting = "update_on_kvstore=True" if update_on_kvstore else f"kvstore={store_type!r}"
            raise ValueError(
                f"{setting} updates the weights on the kvstore, where restoring them to their manifolds "
                "would be lost. Leave update_on_kvstore unset, and use 'device' or 'dist_sync'"
            )
        super().__init__(params, optimizer, optimizer_params, kvstore, compression_params)
        self._checked_revisions: dict[ManifoldParameter, int] = {}
        self._repair_starts([param for param in self._trainable if is_constrained(param) and param.has_data])
        if "dist" in store_type:
            self._join_cluster()

    def _repair_starts(self, params: list[ManifoldParameter]) -> None:
        """Bring onto their manifolds the values that were set from outside; all of them, or none."""
        unchecked = [param for param in params if self._checked_revisions.get(param) != param.revision]
        repaired = [param.raw().copy() for param in unchecked]
        for param, weight in zip(unchecked, repaired):
            with _naming(param):
                param.constraint.restore(weight, self._tolerance)
        for param, weight in zip(unchecked, repaired):
            param.assign(weight)
            self._checked_revisions[param] = param.revision

    def _guard(self, params: list[Parameter], update: Callable[[], None]) -> None:
        _require_finite_gradients(params)
        constrained = [param for param in params if is_constrained(param)]
        self._repair_starts(constrained)
        previous = [param.raw().copy() for param in constrained]
        update()
        try:
            for param, before in zip(constrained, previous):
                with _naming(param):
                    param.constraint.finish_step(before, param.raw(), self._max_step, self._tolerance)
        except InfeasibleWeightError:
            for param, before in zip(constrained, previous):
                param.assign(before)
            raise


@contextlib.contextmanager
def _naming(param: Parameter) -> Iterator[None]:
    try:
        yield
    except InfeasibleWeightError as error:
        raise InfeasibleWeightError(f"cannot keep {param.name} feasible: {error}", error.violation) from None


def _stored_gradient(param: Parameter) -> NDArray:
    gradient = param.list_grad()[0].as_nd_ndarray()
    return gradient if gradient.stype == "default" else gradient.data


def _require_finite_gradients(params: list[Parameter]) -> None:
    gradients = [_stored_gradient(param) for param in params]
    # A squared norm is MXNet's fastest pass over an array. It can overflow, so confirm what it flags.
    screens = [
        g if g.size <= MAX_ENTRIES_TO_READ else squared_norms(g.astype("float32", copy=False))
        for g in gradients
    ]
    for param, gradient, screen in zip(params, gradients, screens):
        if screen.size and not any(np.isfinite(array.asnumpy()).all() for array in (screen, gradient)):
            raise FloatingPointError(
                f"the gradient of {param.name} holds NaN or infinity. Nothing was updated, so you can skip "
                "this batch (after zero_grad(), if you accumulate gradients)"
            )
