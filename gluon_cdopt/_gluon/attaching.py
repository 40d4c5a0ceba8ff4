"""Putting a constraint on a block's parameter."""

from __future__ import annotations

import functools
from typing import NamedTuple

import mxnet as mx
from mxnet.gluon import Block, Parameter, SymbolBlock, nn, rnn
from mxnet.gluon.contrib.rnn import LSTMPCell
from mxnet.gluon.contrib.rnn.conv_rnn_cell import _BaseConvRNNCell
from mxnet.gluon.rnn.rnn_layer import _RNNLayer
from mxnet.ndarray import NDArray

from ..constraint import Constraint, ConstraintKeywords
from ..transfers import Transfer, per_output, per_transposed_filter
from . import deconvolution, graphs, overrides
from .blocks import Convolution, own_parameters
from .parameter import ManifoldParameter, constraining, require_adoptable

RECURRENT = (_RNNLayer, rnn.RNNCell, rnn.LSTMCell, rnn.GRUCell, LSTMPCell, _BaseConvRNNCell)
LAYERS_WITH_BIAS = (nn.Dense, Convolution, rnn.RecurrentCell)


class Plan(NamedTuple):
    """A constraint that is known to fit a parameter, with the parameter's projected values, if it has any."""

    block: Block
    param: Parameter
    constraint: Constraint
    projected: NDArray | None


def plan(block: Block, param: Parameter, keywords: ConstraintKeywords) -> Plan:
    """Raise if `param` cannot be constrained as the keywords ask. Nothing is changed."""
    constraint = constraint_for(block, param, keywords)
    require_adoptable(param)
    return Plan(block, param, constraint, constraining.prepare(param, constraint))


def carry_out(plans: list[Plan]) -> None:
    """Constrain all of the parameters, or none if a trainer that holds one cannot keep its constraint."""
    for _, param, constraint, _ in plans:
        constraining.prepare_trainer(param, constraint)
    for block, param, constraint, projected in plans:
        ManifoldParameter.adopt(param).impose(constraint, projected)
        adopt_parameters(block)
        deconvolution.protect(block)
        if constraint.is_free:
            continue
        overrides.add_to(block)
        if not _can_have_sparse_gradient(param, constraint):
            use_dense_gradient(param)
            if isinstance(block, nn.Embedding):
                block._kwargs["sparse_grad"] = False


def constraint_for(block: Block, param: Parameter, keywords: ConstraintKeywords) -> Constraint:
    """The constraint that the keywords ask for. The default layout has one row per output of `block`."""
    transfer, gates = keywords.weight_var_transfer, 1
    if transfer is None:
        transfer, gates = default_transfer(block, param), _count_gates(block, param)
    return Constraint(
        keywords.manifold_class,
        keywords.penalty_param,
        transfer,
        keywords.manifold_args,
        gates,
        keywords.restore,
    )


def default_transfer(block: Block, param: Parameter) -> Transfer:
    if isinstance(block, deconvolution.TRANSPOSED_CONVOLUTIONS) and param is block.weight:
        return functools.partial(per_transposed_filter, groups=block._kwargs["num_group"])
    return getattr(block, "_default_transfer", per_output)


def _count_gates(block: Block, param: Parameter) -> int:
    if not (isinstance(block, RECURRENT) and param.name.endswith("h2h_weight")):
        return 1
    units = block._hidden_channels if isinstance(block, _BaseConvRNNCell) else block._hidden_size
    return param.shape[0] // units


def require_traceable(owner: Block, param: Parameter) -> None:
    if isinstance(owner, SymbolBlock):
        raise TypeError(graphs.fixed_graph_message(param))


def adopt_parameters(block: Block) -> None:
    """Make each dense parameter of `block` ours, and tell each weight what it must know of this layer."""
    for param in own_parameters(block).values():
        if type(param) is Parameter and param._stype == "default":
            ManifoldParameter.adopt(param)
    if not isinstance(block, LAYERS_WITH_BIAS):
        return
    for name, weight in block._reg_params.items():
        if "weight" not in name or not isinstance(weight, ManifoldParameter):
            continue
        bias = block._reg_params.get(name.replace("weight", "bias"))
        if bias is not None and bias not in weight.biases:
            weight.biases += (bias,)
        if isinstance(block, Convolution) and block._kwargs["num_group"] > 1:
            weight.is_grouped_kernel = True


def _can_have_sparse_gradient(param: Parameter, constraint: Constraint) -> bool:
    """Unless each row is constrained by itself, `A` gives every row a gradient."""
    is_row_wise = bool(constraint.weight_shape) and constraint.is_row_wise
    # mx.np has no sparse arrays, and a lookup cannot add to a sparse gradient.
    return is_row_wise and not mx.npx.is_np_array() and param.grad_req != "add"


def use_dense_gradient(param: Parameter) -> None:
    if param._grad_stype != "default":
        param._grad_stype = "default"
        graphs.invalidate(param)
        if param._data is not None:
            param._init_grad()
