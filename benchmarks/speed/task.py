"""What `make bench` times, on which shapes, and against whom."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import ROUNDS, Entry

OURS, PLAIN, BASELINE = "gluon_cdopt", "plain Gluon", "baseline"
CASE_COLUMNS = ("threads", "job", "shape", "contestant")
STIEFEL_PEERS = ("CDOpt", "geoopt", "POGO", "orthogonal")

# (batch, *widths)
EVERYDAY_SHAPES = {
    "Stiefel": [
        (128, 196, 64, 64, 64, 10),
        (128, 784, 256, 256, 10),
        (96, 4096, 192),
        (768, 1280, 256),
        (96, 896, 896),
    ],
    "Oblique": [(256, 512, 2048, 512)],
}
# (batch, in1, in2, out), and (batch, inputs, units)
BILINEAR_SHAPES = [(128, 20, 30, 40), (256, 128, 128, 64), (512, 256, 256, 16), (64, 64, 64, 512)]
DENSE_SHAPES = [(64, 9216, 128), (128, 1024, 1024), (1024, 1024, 256), (128, 2048, 2048)]
SPECTRAL_SHAPE = (128, 512, 512)
NETWORK_SHAPES = {"LeNet": (64, 1, 28, 28), "resnet18": (32, 3, 224, 224), "LSTM": (100, 32, 256)}
# (batch, width, layers), (batch, channels, height, width), and (batch, rows, width)
DEEP_SHAPES = [(64, 64, 20), (32, 16, 100), (128, 256, 8)]
SMALL_IMAGE_SHAPES = [(64, 3, 32, 32), (8, 3, 32, 32)]
TABLE_SHAPES = [(512, 200_000, 32), (512, 2_000_000, 32)]
# Here `orthogonal` builds a 9216 by 9216 matrix, and takes over 30 seconds to start and make two steps.
LEFT_OUT = {("orthogonal", (64, 9216, 128))}


class Job(NamedTuple):
    name: str
    shapes: Sequence[tuple[int, ...]]
    # Each contestant's entry, without its shape.
    entries: Mapping[str, Entry]
    seconds_per_round: float = 0.25
    rounds: int = ROUNDS

    def entries_for(self, shape: tuple[int, ...], baseline: Path | None = None) -> dict[str, Entry]:
        entries = dict(self.entries)
        if baseline:
            entries[BASELINE] = entries[OURS]._replace(checkout=baseline)
        return {
            contestant: entry._replace(arguments={**entry.arguments, "shape": shape})
            for contestant, entry in entries.items()
            if (contestant, shape) not in LEFT_OUT
        }


def _gluon(builder: str, manifold: str, **arguments: Any) -> dict[str, Entry]:
    plain = {name: value for name, value in arguments.items() if name != "penalty"}
    return {
        OURS: Entry("speed.ours", builder, {"manifold": manifold, **arguments}),
        PLAIN: Entry("speed.ours", builder, {"manifold": None, **plain}),
    }


def _peer(builder: str, **arguments: Any) -> Entry:
    return Entry("speed.peers", builder, arguments)


def _bilinear(name: str, manifold: str, frozen: bool = False) -> Job:
    entries = _gluon("bilinear", manifold, frozen=frozen)
    entries["CDOpt"] = _peer("cdopt_bilinear", manifold=manifold, frozen=frozen)
    if manifold == "Sphere" and not frozen:
        entries["einsum"] = _peer("einsum_bilinear")
    return Job(name, BILINEAR_SHAPES, entries, 0.15)


def _stiefel(name: str, model: str, optimizer: str, penalty: bool = False) -> Job:
    entries = _gluon("training", "Stiefel", model=model, optimizer=optimizer, penalty=penalty)
    for peer in ["CDOpt"] if penalty else STIEFEL_PEERS:
        entries[peer] = _peer("training", peer=peer, model=model, optimizer=optimizer)
    return Job(name, DENSE_SHAPES if model == "dense" else DEEP_SHAPES, entries)


def _everyday(manifold: str, optimizer: str) -> Job:
    entries = _gluon("training", manifold, model="mlp", optimizer=optimizer)
    for peer in ["geoopt", "POGO"] if manifold == "Stiefel" else ["geoopt"]:
        entries[peer] = _peer("training", peer=peer, model="mlp", optimizer=optimizer, manifold=manifold)
    name = f"everyday {manifold}, {'SGD' if optimizer == 'sgd' else 'Adam'}"
    return Job(name, EVERYDAY_SHAPES[manifold], entries, 0.15, 10)


def _by_hand(manifold: str) -> Job:
    entries = _gluon("training", manifold, model="mlp", optimizer="by hand")
    entries["gluon.Trainer"] = _gluon("training", manifold, model="mlp", optimizer="sgd")[OURS]
    return Job(f"{manifold} updated by hand", EVERYDAY_SHAPES[manifold][:2], entries)


def _long_table() -> Job:
    names = {OURS: "Lorentz", "Oblique": "Oblique", PLAIN: None}
    entries = {
        name: Entry("speed.ours", "table", {"manifold": m, "sparse": False}) for name, m in names.items()
    }
    return Job("dense Lorentz table", TABLE_SHAPES[:1], entries)


def _network(name: str, builder: str, model: str, **arguments: Any) -> Job:
    shapes = DENSE_SHAPES if model == "dense" else [NETWORK_SHAPES[model]]
    return Job(name, shapes, _gluon(builder, "Stiefel", model=model, **arguments), 0.1, 10)


def _cost_of_patches(name: str, hybrid: bool) -> Job:
    entries = {
        contestant: Entry("speed.stock", "unconstrained", {"hybrid": hybrid, "patched": patched})
        for contestant, patched in [(OURS, True), (PLAIN, False)]
    }
    # Many short turns, because the difference is smaller than the machine's drift.
    return Job(name, DEEP_SHAPES[:2], entries, 0.03, 40)


JOBS = [
    *[_everyday(manifold, optimizer) for manifold in EVERYDAY_SHAPES for optimizer in ("sgd", "adam")],
    *map(_by_hand, EVERYDAY_SHAPES),
    _bilinear("Sphere bilinear", "Sphere"),
    _bilinear("Stiefel bilinear", "Stiefel"),
    _bilinear("Oblique bilinear", "Oblique"),
    _bilinear("frozen bilinear", "Sphere", frozen=True),
    _stiefel("Stiefel dense, SGD", "dense", "sgd"),
    _stiefel("Stiefel dense, Adam", "dense", "adam"),
    _stiefel("Stiefel dense, penalty", "dense", "sgd", penalty=True),
    _stiefel("deep Stiefel, momentum", "deep", "momentum"),
    _stiefel("deep Stiefel, Adam", "deep", "adam"),
    *[_network(f"{model} step", "training", model, optimizer="sgd") for model in NETWORK_SHAPES],
    Job(
        "resnet18 step, 32 pixels",
        SMALL_IMAGE_SHAPES,
        _gluon("training", "Stiefel", model="resnet18", optimizer="momentum"),
        0.4,
    ),
    *[
        Job(name, [SPECTRAL_SHAPE], _gluon("training", "SpectralBall", model="dense", optimizer=optimizer))
        for name, optimizer in [("SpectralBall dense, SGD", "sgd"), ("SpectralBall dense, Adam", "adam")]
    ],
    Job("sparse Oblique table", TABLE_SHAPES, _gluon("table", "Oblique", sparse=True)),
    _long_table(),
    *[_network(f"frozen {model}", "inference", model) for model in ["dense", *NETWORK_SHAPES]],
    _cost_of_patches("stock network, eager", hybrid=False),
    _cost_of_patches("stock network, hybridized", hybrid=True),
]
