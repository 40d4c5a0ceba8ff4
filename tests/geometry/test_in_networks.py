"""The geometric layers among other people's: after convolutions, in ONNX, and as a user could write them."""

import ast
import importlib
from pathlib import Path

import gluon_cdopt as gc
from gluon_cdopt.geometry import (
    BiMap,
    CovariancePooling,
    LogEig,
    PoincareDense,
    PoincareLogits,
    ReEig,
    ToPoincare,
)
from gluon_cdopt.manifolds import Lorentz, Oblique, PoincareBall
from tests.geometry import formulas
from tests.geometry.support import Calls, differentiated
from tests.nn.cases import GEOMETRY, GEOMETRY_WITH_WEIGHTS, Parent, over
from tests.support import array, assert_close, assert_gradient, normal, numpy, ready, sequential

import mxnet as mx
import numpy as np
import onnxruntime
import pytest
from mxnet.gluon import nn

NEED_EIGENVALUES = (ReEig, LogEig)


def test_the_layers_import_nothing_that_a_user_could_not():
    modules = gc, gc.authoring, gc.manifolds, gc.geometry
    public = {id(getattr(module, name)) for module in modules for name in module.__all__}
    imported = {}
    for path in Path(gc.geometry.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                module = importlib.import_module(f"..{node.module or ''}", "gluon_cdopt.geometry")
                imported.update({alias.name: getattr(module, alias.name) for alias in node.names})
    assert "constrain" in imported
    assert [name for name, value in imported.items() if id(value) not in public] == []


@pytest.mark.parametrize(
    ("build", "formula", "convolution"),
    [
        *((CovariancePooling, formulas.covariance_pooling, cls) for cls in (nn.Conv1D, nn.Conv2D, nn.Conv3D)),
        *((lambda: ReEig(0.1), lambda X: formulas.reeig(X, 0.1), cls) for cls in (nn.Conv2D, nn.Conv3D)),
        *((ToPoincare, formulas.to_poincare, cls) for cls in (nn.Conv1D, nn.Conv2D, nn.Conv3D)),
    ],
)
def test_after_a_convolution_that_is_wide_enough_for_blocked_layouts(build, formula, convolution, hybrid):
    net = ready(sequential(convolution(16, 1, use_bias=False), build()), ctx=mx.cpu(1))
    x = np.random.standard_normal((2, 16, *[4] * int(convolution.__name__[-2])))
    result, head, (gradient,) = differentiated(net, [x], hybrid, "float32")

    def expected(x):
        return formula(np.einsum("oi,bi...->bo...", numpy(net[0].weight).reshape(16, 16), x))

    assert_close(result, expected(x))
    assert_gradient(gradient, lambda x: np.vdot(head, expected(x)), x, 1e-5)


@over(GEOMETRY_WITH_WEIGHTS)
@pytest.mark.parametrize("held", [None, "weight", "bias"])
def test_gradients_accumulate_in_a_static_graph_whatever_is_held(case, held):
    net, inputs = ready(Parent(case.build())), case.inputs()
    head = normal(*net(*inputs).shape)

    def backward():
        with mx.autograd.record():
            output = net(*inputs)
        output.backward(head)

    backward()
    trained = [param for param in net.collect_params().values() if not param.name.endswith(f"_{held}")]
    once = [numpy(param.grad()) for param in trained]
    net.collect_params().setattr("grad_req", "null")
    for param in trained:
        param.grad_req = "add"
    inputs[0].attach_grad()
    net.hybridize(static_alloc=True, static_shape=True)
    for _ in range(3):
        backward()
    for param, gradient in zip(trained, once):
        assert_close(param.grad(), 3 * gradient)


def in_onnx(net, folder, *examples):
    gc.export_onnx(net, folder / "net.onnx", *examples)
    session = onnxruntime.InferenceSession(folder / "net.onnx")
    names = [given.name for given in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, (np.float32(x) for x in inputs))))[0]


@over([case for case in GEOMETRY if case.cls not in NEED_EIGENVALUES])
def test_onnx_agrees_at_another_batch_size(case, mode, tmp_path):
    net, (x,) = ready(Parent(case.build())), case.inputs()
    net(x)
    larger = np.concatenate([numpy(case.inputs()[0]) for _ in range(3)])
    assert_close(in_onnx(net, tmp_path, x)(larger), net(array(larger)))


@pytest.mark.parametrize("cls", NEED_EIGENVALUES)
def test_onnx_refuses_eigenvalues_by_the_name_of_the_block(cls, mode, tmp_path):
    net, x = ready(sequential(CovariancePooling(), BiMap(2, 3), cls())), normal(2, 3, 9)
    with pytest.raises(ValueError, match=f"{cls.__name__} at '2'.*eigendecomposition"):
        gc.export_onnx(net, tmp_path / "net.onnx", x)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", [0.1, 1, 1e4])
def test_a_wide_hyperbolic_network_converts_at_any_size_of_features(size, tmp_path):
    net = ready(sequential(nn.Dense(128), ToPoincare(), PoincareDense(64), PoincareLogits(10)))
    x = size * normal(16, 256)
    expected = net(x)
    assert_close(in_onnx(net, tmp_path, x)(numpy(x)), expected, 1e-3)


def test_in_onnx_too_a_point_outside_the_ball_gives_nan(tmp_path):
    for layer in PoincareDense(3, 2), PoincareLogits(3, 2):
        run = in_onnx(ready(layer), tmp_path, array([[0.1, 0.2]]))
        assert np.isnan(run([[0, 0], [1.2, 0]])).tolist() == [[False] * 3, [True] * 3]


@pytest.mark.parametrize("cls", [Oblique, Lorentz, PoincareBall])
def test_geodesics_without_eigenvalues_convert(cls, tmp_path):
    space = cls((4, 3))

    def halfway(x, y):
        return space.dist(x, space.expmap(x, space.logmap(x, y) / 2))

    x, y = (space.project(values) for values in np.random.uniform(-0.4, 0.4, (2, 4, 3)))
    assert_close(in_onnx(Calls(halfway), tmp_path, array(x), array(y))(x, y), space.dist(x, y) / 2)
