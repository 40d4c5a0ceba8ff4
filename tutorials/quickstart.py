"""Train, freeze and export a digit classifier whose last weight lies on the Stiefel manifold.

It chains `MyDense`, `CenteredLayer` and `ManifoldBilinear`, and trains them on scikit-learn's handwritten
digits with Gluon's own trainer. Run it with `make demo`, or wherever gluon_cdopt[tutorials] is installed.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Mapping
from pathlib import Path

from gluon_cdopt import CenteredLayer, ManifoldBilinear, MyDense, feasibility_report, freeze, plot
from gluon_cdopt.manifolds import Stiefel

import matplotlib.pyplot as plt
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.ndarray import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

EPOCHS, BATCH_SIZE, FEATURES = 40, 64, 48


def load() -> tuple[list[NDArray], list[NDArray]]:
    """``[pixels, labels]`` for training, and for a held-out quarter."""
    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split(pixels / 16, labels, test_size=0.25, stratify=labels, random_state=0)
    return [mx.nd.array(part) for part in parts[::2]], [mx.nd.array(part) for part in parts[1::2]]


def train(net: nn.Block, examples: list[NDArray]) -> tuple[list[float], list[Mapping]]:
    """The loss and the feasibility report after each step."""
    steps = EPOCHS * (len(examples[0]) // BATCH_SIZE)
    schedule = mx.lr_scheduler.CosineScheduler(steps, base_lr=0.01)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01, "lr_scheduler": schedule})
    batches = mx.io.NDArrayIter(examples, batch_size=BATCH_SIZE, shuffle=True, last_batch_handle="discard")
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    losses, reports = [], []
    for _ in trange(EPOCHS, desc="Training", unit="epoch"):
        for batch in batches:
            pixels, labels = batch.data
            with autograd.record():
                loss = cross_entropy(net(pixels), labels)
            loss.backward()
            trainer.step(BATCH_SIZE)
            losses.append(loss.mean().asscalar())
            reports.append(feasibility_report(net))
        batches.reset()
    return losses, reports


def save_figure(losses: list[float], reports: list[Mapping], path: Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    left.semilogy(losses, linewidth=0.8)
    left.set(title="Training loss", xlabel="step", ylabel="cross-entropy")
    plot.violation(reports, right).set(title="Constraint violation")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="quickstart-output", help="the folder to write to")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    mx.random.seed(0)
    np.random.seed(0)

    training, (pixels, labels) = load()
    net = nn.HybridSequential()
    net.add(
        MyDense(FEATURES), CenteredLayer(axis=1), ManifoldBilinear(out_features=10, manifold_class=Stiefel)
    )
    net.initialize(mx.init.Xavier())
    net.hybridize()
    save_figure(*train(net, training), options.output / "training.png")
    print(feasibility_report(net))

    frozen = freeze(net)
    scores = frozen(pixels)
    accuracy = (scores.argmax(axis=1) == labels).mean().asscalar()
    print(f"Held-out accuracy: {accuracy:.1%} of {len(labels)} digits")
    print(f"Violation of the frozen weight: {net[2].C(frozen[2].weight.data()).norm().asscalar():.1e}")

    prefix = options.output / "digits"
    frozen.export(str(prefix))
    warnings.filterwarnings("ignore", "Cannot decide type")  # MXNet says so of every graph's inputs.
    reloaded = gluon.SymbolBlock.imports(f"{prefix}-symbol.json", ["data"], f"{prefix}-0000.params")
    difference = (reloaded(pixels) - scores).abs().max().asscalar()
    print(f"Largest difference between the frozen and the reloaded outputs: {difference:.1e}")
    print(f"Saved training.png, digits-symbol.json and digits-0000.params in {options.output}")


if __name__ == "__main__":
    main()
