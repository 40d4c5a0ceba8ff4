"""What `make bench` times, on which shapes, and against whom."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.harness import Entry

OURS, PLAIN = "gluon_cdopt", "plain Gluon"
# (batch, in1, in2, out), and (batch, inputs, units)
BILINEAR_SHAPES = [(128, 20, 30, 40), (256, 128, 128, 64), (512, 256, 256, 16), (64, 64, 64, 512)]
DENSE_SHAPES = [(64, 9216, 128), (128, 1024, 1024), (1024, 1024, 256), (128, 2048, 2048)]
NETWORK_SHAPES = {"LeNet": (64, 1, 28, 28), "resnet18": (32, 3, 224, 224), "LSTM": (100, 32, 256)}


class Job(NamedTuple):
    name: str
    shapes: Sequence[tuple[int, ...]]
    # Each contestant's entry, without its shape.
    entries: Mapping[str, Entry]
    # The speed-up that we aim for over the fastest of some rivals.
    targets: Mapping[tuple[str, ...], float]
    seconds_per_round: float = 0.4

    def entries_for(self, shape: tuple[int, ...]) -> dict[str, Entry]:
        return {k: e._replace(arguments={**e.arguments, "shape": shape}) for k, e in self.entries.items()}


def _gluon(builder: str, manifold: str, **arguments: Any) -> dict[str, Entry]:
    plain = {name: value for name, value in arguments.items() if name != "penalty"}
    return {
        OURS: Entry("gluon_workloads", builder, {"manifold": manifold, **arguments}),
        PLAIN: Entry("gluon_workloads", builder, {"manifold": None, **plain}),
    }


def _peer(builder: str, **arguments: Any) -> Entry:
    return Entry("torch_workloads", builder, arguments)


def _bilinear(name: str, manifold: str, target: float, frozen: bool = False) -> Job:
    entries = _gluon("bilinear", manifold, frozen=frozen)
    entries["CDOpt"] = _peer("cdopt_bilinear", manifold=manifold, frozen=frozen)
    targets: dict[tuple[str, ...], float] = {("CDOpt",): target}
    if manifold == "Sphere" and not frozen:
        entries["einsum"], targets["einsum",] = _peer("einsum_bilinear"), 2
    return Job(name, BILINEAR_SHAPES, entries, targets)


def _dense(name: str, optimizer: str, targets: Mapping[tuple[str, ...], float], penalty: bool = False) -> Job:
    entries = _gluon("training", "Stiefel", model="dense", optimizer=optimizer, penalty=penalty)
    for peer in itertools.chain(*targets):
        entries[peer] = _peer(f"{peer.lower()}_dense", optimizer=optimizer)
    return Job(name, DENSE_SHAPES, entries, targets, 0.8)


def _against_plain(name: str, builder: str, model: str, allowance: float, **arguments: Any) -> Job:
    shapes = DENSE_SHAPES if model == "dense" else [NETWORK_SHAPES[model]]
    entries = _gluon(builder, "Stiefel", model=model, **arguments)
    return Job(name, shapes, entries, {(PLAIN,): 1 / allowance}, 0.8 if model == "dense" else 1.5)


JOBS = [
    _bilinear("Sphere bilinear", "Sphere", 10),
    _bilinear("Stiefel bilinear", "Stiefel", 5),
    _bilinear("Oblique bilinear", "Oblique", 5),
    _bilinear("frozen bilinear", "Sphere", 2.5, frozen=True),
    _dense("Stiefel dense, SGD", "sgd", {("CDOpt",): 5, ("geoopt", "orthogonal"): 3}),
    _dense("Stiefel dense, Adam", "adam", {("CDOpt",): 3, ("geoopt",): 1}),
    _dense("Stiefel dense, penalty", "sgd", {("CDOpt",): 3}, penalty=True),
    *[_against_plain(f"{model} step", "training", model, 1.3, optimizer="sgd") for model in NETWORK_SHAPES],
    *[_against_plain(f"frozen {model}", "inference", model, 1.05) for model in ["dense", *NETWORK_SHAPES]],
]
