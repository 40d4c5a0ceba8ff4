"""The trainer that keeps constrained weights on their manifolds."""

from __future__ import annotations

import itertools
import math
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from . import _checks, _reads, _stepping
from ._gluon.local_update import LocalUpdateTrainer
from ._gluon.parameter import ManifoldParameter, is_constrained
from ._gluon.stacks import Bundle

# With a sparse gradient, these move only its rows, unless lazy_update is off.
ROW_WISE_OPTIMIZERS = (mx.optimizer.SGD, mx.optimizer.Adam, mx.optimizer.AdaGrad)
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
        return moved

    def _unusable(self, bundles: list[Bundle], gradients: list[NDArray]) -> dict[Parameter, str]:
        suspects: dict[Parameter, NDArray] = {}
        for bundle, gradient in itertools.compress(zip(bundles, gradients), _overflows(gradients)):
            suspects.update(zip(bundle.params, gradient if bundle.is_stack else [gradient]))
        not_finite, too_large = {}, {}
        for param in sorted(suspects, key=self._indices.__getitem__):
            values = _stored(suspects[param]).asnumpy()
            largest = float(np.abs(values).max())
            # Optimizers square the gradient. A state that has overflowed never recovers.
            limit = math.sqrt(np.finfo(np.result_type(values.dtype, np.float32)).max)
            if not math.isfinite(largest):
                not_finite[param] = "holds NaN or infinity"
            elif largest * self._optimizer.rescale_grad > limit and not self._optimizer.clip_gradient:
                too_large[param] = f"reaches {largest:.3g}, whose square overflows"
        if too_large and not not_finite and self._repair_starts(self._trainable):
            for param in too_large:  # It was taken at a far start, and says nothing of the repaired weights.
                mx.nd.zeros_like(suspects[param], out=suspects[param])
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

    def _step(self, bundles: list[Bundle], gradients: list[NDArray]) -> None:
        self._repair_starts([param for bundle in bundles for param in bundle.params])
        with mx.autograd.pause():
            weights = [bundle.weight() for bundle in bundles]
            parts: list[_stepping.Part] = []
            for place, (bundle, weight) in enumerate(zip(bundles, weights)):
                if not is_constrained(first := bundle.params[0]):
                    continue
                if bundle.is_sparse and first.constraint.is_row_wise and self._moves_only_given_rows():
                    indices = gradients[place].indices
                    parts += [_stepping.Rows([first], weight, indices)] if indices.size else []
                    continue
                if bundle.is_sparse:
                    gradients[place] = gradients[place].tostype("default")
                parts.append((_stepping.Stack if bundle.is_stack else _stepping.Part)(bundle.params, weight))
            with _stepping.guarded(parts, self._max_step, self._tolerance):
                self._optimize(bundles, gradients, weights)
            for bundle, weight in zip(bundles, weights):
                bundle.store(weight)

    def _moves_only_given_rows(self) -> bool:
        optimizer = self._optimizer
        if type(optimizer) is mx.optimizer.AdaGrad and optimizer.wd:
            return False  # Its sparse update refuses weight decay.
        return type(optimizer) in ROW_WISE_OPTIMIZERS and getattr(optimizer, "lazy_update", True)


def _stored(gradient: NDArray) -> NDArray:
    return gradient if gradient.stype == "default" else gradient.data


def _overflows(gradients: list[NDArray]) -> list[bool]:
    """Whether each has a squared norm that is not finite, in one read."""
    squares = {}
    for place, values in enumerate(map(_stored, gradients)):
        if values.size:
            flat = values.reshape((-1,))
            flat = flat if flat.dtype in (np.float32, np.float64) else flat.astype("float32")
            squares[place] = mx.nd.dot(flat, flat)
    totals = dict(zip(squares, _reads.read(list(squares.values()))))
    return [place in totals and not math.isfinite(totals[place][0]) for place in range(len(gradients))]
