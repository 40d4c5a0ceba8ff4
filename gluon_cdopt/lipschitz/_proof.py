"""Following one input through a network, and collecting what can be proved of each array on the way."""

from __future__ import annotations

import contextlib
import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import mxnet as mx
import numpy as np
import scipy.linalg
from mxnet.gluon import Block, HybridBlock, nn
from mxnet.ndarray import NDArray
from scipy.special import expit

from .. import _checks
from .._arrays import from_numpy, in_current_mode, legacy
from .._checks import Shape
from .._gluon import blocks
from . import _layers, _same_graph
from ._rules import ACTIVATIONS, PASS_THROUGH, RULES, WEIGHT_MARGIN, Facts, act, works_along_batch
from ._weights import NoBound, served
from .residual import Residual

STATED = "lipschitz_constant"
CHAINS = (nn.Sequential, nn.HybridSequential)
# What every layer is allowed, beside the roundings of its sums.
BASIC_ROUNDINGS = 8
# A GPU may multiply float32 numbers in TF32, which has this unit roundoff.
TF32_ROUNDOFF = 2.0**-11


@dataclass(frozen=True)
class Proof:
    """What holds for one array inside a network, as a function of the network's input `x`."""

    # Its value at x = 0, for one of the `copies` equal parts of the batch.
    probe: NDArray
    copies: int
    # Its Lipschitz bound, in exact arithmetic.
    slope: float
    # A forward pass computes it to within error[0] + error[1] * ||x||, in the 2-norm of one sample,
    error: np.ndarray
    # and nothing has overflowed while ||x|| is below this.
    reach: float = math.inf
    # The layer that computed it; and if that is a matrix and a bias, the matrix and the slope before it.
    source: Block | None = None
    head: tuple[np.ndarray, float] | None = None
    # What lets one sample depend on the others, or on its place among them. Only `slope` holds then.
    mixer: str = ""

    @property
    def shape(self) -> Shape:
        return (self.copies * self.probe.shape[0], *self.probe.shape[1:])

    @property
    def norm(self) -> np.ndarray:
        """A bound on its norm, in the form of `error`."""
        return np.array([scipy.linalg.norm(self.probe.asnumpy().ravel(), check_finite=False), self.slope])


def prove(net: Block, shape: Shape, dtype: Any, ctx: mx.Context | None) -> Proof:
    """What holds for the output of `net` in inference, for a batch of inputs of `shape`."""
    copies = shape[0] if len(shape) > 1 else 1
    zeros = in_current_mode(mx.nd.zeros((shape[0] // copies, *shape[1:]), ctx, dtype))
    casting = np.array([np.finfo(dtype).tiny * math.sqrt(zeros.size), np.finfo(dtype).eps], np.float64)
    with mx.autograd.pause(), np.errstate(all="ignore"):
        proof = _follow(net, "net", Proof(zeros, copies, 1.0, casting))
        for path, block in blocks.walk(net, "net."):
            if not _same_graph.is_current(block):
                raise ValueError(
                    f"cannot vouch for {_naming(block, path[:-1])}: its graph is not what its layers would "
                    "trace now, in inference. If they changed after its first call, call hybridize() again"
                )
    return proof


def _naming(block: Block, path: str) -> str:
    return f"{path} ({type(block).__name__} {block.name})"


def _follow(block: Block, path: str, before: Proof) -> Proof:
    if _states_constant(block):
        return _follow_stated(block, path, before)
    known = _known_class(block, path)
    if known in CHAINS:
        for name, child in _layers.children(block).items():
            before = _follow(child, f"{path}[{name}]" if name.isdigit() else f"{path}.{name}", before)
        return before
    try:
        return (_follow_residual if known is Residual else _follow_layer)(block, known, path, before)
    except NoBound as cause:
        raise ValueError(f"cannot vouch for {_naming(block, path)}: {cause}") from None


def _states_constant(block: Block) -> bool:
    """Whether `block` has a constant, other than one that a class stated for another forward pass."""
    stater = next((cls for cls in type(block).__mro__ if STATED in vars(cls)), None)
    is_inherited = (
        stater is not None and not _layers.overrides(block, stater) and not _layers.has_hooks(block)
    )
    return STATED in vars(block) or is_inherited


def _known_class(block: Block, path: str) -> type:
    """The class whose rule holds for `block`."""
    known = next((cls for cls in type(block).__mro__ if cls in (*RULES, *CHAINS, Residual)), None)
    if _layers.has_hooks(block):
        cause = "it has a forward hook, which may change its arrays"
    elif known is None:
        cause = "no bound is known for this kind of block"
    elif replaced := _layers.overrides(block, known):
        cause = f"it replaces {' and '.join(replaced)} of {known.__name__}"
    elif not isinstance(act(block), (type(None), *ACTIVATIONS)):
        cause = "its act is not one of the known activations"
    else:
        return known
    raise TypeError(
        f"cannot vouch for {_naming(block, path)}: {cause}. If you can prove a bound, state it in the "
        f"block's attribute {STATED}, as a number or as a method that takes the input's shape"
    )


def _follow_layer(layer: Block, known: type, path: str, before: Proof) -> Proof:
    x, is_along_batch = before.probe, works_along_batch(layer, before.probe.ndim)
    if is_along_batch or x.ndim < 2:
        before = replace(before, mixer=_naming(layer, path))
    # Such a layer keeps the shape, and may need the whole batch to run.
    y = x if is_along_batch else _run(layer, path, x)
    if known in PASS_THROUGH:
        return replace(before, probe=y)
    after = _stepped(before, layer, RULES[known](layer, x.shape, y.shape), y)
    if act(layer) is None:
        return after
    activated = _follow(layer.act, f"{path}.act", after)
    return replace(activated, probe=y, copies=before.copies)  # The layer has applied it already.


def _follow_residual(block: Residual, _: type, path: str, before: Proof) -> Proof:
    body = _follow(block.body, f"{path}.body", before)
    if body.shape != before.shape:
        raise NoBound(f"its body turns the shape {before.shape} into {body.shape}")
    gate = served(block.gate).item()
    skip, share = (max(float(expit(value)), sys.float_info.min) for value in (-gate, gate))
    mixed = replace(
        body,
        probe=body.probe if body.mixer else skip * before.probe + share * body.probe,
        slope=_times(skip * before.slope + share * body.slope, WEIGHT_MARGIN),
        error=skip * before.error + share * body.error,
        source=block,
        head=None,
    )
    return _rounded(mixed, skip * before.norm + share * body.norm + mixed.norm, 0)


def _follow_stated(block: Block, path: str, before: Proof) -> Proof:
    if not _keeps_samples_apart(block, path, before.probe):
        whole = in_current_mode(mx.nd.zeros(before.shape, before.probe.ctx, before.probe.dtype))
        before = replace(before, probe=whole, copies=1, mixer=_naming(block, path))
    y, stated = _run(block, path, before.probe), getattr(block, STATED)
    value = stated(before.shape) if callable(stated) else stated
    stretch = _checks.number(f"{STATED} of {_naming(block, path)}", value, allow_zero=True)
    return _stepped(before, block, Facts(stretch, math.sqrt(before.probe.size)), y)


def _keeps_samples_apart(block: Block, path: str, like: NDArray) -> bool:
    """Whether one sample gets the same output alone, and on either side of a much larger one."""
    sample, other = np.random.RandomState(0).standard_normal((2, *like.shape))
    with contextlib.suppress(ValueError):
        alone, together = (
            _run(
                block, path, in_current_mode(from_numpy(np.concatenate(rows), like.dtype, like.ctx))
            ).asnumpy()
            for rows in ([sample], [sample, 1e3 * other, sample, other])
        )
        if like.ndim > 1 and alone.shape[:1] == (1,) and together.shape == (4, *alone.shape[1:]):
            return np.abs(together[::2] - alone).max() <= 1e-4 * np.abs(alone).max()
    return False


def _run(block: Block, path: str, x: NDArray) -> NDArray:
    try:
        with blocks.running_eagerly(block) if isinstance(block, HybridBlock) else contextlib.nullcontext():
            y = block(x)
        if not isinstance(y, NDArray):
            raise TypeError(f"{_naming(block, path)} must return one array, got {type(y).__name__}")
        legacy(y).wait_to_read()
    except mx.MXNetError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ValueError(
            f"{_naming(block, path)} cannot take an input of shape {x.shape}: {cause}"
        ) from error
    return y


def _times(first: float, second: float) -> float:
    """The product of two bounds, none of which may have underflowed to zero."""
    least = sys.float_info.min
    return max(max(float(first), least) * max(float(second), least), least)


def _stepped(before: Proof, layer: Block, facts: Facts, y: NDArray) -> Proof:
    head = None if facts.matrix is None else (facts.matrix, before.slope)
    slope, error = _times(before.slope, facts.stretch), facts.stretch * before.error
    after = replace(before, probe=y, slope=slope, error=error, source=layer, head=head)
    magnitude = facts.stretch * before.norm + after.norm + [facts.offset * math.sqrt(y.size), 0]
    return _rounded(after, magnitude, facts.roundings)


def _rounded(proof: Proof, magnitude: np.ndarray, roundings: float) -> Proof:
    """Add the rounding of a layer whose numbers have a norm of up to `magnitude`, in the form of `error`."""
    y = proof.probe
    limits = np.finfo(np.result_type(y.dtype, np.float16))
    eps, count = float(limits.eps), BASIC_ROUNDINGS + roundings
    is_tf32 = roundings and y.dtype == np.float32 and y.ctx.device_type == "gpu"
    underflow = [count**2 * float(limits.tiny) * math.sqrt(y.size), 0]
    error = proof.error + (count * eps + (TF32_ROUNDOFF if is_tf32 else 0)) * magnitude + underflow
    reach = (float(limits.max) * eps - magnitude[0]) / magnitude[1]
    return replace(proof, error=error, reach=min(proof.reach, reach))
