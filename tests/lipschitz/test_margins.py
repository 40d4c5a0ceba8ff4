"""The loss against SciPy, and the formula for a radius by hand."""

from gluon_cdopt.lipschitz import MarginLoss, certified_radius
from tests.support import (
    array,
    assert_close,
    assert_current_kind,
    assert_gradient,
    normal,
    numpy,
    ready,
)

import mxnet as mx
import numpy as np
import pytest
from scipy.special import log_softmax


@pytest.mark.parametrize("label_type", ["float32", "int64"])
def test_the_loss_and_its_gradient(label_type, mode, hybrid, dtype):
    loss, labels, weights = ready(MarginLoss(0.5, 0.25, weight=3), hybrid), [3, 0, 1], np.array([1, 2, 0.5])

    def expected(logits):
        shifted = 4 * (logits - 0.5 * np.sqrt(2) * np.eye(4)[labels])
        return -3 * weights * log_softmax(shifted, axis=1)[range(3), labels]

    logits = normal(3, 4, dtype=dtype)
    logits.attach_grad("add")
    for _ in range(2):
        with mx.autograd.record():
            values = loss(logits, array(labels, label_type), array(weights[:, None], dtype))
        values.backward()
    assert_current_kind(values)
    assert_close(values, expected(numpy(logits)))
    assert_gradient(logits.grad / 2, lambda z: expected(z).sum(), numpy(logits), 1e-5)


def test_the_loss_refuses_bad_arguments(hybrid):
    with pytest.raises(ValueError, match="margin"):
        MarginLoss(-1, 1)
    with pytest.raises(ValueError, match="temperature"):
        MarginLoss(1, 0)
    with pytest.raises(TypeError, match="labels as an MXNet array"):
        MarginLoss(1, 1)(normal(2, 3), [0, 1])
    with pytest.raises(ValueError, match=r"class indices of shape \(3,\)"):
        ready(MarginLoss(1, 1), hybrid)(normal(3, 3), array(np.eye(3)))


def test_radii_by_hand_in_the_kind_of_the_logits(mode):
    logits = [[1, 4, 2], [1, 4, 2], [3, 3, 0], [np.nan, 1, 0], [np.inf, 1, 0], [-5, -9, -1]]
    labels, expected = [1, 2, 0, 1, 0, 2], np.array([1, 0, 0, 0, 0, 2]) / np.sqrt(2)
    on_device = certified_radius(array(logits, "float64", mx.cpu(1)), array(labels, "int32"), bound=2)
    from_lists = certified_radius(logits, labels, 2)
    in_numpy = certified_radius(np.array(logits), np.array(labels)[:, None], np.float32(2))
    assert (on_device.ctx, on_device.dtype, type(in_numpy)) == (mx.cpu(1), np.float64, np.ndarray)
    assert_current_kind(on_device)
    assert_current_kind(from_lists)
    for radii in on_device, from_lists, in_numpy:
        assert_close(radii, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2]], [2], 1), "from 0 to 1, got 2"),
        (([[1, 2]], [-1], 1), "got -1"),
        (([[1, 2]], [0.5], 1), "got 0.5"),
        (([[1, 2]], [0, 1], 1), "labels must be class indices"),
        (([[1]], [0], 1), "two classes"),
        (([[1, 2]], [0], 0), "bound"),
    ],
)
def test_radii_refuse_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        certified_radius(*arguments)


def test_radii_need_a_bound_and_allow_for_rounding():
    with pytest.raises(TypeError, match="bound"):
        certified_radius([[1, 2]], [1])
    logits = np.array([[1000.001, 1000], [0, -3.4e38]])
    assert not certified_radius(logits.astype("float32"), [0, 0], 1).any()
    assert certified_radius(logits, [0, 0], 1)[0] == pytest.approx(0.001 / np.sqrt(2))


def test_a_label_that_is_no_class_has_no_finite_loss(mode, hybrid):
    loss, logits = ready(MarginLoss(0.5, 0.25), hybrid), array(np.tile([0, 0, 50], (6, 1)))
    for weights in (), (array(np.ones((6, 1))),):
        loss.hybridize(hybrid)
        values = loss(logits, array([1, 2, 3, -1, 0.5, np.nan]), *weights)
        assert np.isfinite(numpy(values)).tolist() == [True, True, False, False, False, False]
