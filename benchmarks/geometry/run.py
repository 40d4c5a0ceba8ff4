"""Train and time the geometric layers beside their peers, with the same data, sizes and tuning for each."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import harness
from benchmarks.geometry import task
from benchmarks.geometry.timed import builder
from benchmarks.tables import Row, markdown, update
from benchmarks.wordnet.ours import embed
from benchmarks.wordnet.task import Setting

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

OURS = "gluon_cdopt"
MATRIX_NETWORKS = {OURS: "ours.matrix_network", "spd-learn": "peers.matrix_network"}
BALL_CLASSIFIERS = {
    OURS: "ours.ball_classifier",
    "HypLL": "peers.hypll_classifier",
    "geoopt": "peers.geoopt_classifier",
}
LAYERS = {"BiMap ReEig LogEig": True, "BiMap LogEig": False}
EMBEDDING_RATE = 50  # The best for the ball in `make wordnet`.

Predictor = Callable[[np.ndarray], np.ndarray]


def score_row(name: str, library: str, seed: int, setting: float, score: float) -> Row:
    return {
        "task": name,
        "library": library,
        "seed": str(seed),
        "setting": f"{setting:g}",
        "score": f"{score:.4f}",
    }


def speakers(seed: int) -> Iterator[Row]:
    """The share of test utterances whose speaker is named correctly."""
    train, test = task.speakers()
    for (layers, with_reeig), (library, name) in itertools.product(LAYERS.items(), MATRIX_NETWORKS.items()):
        learner = builder(name)(train.inputs.shape[-1], task.SPEAKER_UNITS, with_reeig, seed)
        learner.fit(train, task.SPEAKER_STEPS, task.SPEAKER_BATCH, seed)
        accuracy = np.mean(learner.predict(test.inputs) == test.labels)
        yield score_row(f"speakers: {layers}", library, seed, task.SPEAKER_RATE, accuracy)


def embedding(seed: int, folder: Path) -> np.ndarray:
    """All the mammals in the ball, as `make wordnet` embeds them. It is slow, so it is kept in `folder`."""
    path = folder / f"mammals-{seed}.npy"
    if not path.exists():
        np.save(path, embed(Setting(OURS, "PoincareBall", EMBEDDING_RATE, seed)))
    return np.load(path)


def at_the_centre(points: np.ndarray) -> np.ndarray:
    """The logarithmic map at the centre, which spreads out the points near the rim."""
    norms = np.linalg.norm(points, axis=1, keepdims=True)
    return points * np.arctanh(norms) / norms


def macro_f1(predict: Predictor, data: task.Labelled) -> float:
    return f1_score(data.labels, predict(data.inputs), average="macro")


def subtrees(seed: int, folder: Path) -> Iterator[Row]:
    """Each classifier's macro F1 on the test nouns, with the setting that did best on the tuning nouns."""
    train, tune, test = task.subtrees(embedding(seed, folder), seed)
    width, classes = train.inputs.shape[1], train.labels.max() + 1

    def hyperbolic(name: str, rate: float) -> Predictor:
        learner = builder(name)(width, classes, rate, seed)
        return learner.fit(train, task.SUBTREE_STEPS, task.SUBTREE_BATCH, seed).predict

    def logistic(features: Predictor, inverse_penalty: float) -> Predictor:
        model = LogisticRegression(C=inverse_penalty, max_iter=5000).fit(features(train.inputs), train.labels)
        return lambda points: model.predict(features(points))

    candidates = {
        library: {rate: hyperbolic(name, rate) for rate in task.SUBTREE_RATES}
        for library, name in BALL_CLASSIFIERS.items()
    }
    for library, features in ("logistic regression", np.asarray), ("the same after logmap0", at_the_centre):
        candidates[library] = {value: logistic(features, value) for value in task.INVERSE_PENALTIES}
    for library, predictors in candidates.items():
        tuning_scores = {setting: macro_f1(predict, tune) for setting, predict in predictors.items()}
        best = max(tuning_scores, key=tuning_scores.__getitem__)
        yield score_row("subtrees", library, seed, best, macro_f1(predictors[best], test))


def report_scores(seeds: int, folder: Path) -> None:
    rows = [row for seed in range(seeds) for row in (*speakers(seed), *subtrees(seed, folder))]
    update(folder / "geometry-scores.csv", rows, ["task", "library", "seed"])
    scores: dict[tuple[str, str], list[float]] = {}
    for row in rows:
        scores.setdefault((row["task"], row["library"]), []).append(100 * float(row["score"]))
    cells = [[*key, f"{np.mean(own):.1f} ± {np.std(own, ddof=seeds > 1):.1f}"] for key, own in scores.items()]
    print(markdown(["task", "library", "accuracy or macro F1, %"], cells))


def timed_jobs() -> Iterator[tuple[str, tuple[int, int, int], dict[str, harness.Entry]]]:
    """The layers, their sizes, and each library's entry."""

    def entries(workload: str, names: dict[str, str], **arguments: object) -> dict[str, harness.Entry]:
        return {
            library: harness.Entry("geometry.timed", workload, {"name": name, **arguments})
            for library, name in names.items()
        }

    for (layers, with_reeig), size in itertools.product(LAYERS.items(), task.MATRIX_SIZES):
        yield layers, size, entries("matrices", MATRIX_NETWORKS, size=size, with_reeig=with_reeig)
    names = {**BALL_CLASSIFIERS, "Gluon's Dense": "ours.flat_classifier"}
    for size in task.BALL_SIZES:
        yield "PoincareLogits", size, entries("ball", names, size=size)


def report_times(folder: Path) -> None:
    rows, speed_ups = [], {}
    for layers, size, entries in timed_jobs():
        measured = harness.compare(entries, threads=1, time_limit=120, seconds_per_round=0.1, rounds=12)
        for library, own in measured.items():
            figures = {"milliseconds": f"{own.milliseconds:.3f}", "spread": f"{own.spread:.3f}"}
            rows.append({"layers": layers, "size": " x ".join(map(str, size)), "library": library, **figures})
            if library != OURS:
                speed_up = own.milliseconds / measured[OURS].milliseconds
                speed_ups.setdefault((layers, library), []).append(speed_up)
    update(folder / "geometry-time.csv", rows, ["layers", "size", "library"])
    print(markdown(list(rows[0]), [list(row.values()) for row in rows]), end="\n\n")
    means = [[*key, f"{np.exp(np.mean(np.log(own))):.2f}"] for key, own in speed_ups.items()]
    print(markdown(["layers", "peer", "our speed-up, as a geometric mean over the sizes"], means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="benchmark-output", help="the folder to write to")
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--only", choices=["scores", "times"], help="run one half")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    if options.only != "times":
        report_scores(options.seeds, options.output)
    if options.only != "scores":
        report_times(options.output)
