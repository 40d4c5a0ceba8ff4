"""Memory and growth: a large bilinear layer; ten times the batch, width, depth and rows; and a long run."""

from __future__ import annotations

import argparse
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import gluon_cdopt as gc
from benchmarks.harness import ROUNDS, Entry, Measurement, Workload, compare, in_new_process, megabytes
from benchmarks.speed import ours
from benchmarks.speed.ours import differentiating, running
from benchmarks.speed.stock import batch, compiled
from benchmarks.tables import markdown

import mxnet as mx
from tqdm import tqdm

STEPS_IN_SEQUENCE = 10


class Growth(NamedTuple):
    """A base size, and the powers of the width that the arithmetic and the stored numbers grow with."""

    rows: int
    width: int
    arithmetic_power: int
    storage_power: int


# The width is that of the inputs and of the outputs, except for a three-way weight, which has 16 outputs.
LAYERS = {
    "CenteredLayer": Growth(512, 512, 1, 1),
    "HalfFourier": Growth(256, 256, 2, 2),
    "MyDense": Growth(256, 192, 3, 2),
    "ManifoldDense": Growth(256, 192, 3, 2),
    "ManifoldEmbedding": Growth(4096, 48, 2, 2),
    "ManifoldBilinear": Growth(512, 48, 2, 2),
    "ManifoldBiaffine": Growth(64, 48, 2, 2),
    "TensorReduction": Growth(512, 48, 2, 2),
    **{f"ManifoldConv{d}D{kind}": Growth(32, 24, 3, 2) for kind in ("", "Transpose") for d in (1, 2, 3)},
    **{
        f"Manifold{name}{kind}": Growth(64, 64, 3, 2)
        for kind in ("", "Cell")
        for name in ("RNN", "LSTM", "GRU")
    },
}


def _layer_and_inputs(name: str, rows: int, width: int) -> tuple[Any, list[Any]]:
    cls, stiefel = getattr(gc, name), {"manifold_class": gc.manifolds.Stiefel}
    if name in ("CenteredLayer", "HalfFourier"):
        return cls(width) if name == "HalfFourier" else cls(), [batch(rows, width)]
    if name == "ManifoldEmbedding":
        return cls(5000, width, **stiefel), [mx.nd.arange(rows) % 5000]
    if name in ("ManifoldBilinear", "ManifoldBiaffine"):
        leading = (rows,) if name == "ManifoldBilinear" else (rows, STEPS_IN_SEQUENCE)
        return cls(width, width, 16, **stiefel), [batch(*leading, width), batch(*leading, width)]
    if "Conv" in name:
        image = {"1": (64,), "2": (8, 8), "3": (4, 4, 4)}[name[len("ManifoldConv")]]
        return cls(width, 3, padding=1, **stiefel), [batch(rows, width, *image)]
    if name.endswith("Cell"):
        cell = cls(width, **stiefel)
        return cell, [batch(rows, width), [batch(rows, width) for _ in cell.state_info()]]
    if name in ("ManifoldRNN", "ManifoldLSTM", "ManifoldGRU"):
        return cls(width, **stiefel), [batch(STEPS_IN_SEQUENCE, rows, width)]
    return cls(16 if name == "TensorReduction" else width, in_units=width, **stiefel), [batch(rows, width)]


def any_layer(name: str, rows: int, width: int) -> Workload:
    layer, inputs = _layer_and_inputs(name, rows, width)
    layer.initialize()
    if name != "ManifoldEmbedding":
        inputs[0].attach_grad()
    compiled(layer)
    return differentiating((lambda *x: layer(*x)[0]) if name.endswith("Cell") else layer, *inputs)._replace(
        violation=lambda: None
    )


def large_bilinear(manifold: str, hybrid: bool) -> Workload:
    layer = gc.ManifoldBilinear(256, 256, 256, manifold_class=getattr(gc.manifolds, manifold))
    layer.initialize()
    inputs = batch(4096, 256), batch(4096, 256)
    mx.nd.waitall()
    return running(compiled(layer) if hybrid else layer, *inputs)


def _measure(module: str, builder: str, *cases: dict[str, Any], rounds: int = ROUNDS) -> list[Measurement]:
    entries = {str(case): Entry(module, builder, case) for case in cases}
    results = list(compare(entries, threads=1, time_limit=300, seconds_per_round=0.1, rounds=rounds).values())
    assert None not in results, f"a case of {builder} timed out"
    return [result for result in results if result]


def inference_memory() -> str:
    lines = []
    for manifold in "Euclidean", "Sphere", "Stiefel":
        cases = ({"manifold": manifold, "hybrid": hybrid} for hybrid in (False, True))
        results = _measure("scaling.run", "large_bilinear", *cases, rounds=1)
        lines.append([manifold, *(f"{result.working_megabytes:.0f}" for result in results)])
    return markdown(["manifold", "eager, MB above the model", "hybridized"], lines)


def bilinear_training_floats(rows: int, in1: int, in2: int, out: int) -> int:
    """The bound that docs/performance.md states."""
    intermediate = rows * min(out * in1, out * in2, in1 * in2)
    return 8 * out * in1 * in2 + 3 * intermediate + 6 * rows * (in1 + in2 + out)


def training_memory() -> str:
    lines = []
    for shape in (2048, 128, 128, 64), (1024, 256, 256, 256), (64, 256, 256, 256), (2048, 64, 64, 512):
        (result,) = _measure("speed.ours", "bilinear", {"shape": shape, "manifold": "Sphere"}, rounds=1)
        predicted = 4 * bilinear_training_floats(*shape) / 1e6
        lines.append([", ".join(map(str, shape)), f"{predicted:.0f}", f"{result.peak_megabytes:.0f}"])
    return markdown(["batch, in1, in2, out", "formula, MB", "measured, MB"], lines)


def growth() -> str:
    lines = []
    for name, (rows, width, arithmetic_power, storage_power) in tqdm(LAYERS.items(), unit="layer"):
        sizes = (rows, width), (10 * rows, width), (rows, 10 * width)
        base, *larger = _measure(
            "scaling.run", "any_layer", *({"name": name, "rows": r, "width": w} for r, w in sizes)
        )
        times = [result.milliseconds / base.milliseconds for result in larger]
        memories = [result.peak_megabytes / base.peak_megabytes for result in larger]
        limits = 10, 10, 10**arithmetic_power, 10**storage_power
        ratios = times[0], memories[0], times[1], memories[1]
        lines.append([name, *(f"{ratio:.1f} ({limit})" for ratio, limit in zip(ratios, limits))])
    return markdown(["layer", "10x batch: time", "memory", "10x width: time", "memory"], lines)


def _first_call_seconds(layers: int, manifold: str | None) -> float:
    net, input_shape = ours.build("deep", (32, 16, layers), manifold)
    x = batch(*input_shape)
    compiled(net)
    start = time.perf_counter()
    net(x).wait_to_read()
    return time.perf_counter() - start


def _tenfold(name: str, small: float, large: float) -> list[str]:
    return [name, f"{small:.4g}", f"{large:.4g}", f"{large / small:.1f}"]


def depth() -> str:
    lines = [
        _tenfold(name, *(in_new_process(_first_call_seconds, layers, manifold) for layers in (100, 1000)))
        for name, manifold in [("Stiefel", "Stiefel"), ("plain Gluon", None)]
    ]
    return markdown(["first hybridized call, seconds", "100 layers", "1,000 layers", "ratio"], lines)


def table_length() -> str:
    lines = []
    for sparse, manifold in itertools.product((False, True), ("Oblique", None)):
        cases = (
            {"shape": (512, rows, 32), "manifold": manifold, "sparse": sparse} for rows in (10**5, 10**6)
        )
        times = [result.milliseconds for result in _measure("speed.ours", "table", *cases)]
        lines.append(_tenfold(f"{manifold or 'plain Gluon'}, sparse_grad={sparse}", *times))
    return markdown(["a table's step, ms", "100,000 rows", "1,000,000 rows", "ratio"], lines)


def serving_after(is_bilinear: bool, first: int, later: int) -> Workload:
    widths, keywords = (1024, 16) if is_bilinear else (1024,), {"manifold_class": gc.manifolds.Stiefel}
    layer = (
        gc.ManifoldBilinear(*widths, 128, **keywords) if is_bilinear else gc.ManifoldDense(512, **keywords)
    )
    layer.initialize()
    compiled(layer)(*(batch(first, width) for width in widths))
    return running(layer, *(batch(later, width) for width in widths))


def first_batch() -> str:
    sizes, lines = (1, 4096), []
    names = {True: "ManifoldBilinear(1024, 16, 128)", False: "ManifoldDense(512, in_units=1024)"}
    for is_bilinear, later in itertools.product(names, sizes):
        cases = ({"is_bilinear": is_bilinear, "first": first, "later": later} for first in sizes)
        times = [result.milliseconds for result in _measure("scaling.run", "serving_after", *cases)]
        lines.append([names[is_bilinear], later, *(f"{value:.1f}" for value in times)])
    return markdown(["unfrozen, on Stiefel", "batch", "ms after a first batch of 1", "of 4096"], lines)


def _memory_over_a_long_run(penalty: bool) -> list[float]:
    workload = ours.training("dense", (32, 256, 160), "Stiefel", "adam", penalty)
    readings = []
    for steps in 1000, 10_000:
        for _ in range(steps):
            workload.step()
        readings.append(megabytes())
    return readings


def leaks() -> str:
    with ThreadPoolExecutor() as pool:
        readings = pool.map(lambda penalty: in_new_process(_memory_over_a_long_run, penalty), [False, True])
    lines = [
        [name, *(f"{value:.1f}" for value in pair)] for name, pair in zip(["restoring", "penalty"], readings)
    ]
    return markdown(["training", "MB after 1,000 steps", "MB after 10,000 more"], lines)


PARTS = {
    part.__name__: part
    for part in (inference_memory, training_memory, growth, depth, table_length, first_batch, leaks)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    for name in parser.parse_args().parts:
        print(PARTS[name](), end="\n\n", flush=True)
