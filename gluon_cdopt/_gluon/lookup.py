"""Finding a network's parameters by the names that users give."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Iterator
from typing import Union

from mxnet.gluon import Block, Parameter

from .blocks import named_parameters, own_parameters, require_block, walk

Names = Union[str, Iterable[str]]
# A parameter's dotted path, the block that holds it, and the parameter.
Match = tuple[str, Block, Parameter]


def find_parameters(net: Block, names: Names) -> dict[str, tuple[Block, Parameter]]:
    """Look up dotted paths, checkpoint keys, parameters' full names, or patterns over dotted paths.

    A parameter that several blocks share is found once, under its first path.
    """
    require_block(net)
    found: dict[Parameter, tuple[str, Block]] = {}
    for name in _as_list(names):
        matches = list(_by_path_or_name(net, name)) or _by_checkpoint_key(net, name)
        if not matches:
            known = ", ".join(named_parameters(net)) or "none"
            raise ValueError(f"{type(net).__name__} has no parameter {name!r}. It has: {known}")
        for path, block, param in matches:
            found.setdefault(param, (path, block))
    return {path: (block, param) for param, (path, block) in found.items()}


def _as_list(names: Names) -> list[str]:
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    listed = [names] if is_one else list(names)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TypeError(
            f"name must be a string, such as 'weight' or '*.weight', or a list of them; got {names!r}"
        )
    return listed  # type: ignore[return-value]


def _by_path_or_name(net: Block, name: str) -> Iterator[Match]:
    # Only the block that the name leads into is searched, so naming each layer in turn is not quadratic.
    path, start = "", net
    for key in name.split(".")[:-1]:
        if key not in start._children:
            break
        path, start = f"{path}{key}.", start._children[key]
    exact = own_parameters(start).get(name[len(path) :])
    if exact is not None:
        yield name, start, exact
        return
    may_be_a_path = any(sign in name for sign in "*?[.")
    for prefix, block in walk(start, path):
        if not (may_be_a_path or name in block.params._params):
            continue
        for key, param in own_parameters(block).items():
            if name in (param.name, prefix + key) or fnmatch.fnmatchcase(prefix + key, name):
                yield prefix + key, block, param


def _by_checkpoint_key(net: Block, key: str) -> list[Match]:
    wanted = net._collect_params_with_prefix().get(key)
    return [(path, block, param) for path, (block, param) in named_parameters(net).items() if param is wanted]
