"""The peers' side of the certified classifier."""

from __future__ import annotations

import math

from benchmarks.lipschitz import task

import numpy as np
import torch
from deel import torchlip
from orthogonium.layers import OrthoLinear
from orthogonium.layers.conv.AOC import AdaptiveOrthoConv2d
from orthogonium.layers.custom_activations import MaxMin
from orthogonium.layers.normalization import BatchCentering2D
from orthogonium.layers.residual import AdditiveResidual
from torch import nn


class TorchlipResidual(nn.Module):
    """deel-torchlip's block mixes two arrays, and leaves running the body to its user."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body, self.mix = body, torchlip.LipResidual()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.mix(x, self.body(x))


def _orthogonium_centring(layer: task.Layer) -> nn.Module:
    centring = BatchCentering2D(layer.outputs)  # It takes images only.
    return centring if layer.kernel else nn.Sequential(nn.Unflatten(1, (-1, 1, 1)), centring, nn.Flatten())


LAYERS = {
    "orthogonium": (AdaptiveOrthoConv2d, OrthoLinear, _orthogonium_centring, MaxMin, AdditiveResidual),
    "deel-torchlip": (
        torchlip.SpectralConv2d,
        torchlip.SpectralLinear,
        lambda layer: torchlip.BatchCentering(layer.outputs),
        torchlip.GroupSort2,
        TorchlipResidual,
    ),
}
# With its default of one, deel-torchlip underestimates a norm, and has NaN weights after three steps.
POWER_ITERATIONS = 10


def _network(contestant: str) -> nn.Sequential:
    convolution, dense, centring, sort, residual = LAYERS[contestant]
    net = nn.Sequential()
    for layer in task.LAYERS:
        if layer.kernel:
            block = nn.Sequential(convolution(*layer[:5], padding_mode="zeros"))
        else:
            block = nn.Sequential(nn.Flatten(), dense(layer.inputs, layer.outputs))
        block.extend([centring(layer), sort()] if layer.is_centred else [sort()])
        net.append(residual(block) if layer.is_residual else block)
    net.append(dense(task.LAYERS[-1].outputs, task.CLASSES))
    for module in net.modules() if contestant == "deel-torchlip" else ():
        if hasattr(module, "n_power_iterations"):
            module.n_power_iterations = POWER_ITERATIONS
    return net


def learner(contestant: str, optimizer: str, seed: int) -> task.Learner:
    torch.manual_seed(seed)
    net = _network(contestant)
    updater = {"adam": torch.optim.Adam}[optimizer](net.parameters())

    def step(images: np.ndarray, labels: np.ndarray, share: float) -> None:
        updater.param_groups[0]["lr"] = share * task.LEARNING_RATES[optimizer]
        updater.zero_grad()
        targets = torch.from_numpy(labels)
        handicap = math.sqrt(2) * task.MARGIN * nn.functional.one_hot(targets, task.CLASSES)
        shifted = net.train()(torch.from_numpy(images)) - handicap
        nn.functional.cross_entropy(shifted / task.TEMPERATURE, targets).backward()
        updater.step()

    @torch.no_grad()
    def logits(images: np.ndarray) -> np.ndarray:
        return net.eval()(torch.from_numpy(images)).numpy()

    # Both libraries promise a constant of one, and are taken at their word.
    return task.Learner(step, logits, bound=lambda: 1.0)
