"""Settings shared by the tests and the docstring examples."""

import gluon_cdopt  # noqa: F401

import matplotlib.pyplot as plt
import mxnet as mx
import numpy as np
import pytest

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def clean_slate(doctest_namespace):
    doctest_namespace.update(mx=mx, np=np)
    mx.random.seed(0)
    np.random.seed(0)
    yield
    mx.npx.reset_np()
    plt.close("all")
    mx.nd.waitall()  # An asynchronous error belongs to the test that caused it.
