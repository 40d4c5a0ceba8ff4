"""The gap between a label's logit and the runner-up: what it certifies, and a loss that widens it."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np
from mxnet.gluon.loss import SoftmaxCrossEntropyLoss
from mxnet.ndarray import NDArray

from .. import _checks
from .._arrays import Tensor, as_kind, from_numpy, in_current_mode, is_numpy_kind, legacy, stop_gradient
from .._checks import Shape
from ..nn._inputs import check_input

# The most that the difference of two logits can change, when the logits move by one in the 2-norm.
GAP_PER_DISTANCE = math.sqrt(2)
# The roundings that a logit is allowed when nothing is known of the network.
LOGIT_ROUNDINGS = 32


def _check_shapes(logits: Shape, labels: Shape) -> None:
    if len(logits) < 2 or logits[-1] < 2:
        raise ValueError(f"logits need the shape (samples, classes), with two classes or more; got {logits}")
    if labels not in (logits[:-1], (*logits[:-1], 1)):
        raise ValueError(f"labels must be class indices of shape {logits[:-1]}, got shape {labels}")


def class_indices(labels: Any, logits: Shape) -> np.ndarray:
    """`labels` as integers, with one for each row of an array of shape `logits`."""
    indices = _checks.real_array("labels", labels)
    _check_shapes(logits, indices.shape)
    if (strays := indices[~np.isin(indices, np.arange(logits[-1]))]).size:
        raise ValueError(f"labels must be whole numbers from 0 to {logits[-1] - 1}, got {strays[0]:g}")
    return indices.reshape(logits[:-1]).astype(int)


def certified_radius(logits: Any, labels: Any, bound: float) -> Any:
    """``(the label's logit - the largest other) / (sqrt(2) * bound)``, less the rounding of the two logits.

    This is the formula alone, for logits that come without their network. It is a certificate only if they
    were taken in inference, from finite inputs of the bound's shape, by a network that keeps samples apart
    and has no values much larger than its logits. `certify` sees to all of that.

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
        Of the kind of `logits`. It is 0 where the prediction is wrong or tied, or a logit has overflowed.

    Examples
    --------
    >>> certified_radius(np.array([[3.0, 1.0, 0.0], [3.0, 1.0, 0.0]]), [0, 1], bound=1).round(3)
    array([1.414, 0.   ])
    """
    bound = _checks.number("bound", bound)
    scores, given = _checks.real_array("logits", logits), np.dtype(getattr(logits, "dtype", np.float32))
    is_label = class_indices(labels, scores.shape)[..., None] == np.arange(scores.shape[-1])
    limits = np.finfo(given if given.kind == "f" else np.float32)
    # Max pooling turns a window of NaN into the lowest finite number.
    scores[~(np.abs(scores) < math.sqrt(limits.max)).all(axis=-1)] = 0
    scores += np.where(is_label, -1, 1) * LOGIT_ROUNDINGS * float(limits.eps) * np.abs(scores)
    gaps = scores[is_label].reshape(scores.shape[:-1]) - np.where(is_label, -np.inf, scores).max(axis=-1)
    dtype = np.float64 if given == np.float64 else np.float32
    radii = (np.maximum(gaps, 0) / (GAP_PER_DISTANCE * bound)).astype(dtype)
    if isinstance(logits, NDArray):
        return as_kind(from_numpy(radii, ctx=legacy(logits).context), is_numpy_kind(logits))
    return radii if isinstance(logits, np.ndarray) else in_current_mode(from_numpy(radii))


class MarginLoss(SoftmaxCrossEntropyLoss):
    """The cross-entropy of ``(logits - sqrt(2) * margin * onehot(label)) / temperature``.

    It maps logits ``(N, classes)`` and class indices ``(N,)`` to losses ``(N,)``, and takes
    `sample_weight` as Gluon's losses do. A label that is no class has a loss of NaN or infinity.

    Parameters
    ----------
    margin : float
        The radius to train for, in a network whose bound is one.
    temperature : float
        Such a network cannot scale its logits up, so this does. Lower favours accuracy, higher radius.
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
        if not hasattr(label, "as_nd_ndarray"):
            raise TypeError(f"{self.name} takes its labels as an MXNet array, got {type(label).__name__}")
        logits_shape, label_shape = check_input(self, logits), check_input(self, label)
        if logits_shape is not None and label_shape is not None:
            _check_shapes(logits_shape, label_shape)
        scores, indices = legacy(logits), F.cast(legacy(label), dtype="float32")
        classes = F.cast(F.contrib.arange_like(stop_gradient(scores), axis=-1), dtype="float32")
        is_label = F.broadcast_equal(indices.reshape((-1, 1)), classes.reshape((1, -1)))
        is_label = F.reshape_like(is_label, F.cast(scores, dtype="float32"))
        handicapped = scores - GAP_PER_DISTANCE * self._margin
        shifted = F.where(is_label, handicapped, scores)
        # A graph cannot raise, and Gluon would clip a stray label to a class. This weighs it by 1 / 0.
        ones = F.ones_like(scores)
        weights = 1 / F.sum(F.where(is_label, ones, F.zeros_like(ones)), axis=-1, keepdims=True)
        if sample_weight is not None:
            weights = F.broadcast_mul(weights, legacy(sample_weight))
        return super().hybrid_forward(F, *in_current_mode([shifted / self._temperature, indices, weights]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(margin={self._margin:g}, temperature={self._temperature:g})"
