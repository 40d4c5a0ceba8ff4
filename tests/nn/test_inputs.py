"""Inputs that a layer cannot use, and inputs that tell it its size."""

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Euclidean, Oblique, Sphere, Stiefel
from tests.nn.cases import CASES, WEIGHTED, Parent, over
from tests.support import array, assert_close, normal, nudge, numpy, ready, run_python, sequential, snapshot

import mxnet as mx
import numpy as np
import pytest

INFERRING = {
    gc.MyDense: {"units": 3},
    gc.TensorReduction: {"units": 3},
    gc.ManifoldBilinear: {"in1_features": 0, "in2_features": 0, "out_features": 5},
    gc.ManifoldBiaffine: {"in1_features": 0, "in2_features": 0, "out_features": 5},
}


def feed_empty_inputs(case, cls, hybrid):
    """Empty each leading axis in turn, before and after a good batch."""
    good = case.inputs()
    is_sequence = "hidden_size" in case.arguments or case.cls in (gc.ManifoldBiaffine, gc.ManifoldEmbedding)
    for axis in range(1 + is_sequence):
        net = ready(Parent(case.build(cls)), hybrid)
        empty = [mx.np.zeros((*x.shape[:axis], 0, *x.shape[axis + 1 :])) for x in good]
        outputs = []
        for recording in False, True, False:
            try:
                with mx.autograd.record() if recording else mx.autograd.pause():
                    result = net(*empty)
                if recording:
                    result.backward()
                assert result.asnumpy().size == 0
            except ValueError as error:
                assert "empty" in str(error), error
            outputs.append(numpy(net(*good)))
        assert_close(outputs[0], outputs[-1])


FEED_EMPTY_INPUTS = """
import sys
from tests.nn.test_inputs import *
mx.npx.set_np()
for case in CASES:
    for cls in Euclidean, Oblique, Stiefel:
        for hybrid in False, True:
            print(case.cls.__name__, cls.__name__, hybrid, file=sys.stderr)
            feed_empty_inputs(case, cls, hybrid)
"""


def test_an_empty_input_gives_an_empty_result_or_a_value_error():
    run_python("-c", FEED_EMPTY_INPUTS)  # In a process of its own, since a failure may be a crash.


@over([case for case in WEIGHTED if case.cls is not gc.ManifoldEmbedding])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_float16_input_is_refused_and_spoils_nothing(case, has_run, hybrid):
    net, inputs = ready(Parent(case.build()), hybrid), case.inputs()
    if has_run:
        net(*inputs)
    with pytest.raises((ValueError, TypeError), match="float16"):
        net(*(x.astype("float16") for x in inputs))
    assert np.isfinite(numpy(net(*inputs))).all()


@over([case for case in CASES if case.cls in INFERRING])
@pytest.mark.parametrize("cls", [Euclidean, Sphere, Stiefel])
@pytest.mark.parametrize("parent", [Parent, lambda layer: layer], ids=["child", "alone"])
def test_input_widths_are_inferred(case, cls, parent, mode, hybrid):
    layer, inputs = case.cls(**INFERRING[case.cls], manifold_class=cls), case.inputs()
    net = ready(parent(layer), hybrid)
    assert layer.manifold is None
    with mx.autograd.record():
        output = net(*inputs)
    output.backward()
    sized = ready(case.build(cls))
    assert repr(layer) == repr(sized)
    assert all(getattr(layer, name) == size for name, size in case.arguments.items())
    assert layer.feasibility() < 1e-5
    nudge(layer.weight)
    raw = snapshot(layer)
    expected = case.formula(*map(numpy, inputs), **{**raw, "weight": case.effective(cls, raw["weight"])})
    assert_close(net(*inputs), expected)
    with pytest.raises((ValueError, mx.MXNetError)):
        net(*(normal(*x.shape[:-1], 2 * x.shape[-1]) for x in inputs)).asnumpy()


@over([case for case in CASES if case.cls in INFERRING])
def test_a_layer_of_unknown_width_takes_it_from_a_checkpoint(case, hybrid, tmp_path):
    sized, inputs = ready(case.build()), case.inputs()
    nudge(sized.weight, 0.01)
    sized.save_parameters(str(tmp_path / "layer"))
    layer = case.cls(**INFERRING[case.cls], manifold_class=Stiefel, restore=False)
    layer.load_parameters(str(tmp_path / "layer"))
    layer.hybridize(hybrid)
    assert_close(layer(*inputs), sized(*inputs))
    assert repr(layer) == repr(sized)


def test_widths_are_inferred_through_a_chain_of_deferred_layers(mode, hybrid):
    net = sequential(
        mx.gluon.nn.Dense(6),
        gc.MyDense(5, manifold_class=Stiefel),
        gc.ManifoldBilinear(0, 0, 4, manifold_class=Sphere),
        mx.gluon.nn.BatchNorm(),
        gc.TensorReduction(3, manifold_class=Oblique),
        gc.ManifoldDense(2, manifold_class=Stiefel),
    )
    x = array(np.arange(14).reshape(2, 7))
    output = ready(net, hybrid)(x)
    shapes = [net[i].weight.shape for i in (1, 2, 4, 5)]
    assert shapes == [(6, 5), (4, 5, 5), (4, 4, 3), (2, 3)]
    assert_close(output, gc.freeze(net)(x))
