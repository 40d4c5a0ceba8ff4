"""The same networks from spd-learn's layers, and the same classifier from HypLL's and geoopt's operations."""

from __future__ import annotations

from collections.abc import Callable

from benchmarks.geometry import task

import geoopt
import numpy as np
import spd_learn.modules
import torch
from hypll.manifolds.poincare_ball.math.linalg import poincare_hyperplane_dists


def _learner(net: Callable[[torch.Tensor], torch.Tensor], optimizer: torch.optim.Optimizer) -> task.Learner:
    def step(inputs: np.ndarray, labels: np.ndarray) -> None:
        optimizer.zero_grad()
        scores = net(torch.from_numpy(inputs))
        torch.nn.functional.cross_entropy(scores, torch.from_numpy(labels).long()).backward()
        optimizer.step()

    return task.Learner(step, lambda inputs: net(torch.from_numpy(inputs)).argmax(dim=1).numpy())


def matrix_network(side: int, units: int, with_reeig: bool, seed: int) -> task.Learner:
    torch.manual_seed(seed)
    net = torch.nn.Sequential(spd_learn.modules.BiMap(side, units))
    if with_reeig:
        net.append(spd_learn.modules.ReEig(task.FLOOR))
    net.append(spd_learn.modules.LogEig(upper=False))
    net.append(torch.nn.Linear(units * units, task.SPEAKERS))
    return _learner(net, torch.optim.Adam(net.parameters(), task.SPEAKER_RATE))


def hypll_classifier(width: int, classes: int, rate: float, seed: int) -> task.Learner:
    """With the parameters of Shimizu et al., as ours has."""
    normals = torch.nn.Parameter(torch.tensor(task.start_normals(width, classes, seed).T.copy()))
    offsets = torch.nn.Parameter(torch.zeros(classes))
    curvature = torch.tensor(1.0)
    optimizer = torch.optim.Adam([normals, offsets], rate)
    return _learner(lambda x: poincare_hyperplane_dists(x, normals, offsets, curvature), optimizer)


def geoopt_classifier(width: int, classes: int, rate: float, seed: int) -> task.Learner:
    """With those of Ganea et al.: a point on each hyperplane, and its normal as seen from the centre."""
    ball = geoopt.PoincareBall()
    normals = torch.nn.Parameter(torch.tensor(task.start_normals(width, classes, seed)))
    points = geoopt.ManifoldParameter(torch.zeros(classes, width), ball)

    def scores(x: torch.Tensor) -> torch.Tensor:
        return 2 * ball.dist2plane(x[:, None], points, normals, signed=True, scaled=True)

    return _learner(scores, geoopt.optim.RiemannianAdam([normals, points], rate))
