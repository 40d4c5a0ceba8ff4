"""Draws the README's picture: the same loop on a stock layer and on a constrained one."""

from __future__ import annotations

from pathlib import Path

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Sphere, Stiefel

import mxnet as mx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from mxnet.gluon import nn

STOCK, OURS = "#e6550d", "#08519c"


def train(layer: nn.Dense, start: np.ndarray, x: np.ndarray, y: np.ndarray, rate: float) -> np.ndarray:
    """The weight before each of 60 steps of SGD on the squared error."""
    layer.initialize(mx.init.Constant(mx.nd.array(start)))
    trainer = mx.gluon.Trainer(layer.collect_params(), "sgd", {"learning_rate": rate})
    weights = []
    for _ in range(60):
        weights.append(gc.effective_weight(layer.weight).asnumpy())
        with mx.autograd.record():
            loss = (layer(mx.nd.array(x)) - mx.nd.array(y)) ** 2
        loss.backward()
        trainer.step(len(x))
    return np.array(weights)


def draw_unit_norm(ax: Axes) -> None:
    x, best, start = np.diag([1.0, 1.5]), np.array([[1.7, 0.9]]), np.array([[-0.6, 0.8]])
    y = x @ best.T
    grid = np.stack(np.meshgrid(np.linspace(-1.3, 2.3, 80), np.linspace(-1.2, 1.7, 80)), axis=-1)
    ax.contour(*grid.transpose(2, 0, 1), np.linalg.norm((grid - best) @ x, axis=-1), 9, colors="0.88")
    angles = np.linspace(0, 2 * np.pi, 200)
    ax.plot(np.cos(angles), np.sin(angles), color="0.3", linewidth=1)
    sizes = {"units": 1, "in_units": 2, "use_bias": False}
    for layer, color, label in [
        (nn.Dense(**sizes), STOCK, "nn.Dense"),
        (gc.ManifoldDense(**sizes, manifold_class=Sphere), OURS, "gc.ManifoldDense"),
    ]:
        path = train(layer, start, x, y, rate=0.08)[:, 0]
        ax.plot(*path.T, ".-", color=color, markersize=4, linewidth=1, label=label)
        ax.plot(*path[-1], "*", color=color, markersize=13)
    ax.annotate("start", start[0], xytext=(-30, 4), textcoords="offset points")
    ax.set(title="On Sphere, the norm stays 1", xlabel="first weight", ylabel="second weight", aspect=1)
    ax.legend(loc="lower right", framealpha=1)


def draw_singular_values(ax: Axes) -> None:
    random = np.random.RandomState(0)
    x = random.standard_normal((256, 16))
    y = x @ random.standard_normal((16, 12)) * 0.3
    sizes = {"units": 12, "in_units": 16, "use_bias": False}
    for layer, color in [
        (nn.Dense(**sizes), STOCK),
        (gc.ManifoldDense(**sizes, manifold_class=Stiefel), OURS),
    ]:
        weights = train(layer, np.eye(12, 16), x, y, rate=0.04)
        ax.plot(np.linalg.svd(weights, compute_uv=False), color=color, linewidth=2.5 if color == OURS else 1)
    ax.set(title="On Stiefel, the rows stay orthonormal", xlabel="step", ylabel="the 12 singular values")


if __name__ == "__main__":
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_unit_norm(left)
    draw_singular_values(right)
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
