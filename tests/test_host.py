"""NumPy views of MXNet arrays, and their order among the engine's operators."""

from gluon_cdopt import _host
from tests.support import assert_close, normal, numpy, ready, run_python

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn


@pytest.mark.parametrize("is_on_host", [True, False])
def test_an_edit_comes_after_the_queued_operators_and_before_later_ones(is_on_host, dtype, monkeypatch):
    monkeypatch.setattr(_host, "is_on_host", lambda array: is_on_host)
    x, load = mx.nd.zeros((3, 1), dtype=dtype), mx.nd.ones((300, 300), dtype=dtype)
    view = _host.View(x)
    for value in range(5):
        late_reader = x + 0 * mx.nd.dot(load, load)[0, 0]
        view.read()[...] += 1
        view.write_back()
        assert_close(late_reader, np.full((3, 1), value), 0)
        assert_close(x * 1, np.full((3, 1), value + 1), 0)


def test_a_view_outlives_its_array():
    (view,) = _host.on_host([mx.nd.arange(100_000).reshape((2, -1))[1]])
    mx.nd.ones((100_000,)).wait_to_read()
    assert np.array_equal(view, np.arange(50_000, 100_000))


@pytest.mark.parametrize(("cls", "axes"), [(nn.Conv1D, 1), (nn.Conv2D, 2), (nn.Conv3D, 3)])
def test_a_kernel_that_inference_has_reordered_can_be_read_and_written(cls, axes):
    layer = ready(cls(32, 3, in_channels=16))
    values = numpy(layer.weight)
    layer(normal(2, 16, *[5] * axes))
    assert_close(_host.on_host([layer.weight.data()])[0], values, 0)
    mx.nd.array(2 * values).copyto(layer.weight.data())
    assert_close(layer.weight, 2 * values, 0)


TRAIN_UNDER_LOAD = """
import os, sys, zlib
os.environ.update(zip(["MXNET_ENGINE_TYPE", "MXNET_CPU_WORKER_NTHREADS"], sys.argv[1:]), OMP_NUM_THREADS="2")
import gluon_cdopt as gc, mxnet as mx, numpy as np
from tests.support import normal, ready, sequential

mx.random.seed(0), np.random.seed(0)
classes = gc.manifolds.Stiefel, gc.manifolds.Oblique, gc.manifolds.Simplex
net = ready(sequential(*(gc.ManifoldDense(40, "tanh", manifold_class=cls) for cls in classes)), hybrid=True)
trainer, load = mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.1}), normal(400, 400)
outputs = []
for x in [normal(8, 50) for _ in range(30)]:
    with mx.autograd.record():
        loss = (net(x) - 1) ** 2
    loss.backward()
    outputs.append(net(x + 0 * mx.nd.dot(load, load)[:8, :50]))  # Still queued when the step begins.
    trainer.step(8)
    outputs.append(net(x))
print(zlib.crc32(mx.nd.stack(*outputs).asnumpy()))
"""


def test_steps_under_load_on_two_threads_equal_those_without_an_engine():
    threaded = run_python("-c", TRAIN_UNDER_LOAD, "ThreadedEnginePerDevice", 2)
    assert threaded == run_python("-c", TRAIN_UNDER_LOAD, "NaiveEngine", 1)
