"""Following an input through a network, and collecting what can be proved of each array on the way.

Each layer runs once, on the output of the layers before it for an input of zeros. That gives the shapes
that its rule needs, and the size of its numbers, on which its rounding depends.
"""

from __future__ import annotations

import contextlib
import math
import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from . import _layers, _rounding, _same_graph
from ._rounding import Size
from ._rules import (
    ACTIVATIONS,
    PASS_THROUGH,
    RULES,
    WEIGHT_MARGIN,
    LayerFacts,
    own_activation,
    works_along_batch,
)
from ._weights import NoBound, values_of
from .residual import Residual

# The attribute in which a user's block states its own bound.
STATED_BOUND = "lipschitz_constant"
SEQUENTIALS = (nn.Sequential, nn.HybridSequential)
KNOWN_CLASSES = (*RULES, *SEQUENTIALS, Residual)


class DenseHead(NamedTuple):
    """The weight of a last dense layer, and the bound of all the layers before it."""

    weight: np.ndarray
    bound_before: float


@dataclass(frozen=True)
class Proof:
    """What holds for one array inside a network, as a function of the network's input `x`.

    Attributes
    ----------
    at_zero : NDArray
        The array's value for ``x = 0``. It holds one sample, unless a block has needed the whole batch.
    repeats : int
        How many times `at_zero` fits into the batch.
    bound : float
        The Lipschitz bound from `x` to the array, in exact arithmetic.
    error : Size
        How far a forward pass can be from the exact value, in the 2-norm of one sample.
    max_input_norm : float
        While ``||x||`` is below this, no layer so far has overflowed.
    last_layer : Block or None
        The layer that computed the array.
    head : DenseHead or None
        It is set if that layer is only a matrix and a bias.
    mixes_samples : str
        The name of a block whose output for one sample depends on the other samples, or on the sample's
        place in the batch. If there is one, only `bound` holds.
    """

    at_zero: NDArray
    repeats: int
    bound: float
    error: Size
    max_input_norm: float = math.inf
    last_layer: Block | None = None
    head: DenseHead | None = None
    mixes_samples: str = ""

    @property
    def shape(self) -> Shape:
        """The array's shape for the whole batch."""
        return (self.repeats * self.at_zero.shape[0], *self.at_zero.shape[1:])

    @property
    def norm(self) -> Size:
        """An upper limit on the array's own norm."""
        norm_at_zero = scipy.linalg.norm(self.at_zero.asnumpy().ravel(), check_finite=False)
        return Size(float(norm_at_zero), self.bound)


def prove(net: Block, shape: Shape, dtype: Any, ctx: mx.Context | None) -> Proof:
    """What holds for the output of `net` in inference, for a batch of inputs of `shape`."""
    has_batch_axis = len(shape) > 1
    repeats = shape[0] if has_batch_axis else 1
    zeros = in_current_mode(mx.nd.zeros((shape[0] // repeats, *shape[1:]), ctx, dtype))
    of_input = Proof(zeros, repeats, bound=1.0, error=_rounding.error_of_casting(zeros.size, dtype))
    with mx.autograd.pause(), np.errstate(all="ignore"):
        proof = _follow(net, "net", of_input)
        _require_current_graphs(net)
    return proof


def _require_current_graphs(net: Block) -> None:
    for prefix, block in blocks.walk(net, "net."):
        if not _same_graph.is_current(block):
            name = _full_name(block, prefix.removesuffix("."))
            raise ValueError(
                f"cannot vouch for {name}: its graph is not what its layers would "
                "trace now, in inference. If they changed after its first call, call hybridize() again"
            )


def _full_name(block: Block, path: str) -> str:
    return f"{path} ({type(block).__name__} {block.name})"


def _follow(block: Block, path: str, before: Proof) -> Proof:
    """The proof for the output of `block`, from the one for its input."""
    if _states_its_bound(block):
        return _follow_stated_bound(block, path, before)
    known_class = _known_class(block, path)
    if known_class in SEQUENTIALS:
        return _follow_children(block, path, before)
    try:
        if known_class is Residual:
            return _follow_residual(block, path, before)
        return _follow_layer(block, known_class, path, before)
    except NoBound as cause:
        raise ValueError(f"cannot vouch for {_full_name(block, path)}: {cause}") from None


def _states_its_bound(block: Block) -> bool:
    """A bound that a class states counts only while the block still runs that class's forward pass."""
    if STATED_BOUND in vars(block):
        return True
    for cls in type(block).__mro__:
        if STATED_BOUND in vars(cls):
            return not _layers.replaced_methods(block, cls) and not _layers.has_hooks(block)
    return False


def _known_class(block: Block, path: str) -> type:
    """The class whose rule holds for `block`. It raises if there is none."""

    def refusal(cause: str) -> TypeError:
        return TypeError(
            f"cannot vouch for {_full_name(block, path)}: {cause}. If you can prove a bound, state it in the "
            f"block's attribute {STATED_BOUND}, as a number or as a method that takes the input's shape"
        )

    if _layers.has_hooks(block):
        raise refusal("it has a forward hook, which may change its arrays")
    known_bases = [cls for cls in type(block).__mro__ if cls in KNOWN_CLASSES]
    if not known_bases:
        raise refusal("no bound is known for this kind of block")
    nearest = known_bases[0]
    replaced = _layers.replaced_methods(block, nearest)
    if replaced:
        raise refusal(f"it replaces {' and '.join(replaced)} of {nearest.__name__}")
    activation = own_activation(block)
    if activation is not None and not isinstance(activation, tuple(ACTIVATIONS)):
        raise refusal("its act is not one of the known activations")
    return nearest


def _follow_children(sequential: Block, path: str, proof: Proof) -> Proof:
    for name, child in _layers.children(sequential).items():
        child_path = f"{path}[{name}]" if name.isdigit() else f"{path}.{name}"
        proof = _follow(child, child_path, proof)
    return proof


def _follow_layer(layer: Block, known_class: type, path: str, before: Proof) -> Proof:
    x = before.at_zero
    is_along_batch = works_along_batch(layer, x.ndim)
    if is_along_batch or x.ndim < 2:
        before = replace(before, mixes_samples=_full_name(layer, path))
    # A layer that works along the batch may not run on one sample. Its output has its input's shape.
    y = x if is_along_batch else _run(layer, path, x)
    if known_class in PASS_THROUGH:
        return replace(before, at_zero=y)

    facts = RULES[known_class](layer, x.shape, y.shape)
    after = _after_layer(before, layer, facts, y)
    activation = own_activation(layer)
    if activation is None:
        return after
    activated = _follow(activation, f"{path}.act", after)
    # The activation has now run twice, since the layer had applied it to y already.
    return replace(activated, at_zero=y, repeats=before.repeats)


def _follow_residual(block: Residual, path: str, before: Proof) -> Proof:
    body = _follow(block.body, f"{path}.body", before)
    if body.shape != before.shape:
        raise NoBound(f"its body turns the shape {before.shape} into {body.shape}")
    gate = values_of(block.gate).item()
    skip_share = _without_underflow(expit(-gate))
    body_share = _without_underflow(expit(gate))

    # If the body mixes samples, its array may hold the whole batch, and only the shape is of further use.
    at_zero = body.at_zero
    if not body.mixes_samples:
        at_zero = skip_share * before.at_zero + body_share * body.at_zero
    after = replace(
        body,
        at_zero=at_zero,
        bound=_product(skip_share * before.bound + body_share * body.bound, WEIGHT_MARGIN),
        error=before.error.times(skip_share) + body.error.times(body_share),
        last_layer=block,
        head=None,
    )
    magnitude = before.norm.times(skip_share) + body.norm.times(body_share) + after.norm
    return _with_rounding(after, magnitude, roundings=0)


def _follow_stated_bound(block: Block, path: str, before: Proof) -> Proof:
    name = _full_name(block, path)
    if not _keeps_samples_apart(block, path, before.at_zero):
        whole_batch = in_current_mode(mx.nd.zeros(before.shape, before.at_zero.ctx, before.at_zero.dtype))
        before = replace(before, at_zero=whole_batch, repeats=1, mixes_samples=name)
    y = _run(block, path, before.at_zero)

    stated = getattr(block, STATED_BOUND)
    if callable(stated):
        stated = stated(before.shape)
    bound = _checks.number(f"{STATED_BOUND} of {name}", stated, allow_zero=True)
    # Nothing is known of its sums, so each output is taken to sum over the whole input.
    facts = LayerFacts(bound, roundings=math.sqrt(before.at_zero.size))
    return _after_layer(before, block, facts, y)


def _keeps_samples_apart(block: Block, path: str, like: NDArray) -> bool:
    """Whether a random sample gets the same output alone, and before and after a much larger one."""

    def outputs(*samples: np.ndarray) -> np.ndarray:
        batch = from_numpy(np.concatenate(samples), like.dtype, like.ctx)
        return _run(block, path, in_current_mode(batch)).asnumpy()

    sample, other = np.random.RandomState(0).standard_normal((2, *like.shape))
    try:
        alone = outputs(sample)
        together = outputs(sample, 1e3 * other, sample, other)
    except ValueError:  # It takes only batches of some other size.
        return False
    has_a_row_for_each_sample = alone.shape[:1] == (1,) and together.shape == (4, *alone.shape[1:])
    if like.ndim < 2 or not has_a_row_for_each_sample:
        return False
    return np.abs(together[[0, 2]] - alone).max() <= 1e-4 * np.abs(alone).max()


def _run(block: Block, path: str, x: NDArray) -> NDArray:
    """``block(x)``, without making or using a cached graph of `block`."""
    name = _full_name(block, path)
    eagerly = blocks.running_eagerly(block) if isinstance(block, HybridBlock) else contextlib.nullcontext()
    try:
        with eagerly:
            y = block(x)
        if not isinstance(y, NDArray):
            raise TypeError(f"{name} must return one array, got {type(y).__name__}")
        legacy(y).wait_to_read()
    except mx.MXNetError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ValueError(f"{name} cannot take an input of shape {x.shape}: {cause}") from error
    return y


def _after_layer(before: Proof, layer: Block, facts: LayerFacts, y: NDArray) -> Proof:
    head = None if facts.dense_weight is None else DenseHead(facts.dense_weight, before.bound)
    after = replace(
        before,
        at_zero=y,
        bound=_product(before.bound, facts.bound),
        error=before.error.times(facts.bound),
        last_layer=layer,
        head=head,
    )
    hidden_values = Size(facts.hidden_value * math.sqrt(y.size))
    magnitude = before.norm.times(facts.bound) + after.norm + hidden_values
    return _with_rounding(after, magnitude, facts.roundings)


def _with_rounding(proof: Proof, magnitude: Size, roundings: float) -> Proof:
    """Add the rounding of a layer that computes with numbers whose norm is at most `magnitude`."""
    error = proof.error + _rounding.error_of_layer(proof.at_zero, magnitude, roundings)
    max_input_norm = min(proof.max_input_norm, _rounding.max_input_norm(proof.at_zero, magnitude))
    return replace(proof, error=error, max_input_norm=max_input_norm)


def _product(first: float, second: float) -> float:
    """The product of two bounds. It is never zero, which no later factor could raise again."""
    return _without_underflow(_without_underflow(first) * _without_underflow(second))


def _without_underflow(number: float) -> float:
    return max(float(number), sys.float_info.min)
