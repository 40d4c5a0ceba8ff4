"""A seeded slice of the digits grid, and how the Fashion-MNIST grid is counted."""

from benchmarks.robustness import ours
from benchmarks.robustness import run as robustness
from benchmarks.robustness import task as grid

import pytest


@pytest.mark.parametrize("task", grid.GRIDS["digits"])
def test_adam_at_a_usual_rate_passes_every_task(task):
    assert ours.run(grid.Setting(task, "adam", 0.01, seed=0), "gluon_cdopt").passed


@pytest.mark.parametrize("task", grid.GRIDS["digits"])
@pytest.mark.parametrize("optimizer", grid.OPTIMIZERS)
def test_the_largest_rate_ends_finite_and_feasible(task, optimizer):
    assert ours.run(grid.Setting(task, optimizer, max(grid.RATES), seed=0), "gluon_cdopt").feasible


def test_the_trainer_passes_where_the_penalty_diverges():
    setting = grid.Setting("Stiefel MLP", "sgd", 1.0, seed=0)
    assert not ours.run(setting, "our penalty").feasible
    assert ours.run(setting, "gluon_cdopt").passed


def test_the_ranking_counts_feasible_means_within_a_point():
    runs = {  # Each seed's accuracy, negative if the run is not feasible.
        ("gluon_cdopt", "deep MLP", "0.1"): (0.84, 0.80),  # Exactly a point behind.
        ("gluon_cdopt", "deep MLP", "1.0"): (0.70, 0.70),
        ("gluon_cdopt", "conv net", "0.1"): (0.60, 0.60),
        ("geoopt", "deep MLP", "0.1"): (0.83, 0.83),
        ("geoopt", "conv net", "0.1"): (0.58, 0.59),
        ("CDOpt", "deep MLP", "1.0"): (0.99, -0.99),
    }
    columns = ("method", "task", "rate", "optimizer", "score", "feasible")
    rows = [
        dict(zip(columns, (*key, "sgd", str(abs(score)), str(int(score > 0)))))
        for key, scores in runs.items()
        for score in scores
    ]
    lines = robustness.ranking(rows).splitlines()
    assert "| gluon_cdopt | 82.0 (-) | 60.0 (-) | 3 | 2 | 3 |" in lines
    assert "| geoopt | 83.0 (-) | 58.5 (-) | 2 | 1 | 1 |" in lines
    assert "| CDOpt | - (-) | - (-) | 0 | 0 | 0 |" in lines
