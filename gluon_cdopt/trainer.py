"""The trainer that keeps constrained weights on their manifolds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from . import _checks, _kernels, _reads, _stepping
from ._arrays import legacy
from ._gluon.local_update import LocalUpdateTrainer
from ._gluon.parameter import ManifoldParameter, is_constrained

# With a sparse gradient, these move only its rows, unless lazy_update is off.
ROW_WISE_OPTIMIZERS = (mx.optimizer.SGD, mx.optimizer.Adam, mx.optimizer.AdaGrad, mx.optimizer.Ftrl)
# A weight with an entry beyond this has diverged, and a later batch will not mend it.
DIVERGED = 1e9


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
        The longest step, as a fraction of the norm of the matrix (or row) that it moves. Linear
        subspaces, such as `Symmetric`, have no cap.

    Raises
    ------
    FloatingPointError
        From `step` or `update`, if a gradient or its square is not finite. No weight, optimizer state or
        running statistic has then changed. Also if a weight is not finite, or the step would make it so.
    InfeasibleWeightError
        If a weight starts where it cannot be repaired, such as at zero.

    Warns
    -----
    ManifoldWarning
        If a weight is stuck, because no part of its step can be kept feasible.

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
        self._parts: tuple[list[ManifoldParameter], list[_stepping.Part]] = ([], [])
        self._repair_starts([param for param in self._trainable if is_constrained(param) and param.has_data])
        self._join_cluster()

    def _repair_starts(self, params: list[Parameter]) -> bool:
        """Bring onto their manifolds the values that were set from outside. Returns whether any moved."""
        constrained = filter(is_constrained, params)
        unchecked = [param for param in constrained if self._checked_revisions.get(param) != param.revision]
        if not unchecked:
            return False
        with mx.autograd.pause():
            moved = _stepping.repair(unchecked, self._tolerance)
        self._checked_revisions.update((param, param.revision) for param in unchecked)
        self._parts = ([], [])
        return moved

    def _unusable(self, params: list[Parameter], copy: int) -> dict[Parameter, str]:
        gradients = [_stored(param.list_grad()[copy]) for param in params]
        not_finite, too_large = {}, {}
        for index in _suspects(gradients):
            values = gradients[index].asnumpy()
            largest = float(np.abs(values).max())
            # Optimizers square the gradient. A state that has overflowed never recovers.
            limit = math.sqrt(np.finfo(np.result_type(values.dtype, np.float32)).max)
            if not math.isfinite(largest):
                not_finite[params[index]] = "holds NaN or infinity"
            elif largest * self._optimizer.rescale_grad > limit and not self._optimizer.clip_gradient:
                too_large[params[index]] = f"reaches {largest:.3g}, whose square overflows"
        if too_large and not not_finite and self._repair_starts(params):
            for param in too_large:  # It was taken at a far start, and says nothing of the repaired weights.
                param.zero_grad()
            return {}
        return {**not_finite, **too_large}

    def _refuse(self, unusable: dict[Parameter, str]) -> None:
        param, cause = next(iter(unusable.items()))
        for other in self._trainable:
            largest = float(np.abs(other.list_data()[0].asnumpy()).max())
            if not largest <= DIVERGED:
                state = f"has diverged, to {largest:.3g}" if math.isfinite(largest) else "is not finite"
                raise FloatingPointError(
                    f"the weight {other.name} {state}, and the gradient of {param.name} {cause}. "
                    "Nothing was updated. Resume from a checkpoint, with a lower learning rate"
                )
        raise FloatingPointError(
            f"the gradient of {param.name} {cause}. Nothing was updated, so you can skip "
            "this batch (after zero_grad(), if you accumulate gradients)"
        )

    def _guard(self, params: list[Parameter], update: Callable[[list[NDArray]], None]) -> None:
        self._repair_starts(params)
        gradients, whole, parts = [], [], []
        for param in params:
            gradient = param.list_grad()[0]
            if not is_constrained(param):
                pass
            elif gradient.stype == "default":
                whole.append(param)
            elif param.constraint.is_row_wise and self._moves_only_given_rows():
                indices = gradient.indices
                parts += [_stepping.Rows(param, indices)] if indices.size else []
            else:
                gradient = gradient.tostype("default")
                whole.append(param)
            gradients.append(gradient)
        if whole != self._parts[0]:
            self._parts = (whole, _stepping.stacked(whole))
        self._take_step([*parts, *self._parts[1]], lambda: update(gradients))

    def _moves_only_given_rows(self) -> bool:
        optimizer = self._optimizer
        if type(optimizer) is mx.optimizer.AdaGrad and optimizer.wd:
            return False  # Its sparse update refuses weight decay.
        return type(optimizer) in ROW_WISE_OPTIMIZERS and getattr(optimizer, "lazy_update", True)

    def _take_step(self, parts: list[_stepping.Part], update: Callable[[], None]) -> None:
        with mx.autograd.pause():
            before = [part.gather(keep=True) for part in parts]
            try:
                update()
                _stepping.finish_steps(parts, before, self._max_step, self._tolerance)
            except BaseException:  # A notebook's stop button too.
                for part, variables in zip(parts, before):
                    part.scatter(variables)
                raise


def _stored(gradient: NDArray) -> NDArray:
    return legacy(gradient) if gradient.stype == "default" else gradient.data


def _suspects(arrays: list[NDArray]) -> list[int]:
    """Which arrays have a squared norm that is not finite, in one read."""
    small: dict[Any, list[int]] = {}
    order, squares = [], []
    for index, array in enumerate(arrays):
        size, dtype = array.size, array.dtype
        if size > _kernels.SMALL_ARRAY and dtype != np.float16:
            order.append(index)
            squares.append(_kernels.inner(array, array))
        elif size:
            small.setdefault(dtype, []).append(index)
    for indices in small.values():
        order += indices
        squares.append(mx.nd.multi_sum_sq(*(arrays[index] for index in indices), num_arrays=len(indices)))
    values = [value for part in _reads.read(squares) for value in part.ravel().tolist()]
    return sorted(index for index, value in zip(order, values) if not math.isfinite(value))
