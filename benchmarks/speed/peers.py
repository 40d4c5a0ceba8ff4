"""The peers' side of the speed jobs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from benchmarks import data
from benchmarks.harness import Workload

import cdopt
import geoopt
import pogo.base
import torch
from torch.nn import functional

Shape = tuple[int, ...]
CDOPT_MANIFOLDS = {
    "Sphere": cdopt.manifold_torch.sphere_torch,
    "Oblique": cdopt.manifold_torch.oblique_torch,
    "Stiefel": cdopt.manifold_torch.stiefel_torch,
}


def make_optimizer(
    peer: str, params: Iterable[torch.Tensor], optimizer: str, rate: float, **options: Any
) -> Any:
    riemannian = peer == "geoopt"
    if optimizer == "adam":
        return (geoopt.optim.RiemannianAdam if riemannian else torch.optim.Adam)(params, rate, **options)
    momentum = data.MOMENTUM if optimizer == "momentum" else 0
    return (geoopt.optim.RiemannianSGD if riemannian else torch.optim.SGD)(
        params, rate, momentum=momentum, **options
    )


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
    def __init__(self, width: int, units: int, manifold: str) -> None:
        super().__init__()
        # Stiefel's canonical metric would solve an n by n system at every step.
        space = geoopt.Stiefel(canonical=False) if manifold == "Stiefel" else geoopt.Sphere()
        self.is_transposed = manifold == "Stiefel" and width >= units
        shape = (width, units) if self.is_transposed else (units, width)
        self.weight = geoopt.ManifoldParameter(space.random(*shape).contiguous(), manifold=space)
        self.bias = torch.nn.Parameter(torch.zeros(units))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.addmm(self.bias, x, self.weight if self.is_transposed else self.weight.T)


class Contestant(NamedTuple):
    """`layers` gives the layers' functions for one pass."""

    layers: Callable[[], Iterable[Callable[[torch.Tensor], torch.Tensor]]]
    optimizers: list[torch.optim.Optimizer]
    violation: Callable[[], float]
    penalties: Callable[[], list[torch.Tensor]] = list


def _optimizer(peer: str, params: Iterable[torch.Tensor], optimizer: str) -> torch.optim.Optimizer:
    options = {} if peer == "geoopt" else {"fused": True}
    return make_optimizer(peer, params, optimizer, data.LEARNING_RATES[optimizer], **options)


def _with_pogo(sizes: list[Shape], optimizer: str, stacked: bool) -> Contestant:
    """POGO takes batches of wide matrices, so the equal layers of a deep network are one parameter."""
    matrices = [torch.nn.init.orthogonal_(torch.empty(units, width)) for width, units in sizes]
    groups = [matrices] if stacked else [[matrix] for matrix in matrices]
    weights = [torch.stack(group).requires_grad_() for group in groups]
    biases = [torch.zeros(units, requires_grad=True) for _, units in sizes]
    momentum = data.MOMENTUM if optimizer == "momentum" else 0
    rule = pogo.base.VectorAdam() if optimizer == "adam" else pogo.base.SGD(momentum)
    update = pogo.POGO(weights, rule, data.LEARNING_RATES[optimizer], check_size=False)

    def each() -> Iterable[torch.Tensor]:
        return weights[0].unbind() if stacked else [weight.squeeze(0) for weight in weights]

    return Contestant(
        lambda: [functools.partial(functional.linear, weight=w, bias=b) for w, b in zip(each(), biases)],
        [update, _optimizer("POGO", biases, optimizer)],
        lambda: max(violation("Stiefel", matrix) for matrix in each()),
    )


def _with_modules(peer: str, sizes: list[Shape], optimizer: str, manifold: str) -> Contestant:
    build = {
        "CDOpt": functools.partial(cdopt.nn.Linear_cdopt, manifold_class=CDOPT_MANIFOLDS[manifold]),
        "geoopt": functools.partial(GeooptLinear, manifold=manifold),
        "orthogonal": lambda *size: torch.nn.utils.parametrizations.orthogonal(torch.nn.Linear(*size)),
    }[peer]
    layers = torch.nn.ModuleList(build(*size) for size in sizes)

    def measure(layer: torch.nn.Module) -> float:
        return cdopt_violation(manifold, layer) if peer == "CDOpt" else violation(manifold, layer.weight)

    return Contestant(
        lambda: layers,
        [_optimizer(peer, layers.parameters(), optimizer)],
        lambda: max(map(measure, layers)),
        lambda: [data.PENALTY * sum(layer.quad_penalty() for layer in layers)] if peer == "CDOpt" else [],
    )


def training(peer: str, model: str, shape: Shape, optimizer: str, manifold: str = "Stiefel") -> Workload:
    """Dense layers with a tanh between them, and in the "deep" model after the last one too."""
    batch, is_deep = shape[0], model == "deep"
    widths = [shape[1]] * (shape[2] + 1) if is_deep else shape[1:]
    sizes = list(zip(widths, widths[1:]))
    if peer == "POGO":
        contestant = _with_pogo(sizes, optimizer, stacked=is_deep)
    else:
        contestant = _with_modules(peer, sizes, optimizer, manifold)
    batches = itertools.cycle(torch.tensor(data.inputs(batch, widths[0])))
    heads = itertools.cycle(torch.tensor(data.output_gradients(batch, widths[-1]) / batch))

    def step() -> None:
        x = next(batches)
        for depth, layer in enumerate(contestant.layers(), 1):
            x = layer(x).tanh() if is_deep or depth < len(sizes) else layer(x)
        penalties = contestant.penalties()
        torch.autograd.backward([x, *penalties], [next(heads), *[None] * len(penalties)])
        for update in contestant.optimizers:
            update.step()
            update.zero_grad()

    return Workload(step, contestant.violation)
