"""NumPy views of MXNet arrays, and their order among the engine's operators."""

from gluon_cdopt import _host
from tests.support import assert_close, normal, numpy, ready

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn


@pytest.mark.parametrize("is_on_host", [True, False])
def test_an_edit_comes_after_the_queued_operators_and_before_later_ones(is_on_host, dtype, monkeypatch):
    monkeypatch.setattr(_host, "is_on_host", lambda array: is_on_host)
    x, load = mx.nd.zeros((3, 1), dtype=dtype), mx.nd.ones((300, 300), dtype=dtype)
    for value in range(5):
        late_reader = x + 0 * mx.nd.dot(load, load)[0, 0]
        with _host.editing(x) as view:
            view += 1
        assert_close(late_reader, np.full((3, 1), value), 0)
        assert_close(x * 1, np.full((3, 1), value + 1), 0)


def test_a_view_is_read_only_and_outlives_its_array():
    (view,) = _host.on_host([mx.nd.arange(100_000).reshape((2, -1))[1]])
    mx.nd.ones((100_000,)).wait_to_read()
    assert not view.flags.writeable and np.array_equal(view, np.arange(50_000, 100_000))


@pytest.mark.parametrize(("cls", "axes"), [(nn.Conv1D, 1), (nn.Conv2D, 2), (nn.Conv3D, 3)])
def test_a_kernel_that_inference_has_reordered_can_be_read_and_written(cls, axes):
    layer = ready(cls(32, 3, in_channels=16))
    values = numpy(layer.weight)
    layer(normal(2, 16, *[5] * axes))
    assert_close(_host.on_host([layer.weight.data()])[0], values, 0)
    mx.nd.array(2 * values).copyto(layer.weight.data())
    assert_close(layer.weight, 2 * values, 0)
