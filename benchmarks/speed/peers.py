"""The peers' side of the speed jobs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks import data
from benchmarks.harness import Workload

import cdopt
import geoopt
import torch

Shape = tuple[int, ...]
CDOPT_MANIFOLDS = {
    "Sphere": cdopt.manifold_torch.sphere_torch,
    "Oblique": cdopt.manifold_torch.oblique_torch,
    "Stiefel": cdopt.manifold_torch.stiefel_torch,
}


def make_optimizer(peer: str, params: Iterable[torch.Tensor], optimizer: str, rate: float) -> Any:
    riemannian = peer == "geoopt"
    if optimizer == "adam":
        return (geoopt.optim.RiemannianAdam if riemannian else torch.optim.Adam)(params, rate)
    momentum = data.MOMENTUM if optimizer == "momentum" else 0
    return (geoopt.optim.RiemannianSGD if riemannian else torch.optim.SGD)(params, rate, momentum=momentum)


def violation(manifold: str, variable: torch.Tensor) -> float:
    return data.violation(manifold, variable.detach().numpy())


def cdopt_violation(manifold: str, layer: torch.nn.Module) -> float:
    if hasattr(layer, "weight_to_var"):
        return violation(manifold, layer.manifold.A(layer.weight_to_var(layer.weight)))
    return violation(manifold, layer.A(layer.weight))


def _bilinear_step(forward: Callable, shape: Shape, params: list[torch.Tensor]) -> Callable[[], None]:
    inputs = [
        torch.tensor(data.inputs(shape[0], width)[0], requires_grad=bool(params)) for width in shape[1:3]
    ]
    head = torch.ones(shape[0], shape[3])

    def step() -> None:
        with torch.set_grad_enabled(bool(params)):
            output = forward(*inputs)
        if params:
            torch.autograd.grad(output, inputs + params, head)

    return step


def cdopt_bilinear(shape: Shape, manifold: str, frozen: bool = False) -> Workload:
    layer = cdopt.nn.Bilinear_cdopt(*shape[1:], manifold_class=CDOPT_MANIFOLDS[manifold])
    step = _bilinear_step(layer, shape, [] if frozen else [layer.weight, layer.bias])
    return Workload(step, lambda: cdopt_violation(manifold, layer))


def einsum_bilinear(shape: Shape) -> Workload:
    layer = torch.nn.Bilinear(*shape[1:])

    def forward(x1: torch.Tensor, x2: torch.Tensor) -> torch.Tensor:
        return torch.einsum("ni,kij,nj->nk", x1, layer.weight, x2) + layer.bias

    return Workload(_bilinear_step(forward, shape, [layer.weight, layer.bias]))


class GeooptLinear(torch.nn.Module):
    def __init__(self, width: int, units: int) -> None:
        super().__init__()
        # The canonical metric would solve an n by n system at every step.
        manifold = geoopt.Stiefel(canonical=False)
        self.weight = geoopt.ManifoldParameter(manifold.random(width, units).contiguous(), manifold=manifold)
        self.bias = torch.nn.Parameter(torch.zeros(units))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.addmm(self.bias, x, self.weight)


STIEFEL_LAYERS = {
    "CDOpt": lambda *sizes: cdopt.nn.Linear_cdopt(*sizes, manifold_class=CDOPT_MANIFOLDS["Stiefel"]),
    "geoopt": GeooptLinear,
    "orthogonal": lambda *sizes: torch.nn.utils.parametrizations.orthogonal(torch.nn.Linear(*sizes)),
}


def training(peer: str, model: str, shape: Shape, optimizer: str) -> Workload:
    """One Stiefel layer if `model` is "dense"; if it is "deep", many, each with a tanh."""
    batch, width = shape[:2]
    units, depth = (shape[2], 1) if model == "dense" else (width, shape[2])
    layers = torch.nn.ModuleList(STIEFEL_LAYERS[peer](width, units) for _ in range(depth))
    update = make_optimizer(peer, layers.parameters(), optimizer, data.LEARNING_RATES[optimizer])
    batches = itertools.cycle(torch.tensor(data.inputs(batch, width)))
    heads = itertools.cycle(torch.tensor(data.output_gradients(batch, units) / batch))

    def step() -> None:
        update.zero_grad()
        x = next(batches)
        for layer in layers:
            x = layer(x) if model == "dense" else layer(x).tanh()
        penalties = [data.PENALTY * sum(layer.quad_penalty() for layer in layers)] if peer == "CDOpt" else []
        torch.autograd.backward([x, *penalties], [next(heads), *[None] * len(penalties)])
        update.step()

    def measure(layer: torch.nn.Module) -> float:
        return cdopt_violation("Stiefel", layer) if peer == "CDOpt" else violation("Stiefel", layer.weight)

    return Workload(step, lambda: max(map(measure, layers)))
