"""The loss against SciPy, and certificates against projected gradient descent."""

import gluon_cdopt as gc
from gluon_cdopt.lipschitz import GroupSort, MarginLoss, OrthogonalConv2D, certified_radius, lipschitz_bound
from gluon_cdopt.manifolds import Stiefel
from tests.support import (
    array,
    assert_close,
    assert_current_kind,
    assert_gradient,
    normal,
    numpy,
    ready,
    sequential,
)

import mxnet as mx
import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.datasets import load_digits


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
        (([[1, 2]], [2]), "from 0 to 1, got 2"),
        (([[1, 2]], [-1]), "got -1"),
        (([[1, 2]], [0.5]), "got 0.5"),
        (([[1, 2]], [0, 1]), "labels must be class indices"),
        (([[1]], [0]), "two classes"),
        (([[1, 2]], [0], 0), "bound"),
    ],
)
def test_radii_refuse_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        certified_radius(*arguments)


def flips(net, images, labels, radii, steps=15):
    """Which predictions projected gradient descent on the margin changes, each within its own radius."""
    shift, is_label, flipped = np.zeros_like(images), np.eye(10)[labels], np.zeros(len(labels), bool)
    radii = radii.reshape(-1, 1, 1, 1)

    def lengths(x):
        return np.sqrt((x**2).sum(axis=(1, 2, 3), keepdims=True))

    for _ in range(steps):
        x = array(images + shift)
        x.attach_grad()
        with mx.autograd.record():
            logits = net(x)
        flipped |= numpy(logits).argmax(axis=1) != labels
        logits.backward(array(np.eye(10)[(numpy(logits) - 1e9 * is_label).argmax(axis=1)] - is_label))
        shift += radii / 3 * numpy(x.grad) / lengths(numpy(x.grad))
        shift *= np.minimum(1, radii / lengths(shift))
    return flipped


def test_no_certified_prediction_flips_inside_its_radius():
    images, labels = load_digits(return_X_y=True)
    images = images.reshape(-1, 1, 8, 8) / 16
    net = sequential(
        OrthogonalConv2D(4, 3, padding=1), GroupSort(), OrthogonalConv2D(16, 3, 2, 1), GroupSort()
    )
    net.add(gc.ManifoldDense(10, manifold_class=Stiefel))
    trainer = gc.ManifoldTrainer(ready(net, hybrid=True).collect_params(), "adam", {"learning_rate": 0.01})
    for rows in np.random.randint(1600, size=(80, 64)):
        with mx.autograd.record():
            loss = MarginLoss(0.5, 0.25)(net(array(images[rows])), array(labels[rows]))
        loss.backward()
        trainer.step(64)
    images, labels, bound = images[1600:], labels[1600:], lipschitz_bound(net, (1, 1, 8, 8))
    radii = numpy(certified_radius(net(array(images)), labels, bound))
    assert bound == pytest.approx(1, abs=1e-3) and np.mean(radii > 0.25) > 0.6
    images, labels, radii = (x[radii > 1e-3] for x in (images, labels, radii))
    assert not flips(net, images, labels, 0.999 * radii).any()
    assert (
        flips(net, images, labels, 2 * radii).mean() > 0.9
    )  # The search is strong, and the radii are tight.
