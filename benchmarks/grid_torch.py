"""The peers' runs on the robustness grid."""

from __future__ import annotations

from benchmarks import data, grid
from benchmarks.torch_workloads import CDOPT_MANIFOLDS, make_optimizer

import geoopt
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


def _hidden(task: grid.Task, weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if task.layer == "bilinear":
        return torch.einsum("ni,kij,nj->nk", x[:, :32], weight, x[:, 32:])
    if task.layer == "convolution":
        return functional.conv2d(x.reshape(-1, 1, 8, 8), weight).flatten(1)
    return x @ weight.T


def run(setting: grid.Setting, method: str) -> grid.Outcome:
    task = grid.TASKS[setting.task]
    torch.manual_seed(setting.seed)
    weight, classifier_weight = grid.start(task, setting.seed)
    holder = HOLDERS[method](task.manifold, torch.tensor(task.variable(weight).copy()))
    torch.testing.assert_close(task.weight(holder.variable), torch.tensor(weight))
    classifier = torch.nn.Linear(task.features, 10)
    classifier.load_state_dict({"weight": torch.tensor(classifier_weight), "bias": torch.zeros(10)})

    def model(pixels: object) -> torch.Tensor:
        hidden = _hidden(task, task.weight(holder.variable), torch.tensor(pixels))
        return hidden if task.is_pca else classifier(hidden.relu())

    params = [*holder.parameters(), *classifier.parameters()]
    optimizer = make_optimizer(method, params, setting.optimizer, setting.rate)
    for pixels, labels in grid.batches(task, setting.seed):
        optimizer.zero_grad()
        outputs, targets = model(pixels), torch.tensor(labels)
        loss = -outputs.square().sum(1).mean() if task.is_pca else functional.cross_entropy(outputs, targets)
        if not loss.isfinite():
            return grid.DIVERGED
        (loss + holder.penalty() if method == "CDOpt" else loss).backward()
        optimizer.step()
    with torch.no_grad():
        return grid.judge(task, model(grid.examples(task)[1]).numpy(), task.weight(holder.variable).numpy())
