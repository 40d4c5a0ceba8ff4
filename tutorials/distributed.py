"""Train a Stiefel network on MXNet's parameter server: a scheduler, a server and some workers.

Run as it is, it starts all of them on this machine. On a cluster, start the same roles with the same
DMLC_* variables, the scheduler's address in place of 127.0.0.1; the worker's code does not change.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from gluon_cdopt import ManifoldDense, feasibility_report
from gluon_cdopt.manifolds import Stiefel

import mxnet as mx
import numpy as np
from mxnet.gluon import nn
from sklearn.datasets import load_digits

BATCH_SIZE = 96  # Of all the workers together.


def train(store_type: str, steps: int, output: Path) -> None:
    store = mx.kv.create(store_type)
    mx.random.seed(store.rank)  # The workers start apart; the trainer gives them the first one's weights.
    net = nn.HybridSequential()
    net.add(ManifoldDense(32, "tanh", in_units=64, manifold_class=Stiefel), nn.Dense(10, in_units=32))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.2, "momentum": 0.9}, store)

    digits = load_digits()
    pixels, labels = mx.nd.array(digits.data / 16), mx.nd.array(digits.target)
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    for batch in np.random.RandomState(0).randint(len(labels), size=(steps, BATCH_SIZE)):
        share = batch[store.rank :: store.num_workers]
        with mx.autograd.record():
            loss = cross_entropy(net(pixels[share]), labels[share])
        loss.backward()
        trainer.step(BATCH_SIZE)

    accuracy = (net(pixels).argmax(axis=1) == labels).mean().asscalar()
    print(f"Worker {store.rank}: training accuracy {accuracy:.1%}\n{feasibility_report(net)}\n", end="")
    net.save_parameters(str(output / f"worker{store.rank}.params"))


def launch(workers: int, time_limit: float) -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    cluster = {
        **os.environ,
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": str(workers),
        "OMP_NUM_THREADS": "1",  # They share this machine's cores.
    }
    deadline, processes = time.monotonic() + time_limit, []
    with contextlib.ExitStack() as cleanup:
        for role in ["worker"] * workers + ["server", "scheduler"]:
            # A server or a scheduler never gets past the import of MXNet: it serves there, then exits.
            process = subprocess.Popen([sys.executable, *sys.argv], env={**cluster, "DMLC_ROLE": role})
            processes.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        for process in processes:
            if process.wait(deadline - time.monotonic()):
                sys.exit(f"A process failed with status {process.returncode}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="with 1, a single process and no server")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--time-limit", type=float, default=200, help="seconds until all are stopped")
    parser.add_argument("--output", type=Path, default="distributed-output", help="the folder to write to")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    if os.environ.get("DMLC_ROLE") == "worker":
        train("dist_sync", options.steps, options.output)
    elif options.workers == 1:
        train("local", options.steps, options.output)
    else:
        launch(options.workers, options.time_limit)


if __name__ == "__main__":
    main()
