"""The axes that the suites are parametrized over."""

import mxnet as mx
import pytest


@pytest.fixture(params=["nd", "np"])
def mode(request):
    if request.param == "np":
        mx.npx.set_np()
    return request.param


@pytest.fixture(params=[False, True], ids=["eager", "hybrid"])
def hybrid(request):
    return request.param


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param
