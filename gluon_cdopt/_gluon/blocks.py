"""Walking and constraining Gluon blocks."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Union

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock, nn, rnn
from mxnet.gluon.contrib.rnn import LSTMPCell
from mxnet.gluon.contrib.rnn.conv_rnn_cell import _BaseConvRNNCell
from mxnet.gluon.nn.conv_layers import _Conv
from mxnet.gluon.rnn.rnn_layer import _RNNLayer
from mxnet.ndarray import NDArray

from .. import _checks
from ..constraint import Constraint, ManifoldClass
from ..transfers import Transfer, per_output, per_transposed_filter
from . import deconvolution, graphs, stand_ins
from .parameter import ManifoldParameter, is_constrained, require_data
from .patches import Method, replaces

RECURRENT = (_RNNLayer, rnn.RNNCell, rnn.LSTMCell, rnn.GRUCell, LSTMPCell, _BaseConvRNNCell)
Convolution = _Conv
ADD_A_BIAS = (nn.Dense, _Conv, rnn.RecurrentCell)
Names = Union[str, Iterable[str]]


def walk(block: Block, path: str = "") -> Iterator[tuple[str, Block]]:
    """`block` and all below it, each with the prefix of its checkpoint keys."""
    yield path, block
    for name, child in block._children.items():
        yield from walk(child, f"{path}{name}.")


def own_parameters(block: Block) -> dict[str, Parameter]:
    """A block's parameters by attribute name; those that are not attributes go by their full name."""
    named = dict(block._reg_params)
    if isinstance(block, rnn.ModifierCell):  # Its `params` are those of the cell that it wraps.
        return named
    return {**named, **{name: p for name, p in block.params.items() if p not in named.values()}}


def _require_block(net: Block) -> None:
    if not isinstance(net, Block):
        raise TypeError(f"expected a Gluon Block, got {type(net).__name__}")


def map_key(path: str, place: int) -> str:
    return f"{path}_map{place or ''}"


def named_maps(path: str, param: Parameter) -> dict[str, Any]:
    return {map_key(path, place): weight_map for place, weight_map in enumerate(getattr(param, "maps", ()))}


def named_parameters(net: Block, path: str = "") -> dict[str, tuple[Block, Parameter]]:
    """Each parameter under `net` or in a map there, by dotted path, with the block that holds it."""
    _require_block(net)
    named = {}
    for prefix, block in walk(net, path):
        for name, param in own_parameters(block).items():
            named[prefix + name] = block, param
            for key, weight_map in named_maps(prefix + name, param).items():
                named.update(named_parameters(weight_map.block, f"{key}."))
    return named


def _matches(net: Block, name: str) -> Iterator[tuple[str, Block, Parameter]]:
    # Only the block that the name leads into is searched, so naming each layer in turn is not quadratic.
    path, start = "", net
    for key in name.split(".")[:-1]:
        if key not in start._children:
            break
        path, start = f"{path}{key}.", start._children[key]
    if (param := own_parameters(start).get(name[len(path) :])) is not None:
        yield name, start, param
        return
    for prefix, block in walk(start, path):
        if name in block.params._params or any(sign in name for sign in "*?[."):
            for key, param in own_parameters(block).items():
                if name == param.name or name == prefix + key or fnmatch.fnmatchcase(prefix + key, name):
                    yield prefix + key, block, param


def find_parameters(net: Block, names: Names) -> dict[str, tuple[Block, Parameter]]:
    """Look up dotted paths, checkpoint keys, parameters' full names, or patterns over dotted paths."""
    _require_block(net)
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TypeError(
            f"name must be a string, such as 'weight' or '*.weight', or a list of them; got {names!r}"
        )
    found: dict[Parameter, tuple[str, Block]] = {}
    for name in listed:
        if not (matches := list(_matches(net, name))):
            named, wanted = named_parameters(net), net._collect_params_with_prefix().get(name)
            if not (matches := [(path, *held) for path, held in named.items() if held[1] is wanted]):
                known = ", ".join(named) or "none"
                raise ValueError(f"{type(net).__name__} has no parameter {name!r}. It has: {known}")
        for path, block, param in matches:
            found.setdefault(param, (path, block))
    return {path: (block, param) for param, (path, block) in found.items()}


def require_traceable(owner: Block, param: Parameter) -> None:
    if isinstance(owner, SymbolBlock):
        raise TypeError(graphs.fixed_graph_message(param))


def require_initialized(net: Block) -> None:
    for _, param in named_parameters(net).values():
        require_data(param)


def default_transfer(block: Block, param: Parameter) -> Transfer:
    if isinstance(block, deconvolution.TRANSPOSED_CONVOLUTIONS) and param is block.weight:
        return functools.partial(per_transposed_filter, groups=block._kwargs["num_group"])
    return getattr(block, "_default_transfer", per_output)


def constraint_for(
    block: Block,
    param: Parameter,
    manifold_class: ManifoldClass,
    penalty_param: float,
    transfer: Transfer | None,
    manifold_args: Mapping[str, Any] | None,
    restore: bool,
) -> Constraint:
    """The constraint that the keywords ask for. The default layout has one row per output of `block`."""
    gates = 1
    if transfer is None:
        transfer = default_transfer(block, param)
        if isinstance(block, RECURRENT) and param.name.endswith("h2h_weight"):
            is_convolution = isinstance(block, _BaseConvRNNCell)
            gates = param.shape[0] // (block._hidden_channels if is_convolution else block._hidden_size)
    return Constraint(manifold_class, penalty_param, transfer, manifold_args, gates, restore)


def attach(block: Block, param: Parameter, constraint: Constraint, values: NDArray | None) -> None:
    """Put a prepared constraint on a parameter of `block`."""
    ManifoldParameter.adopt(param).impose(constraint, values)
    adopt_parameters(block)
    if not constraint.is_free:
        stand_ins.adapt(block)
    deconvolution.protect(block)
    # Unless each row is constrained by itself, A gives every row a gradient. mx.np has no sparse arrays.
    is_row_wise = bool(constraint.weight_shape) and constraint.is_row_wise and not mx.npx.is_np_array()
    if not constraint.is_free and (not is_row_wise or param.grad_req == "add"):
        use_dense_gradient(param)
        if isinstance(block, nn.Embedding):
            block._kwargs["sparse_grad"] = False


def adopt_parameters(block: Block) -> None:
    for param in own_parameters(block).values():
        if type(param) is Parameter and param._stype == "default":
            ManifoldParameter.adopt(param)
    for name, param in block._reg_params.items() if isinstance(block, ADD_A_BIAS) else ():
        bias = block._reg_params.get(name.replace("weight", "bias"), param)
        if bias is not param and isinstance(param, ManifoldParameter) and bias not in param.biases:
            param.biases += (bias,)


def use_dense_gradient(param: Parameter) -> None:
    if param._grad_stype != "default":
        param._grad_stype = "default"
        graphs.invalidate(param)
        if param._data is not None:
            param._init_grad()


def flattens_input(dense: Block) -> bool:
    return dense._flatten


def operator_options(layer: Block) -> dict[str, Any]:
    """What a stock convolution or embedding passes to its operator."""
    return layer._kwargs


def has_sparse_gradient(param: Parameter) -> bool:
    return param._grad_stype != "default"


def time_axis(layer: _RNNLayer) -> int:
    return layer._layout.find("T")


def casts_automatically() -> bool:
    """Whether `mx.contrib.amp` is converting the inputs of operators."""
    return getattr(sys.modules.get("mxnet.contrib.amp.amp"), "_amp_initialized", False)


@contextlib.contextmanager
def running_eagerly(block: HybridBlock) -> Iterator[None]:
    active, block._active = block._active, False
    try:
        yield
    finally:
        block._active = active


@replaces(Block, "cast")
def _cast_all_or_none(stock: Method, net: Block, dtype: Any) -> None:
    for _, block in walk(net):
        for param in filter(is_constrained, block.params.values()):
            _checks.float_dtype(f"the dtype of {param.name}", dtype)
    stock(net, dtype)
