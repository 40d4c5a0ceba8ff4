"""What `make bench` times, on which shapes, and against whom."""

from __future__ import annotations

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
    seconds_per_round: float = 0.5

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


def _bilinear(name: str, manifold: str, frozen: bool = False, **peers: Entry) -> Job:
    cdopt = _peer("cdopt_bilinear", manifold=manifold, frozen=frozen)
    return Job(
        name, BILINEAR_SHAPES, {**_gluon("bilinear", manifold, frozen=frozen), "CDOpt": cdopt, **peers}
    )


def _dense(name: str, optimizer: str, peers: Sequence[str], penalty: bool = False) -> Job:
    entries = _gluon("training", "Stiefel", model="dense", optimizer=optimizer, penalty=penalty)
    entries.update({peer: _peer(f"{peer.lower()}_dense", optimizer=optimizer) for peer in peers})
    return Job(name, DENSE_SHAPES, entries, 1)


JOBS = [
    _bilinear("Sphere bilinear", "Sphere", einsum=_peer("einsum_bilinear")),
    _bilinear("Stiefel bilinear", "Stiefel"),
    _bilinear("Oblique bilinear", "Oblique"),
    _bilinear("frozen bilinear", "Sphere", frozen=True),
    _dense("Stiefel dense, SGD", "sgd", ["CDOpt", "geoopt", "orthogonal"]),
    _dense("Stiefel dense, Adam", "adam", ["CDOpt", "geoopt"]),
    _dense("Stiefel dense, penalty", "sgd", ["CDOpt"], penalty=True),
    *[
        Job(f"{model} step", [shape], _gluon("training", "Stiefel", model=model, optimizer="sgd"), 2)
        for model, shape in NETWORK_SHAPES.items()
    ],
    Job("frozen dense", DENSE_SHAPES, _gluon("inference", "Stiefel", model="dense")),
    *[
        Job(f"frozen {model}", [shape], _gluon("inference", "Stiefel", model=model), 2)
        for model, shape in NETWORK_SHAPES.items()
    ],
]
