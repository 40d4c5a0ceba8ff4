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

LAYERS = {
    "orthogonium": (AdaptiveOrthoConv2d, OrthoLinear, MaxMin),
    "deel-torchlip": (torchlip.SpectralConv2d, torchlip.SpectralLinear, torchlip.GroupSort2),
}
# With its default of one, deel-torchlip underestimates a norm, and has NaN weights after three steps.
POWER_ITERATIONS = 10


def learner(contestant: str, seed: int) -> task.Learner:
    torch.manual_seed(seed)
    convolution, dense, sort = LAYERS[contestant]
    net = torch.nn.Sequential()
    for sizes in task.CONVOLUTIONS:
        net.extend([convolution(*sizes, padding_mode="zeros"), sort()])
    net.extend([torch.nn.Flatten(), dense(task.FEATURES, task.HIDDEN), sort()])
    net.append(dense(task.HIDDEN, task.CLASSES))
    for module in net.modules() if contestant == "deel-torchlip" else ():
        if hasattr(module, "n_power_iterations"):
            module.n_power_iterations = POWER_ITERATIONS
    optimizer = torch.optim.Adam(net.parameters())

    def step(images: np.ndarray, labels: np.ndarray, rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        targets = torch.from_numpy(labels)
        handicap = math.sqrt(2) * task.MARGIN * torch.nn.functional.one_hot(targets, task.CLASSES)
        shifted = net.train()(torch.from_numpy(images)) - handicap
        torch.nn.functional.cross_entropy(shifted / task.TEMPERATURE, targets).backward()
        optimizer.step()

    @torch.no_grad()
    def logits(images: np.ndarray) -> np.ndarray:
        return net.eval()(torch.from_numpy(images)).numpy()

    # Both libraries promise a constant of one, and are taken at their word.
    return task.Learner(step, logits, bound=lambda: 1.0)
