"""Walking, constraining, printing and copying Gluon blocks."""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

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
from . import deconvolution, graphs, scope
from .parameter import ManifoldParameter, Unmapped, folds, is_constrained, require_data

RECURRENT = (_RNNLayer, rnn.RNNCell, rnn.LSTMCell, rnn.GRUCell, LSTMPCell, _BaseConvRNNCell)
Convolution = _Conv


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


def named_parameters(net: Block) -> dict[str, tuple[Block, Parameter]]:
    """Each parameter under `net` by dotted path, with the block that holds it."""
    if not isinstance(net, Block):
        raise TypeError(f"expected a Gluon Block, got {type(net).__name__}")
    return {
        path + name: (block, param)
        for path, block in walk(net)
        for name, param in own_parameters(block).items()
    }


def find_parameters(net: Block, name: str) -> dict[str, tuple[Block, Parameter]]:
    """Look up a dotted path, a checkpoint key, a parameter's full name, or a pattern over dotted paths."""
    named = named_parameters(net)
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, such as 'weight' or 'features.*.weight'; got {name!r}")
    if name in named:
        return {name: named[name]}
    wanted = net._collect_params_with_prefix().get(name)
    paths = [path for path, (_, param) in named.items() if param is wanted or param.name == name]
    first_paths: dict[Parameter, str] = {}
    for path in paths or [path for path in named if fnmatch.fnmatchcase(path, name)]:
        first_paths.setdefault(named[path][1], path)
    if not first_paths:
        known = ", ".join(named) or "none"
        raise ValueError(f"{type(net).__name__} has no parameter {name!r}. It has: {known}")
    return {path: named[path] for path in first_paths.values()}


def require_traceable(net: Block, params: list[Parameter]) -> None:
    for _, block in walk(net):
        for param in set(params) & set(block.params.values()) if isinstance(block, SymbolBlock) else ():
            raise TypeError(
                f"{param.name} belongs to a SymbolBlock, whose graph is fixed. "
                "Build the network from Gluon layers, load the weights into it, and constrain that"
            )


def require_initialized(net: Block) -> None:
    for _, param in named_parameters(net).values():
        require_data(param)


def constraint_for(
    block: Block,
    param: Parameter,
    manifold_class: ManifoldClass,
    penalty_param: float,
    transfer: Transfer | None,
    manifold_args: Mapping[str, Any] | None,
) -> Constraint:
    """The constraint that the keywords ask for. The default layout has one row per output of `block`."""
    gates = 1
    if transfer is None:
        transfer = getattr(block, "_default_transfer", per_output)
        if isinstance(block, deconvolution.TRANSPOSED_CONVOLUTIONS) and param is block.weight:
            transfer = functools.partial(per_transposed_filter, groups=block._kwargs["num_group"])
        elif isinstance(block, RECURRENT) and param.name.endswith("h2h_weight"):
            is_convolution = isinstance(block, _BaseConvRNNCell)
            gates = param.shape[0] // (block._hidden_channels if is_convolution else block._hidden_size)
    return Constraint(manifold_class, penalty_param, transfer, manifold_args, gates)


def attach(block: Block, param: Parameter, constraint: Constraint, values: NDArray | None) -> None:
    """Put a prepared constraint on a parameter of `block`."""
    ManifoldParameter.adopt(param).impose(constraint, values)
    adopt_parameters(block)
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


def use_dense_gradient(param: Parameter) -> None:
    if param._grad_stype != "default":
        param._grad_stype = "default"
        graphs.invalidate(param)
        if param._data is not None:
            param._init_grad()


def folds_in(cls: type) -> Callable[[scope.Method], scope.Method]:
    """Give a stock layer the decorated `hybrid_forward`, which takes the stock one first, for when its
    weight is constrained."""

    def install(method: scope.Method) -> scope.Method:
        def wrap(stock: scope.Method) -> scope.Method:
            def dispatch(block: Block, F: Any, x: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
                forward = functools.partial(method, stock) if isinstance(weight, Unmapped) else stock
                return forward(block, F, x, weight, *args, **kwargs)

            return dispatch

        scope.replace(cls, "hybrid_forward", wrap)
        folds(cls.hybrid_forward)  # type: ignore[attr-defined]
        return method

    return install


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


def _show_constraints(stock: Any, block: Block) -> str:
    text = stock(block)
    if getattr(type(block).__repr__, "__wrapped__", None) is not stock:
        return text  # A subclass is building on this text.
    shown = getattr(block, "_weights", ()) if hasattr(block, "_constrained_suffix") else ()
    params = {name: p for name, p in own_parameters(block).items() if is_constrained(p) and p not in shown}
    notes = ", ".join(f"{name} on {param.declared.name}" for name, param in params.items())
    return f"{text} [{notes}]" if notes else text


scope.replace_in_every_block("__repr__", lambda stock: lambda block: _show_constraints(stock, block))


@scope.wraps(Block, "cast")
def _cast_all_or_none(stock: Any, block: Block, dtype: Any) -> None:
    for param in filter(is_constrained, block.collect_params().values()):
        _checks.float_dtype(f"the dtype of {param.name}", dtype)
    stock(block, dtype)


@scope.wraps(mx.init.Constant, "dumps")
def _dumps_again(stock: Any, initializer: Any) -> str:
    """The stock method leaves a list in place of an array, and fails on it when a graph is traced again."""
    value = initializer.value
    initializer._kwargs["value"] = mx.nd.array(value) if isinstance(value, (list, tuple)) else value
    return stock(initializer)


def _prepare_to_copy(net: Block) -> None:
    deconvolution.wait_until_readable()
    # A closed name scope remembers where it was opened, and would drag that block into a copy.
    for _, block in walk(net):
        if block._scope._name_scope is None:
            block._scope._old_scope = None


def state_without_graph(block: HybridBlock) -> dict[str, Any]:
    """What a copy or a pickle of `block` should hold."""
    _prepare_to_copy(block)
    return {**vars(block), **copy.deepcopy(graphs.GRAPH_ATTRIBUTES)}


def independent_copy(net: Block) -> Block:
    """A deep copy of any block on the same contexts, without its compiled graphs or its trainer."""
    _prepare_to_copy(net)
    replaced: dict[int, Any] = {}
    arrays = []
    for _, block in walk(net):
        arrays += [value for value in vars(block).values() if isinstance(value, NDArray)]
        if isinstance(block, HybridBlock):
            replaced[id(block._cached_op)] = replaced[id(block._plan)] = None
            if not isinstance(block, SymbolBlock):
                replaced[id(block._cached_graph)] = ()
    for _, param in named_parameters(net).values():
        replaced[id(param._trainer)] = replaced[id(param._grad)] = None
        arrays += [] if isinstance(param, ManifoldParameter) else param._data or []
    with mx.autograd.pause():
        replaced.update((id(array), array.copy()) for array in arrays)  # deepcopy would move them to cpu(0).
    duplicate = copy.deepcopy(net, replaced)
    for _, block in walk(duplicate):
        if isinstance(block, HybridBlock):
            block._clear_cached_op()
    for _, param in named_parameters(duplicate).values():
        param._var = None
        if param._data is not None:
            param._init_grad()
    return duplicate
