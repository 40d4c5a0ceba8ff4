"""A thread that serves or saves gets a weight from before another thread's step, or from after it."""

import contextlib
import copy
import sys
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Stiefel
from tests.support import array, normal, numpy, ready

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

WIDTH = 32


def stiefel(hybrid=False):
    return ready(gc.ManifoldDense(WIDTH, in_units=WIDTH, use_bias=False, manifold_class=Stiefel), hybrid)


def take_step(net, trainer):
    with mx.autograd.record():
        loss = net(normal(8, WIDTH)) * normal(8, WIDTH)
    loss.backward()
    trainer.step(1)


def served(net, folder):
    return numpy(net(array(np.eye(WIDTH)))).T


def saved(net, folder):
    path = str(folder / str(threading.get_ident()))
    net.save_parameters(path)
    return numpy(mx.nd.load(path)["weight"])


READS = {
    "served": served,
    "saved": saved,
    "copied": lambda net, folder: numpy(copy.deepcopy(net.weight)),
    "effective": lambda net, folder: numpy(gc.effective_weight(net.weight)),
}


@contextlib.contextmanager
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_reader_gets_only_the_ends_of_steps(read, hybrid, tmp_path):
    net = stiefel(hybrid)
    trainer = mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.05})
    take_step(net, trainer)
    ends, is_done = [numpy(net.weight)], threading.Event()

    def keep_reading():
        results = [read(net, tmp_path)]
        while not is_done.is_set():
            results.append(read(net, tmp_path))
        return results

    with switching_often(), ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(keep_reading) for _ in range(2)]
        try:
            for _ in range(20):
                take_step(net, trainer)
                ends.append(numpy(net.weight))
        finally:
            is_done.set()
    results = [result for reader in readers for result in reader.result()]
    distances = np.array([np.linalg.norm(np.array(ends) - result, axis=(1, 2)) for result in results])
    assert len(set(distances.argmin(axis=1))) > 1
    assert distances.min(axis=1).max() <= 1e-3 * WIDTH**0.5


def test_a_pass_that_waits_for_another_threads_pass_does_not_lock_up_a_step():
    net, x = stiefel(), normal(2, WIDTH)
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
    with mx.autograd.record():
        net(x).backward()

    class Delegating(nn.Block):
        def forward(self, pool):
            net(x)
            step = pool.submit(trainer.step, 1)
            with pytest.raises(futures.TimeoutError):
                step.result(timeout=0.3)  # It waits for this pass.
            pool.submit(net, x).result(timeout=30)
            return step

    before = numpy(net.weight)
    with ThreadPoolExecutor(2) as pool:
        Delegating()(pool).result(timeout=30)
    assert (numpy(net.weight) != before).any()


def test_a_pass_of_another_network_does_not_hold_up_a_step():
    net, other = stiefel(), stiefel()
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd")

    class Waiting(nn.Block):
        def forward(self, pool):
            other(normal(2, WIDTH))
            pool.submit(take_step, net, trainer).result(timeout=30)

    before = numpy(net.weight)
    with ThreadPoolExecutor(1) as pool:
        Waiting()(pool)
    assert (numpy(net.weight) != before).any()
