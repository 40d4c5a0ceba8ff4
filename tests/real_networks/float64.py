"""Comparing a float32 network with its float64 copy. MKLDNN runs only float32, so the copy avoids it."""

import copy

import gluon_cdopt as gc
from tests.support import array, numpy

import mxnet as mx
import numpy as np

TOLERANCE = 1e-3
# What a gradient's array holds before a backward pass, which must replace it or add to it.
EARLIER_GRADIENT = 1
EAGER, GRAPH, STATIC_GRAPH = {"active": False}, {}, {"static_alloc": True}


def outputs_and_gradients(net, x, direction, train_mode):
    """By name: the output in inference and in a recorded pass, and the gradients of that pass."""
    results = {"output in inference": numpy(net(x))}
    x = x.copy()
    if not isinstance(net[0], gc.ManifoldEmbedding):
        x.attach_grad()
    trained = {path: p for path, p in net._collect_params_with_prefix().items() if p.grad_req != "null"}
    for param in trained.values():
        param.grad()[:] = EARLIER_GRADIENT

    with mx.autograd.record(train_mode):
        y = net(x)
    y.backward(array(direction, y.dtype), train_mode=train_mode)

    results["recorded output"] = numpy(y)
    if x.grad is not None:
        results["gradient of the input"] = numpy(x.grad)
    for path, param in trained.items():
        kept = EARLIER_GRADIENT if param.grad_req == "add" else 0
        results[f"gradient of {path}"] = numpy(param.grad()) - kept
    return results


def assert_same_results(actual, expected, context):
    assert actual.keys() == expected.keys()
    norms = {name: np.linalg.norm(values) for name, values in expected.items()}
    # Some gradients are zero but for rounding, such as that of a bias before a centering.
    floor = 0.01 * max(norms.values()) or 1
    for name in expected:
        error = np.linalg.norm(actual[name] - expected[name]) / max(norms[name], floor)
        assert error < TOLERANCE, f"the {name} is off by {error:.2g}, {context}"


def float64_copy(net):
    """An eager copy, whose gradients are written and not added to."""
    reference = copy.deepcopy(net)
    reference.cast("float64")
    for param in reference.collect_params().values():
        if param.grad_req == "add":
            param.grad_req = "write"
    return reference


def assert_matches_float64(net, x, hybridize_options, train_modes=(True, True)):
    """Run the sequential `net` under each set of options for `hybridize`, once for each of `train_modes`.

    A later run finds the layouts and the memory that the earlier ones have left behind.
    """
    reference = float64_copy(net)
    direction = np.random.standard_normal(net(x).shape)
    for options in hybridize_options:
        net.hybridize(**options)
        for train_mode in train_modes:
            expected = outputs_and_gradients(reference, x.astype("float64"), direction, train_mode)
            actual = outputs_and_gradients(net, x, direction, train_mode)
            context = f"with hybridize({options}), train_mode={train_mode}, an input of {x.shape}, and {net}"
            assert_same_results(actual, expected, context)
