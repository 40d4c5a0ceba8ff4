"""Running a layer or a function forward and backward."""

from tests.support import array, numpy

import mxnet as mx
import numpy as np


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
