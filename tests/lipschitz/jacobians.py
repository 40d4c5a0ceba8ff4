"""Full Jacobians on small inputs, and training that does its best to enlarge them."""

import math

import gluon_cdopt as gc
from tests.support import array, normal, numpy

import mxnet as mx
import numpy as np


def affine_jacobian(block, shape, dtype="float32"):
    """The matrix of an affine block on one sample of `shape`, from forward passes alone."""
    size = math.prod(shape)
    outputs = numpy(block(array(np.eye(size + 1, size).reshape(-1, *shape), dtype))).reshape(size + 1, -1)
    return (outputs[:-1] - outputs[-1]).T


def jacobian(block, sample):
    """The Jacobian at one sample, from a backward pass for each output."""
    outputs = block(array(sample[None])).shape[1:]
    size = math.prod(outputs)
    copies = array(np.repeat(sample[None], size, axis=0))
    copies.attach_grad()
    with mx.autograd.record():
        y = block(copies)
    y.backward(array(np.eye(size).reshape(size, *outputs)))
    return numpy(copies.grad).reshape(size, -1)


def singular_values(matrix):
    return np.linalg.svd(matrix, compute_uv=False)


def train_hard(net, shape, steps=8):
    """Long steps toward targets a hundred times as large as any that the net can reach."""
    x = normal(8, *shape)
    target = 100 * normal(*net(x).shape)
    trainer = gc.ManifoldTrainer(net.collect_params(), "adam", {"learning_rate": 0.3}, max_step=0.5)
    for _ in range(steps):
        with mx.autograd.record():
            loss = (net(x) - target) ** 2
        loss.backward()
        trainer.step(8)
