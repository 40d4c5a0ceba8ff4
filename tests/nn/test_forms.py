"""Each of a layer's equivalent forms does run, in float32, and equals the plain formula."""

import json

from gluon_cdopt import _kernels
from gluon_cdopt.constraint import Constraint
from gluon_cdopt.manifolds import Oblique, Sphere, Stiefel
from tests.nn.forms import WITH_FORMS, bilinear, convolution, dense, in_every_form
from tests.support import (
    assert_close,
    assert_gradient,
    count_calls,
    normal,
    nudge,
    numpy,
    ready,
    snapshot,
)

import mxnet as mx
import numpy as np
import pytest


def checked_operators(case, cls, hybrid):
    """Hold a layer's output and gradients to NumPy. Returns the operators that its recorded pass ran."""
    layer, inputs = ready(case.build(cls), hybrid), case.inputs()
    for param in layer.collect_params().values():
        nudge(param)
    inputs[-1].attach_grad()
    with mx.autograd.record():
        output = layer(*inputs)
    graph = layer._cached_graph[1] if hybrid else mx.autograd.get_symbol(output.as_nd_ndarray())
    operators = [node["op"] for node in json.loads(graph.tojson())["nodes"] if node["op"] != "null"]
    head = normal(*output.shape)
    output.backward(head)
    (*others, last), raw, head = map(numpy, inputs), snapshot(layer), numpy(head)

    def formula(weight=raw["weight"], last=last):
        return case.formula(*others, last, **{**raw, "weight": case.effective(cls, weight)})

    expected = formula()
    assert_close(output, expected)
    assert_close(layer(*inputs), expected)  # Unrecorded, it may take another form.
    assert_gradient(layer.weight.grad(), lambda w: np.vdot(head, formula(w)), raw["weight"], 1e-5)
    assert_gradient(inputs[-1].grad, lambda x: np.vdot(head, formula(last=x)), last, 1e-5)
    if "bias" in raw:
        units_axis = 1 if head.ndim == 4 else -1
        assert_close(layer.bias.grad(), np.moveaxis(head, units_axis, 0).reshape(len(raw["bias"]), -1).sum(1))
    return operators


@pytest.mark.parametrize("name", WITH_FORMS)
@pytest.mark.parametrize("cls", [Sphere, Oblique, Stiefel])
def test_every_form_on_offer(name, cls, mode, hybrid):
    runs = in_every_form(lambda: checked_operators(WITH_FORMS[name], cls, hybrid))
    for offer in {offer for chosen, _ in runs for offer in chosen}:
        graphs = [{tuple(ran) for chosen, ran in runs if chosen.get(offer) == form} for form in offer]
        assert all(graphs.count(graph) == 1 for graph in graphs), f"two of {offer} run the same operators"
    assert len(runs) > 1


@pytest.mark.parametrize(
    ("case", "classes", "is_folded"),
    [
        (dense(2, 400, 300), [Sphere, Oblique, Stiefel], True),
        (dense(2, 300, 400, flatten=False), [Sphere, Oblique, Stiefel], True),
        (dense(3000, 8, 60), [Sphere, Oblique, Stiefel], False),
        (convolution(2, 128, 256), [Sphere, Oblique, Stiefel], True),
        (convolution(32, 3, 8), [Sphere, Oblique, Stiefel], False),
        (bilinear(5, 32, 32, 128, per_output=True), [Sphere, Oblique, Stiefel], True),
        (bilinear(5, 64, 64, 32), [Sphere, Stiefel], True),
        (bilinear(3000, 3, 4, 5), [Sphere, Oblique, Stiefel], False),
    ],
    ids=lambda value: str(value.input_shapes) if hasattr(value, "input_shapes") else "",
)
def test_a_acts_on_the_activations_when_they_are_few(case, classes, is_folded, hybrid, monkeypatch):
    calls = count_calls(monkeypatch, Constraint, "A")
    for cls in classes:
        calls.clear()
        checked_operators(case, cls, hybrid)
        assert bool(calls) != is_folded


@pytest.mark.parametrize(
    ("case", "cls"),
    [
        (dense(40, 1024, 30), Sphere),
        (dense(2, 150, 1024), Oblique),
        (dense(64, 400, 300), Stiefel),
        (dense(800, 140, 130), Stiefel),
        (dense(800, 130, 140), Stiefel),
        (bilinear(5, 32, 32, 128), Sphere),
    ],
    ids=lambda value: str(value.input_shapes) if hasattr(value, "input_shapes") else None,
)
def test_each_processors_kernels(case, cls, hybrid, monkeypatch):
    runs = []
    for has_avx512 in False, True:
        monkeypatch.setattr(_kernels, "HAS_AVX512", has_avx512)
        runs.append(checked_operators(case, cls, hybrid))
    assert runs[0] != runs[1]


@pytest.mark.parametrize("shape", [(3, 130, 140, 70), (300, 140, 60, 150)], ids=str)
def test_a_wide_bilinear_layer_works_in_pieces(shape, hybrid):
    assert "_split_v2" in checked_operators(bilinear(*shape), Sphere, hybrid)
