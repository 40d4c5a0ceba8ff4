"""MXNet's count of writes rises with every way to write, and with no way to read."""

from gluon_cdopt import _write_count
from gluon_cdopt._write_count import write_count
from tests.support import array, normal, run_python

import mxnet as mx
import numpy as np
import pytest


def pulled(x):
    store = mx.kv.create("local")
    store.init(0, mx.nd.ones(x.shape))
    store.pull(0, out=x.as_nd_ndarray())


def optimized(name):
    def write(x):
        mx.optimizer.get_updater(mx.optimizer.create(name))(0, x + 1, x)

    return write


def assigned(key, value=7):
    return lambda x: x.__setitem__(key, value)


def through(view):
    return lambda x: view(x).__setitem__(slice(None), 7)


WRITES = {
    "a number": assigned(slice(None)),
    "NumPy": assigned(slice(None), np.full((3, 4), 7.0)),
    "a list": lambda x: x.as_nd_ndarray().__setitem__(0, [1, 2, 3, 4]),
    "an array": lambda x: x.__setitem__(slice(None), x + 1),
    "a row": assigned(1),
    "an entry": assigned((1, 2)),
    "a column": assigned((slice(None), 2)),
    "a stride": assigned(slice(None, None, 2)),
    "indices": assigned([0, 2]),
    "+=": lambda x: x.__iadd__(1),
    "-=": lambda x: x.__isub__(x * 2),
    "*=": lambda x: x.__imul__(2),
    "/=": lambda x: x.__itruediv__(2),
    "a row's view": through(lambda x: x[1]),
    "a slice's view": through(lambda x: x[1:]),
    "a reshaped view": through(lambda x: x.as_nd_ndarray().reshape(-1)),
    "detach": through(lambda x: x.detach()),
    "as_np_ndarray": through(lambda x: x.as_nd_ndarray().as_np_ndarray()),
    "as_nd_ndarray": through(lambda x: x.as_nd_ndarray()),
    "copyto": lambda x: (x + 1).copyto(x),
    "copyto from another context": lambda x: (x + 1).copyto(mx.cpu(1)).copyto(x),
    "out=": lambda x: mx.nd.exp(x.as_nd_ndarray(), out=x.as_nd_ndarray()),
    "out= of several": lambda x: mx.nd.split(
        mx.nd.ones((6, 4)), 2, 0, out=[x.as_nd_ndarray(), mx.nd.ones((3, 4))]
    ),
    "a sampler": lambda x: mx.nd.random.normal(shape=x.shape, out=x.as_nd_ndarray()),
    "an initializer": lambda x: mx.init.Xavier()(mx.init.InitDesc("weight"), x),
    "clip_global_norm": lambda x: mx.gluon.utils.clip_global_norm([x.as_nd_ndarray()], 0.1),
    "SGD": optimized("sgd"),
    "Adam": optimized("adam"),
    "a kvstore's pull": pulled,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_every_write_is_counted(write, mode):
    x = normal(3, 4)
    values, count = x.asnumpy(), write_count(x)
    write(x)
    assert write_count(x) > count
    assert (x.asnumpy() != values).any()


def test_no_read_is_counted(mode):
    x = normal(3, 4)
    x.attach_grad()
    count = write_count(x)
    with mx.autograd.record():
        y = x * x[0]
    y.backward()
    x.copy()[:] = 0
    x.asnumpy()[:] = 0
    mx.nd.waitall()
    assert write_count(x) == count


def test_a_write_that_is_still_queued_is_counted():
    x, large = array([0]), normal(600, 600)
    count = write_count(x)
    mx.nd.dot(large, large).sum().copyto(x)
    assert write_count(x) == count + 1


def test_the_naive_engine_counts_too(monkeypatch):
    monkeypatch.setenv("MXNET_ENGINE_TYPE", "NaiveEngine")
    program = (
        "from gluon_cdopt._write_count import write_count; import mxnet as mx; x = mx.nd.ones(2); "
        "before = write_count(x); x += 1; print(write_count(x) - before)"
    )
    assert run_python("-c", program).split() == ["1"]


def test_a_build_whose_counter_does_not_move_is_refused(monkeypatch):
    monkeypatch.setattr(_write_count, "_version", lambda *_: 0)
    with pytest.raises(RuntimeError, match="this build of MXNet"):
        _write_count._offset_of_var.__wrapped__()
