"""Attaching a constraint to a block's parameter: the path shared by the layers and `constrain`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mxnet.gluon import Block, Parameter

from ._gluon import blocks, deconvolution
from ._gluon.parameter import ManifoldParameter
from ._layout import Transfer
from .constraint import ManifoldClass, Recipe


def recipe_for(
    block: Block,
    param: Parameter,
    manifold_class: ManifoldClass,
    weight_var_transfer: Transfer | None,
    manifold_args: Mapping[str, Any] | None,
) -> Recipe:
    transfer, gates = blocks.default_layout(block, param)
    if weight_var_transfer is not None:
        transfer, gates = weight_var_transfer, 1
    return Recipe(manifold_class, transfer, {} if manifold_args is None else manifold_args, gates)


def attach(block: Block, param: Parameter, recipe: Recipe, penalty_param: float) -> None:
    ManifoldParameter.adopt(param).impose(recipe, penalty_param)
    blocks.adopt_parameters(block)
    deconvolution.protect(block)
    if not recipe.is_free:
        blocks.use_dense_gradient(block, param)
