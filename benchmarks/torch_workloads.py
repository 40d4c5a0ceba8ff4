"""The peers' side of the speed jobs."""

from __future__ import annotations

import itertools
from collections.abc import Callable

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
TORCH_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}
GEOOPT_OPTIMIZERS = {"sgd": geoopt.optim.RiemannianSGD, "adam": geoopt.optim.RiemannianAdam}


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


def _dense_step(
    forward: Callable, optimizer: torch.optim.Optimizer, shape: Shape, penalty: Callable | None = None
) -> Callable[[], None]:
    batch, width, units = shape
    batches = itertools.cycle(torch.tensor(data.inputs(batch, width)))
    heads = itertools.cycle(torch.tensor(data.output_gradients(batch, units) / batch))

    def step() -> None:
        optimizer.zero_grad()
        outputs = [forward(next(batches)), *([penalty()] if penalty else [])]
        torch.autograd.backward(outputs, [next(heads), None][: len(outputs)])
        optimizer.step()

    return step


def cdopt_dense(shape: Shape, optimizer: str) -> Workload:
    layer = cdopt.nn.Linear_cdopt(*shape[1:], manifold_class=CDOPT_MANIFOLDS["Stiefel"])
    update = TORCH_OPTIMIZERS[optimizer](layer.parameters(), data.LEARNING_RATES[optimizer])
    step = _dense_step(layer, update, shape, lambda: data.PENALTY * layer.quad_penalty())
    return Workload(step, lambda: cdopt_violation("Stiefel", layer))


def geoopt_dense(shape: Shape, optimizer: str) -> Workload:
    # The canonical metric would solve an n by n system at every step.
    manifold = geoopt.Stiefel(canonical=False)
    weight = geoopt.ManifoldParameter(manifold.random(*shape[1:]).contiguous(), manifold=manifold)
    bias = torch.nn.Parameter(torch.zeros(shape[2]))
    update = GEOOPT_OPTIMIZERS[optimizer]([weight, bias], data.LEARNING_RATES[optimizer])
    step = _dense_step(lambda x: torch.addmm(bias, x, weight), update, shape)
    return Workload(step, lambda: violation("Stiefel", weight))


def orthogonal_dense(shape: Shape, optimizer: str) -> Workload:
    layer = torch.nn.utils.parametrizations.orthogonal(torch.nn.Linear(*shape[1:]))
    update = TORCH_OPTIMIZERS[optimizer](layer.parameters(), data.LEARNING_RATES[optimizer])
    return Workload(_dense_step(layer, update, shape), lambda: violation("Stiefel", layer.weight))
