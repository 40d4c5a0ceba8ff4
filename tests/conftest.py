"""The axes that the suites are parametrized over."""

from gluon_cdopt import _kernels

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


@pytest.fixture(params=[False, True], ids=["avx2", "avx512"])
def processor(request, monkeypatch):
    """The choice between MXNet's two matrix libraries depends on this; test both ways on any machine."""
    monkeypatch.setattr(_kernels, "HAS_AVX512", request.param)
