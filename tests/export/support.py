"""Exporting a network, and comparing its file with it on inputs that `export_onnx` has not seen."""

import gluon_cdopt as gc
from tests.support import assert_close, normal

import onnxruntime


def flat(value):
    return [x for item in value for x in flat(item)] if isinstance(value, (list, tuple)) else [value]


def exported(net, path, *example):
    gc.export_onnx(net, path, *example)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options)


def run(session, *inputs):
    names = [declaration.name for declaration in session.get_inputs()]
    return session.run(None, {name: x.asnumpy() for name, x in zip(names, flat(inputs))})


def assert_agrees(session, net, *inputs, tolerance=2e-5):
    """The file's outputs have the network's values and dtypes, and the shapes that the file declares."""
    outputs = run(session, *inputs)
    expected = flat(net(*inputs))
    assert len(outputs) == len(expected)
    for actual, wanted, declaration in zip(outputs, expected, session.get_outputs()):
        assert actual.dtype == wanted.dtype
        assert_close(actual, wanted, tolerance)
        for length, declared in zip(actual.shape, declaration.shape):
            assert length == declared or not isinstance(declared, int)


def assert_exports(net, make_inputs, path, example=3, sizes=(1, 7)):
    """`make_inputs` gives the network's inputs for a size, such as that of the batch."""
    net.initialize()
    net(*make_inputs(example))
    # As they are initialized, these would hide a conversion that ignores them or mixes them up.
    for param in net.collect_params(".*(bias|beta|mean|alpha)").values():
        param.set_data(normal(*param.shape, dtype=param.dtype) / 4)
    for param in net.collect_params(".*(gamma|var)").values():
        param.set_data(normal(*param.shape, dtype=param.dtype) ** 2 + 0.5)
    session = exported(net, path, *make_inputs(example))
    for size in sizes:
        assert_agrees(session, net, *make_inputs(size))
    return session
