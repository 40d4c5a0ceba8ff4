"""The gap between a label's logit and the runner-up: what it certifies, and a loss that widens it."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np
from mxnet.gluon.loss import SoftmaxCrossEntropyLoss
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .. import _checks
from .._arrays import (
    Tensor,
    as_kind,
    from_numpy,
    in_current_mode,
    is_numpy_kind,
    legacy,
    operators,
    stop_gradient,
)
from .._checks import Shape
from ..nn._inputs import check_input

# If the logits move by one in the 2-norm, the gap between two of them changes by at most this.
GAP_PER_DISTANCE = math.sqrt(2)
# The rounding errors that each logit is allowed, when nothing is known of the network.
LOGIT_ROUNDINGS = 32


def _check_shapes(logits_shape: Shape, labels_shape: Shape) -> None:
    if len(logits_shape) < 2 or logits_shape[-1] < 2:
        raise ValueError(
            f"logits need the shape (samples, classes), with two classes or more; got {logits_shape}"
        )
    samples = logits_shape[:-1]
    as_column = (*samples, 1)
    if labels_shape not in (samples, as_column):
        raise ValueError(f"labels must be class indices of shape {samples}, got shape {labels_shape}")


def class_indices(labels: Any, logits_shape: Shape) -> np.ndarray:
    """`labels` as integers, one for each row of the logits. It raises unless each names a class."""
    indices = _checks.real_array("labels", labels)
    _check_shapes(logits_shape, indices.shape)
    classes = logits_shape[-1]
    invalid = indices[~np.isin(indices, np.arange(classes))]
    if invalid.size:
        raise ValueError(f"labels must be whole numbers from 0 to {classes - 1}, got {invalid[0]:g}")
    return indices.reshape(logits_shape[:-1]).astype(int)


def certified_radius(logits: Any, labels: Any, bound: float) -> Any:
    """``(the label's logit - the largest other) / (sqrt(2) * bound)``, less the rounding of the two logits.

    Use it for logits that come without their network, and otherwise use `certify`. The result is a
    certificate only under conditions that `certify` checks and this function cannot: the logits were
    computed in inference, from finite inputs of the shape that the bound was taken for; the samples of a
    batch do not affect each other; and no value inside the network is much larger than the logits.

    Parameters
    ----------
    logits : array or list, ``(N, classes)``
        The network's output in inference mode.
    labels : array or list, ``(N,)``
        Class indices.
    bound : float
        The network's `lipschitz_bound`.

    Returns
    -------
    array, ``(N,)``
        A NumPy array for NumPy logits, and otherwise an MXNet array. It is 0 where the prediction is wrong
        or tied, or a logit has overflowed.

    Examples
    --------
    >>> certified_radius(np.array([[3.0, 1.0, 0.0], [3.0, 1.0, 0.0]]), [0, 1], bound=1).round(3)
    array([1.414, 0.   ])
    """
    bound = _checks.number("bound", bound)
    scores = _checks.real_array("logits", logits)
    is_label = class_indices(labels, scores.shape)[..., None] == np.arange(scores.shape[-1])
    given_dtype = np.dtype(getattr(logits, "dtype", np.float32))
    limits = np.finfo(given_dtype if given_dtype.kind == "f" else np.float32)

    # A huge logit counts as an overflow, since max pooling turns a window of NaN into the lowest number.
    is_sound = (np.abs(scores) < math.sqrt(limits.max)).all(axis=-1)
    scores[~is_sound] = 0
    errors = LOGIT_ROUNDINGS * float(limits.eps) * np.abs(scores)
    of_label = (scores - errors)[is_label].reshape(scores.shape[:-1])
    of_runner_up = np.where(is_label, -np.inf, scores + errors).max(axis=-1)
    radii = np.maximum(of_label - of_runner_up, 0) / (GAP_PER_DISTANCE * bound)

    radii = radii.astype(np.float64 if given_dtype == np.float64 else np.float32)
    if isinstance(logits, np.ndarray):
        return radii
    if isinstance(logits, NDArray):
        return as_kind(from_numpy(radii, ctx=legacy(logits).context), is_numpy_kind(logits))
    return in_current_mode(from_numpy(radii))


def _is_label(scores: Tensor, indices: Tensor) -> Tensor:
    """With the shape of `scores`: 1 at each sample's label, and 0 elsewhere."""
    F = operators(scores)
    # The operator one_hot needs the number of classes, which a symbol does not know.
    classes = F.cast(F.contrib.arange_like(stop_gradient(scores), axis=-1), dtype="float32")
    matches = F.broadcast_equal(indices.reshape((-1, 1)), classes.reshape((1, -1)))
    return F.reshape_like(matches, F.cast(scores, dtype="float32"))


class MarginLoss(SoftmaxCrossEntropyLoss):
    """The cross-entropy of ``(logits - sqrt(2) * margin * onehot(label)) / temperature``.

    It takes logits ``(N, classes)`` and class indices ``(N,)``, and returns losses ``(N,)``. It takes
    `sample_weight` as Gluon's losses do. A label that names no class gets a loss of NaN or infinity.

    Parameters
    ----------
    margin : float
        The radius to train for, in a network whose Lipschitz bound is one.
    temperature : float
        Such a network cannot scale its logits up, so the loss divides them by this number. A lower
        temperature favours accuracy, and a higher one favours large radii.
    weight, batch_axis, **kwargs
        Those of `mxnet.gluon.loss.Loss`.

    Examples
    --------
    >>> loss = MarginLoss(margin=1, temperature=0.25)
    >>> loss(mx.nd.array([[2**0.5, 0], [4, 0]]), mx.nd.array([0, 0])).asnumpy().round(3)
    array([0.693, 0.   ], dtype=float32)
    """

    def __init__(
        self,
        margin: float,
        temperature: float,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight=weight, batch_axis=batch_axis, **kwargs)
        self._margin = _checks.number("margin", margin, allow_zero=True)
        self._temperature = _checks.number("temperature", temperature)

    def hybrid_forward(
        self, F: ModuleType, logits: Tensor, label: Tensor, sample_weight: Tensor | None = None
    ) -> Tensor:
        if not isinstance(label, (NDArray, Symbol)):
            raise TypeError(f"{self.name} takes its labels as an MXNet array, got {type(label).__name__}")
        logits_shape, labels_shape = check_input(self, logits), check_input(self, label)
        if logits_shape is not None and labels_shape is not None:
            _check_shapes(logits_shape, labels_shape)

        scores = legacy(logits)
        indices = F.cast(legacy(label), dtype="float32")
        is_label = _is_label(scores, indices)
        lowered = F.where(is_label, scores - GAP_PER_DISTANCE * self._margin, scores)

        # Gluon would clip an invalid label to a class, and a graph cannot raise. So each loss is divided by
        # the number of classes that its label matches: one, or for an invalid label zero.
        ones = F.ones_like(scores)
        matches = F.sum(F.where(is_label, ones, F.zeros_like(ones)), axis=-1, keepdims=True)
        weights = 1 / matches
        if sample_weight is not None:
            weights = F.broadcast_mul(weights, legacy(sample_weight))
        return super().hybrid_forward(F, *in_current_mode([lowered / self._temperature, indices, weights]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(margin={self._margin:g}, temperature={self._temperature:g})"
