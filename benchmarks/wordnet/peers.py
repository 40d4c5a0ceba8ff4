"""geoopt's side of the WordNet embedding."""

from __future__ import annotations

from benchmarks.wordnet import task

import geoopt
import numpy as np
import torch


def embed(setting: task.Setting) -> np.ndarray:
    torch.set_default_dtype(torch.float64)
    space = getattr(geoopt, setting.model)()
    table = geoopt.ManifoldParameter(torch.tensor(task.start(setting)), space)
    optimizer = geoopt.optim.RiemannianSGD([table], setting.rate, stabilize=10)
    for nouns, rate in task.batches(setting):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        points = torch.nn.functional.embedding(torch.tensor(nouns), table)
        (-(-space.dist(points[:, :1], points[:, 1:])).log_softmax(1)[:, 0].mean()).backward()
        optimizer.step()
    return table.detach().numpy()
