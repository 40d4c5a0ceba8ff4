"""A stock trainer with a constrained weight, on MXNet's parameter server, over loopback."""

from gluon_cdopt.manifolds import Stiefel
from tests.oracles import effective_rows
from tests.support import assert_same_weights, numpy, run_python

import mxnet as mx
import numpy as np


def final_weights(workers, folder):
    run_python("tutorials/distributed.py", "--workers", workers, "--steps", 30, "--output", folder)
    return [mx.nd.load(str(folder / f"worker{rank}.params")) for rank in range(workers)]


def test_two_workers_equal_one_process_on_the_joined_batch(tmp_path):
    first, second = final_weights(2, tmp_path / "cluster")
    (alone,) = final_weights(1, tmp_path / "alone")
    assert_same_weights(first, second)
    assert_same_weights(first, alone, 1e-5)
    weight = effective_rows(Stiefel, numpy(first["0.weight"]))
    assert np.linalg.norm(weight @ weight.T - np.eye(32)) <= 1e-3
