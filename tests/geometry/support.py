"""Random points and tangent vectors, and running a layer or a function forward and backward."""

from gluon_cdopt.manifolds import Oblique, PositiveDefinite
from tests.geometry import formulas
from tests.geometry.formulas import GEODESICS
from tests.support import array, numpy

import mxnet as mx
import numpy as np
import pytest

every_space = pytest.mark.parametrize("cls", GEODESICS)
every_method = pytest.mark.parametrize("method", ["dist", "expmap", "logmap"])


def space(cls, *leading, width=3):
    if cls is PositiveDefinite:
        return cls((*leading, width, width))
    return cls((*leading, width)) if cls is Oblique else cls((*leading, width), curvature=2)


def points(cls, *leading, width=3):
    manifold = space(cls, *leading, width=width)
    drawn = np.random.uniform(-0.5, 0.5, manifold.var_shape) / np.sqrt(width)
    return (
        formulas.expm(formulas.symmetric(4 * drawn)) if cls is PositiveDefinite else manifold.project(drawn)
    )


def tangents(cls, x):
    return GEODESICS[cls].tangent(x, np.random.uniform(-0.3, 0.3, x.shape))


class Calls(mx.gluon.HybridBlock):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def hybrid_forward(self, F, *arguments):
        return self.function(*arguments)


def differentiated(function, values, hybrid=False, dtype="float64"):
    """The result, a random gradient for it, and the gradients of the arguments that follow from that."""
    block, arguments = Calls(function), [array(value, dtype, mx.cpu(1)) for value in values]
    block.hybridize(hybrid)
    for argument in arguments:
        argument.attach_grad()
    with mx.autograd.record():
        result = block(*arguments)
    head = array(np.random.standard_normal(result.shape), dtype, mx.cpu(1))
    result.backward(head)
    return result, numpy(head), [numpy(argument.grad) for argument in arguments]
