"""A search for inputs whose prediction changes."""

from tests.support import array, numpy

import numpy as np


def flips(net, inputs, labels, radii, steps=6):
    """Which predictions projected gradient descent on the margin changes, each within its own radius.

    The gradient is by differences, since MXNet's is wrong for max pooling in inference.
    """
    shape, start = inputs.shape[1:], inputs.reshape(len(inputs), -1)
    (count, size), radii = start.shape, radii[:, None]
    nudges, shift = 1e-2 * np.eye(size + 1, size, -1), np.zeros_like(start)
    rows, flipped = np.arange(count), np.zeros(count, bool)
    for step in range(steps + 1):
        points = (start + shift)[:, None] + nudges
        logits = numpy(net(array(points.reshape(-1, *shape)))).reshape(count, size + 1, -1)
        flipped |= logits[:, 0].argmax(axis=1) != labels
        gaps = logits[rows, :, labels][..., None] - logits
        slopes = gaps[:, 1:] - gaps[:, :1]
        distances = gaps[:, 0] / (np.linalg.norm(slopes, axis=1) + 1e-30)
        distances[rows, labels] = np.inf
        slope = slopes[rows, :, distances.argmin(axis=1)]
        shift -= radii / (1 + step) * slope / (np.linalg.norm(slope, axis=1, keepdims=True) + 1e-30)
        shift *= radii / np.maximum(radii, np.linalg.norm(shift, axis=1, keepdims=True))
    return flipped
