"""Watching and forcing the choice between a layer's equivalent forms."""

import contextlib
from unittest import mock

import gluon_cdopt as gc
from gluon_cdopt import _kernels, transfers
from tests.nn.cases import Case, outputs_last
from tests.oracles import effective_row_major, effective_rows

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def dense(rows, width, units, flatten=True):
    arguments = {"units": units, "in_units": width, "flatten": flatten}
    shape = (rows, width) if flatten else (2, rows // 2, width)
    return Case(
        gc.ManifoldDense, arguments, [shape], effective_rows, lambda x, weight, bias: x @ weight.T + bias
    )


def convolution(side, in_channels, channels):
    def formula(x, weight, bias):
        patches = sliding_window_view(x, (2, 2), axis=(2, 3))
        return np.einsum("nchwij,ocij->nohw", patches, weight, optimize=True) + bias[:, None, None]

    arguments = {"channels": channels, "kernel_size": 2, "in_channels": in_channels}
    return Case(gc.ManifoldConv2D, arguments, [(2, in_channels, side, side)], effective_rows, formula)


def _bilinear_form(x1, x2, weight, bias=0):
    return np.einsum("nki,ni->nk", np.tensordot(x2, weight, (1, 2)), x1) + bias


def bilinear(rows, in1, in2, out, per_output=False):
    arguments = {"in1_features": in1, "in2_features": in2, "out_features": out}
    arguments["weight_var_transfer"] = transfers.per_output if per_output else None
    effective = effective_rows if per_output else effective_row_major
    return Case(gc.ManifoldBilinear, arguments, [(rows, in1), (rows, in2)], effective, _bilinear_form)


def reduction(rows, width, units):
    def formula(x, weight):
        return _bilinear_form(x, x, weight.T)

    return Case(
        gc.TensorReduction, {"units": units, "in_units": width}, [(rows, width)], outputs_last, formula
    )


WITH_FORMS = {
    "wide dense": dense(5, 10, 6),
    "tall dense": dense(4, 6, 10, flatten=False),
    "wide convolution": convolution(3, 3, 4),
    "tall convolution": convolution(3, 2, 10),
    "bilinear": bilinear(2, 4, 6, 3),
    "bilinear with long runs": bilinear(2, 4, 6, 8),
    "bilinear per output": bilinear(2, 4, 6, 3, per_output=True),
    "reduction": reduction(2, 4, 3),
}


@contextlib.contextmanager
def choosing(forced=None):
    """Yield a dict that fills with the form chosen from each set on offer; `forced` is one like it."""
    chosen, cheapest = {}, _kernels.cheapest

    def choose(costs):
        offer = tuple(sorted(costs))
        chosen[offer] = (forced or {}).get(offer) or cheapest(costs)
        return chosen[offer]

    with mock.patch.object(_kernels, "cheapest", choose):
        yield chosen


def in_every_form(run):
    """Call `run` once for each combination of forms that it is offered. Returns those, with its results."""
    pending, results = [{}], []
    while pending:
        forced = pending.pop()
        with choosing(forced) as chosen:
            results.append((chosen, run()))
        settled = dict(forced)
        for offer, form in chosen.items():
            if offer not in forced:
                pending += [{**settled, offer: other} for other in offer if other != form]
                settled[offer] = form
    return results
