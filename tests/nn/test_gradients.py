"""However a gradient is accumulated, it is the sum of separate eager ones.

Some of MXNet's operators get this wrong, so every layer, manifold and form of a layer is held to it.
"""

import gluon_cdopt as gc
from gluon_cdopt import transfers
from gluon_cdopt.manifolds import Euclidean, Oblique, Sphere, Stiefel
from tests.manifolds import cases as manifold_cases
from tests.nn.cases import CASES, Parent, over
from tests.nn.forms import WITH_FORMS, in_every_form
from tests.support import assert_close, normal, nudge, numpy, ready

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn


class Repeating(nn.HybridBlock):
    """One block on several batches."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def hybrid_forward(self, F, batches):
        return [self.block(*inputs) for inputs in batches]


class Fanning(nn.HybridBlock):
    """Several blocks on one batch, whose gradient is then the one that accumulates."""

    def __init__(self, blocks):
        super().__init__()
        for block in blocks:
            self.register_child(block)

    def hybrid_forward(self, F, *inputs):
        return [block(*inputs) for block in self._children.values()]


class Scanning(Repeating):
    def hybrid_forward(self, F, *stacked):
        return F.contrib.foreach(lambda inputs, _: (self.block(*inputs), []), list(stacked), [])[0]


def soil_memory(shapes):
    """Fresh memory is often zero, which hides an operator that adds to what it should overwrite."""
    for shape in shapes:
        for _ in range(4):
            mx.nd.full(shape, 1e3).wait_to_read()


def gradients(net, inputs, heads, variables):
    soil_memory(variable.shape for variable in variables)
    with mx.autograd.record():
        outputs = net(*inputs)
    mx.autograd.backward(outputs, heads)
    return [numpy(variable.grad) for variable in variables]


def assert_sums(actual, terms):
    for gradient, parts in zip(actual, zip(*terms)):
        expected = sum(parts)
        np.testing.assert_allclose(gradient, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def prepared(build, inputs):
    block = ready(build(), init=mx.init.Normal(0.3))
    block(*inputs)
    for param in block.collect_params().values():
        nudge(param)
    return block


def check_weights(build, draw, scans=True):
    batches = [draw() for _ in range(9)]
    block = prepared(build, batches[0])
    params = block.collect_params()
    heads = [normal(*block(*batches[0]).shape) for _ in batches]

    def weights():
        return [gc.raw_weight(param) for param in params.values()]

    separate = [gradients(block, x, head, weights()) for x, head in zip(batches, heads)]
    assert all(np.abs(gradient).max() > 0 for gradient in separate[0])
    assert_sums(gradients(Repeating(block), [batches], heads, weights()), separate)

    for uses in 3, 9:
        net = Repeating(block)
        net.hybridize(static_alloc=True, static_shape=uses == 9)
        for _ in range(2):  # The second pass meets the first one's buffers.
            assert_sums(gradients(net, [batches[:uses]], heads[:uses], weights()), separate[:uses])
    if scans:
        net, stacked = Scanning(block), [mx.nd.stack(*parts) for parts in zip(*batches[:3])]
        net.hybridize()
        assert_sums(gradients(net, stacked, mx.nd.stack(*heads[:3]), weights()), separate[:3])

    for request, count in ("write", 1), ("add", 2):
        params.setattr("grad_req", request)
        for options in {"active": False}, {}, {"static_alloc": True}:
            block.hybridize(**options)
            params.zero_grad()
            totals = [gradients(block, x, head, weights()) for x, head in zip(batches[:2], heads)]
            assert_sums(totals[-1], separate[2 - count : 2])


def check_inputs(build, draw):
    inputs = draw()
    blocks = [prepared(build, inputs) for _ in range(9)]
    heads = [normal(*blocks[0](*inputs).shape) for _ in blocks]
    for x in inputs:
        x.attach_grad()
    separate = [gradients(block, inputs, head, inputs) for block, head in zip(blocks, heads)]
    net = Fanning(blocks)
    net.hybridize(static_alloc=True)
    for _ in range(2):
        assert_sums(gradients(net, inputs, heads, inputs), separate)
    for active in False, True:
        for x in inputs:
            x.attach_grad("add")
        for block, head in zip(blocks[:2], heads):
            block.hybridize(active)
            total = gradients(block, inputs, head, inputs)
        assert_sums(total, separate[:2])


@over([case for case in CASES if case.effective])
def test_the_weights_of_every_layer(case):
    check_weights(lambda: Parent(case.build(Stiefel)), case.inputs)
    if not case.stock:  # A free twin runs Gluon's own code.
        check_weights(lambda: Parent(case.build(Euclidean)), case.inputs)


@over([case for case in CASES if case.cls is not gc.ManifoldEmbedding])
def test_the_inputs_of_every_layer(case):
    check_inputs(lambda: Parent(case.build()), case.inputs)


class Scaling(nn.HybridBlock):
    def __init__(self, cls, shape, args, penalized):
        super().__init__()
        self.weight, self.penalized = self.params.get("weight", shape=shape), penalized
        layout = {"weight_var_transfer": transfers.identity}
        gc.constrain(self, "weight", cls, penalty_param=1, manifold_args=args, **layout)

    def hybrid_forward(self, F, x, weight):
        y = (x * weight).reshape((-1,))
        return F.broadcast_add(y, F.sum(x) * gc.get_quad_penalty(self)) if self.penalized else y


@manifold_cases.over(manifold_cases.CASES)
@pytest.mark.parametrize("penalized", [False, True], ids=["plain", "penalized"])
def test_every_manifold(cls, shape, args, penalized):
    check_weights(lambda: Scaling(cls, shape, args, penalized), lambda: [normal(*shape)])


@pytest.mark.parametrize("name", WITH_FORMS)
@pytest.mark.parametrize("cls", [Sphere, Oblique, Stiefel])
def test_every_form(name, cls):
    case = WITH_FORMS[name]

    def check():
        check_weights(lambda: case.build(cls), case.inputs, scans=False)
        check_inputs(lambda: case.build(cls), case.inputs)

    assert len(in_every_form(check)) > 1


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda: gc.ManifoldDense(256, in_units=512, manifold_class=Stiefel), [(32, 512)]),
        (lambda: gc.ManifoldDense(80, in_units=100, manifold_class=Stiefel), [(400, 100)]),
        (lambda: gc.ManifoldDense(70, in_units=1024, manifold_class=Sphere), [(128, 1024)]),
    ],
    ids=["triplet", "large batch", "whole pages"],
)
def test_sizes_at_which_the_processor_matters(build, shapes, processor):
    check_weights(build, lambda: [normal(*shape) for shape in shapes])


def test_a_bilinear_layer_that_works_in_pieces():
    check_weights(lambda: gc.ManifoldBilinear(100, 100, 100), lambda: [normal(2, 100), normal(2, 100)], False)


@pytest.mark.parametrize("cls", [Sphere, Oblique, Stiefel])
def test_the_penalty_accumulates_outside_a_block(cls, mode):
    layer = ready(gc.MyDense(3, 5, manifold_class=cls, penalty_param=1))
    nudge(layer.weight)
    totals = []
    layer.weight.grad_req = "add"
    for _ in range(2):
        with mx.autograd.record():
            penalty = gc.get_quad_penalty(layer)
        penalty.backward()
        totals.append(numpy(layer.weight.grad()))
    assert np.abs(totals[0]).max() > 0.01
    assert_close(totals[1], 2 * totals[0])
