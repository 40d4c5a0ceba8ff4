"""The axes that the suites are parametrized over."""

from gluon_cdopt import _ops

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


@pytest.fixture
def without_avx512(monkeypatch):
    """Makes widths such as 1024 take the second matrix library, on any processor."""
    monkeypatch.setattr(_ops, "HAS_AVX512", False)
