"""A seeded slice of the robustness grid."""

from benchmarks import grid, grid_gluon

import pytest


@pytest.mark.parametrize("task", grid.TASKS)
def test_adam_at_a_usual_rate_passes_every_task(task):
    assert grid_gluon.run(grid.Setting(task, "adam", 0.01, seed=0), "ManifoldTrainer").passed


@pytest.mark.parametrize("task", grid.TASKS)
@pytest.mark.parametrize("optimizer", grid.OPTIMIZERS)
def test_the_largest_rate_ends_finite_and_feasible(task, optimizer):
    assert grid_gluon.run(grid.Setting(task, optimizer, max(grid.RATES), seed=0), "ManifoldTrainer").feasible


def test_the_trainer_passes_where_the_penalty_diverges():
    setting = grid.Setting("Stiefel MLP", "sgd", 1.0, seed=0)
    assert not grid_gluon.run(setting, "our penalty").feasible
    assert grid_gluon.run(setting, "ManifoldTrainer").passed
