"""The peers' runs on the robustness grids."""

from __future__ import annotations

from benchmarks import data
from benchmarks.robustness import task as grid
from benchmarks.speed.peers import CDOPT_MANIFOLDS, make_optimizer

import geoopt
import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize


class Dissolved(torch.nn.Module):
    """What CDOpt's layers compute, with its manifolds; its bilinear layer's own penalty raises."""

    def __init__(self, manifold: str, start: torch.Tensor) -> None:
        super().__init__()
        self.manifold = CDOPT_MANIFOLDS[manifold](tuple(start.shape), dtype=start.dtype)
        self.raw = torch.nn.Parameter(start)

    @property
    def variable(self) -> torch.Tensor:
        return self.manifold.A(self.raw)

    def penalty(self) -> torch.Tensor:
        return data.PENALTY * self.manifold.C(self.raw).square().sum()


class Riemannian(torch.nn.Module):
    def __init__(self, manifold: str, start: torch.Tensor) -> None:
        super().__init__()
        geometry = geoopt.Stiefel(canonical=False) if manifold == "Stiefel" else geoopt.Sphere()
        self.shape = start.shape
        self.raw = geoopt.ManifoldParameter(start.flatten() if manifold == "Sphere" else start, geometry)

    @property
    def variable(self) -> torch.Tensor:
        return self.raw.reshape(self.shape)


class Normalized(torch.nn.Module):
    def __init__(self, axis: int | None) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, X: torch.Tensor) -> torch.Tensor:
        return X / torch.linalg.vector_norm(X, dim=self.axis, keepdim=True)


class Parametrized(torch.nn.Module):
    """PyTorch's `orthogonal` on Stiefel. It has nothing for unit norms, so those are divided out."""

    def __init__(self, manifold: str, start: torch.Tensor) -> None:
        super().__init__()
        self.variable = torch.nn.Parameter(start.clone())
        if manifold == "Stiefel":
            parametrizations.orthogonal(self, "variable")
        else:
            axis = None if manifold == "Sphere" else 1
            parametrize.register_parametrization(self, "variable", Normalized(axis))


HOLDERS = {"CDOpt": Dissolved, "geoopt": Riemannian, "orthogonal": Parametrized}


class Layer(torch.nn.Module):
    def __init__(self, task: grid.Task, method: str, start: np.ndarray) -> None:
        super().__init__()
        self.task, self.shape = task, start.shape
        self.holder = HOLDERS[method](task.manifold, torch.tensor(task.variable(start).copy()))
        self.bias = torch.nn.Parameter(torch.zeros(len(start))) if task.use_bias else None
        torch.testing.assert_close(self.weight, torch.tensor(start))

    @property
    def weight(self) -> torch.Tensor:
        return self.task.weight(self.holder.variable, self.shape)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.task.layer == "bilinear":
            x = torch.einsum("ni,kij,nj->nk", x[:, :32], self.weight, x[:, 32:])
        elif self.task.layer == "convolution":
            x = functional.conv2d(x, self.weight, self.bias, self.task.stride)
        else:
            x = functional.linear(x, self.weight, self.bias)
        return x if self.task.is_pca else getattr(torch, self.task.activation)(x)


def model(task: grid.Task, seed: int, method: str) -> torch.nn.Sequential:
    torch.manual_seed(seed)
    weights, classifier_weight = grid.start(task, seed)
    net = torch.nn.Sequential(*(Layer(task, method, weight) for weight in weights))
    if not task.is_pca:
        classifier = torch.nn.Linear(task.features, 10)
        classifier.load_state_dict({"weight": torch.tensor(classifier_weight), "bias": torch.zeros(10)})
        net.extend([torch.nn.Flatten(), classifier])
    return net


class Muon:
    """PyTorch's Muon, which takes only matrices, beside Adam for the rest.

    It gets our momentum and rates. Unlike ours, it multiplies a tall matrix's step by sqrt(rows / columns).
    """

    def __init__(self, net: torch.nn.Module, rate: float) -> None:
        params = dict(net.named_parameters())
        matrices = [param for param in params.values() if param.ndim == 2]
        self.parts = [torch.optim.Muon(matrices, rate, weight_decay=0, momentum=grid.MOMENTUM)]
        if vectors := [param for param in params.values() if param.ndim != 2]:
            self.parts.append(torch.optim.Adam(vectors))
        self.param_groups, self.zero_grad = self.parts[0].param_groups, net.zero_grad
        # For a tall matrix, `orthogonal` keeps signs on its diagonal, and gives zeros if they shrink.
        holders = [module for module in net.modules() if hasattr(module, "orthogonal_map")]
        self.signs = [
            (diagonal := param.detach().diagonal(), diagonal.clone())
            for name, param in params.items()
            if holders and name.endswith("original") and param.shape[0] != param.shape[1]
        ]

    def step(self) -> None:
        for part in self.parts[1:]:
            part.param_groups[0]["lr"] = self.param_groups[0]["lr"] / 10
        for part in self.parts:
            part.step()
        for diagonal, signs in self.signs:
            diagonal.copy_(signs)


def run(setting: grid.Setting, method: str) -> grid.Outcome:
    task = grid.TASKS[setting.task]
    net = model(task, setting.seed, method)
    layers = net[: len(task.weight_shapes)]
    if setting.optimizer == "muon":
        optimizer = Muon(net, setting.rate)
    else:
        optimizer = make_optimizer(method, net.parameters(), setting.optimizer, setting.rate)
    for pixels, labels, rate in grid.schedule(setting):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        outputs, targets = net(torch.tensor(pixels)), torch.tensor(labels)
        loss = -outputs.square().sum(1).mean() if task.is_pca else functional.cross_entropy(outputs, targets)
        if not loss.isfinite():
            return grid.DIVERGED
        (loss + sum(layer.holder.penalty() for layer in layers) if method == "CDOpt" else loss).backward()
        optimizer.step()
    with torch.no_grad():
        outputs = net(torch.tensor(grid.examples(task)[1]))
        return grid.judge(task, outputs.numpy(), [layer.weight.numpy() for layer in layers])
