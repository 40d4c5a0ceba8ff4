"""A sample of every exported layer, with an independent way to compute its output."""

import functools
from typing import Callable, NamedTuple

import gluon_cdopt as gc
from gluon_cdopt import geometry
from tests.geometry import formulas
from tests.oracles import effective_row_major, effective_rows
from tests.support import array, normal, numpy, parameter

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn, rnn


class Case(NamedTuple):
    """The layer ``cls(**arguments)``, and how to compute its output without it."""

    cls: type
    arguments: dict
    input_shapes: list
    # From the manifold and a raw weight to A(W); None for a layer without a weight.
    effective: Callable = None
    # From float64 inputs, in order, and parameters, by name, to the output. A twin has `stock` instead.
    formula: Callable = None
    stock: type = None
    # From standard normal values to inputs that the layer can take.
    prepare: Callable = None

    def build(self, manifold_class=gc.manifolds.Stiefel, **keywords):
        if self.effective is None or self.cls is gc.geometry.BiMap:  # It has its own manifold.
            return self.cls(**self.arguments)
        return self.cls(**self.arguments, manifold_class=manifold_class, **keywords)

    def build_stock(self):
        sized = {"in_channels": self.input_shapes[0][1]} if "channels" in self.arguments else {}
        return self.stock(**self.arguments, **sized)

    def inputs(self, dtype="float32", ctx=None):
        if self.cls is gc.ManifoldEmbedding:
            return [array(np.random.randint(7, size=self.input_shapes[0]), dtype, ctx)]
        if self.prepare:
            return [array(self.prepare(np.random.standard_normal(self.input_shapes[0])), dtype, ctx)]
        return [normal(*shape, dtype=dtype, ctx=ctx) for shape in self.input_shapes]

    def constrains(self, name):
        is_recurrent = "hidden_size" in self.arguments
        return self.effective is not None and name.endswith("h2h_weight" if is_recurrent else "weight")


class Parent(mx.gluon.HybridBlock):
    """Holds a layer as a network would, and gives a cell a sequence."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def hybrid_forward(self, F, *inputs):
        if isinstance(self.layer, rnn.RecurrentCell):
            return self.layer.unroll(3, inputs[0], merge_outputs=True)[0]
        return self.layer(*inputs)


def outputs_last(manifold_class, weight):
    return np.moveaxis(effective_rows(manifold_class, np.moveaxis(weight, -1, 0)), 0, -1)


def per_gate(manifold_class, weight):
    gates = np.split(weight, len(weight) // weight.shape[1])
    return np.concatenate([effective_rows(manifold_class, gate) for gate in gates])


def transposed_filters(manifold_class, weight, groups=1):
    filters = np.concatenate([group.swapaxes(0, 1) for group in np.split(weight, groups)])
    mapped = effective_rows(manifold_class, filters)
    return np.concatenate([group.swapaxes(0, 1) for group in np.split(mapped, groups)])


def plain_copy(net, effective):
    """An eager, unconstrained copy of a net on Stiefel, whose weights are A(W) by the oracle `effective`."""
    plain = gc.freeze(net, tolerance=1)
    plain.hybridize(False)
    for path in gc.feasibility_report(net):
        param = parameter(plain, path)
        param.set_data(array(effective(gc.manifolds.Stiefel, numpy(parameter(net, path))), param.dtype))
    return plain


def half_fourier(x):
    coefficients = np.fft.fft(x)[..., : x.shape[-1] // 2]
    return np.stack([coefficients.real, coefficients.imag], axis=-1)


def modrelu(x, bias):
    return np.sign(x) * np.maximum(np.abs(x) + bias, 0)


def bilinear(x1, x2, weight, bias=0):
    return np.einsum("...i,kij,...j->...k", x1, weight, x2) + bias


def biaffine(x1, x2, weight, bias=0, linear1=None, linear2=None):
    scores = np.einsum("bsi,kij,btj->bstk", x1, weight, x2) + bias
    return scores if linear1 is None else scores + (x1 @ linear1.T)[:, :, None] + (x2 @ linear2.T)[:, None]


def twin(stock, input_shape, effective=effective_rows, **arguments):
    return Case(getattr(gc, f"Manifold{stock.__name__}"), arguments, [input_shape], effective, stock=stock)


SIZES = {"in1_features": 3, "in2_features": 4, "out_features": 5}
UNITS = {"units": 3, "in_units": 4}
GROUPED = {"channels": 4, "kernel_size": 3, "groups": 2, "strides": 2, "padding": 1}
grouped_filters = functools.partial(transposed_filters, groups=2)

CASES = [
    Case(gc.CenteredLayer, {}, [(3, 4)], formula=lambda x: x - x.mean()),
    Case(gc.HalfFourier, {"in_units": 7}, [(2, 3, 7)], formula=half_fourier),
    Case(gc.ModReLU, {"in_units": 4}, [(2, 3, 4)], formula=modrelu),
    Case(gc.MyDense, UNITS, [(6, 4)], outputs_last, lambda x, weight, bias: np.maximum(x @ weight + bias, 0)),
    Case(gc.TensorReduction, UNITS, [(6, 4)], outputs_last, lambda x, weight: bilinear(x, x, weight.T)),
    Case(gc.ManifoldBilinear, SIZES, [(2, 3, 3), (2, 3, 4)], effective_row_major, bilinear),
    Case(gc.ManifoldBiaffine, SIZES, [(2, 6, 3), (2, 2, 4)], effective_rows, biaffine),
    twin(nn.Dense, (2, 3, 2), units=4, activation="tanh"),
    twin(nn.Embedding, (2, 5), input_dim=7, output_dim=3),
    twin(nn.Conv1D, (2, 3, 8), channels=4, kernel_size=3, dilation=2),
    twin(nn.Conv2D, (2, 4, 5, 6), **GROUPED),
    twin(nn.Conv3D, (2, 1, 3, 4, 3), channels=10, kernel_size=2, use_bias=False),
    twin(nn.Conv1DTranspose, (2, 3, 5), transposed_filters, channels=4, kernel_size=3, strides=3),
    twin(nn.Conv2DTranspose, (2, 6, 3, 4), grouped_filters, **GROUPED, output_padding=1),
    twin(
        nn.Conv3DTranspose, (2, 2, 3, 2, 3), transposed_filters, channels=3, kernel_size=2, strides=(1, 2, 2)
    ),
    twin(rnn.RNN, (3, 2, 5), per_gate, hidden_size=4, activation="tanh"),
    twin(rnn.LSTM, (2, 3, 5), per_gate, hidden_size=4, bidirectional=True, layout="NTC"),
    twin(rnn.GRU, (3, 2, 5), per_gate, hidden_size=4),
    twin(rnn.RNNCell, (2, 3, 5), per_gate, hidden_size=4),
    twin(rnn.LSTMCell, (2, 3, 5), per_gate, hidden_size=4),
    twin(rnn.GRUCell, (2, 3, 5), per_gate, hidden_size=4),
]
WEIGHTED = [case for case in CASES if case.effective]
TWINS = [case for case in CASES if case.stock]


def gram_matrices(factors):
    return factors @ factors.swapaxes(-1, -2) / factors.shape[-1]


def in_the_ball(features):
    return formulas.to_poincare(features / 3, curvature=2)


def on_stiefel(manifold_class, weight):
    return effective_rows(gc.manifolds.Stiefel, weight)


def geometric(cls, formula, input_shape, prepare=None, size=None, effective=None, **settings):
    """The `settings` go to the layer and to its formula, and the `size` only to the layer."""
    formula = functools.partial(formula, **settings)
    return Case(cls, {**(size or {}), **settings}, [input_shape], effective, formula, prepare=prepare)


GEOMETRY = [
    geometric(geometry.CovariancePooling, formulas.covariance_pooling, (2, 4, 3, 5)),
    geometric(geometry.BiMap, formulas.bimap, (2, 3, 5, 5), gram_matrices, {"units": 3}, on_stiefel),
    geometric(geometry.ReEig, formulas.reeig, (2, 3, 4, 4), gram_matrices, floor=0.3),
    geometric(geometry.LogEig, formulas.logeig, (2, 3, 4, 4), gram_matrices, floor=0.3),
    geometric(geometry.ToPoincare, formulas.to_poincare, (2, 3, 4), curvature=2),
    geometric(
        geometry.PoincareDense, formulas.poincare_dense, (2, 3, 4), in_the_ball, {"units": 5}, curvature=2
    ),
    geometric(
        geometry.PoincareLogits, formulas.poincare_logits, (2, 3, 4), in_the_ball, {"classes": 5}, curvature=2
    ),
]
GEOMETRY_WITH_WEIGHTS = [case for case in GEOMETRY if {"units", "classes"} & set(case.arguments)]
EVERY_LAYER = CASES + GEOMETRY


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.cls.__name__ for case in cases])
