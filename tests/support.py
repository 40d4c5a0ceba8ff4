"""Helpers shared by the suites."""

import contextlib
import functools
import json
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import gluon_cdopt

import mxnet as mx
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
TOLERANCE = {"float32": 1e-5, "float64": 1e-10}
needs_a_gpu = pytest.mark.skipif(not mx.context.num_gpus(), reason="needs a GPU")


def array(values, dtype="float32", ctx=None):
    """An array of the current mode."""
    legacy = mx.nd.array(np.asarray(values), dtype=dtype, ctx=ctx)
    return legacy.as_np_ndarray() if mx.npx.is_np_array() else legacy


def normal(*shape, dtype="float32", ctx=None):
    return array(np.random.standard_normal(shape), dtype, ctx)


def numpy(x):
    """A float64 copy of an array, or of a parameter's first copy as it lies."""
    mx.nd.waitall()  # A stock Deconvolution scrambles its weight while it runs.
    x = x._check_and_get(x._data, list)[0] if isinstance(x, mx.gluon.Parameter) else x
    return np.array(x.asnumpy() if hasattr(x, "asnumpy") else x, dtype=np.float64)


def assert_close(actual, expected, tolerance=1e-5):
    """Equal shapes, and entries that agree to `tolerance` of the largest (or of one)."""
    actual, expected = numpy(actual), numpy(expected)
    assert actual.shape == expected.shape
    limit = tolerance * max(1, np.abs(expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, equal_nan=False)


def assert_current_kind(x):
    assert type(x) is (mx.np.ndarray if mx.npx.is_np_array() else mx.nd.NDArray)


def assert_gradient(gradient, function, point, tolerance):
    """Compare `gradient` with central differences of the float64 `function`, in random directions."""
    gradient = numpy(gradient)
    for direction in np.random.standard_normal((3, *point.shape)):
        direction /= np.linalg.norm(direction)
        slope = (function(point + 1e-5 * direction) - function(point - 1e-5 * direction)) / 2e-5
        assert abs(np.vdot(gradient, direction) - slope) <= tolerance * max(1, np.linalg.norm(gradient))


def ready(block, hybrid=False, **options):
    block.initialize(**options)
    block.hybridize(hybrid)
    return block


def sequential(*layers):
    net = mx.gluon.nn.HybridSequential()
    net.add(*layers)
    return net


def nudge(param, size=0.05):
    """Move a weight off its manifold by about `size` of its norm, and leave it there, where A(W) is not W."""
    if getattr(param, "is_constrained", False):
        param.restore = False
    values = numpy(param)
    noise = np.random.standard_normal(values.shape) * (np.sqrt(np.mean(values**2)) or 1)
    param.set_data(array(values * (1 + size) + size * noise, param.dtype))


def parameter(net, path):
    *children, name = path.split(".")
    return getattr(functools.reduce(lambda block, child: block._children[child], children, net), name)


def nudge_constrained(net):
    for path in gluon_cdopt.feasibility_report(net):
        nudge(parameter(net, path))


def leave_to_the_penalty(net):
    for path in gluon_cdopt.feasibility_report(net):
        parameter(net, path).restore = False


def restore_again(net):
    for path in gluon_cdopt.feasibility_report(net):
        parameter(net, path).restore = True


def repickled(value):
    return pickle.loads(pickle.dumps(value))


def snapshot(net):
    return {name: numpy(param) for name, param in net._collect_params_with_prefix().items()}


def assert_same_weights(actual, expected, tolerance=0):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], tolerance)


def exported_operators(net, folder):
    net.export(str(folder / "net"))
    nodes = json.loads((folder / "net-symbol.json").read_text())["nodes"]
    return [node["op"] for node in nodes if node["op"] != "null"]


def load_export(folder, inputs=1, prefix="net"):
    names = ["data"] if inputs == 1 else [f"data{i}" for i in range(inputs)]
    files = str(folder / f"{prefix}-symbol.json"), str(folder / f"{prefix}-0000.params")
    return mx.gluon.SymbolBlock.imports(files[0], names, files[1])


def run_python(*arguments):
    """The output of a new interpreter that finds this checkout."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and "ManifoldWarning" not in done.stderr, done.stderr
    return done.stdout


@contextlib.contextmanager
def manifold_warnings():
    """A list that holds, after the block, the message of each `ManifoldWarning`, repeats included."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages.extend(str(w.message) for w in caught if w.category is gluon_cdopt.ManifoldWarning)


def count_calls(monkeypatch, owner, name):
    """A list that grows by `name` at each call of that function or method."""
    calls, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(name)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls
