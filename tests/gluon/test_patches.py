"""What is replaced in MXNet, and that other people's blocks do not notice."""

import gluon_cdopt as gc
from gluon_cdopt._gluon import patches
from tests.support import assert_close, normal, numpy, ready, run_python, sequential

import cloudpickle
import numpy as np
import pytest
from mxnet.gluon import nn

LIST_CHANGES = """
import inspect, sys, numpy
vars(numpy).setdefault("bool", bool)
import mxnet as mx, mxnet.gluon.contrib.estimator

def attributes():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "mxnet"]
    classes = [c for m in modules for c in vars(m).values() if inspect.isclass(c) and "mxnet" in repr(c)]
    return {(owner, name): value for owner in modules + classes for name, value in vars(owner).items()}

def changes():
    now, caches = attributes(), ("__slotnames__", "__warningregistry__", "__annotations__", "_INT64_TENSOR")
    keys = [key for key in {**before, **now} if now.get(key) is not before.get(key)]
    keys = [key for key in keys if not key[1].startswith(caches)]
    print(sorted(f"{owner.__name__}.{name}" for owner, name in keys))

before = attributes()
import gluon_cdopt as gc
changes()
net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.nn.Conv1D(3, 2), mx.gluon.nn.BatchNorm(), gc.ManifoldGRU(3), mx.gluon.nn.Dense(2))
gc.constrain(net, "[03].weight", gc.manifolds.Stiefel)
net.initialize()
trainer = mx.gluon.Trainer(net.collect_params(), "adam")
for hybrid in False, True:
    net.hybridize(hybrid)
    with mx.autograd.record():
        net(mx.nd.random.normal(shape=(2, 4, 5))).backward()
    trainer.step(2)
str(gc.freeze(net))
changes()
"""


def test_the_list_of_replaced_attributes_is_the_truth():
    at_import, after_use = run_python("-c", LIST_CHANGES).splitlines()
    assert at_import == "[]"
    assert after_use == str(sorted(f"{owner.__name__}.{name}" for owner, name in patches.REASONS))
    assert len(patches.REASONS) == 15


@pytest.fixture
def installed():
    gc.CenteredLayer()


def test_a_diamond_skips_no_class(installed):
    class Left(nn.HybridBlock):
        def hybrid_forward(self, F, x):
            return x

    class Right(nn.HybridBlock):
        def forward(self, x):
            return 2 * super().forward(x)

        def __repr__(self):
            return "right"

    class Both(Left, Right):
        pass

    x = normal(3)
    assert_close(Both()(x), 2 * numpy(x))
    assert str(Both()) == "right"


@pytest.mark.parametrize("constrained", [False, True])
def test_a_local_block_goes_through_cloudpickle(constrained, installed):
    class Local(nn.Block):
        def __init__(self):
            super().__init__()
            self.layer = nn.Dense(2, in_units=3)

        def forward(self, x):
            return self.layer(x) + 1

    block, x = ready(Local()), normal(4, 3)
    if constrained:
        gc.constrain(block, "layer.weight", gc.manifolds.Stiefel)
    pickled = cloudpickle.dumps(block)
    assert (b"gluon_cdopt" in pickled) == constrained
    assert_close(cloudpickle.loads(pickled)(x), block(x), 0)


def test_two_blocks_of_one_prefix_can_be_cast(installed):
    net = sequential(*[ready(nn.Dense(2, in_units=2, prefix="same_")) for _ in range(2)])
    net.cast("float64")
    assert [layer.weight.data().dtype for layer in net] == [np.float64] * 2
