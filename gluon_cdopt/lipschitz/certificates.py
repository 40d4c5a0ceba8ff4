"""For each sample, a radius within which a network's prediction cannot change."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, nn
from mxnet.ndarray import NDArray
from scipy.spatial.distance import cdist
from tqdm import tqdm

from .. import _checks
from .._arrays import from_numpy, in_current_mode
from .._gluon import blocks
from ._layers import setting
from ._norms import largest_magnitude
from ._proof import Proof, prove
from ._weights import Placement, placement
from .margins import GAP_PER_DISTANCE, class_indices

# The inputs go through the network in batches of about this many entries.
BATCH_ENTRIES = 2**17


def certify(net: Block, inputs: Any, labels: Any) -> NDArray:
    """How far each input can move, in the 2-norm, while its prediction in inference stays its label.

    A radius holds in any batch, and on each of the network's contexts. It is shortened by an allowance
    for rounding. The network is bounded once, at the size of these inputs, and then runs on them in
    batches. If it ends in a dense layer, each pair of classes gets its own bound.

    Parameters
    ----------
    net : Block
        A network that `lipschitz_bound` accepts, and that returns logits ``(N, classes)``. If it returns
        one logit, the prediction is 1 where that is positive, and 0 where it is negative.
    inputs : array or list, ``(N, ...)``
        It may be a whole test set.
    labels : array or list, ``(N,)``
        Class indices.

    Returns
    -------
    MXNet array, ``(N,)``
        It is 0 where the prediction is wrong or tied, or the input is not finite.

    Raises
    ------
    TypeError, ValueError
        Where `lipschitz_bound` raises, and if a block lets the samples of a batch affect each other.

    Examples
    --------
    >>> net = mx.gluon.nn.Dense(2, weight_initializer=mx.init.Constant([[1, 0], [-1, 0]]), in_units=2)
    >>> net.initialize()
    >>> certify(net, [[3, 5], [-2, 0], [-2, 0]], [0, 1, 0]).asnumpy().round(3)
    array([3., 2., 0.], dtype=float32)
    """
    inputs, input_dtype = _as_array(inputs)
    if inputs.ndim < 2 or not inputs.size:
        raise ValueError(f"inputs need the shape (samples, ...), with at least one entry; got {inputs.shape}")
    if blocks.casts_automatically():
        raise ValueError("cannot allow for the rounding of mixed precision: certify without amp.init()")
    input_ctx = inputs.ctx if isinstance(inputs, NDArray) else None
    dtype, contexts = placement(net, default=Placement(input_dtype, [input_ctx]))

    proof = prove(net, (1, *inputs.shape[1:]), dtype, contexts[0])
    gap_bounds = _gap_bounds(proof)
    count = len(inputs)
    indices = class_indices(labels, (count, len(gap_bounds)))

    radii = np.full(count, np.inf)
    batch_size = max(1, BATCH_ENTRIES * count // inputs.size)
    with mx.autograd.pause(), tqdm(desc="certify", total=count, unit="sample", delay=1) as progress:
        for start in range(0, count, batch_size):
            rows = slice(start, min(start + batch_size, count))
            batch = _checks.real_array("inputs", inputs[rows])
            norms = np.hypot.reduce(np.abs(batch).reshape(len(batch), -1), axis=1)  # It cannot overflow.
            for ctx in contexts:  # Each context keeps its own running statistics.
                with np.errstate(all="ignore"):
                    logits = _logits(net, batch, dtype, ctx)
                    radii_on_ctx = _radii(proof, gap_bounds, logits, indices[rows], norms)
                radii[rows] = np.minimum(radii[rows], radii_on_ctx)
            progress.update(len(batch))

    radii = np.minimum(radii, np.finfo(dtype).max)
    return in_current_mode(from_numpy(radii, dtype, input_ctx or contexts[0]))


def _as_array(inputs: Any) -> tuple[Any, str]:
    """`inputs` as an MXNet or NumPy array, and the dtype for a network that has no parameters to set one."""
    if not isinstance(inputs, (NDArray, np.ndarray)):
        return _checks.real_array("inputs", inputs), "float32"
    if inputs.dtype == np.float64:
        return inputs, "float64"
    return inputs, "float32"


def _logits(net: Block, batch: np.ndarray, dtype: Any, ctx: mx.Context | None) -> np.ndarray:
    """The network's output as ``(N, classes)``. One logit becomes two, of which the first is zero."""
    output = net(in_current_mode(from_numpy(batch, dtype, ctx)))
    logits = _checks.real_array("logits", output).reshape(len(batch), -1)
    if logits.shape[1] == 1:
        return np.hstack([np.zeros_like(logits), logits])
    return logits


def _gap_bounds(proof: Proof) -> np.ndarray:
    """For each pair of classes, the Lipschitz bound of their gap, which is the difference of their logits."""
    if proof.mixes_samples:
        raise ValueError(
            f"cannot certify through {proof.mixes_samples}: its output for one sample depends on the rest of "
            "the batch, or on the sample's place in it. Let it work on the axes after the first"
        )
    shape, classes = proof.at_zero.shape, proof.at_zero.size
    if classes != max(shape):
        raise ValueError(f"net must give logits of shape (samples, classes), but one sample gives {shape}")

    if classes == 1:
        last = proof.last_layer
        if isinstance(last, nn.Activation) and setting(last, "act_type") == "sigmoid":
            raise ValueError("one logit means its sign, but a sigmoid is never negative: certify without it")
        return np.full((2, 2), proof.bound)
    if proof.head is None or len(proof.head.weight) != classes:
        return np.broadcast_to(GAP_PER_DISTANCE * proof.bound, (classes, classes))

    # After a dense layer, a gap is the product with the difference of two rows of the weight.
    scale = largest_magnitude(proof.head.weight)
    rows = proof.head.weight / scale
    return cdist(rows, rows) * (scale * proof.head.bound_before)


def _radii(
    proof: Proof, gap_bounds: np.ndarray, logits: np.ndarray, labels: np.ndarray, input_norms: np.ndarray
) -> np.ndarray:
    """For each sample, how far its input must move before its label's lead over some class can be lost."""
    at_labels = (np.arange(len(labels)), labels)
    gaps = logits[at_labels][:, None] - logits

    # A gap is rounded twice: at this input, and at the moved one. The moved input's norm may be larger by
    # the radius, and that part of its error acts like a larger bound.
    gap_error = proof.error.times(GAP_PER_DISTANCE)
    errors = gap_error.constant + gap_error.per_input_norm * input_norms
    by_class = (gaps - 2 * errors[:, None]) / (gap_bounds[labels] + gap_error.per_input_norm)
    by_class[at_labels] = np.inf

    radii = np.minimum(by_class.min(axis=1), proof.max_input_norm - input_norms)
    is_certified = (radii > 0) & np.isfinite(logits).all(axis=1)
    return np.where(is_certified, radii, 0)
