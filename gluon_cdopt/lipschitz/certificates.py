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
from ._proof import Proof, prove
from ._weights import placement
from .margins import GAP_PER_DISTANCE, class_indices

# A batch holds about this many input entries.
BATCH_ENTRIES = 2**17


def certify(net: Block, inputs: Any, labels: Any) -> NDArray:
    """How far each input can move, in the 2-norm, while its prediction in inference stays its label.

    That holds in whatever batch the input is served, and on each of the network's contexts. The network is
    bounded once, at the size of these inputs, and then runs on them in batches. If it ends in a dense layer,
    each pair of classes gets its own bound. Each radius is shortened by an allowance for rounding.

    Parameters
    ----------
    net : Block
        One that `lipschitz_bound` accepts, with logits ``(N, classes)``. One logit means its sign: the
        prediction is 1 where it is positive, and 0 where it is negative.
    inputs : array or list, ``(N, ...)``
        A whole test set will do.
    labels : array or list, ``(N,)``
        Class indices.

    Returns
    -------
    MXNet array, ``(N,)``
        It is 0 where the prediction is wrong or tied, or the input is not finite.

    Raises
    ------
    TypeError, ValueError
        As `lipschitz_bound` does; and naming a block that lets the samples of a batch affect each other.

    Examples
    --------
    >>> net = mx.gluon.nn.Dense(2, weight_initializer=mx.init.Constant([[1, 0], [-1, 0]]), in_units=2)
    >>> net.initialize()
    >>> certify(net, [[3, 5], [-2, 0], [-2, 0]], [0, 1, 0]).asnumpy().round(3)
    array([3., 2., 0.], dtype=float32)
    """
    if not isinstance(inputs, (NDArray, np.ndarray)):
        inputs, own_dtype = _checks.real_array("inputs", inputs), "float32"
    else:
        own_dtype = "float64" if inputs.dtype == np.float64 else "float32"
    if inputs.ndim < 2 or not inputs.size:
        raise ValueError(f"inputs need the shape (samples, ...), with at least one entry; got {inputs.shape}")
    if blocks.casts_automatically():
        raise ValueError("cannot allow for the rounding of mixed precision: certify without amp.init()")
    home = inputs.ctx if isinstance(inputs, NDArray) else None
    dtype, contexts = placement(net) or (own_dtype, [home])
    proof = prove(net, (1, *inputs.shape[1:]), dtype, contexts[0])
    slopes = _gap_slopes(proof)
    indices = class_indices(labels, (len(inputs), len(slopes)))

    radii, size = np.full(len(inputs), np.inf), max(1, BATCH_ENTRIES * len(inputs) // inputs.size)
    with mx.autograd.pause(), tqdm(desc="certify", total=len(inputs), unit="sample", delay=1) as progress:
        for start in range(0, len(inputs), size):
            rows = slice(start, min(start + size, len(inputs)))
            batch = _checks.real_array("inputs", inputs[rows])
            norms = np.hypot.reduce(np.abs(batch).reshape(len(batch), -1), axis=1)
            for ctx in contexts:  # Each keeps its own running statistics.
                with np.errstate(all="ignore"):
                    logits = _checks.real_array("logits", net(in_current_mode(from_numpy(batch, dtype, ctx))))
                    found = _radii(proof, slopes, logits.reshape(len(batch), -1), indices[rows], norms)
                radii[rows] = np.minimum(radii[rows], found)
            progress.update(len(batch))
    return in_current_mode(from_numpy(np.minimum(radii, np.finfo(dtype).max), dtype, home or contexts[0]))


def _gap_slopes(proof: Proof) -> np.ndarray:
    """For each pair of classes, a Lipschitz bound on the difference of their logits."""
    if proof.mixer:
        raise ValueError(
            f"cannot certify through {proof.mixer}: its output for one sample depends on the rest of the "
            "batch, or on the sample's place in it. Let it work on the axes after the first"
        )
    shape, count, source = proof.probe.shape, proof.probe.size, proof.source
    if count != max(shape):
        raise ValueError(f"net must give logits of shape (samples, classes), but one sample gives {shape}")
    if count == 1:
        if isinstance(source, nn.Activation) and setting(source, "act_type") == "sigmoid":
            raise ValueError("one logit means its sign, but a sigmoid is never negative: certify without it")
        return np.full((2, 2), proof.slope)
    if proof.head is None or len(proof.head[0]) != count:
        return np.broadcast_to(GAP_PER_DISTANCE * proof.slope, (count, count))
    matrix, slope = proof.head
    scale = float(np.abs(matrix).max()) or 1.0
    return cdist(matrix / scale, matrix / scale) * (scale * slope)


def _radii(
    proof: Proof, slopes: np.ndarray, logits: np.ndarray, labels: np.ndarray, norms: np.ndarray
) -> np.ndarray:
    if logits.shape[1] == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    own = np.arange(len(labels)), labels
    # A gap is rounded twice: here, and at the moved input, whose norm is up to the radius larger.
    fixed, proportional = GAP_PER_DISTANCE * proof.error
    gaps = logits[own][:, None] - logits - 2 * (fixed + proportional * norms)[:, None]
    by_class = gaps / (slopes[labels] + proportional)
    by_class[own] = np.inf
    radii = np.minimum(by_class.min(axis=1), proof.reach - norms)
    return np.where((radii > 0) & np.isfinite(logits).all(axis=1), radii, 0)
