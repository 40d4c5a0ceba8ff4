"""Batch normalization behind an adapter. Its statistics are not in the adapter's file, so must not move."""

from __future__ import annotations

from mxnet.gluon import Block, Parameter
from mxnet.gluon.nn.basic_layers import _BatchNorm

from .._gluon import blocks, graphs, scope


def watch() -> None:
    """From now on, `hold` before each training pass, since that is when the trainers are known."""
    scope.before_training = hold


def set_trainers_aside(net: Block) -> None:
    """A trainer from before the maps has trained the base, and is not taken to go on doing so."""
    for _, param in blocks.named_parameters(net).values():
        if param._trainer is not None:
            param._trainer._precedes_maps = True


def hold(net: Block) -> None:
    """Have each such layer of `net` use its running statistics, for as long as only maps are trained."""
    inside = [block for _, block in blocks.walk(net)]
    found = {param for block in inside for param in block.params.values() if getattr(param, "maps", ())}
    for layer in inside:
        if not isinstance(layer, _BatchNorm) or not (found or "_behind" in vars(layer)):
            continue
        asked, known = vars(layer).get("_behind", (layer._kwargs["use_global_stats"], ()))
        weights = [weight for weight in {*known, *found} if weight.maps]
        vars(layer)["_behind"] = asked, weights
        is_held = asked or _trains_maps_alone(weights, [layer.gamma, layer.beta])
        if layer._kwargs["use_global_stats"] != is_held:
            layer._kwargs["use_global_stats"] = is_held
            graphs.invalidate(layer.gamma)


def _trains_maps_alone(weights: list[Parameter], others: list[Parameter]) -> bool:
    adapter = [
        own for weight in weights for stage in weight.maps for own in stage.block.collect_params().values()
    ]
    has_trainer = any(param._trainer is not None for param in adapter)

    def is_trained(param: Parameter) -> bool:
        is_left_out = has_trainer and getattr(param._trainer, "_precedes_maps", param._trainer is None)
        return param.grad_req != "null" and not is_left_out

    return bool(adapter) and not any(map(is_trained, weights + others))
