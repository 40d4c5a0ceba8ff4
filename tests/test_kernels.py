"""The operators with faulty gradients, and the processor's thresholds, stay in one file."""

import ast
import itertools
import json
import subprocess
import sys
from collections import Counter

import gluon_cdopt as gc
from gluon_cdopt import _kernels
from gluon_cdopt.manifolds import Euclidean, Oblique, Sphere, Stiefel
from tests.manifolds import cases as manifold_cases
from tests.nn.cases import CASES, Parent, over
from tests.nn.forms import in_every_form
from tests.support import ROOT, normal, ready

import mxnet as mx

UNSAFE = ("gemm", "gemm2", "inverse", "split_v2", "flip")
# In a graph, flip goes by the name of the operator that it is an alias of.
UNSAFE_NODES = {"_linalg_gemm", "_linalg_gemm2", "_linalg_inverse", "_split_v2", "reverse"}
GUARDS = {"_copy", "Reshape"}


def files_that_name(*names):
    """The package's files with such an attribute of anything but NumPy, or such an import."""

    def is_named(node):
        if isinstance(node, ast.Attribute):
            return node.attr in names and not ast.unparse(node).startswith(("np.", "scipy."))
        return isinstance(node, ast.alias) and node.name in names

    files = (ROOT / "gluon_cdopt").rglob("*.py")
    return {file.name for file in files if any(map(is_named, ast.walk(ast.parse(file.read_text()))))}


def test_unsafe_operators_are_named_in_one_file():
    assert files_that_name(*UNSAFE, "reverse", *(f"linalg_{name}" for name in UNSAFE)) <= {"_kernels.py"}
    assert files_that_name("FullyConnected") >= {"_kernels.py"}  # The search does find operators.


def test_one_file_knows_the_processor():
    assert files_that_name("HAS_AVX512", "__cpu_features__") == {"_kernels.py"}


def unguarded(symbol):
    """The unsafe nodes with an input that something else may add a gradient to."""
    graph = json.loads(symbol.tojson())
    nodes = graph["nodes"]

    # MXNet merges nodes that differ only in name, and the merged one has all their readers.
    merged, first = [], {}
    for index, node in enumerate(nodes):
        sources = [(merged[source], output) for source, output, _ in node["inputs"]]
        key = repr((node["op"], node.get("attrs"), sources)) if sources else index
        merged.append(first.setdefault(key, index))
    kept = [nodes[index] for index in first.values()]
    edges = [*graph["heads"], *(edge for node in kept for edge in node["inputs"])]
    readers = Counter(merged[source] for source, *_ in edges)

    def is_safe(source):
        operator = nodes[source]["op"]
        return operator == "BlockGrad" or (operator in GUARDS and readers[merged[source]] == 1)

    unsafe = [node for node in kept if node["op"] in UNSAFE_NODES]
    return [node["name"] for node in unsafe if not all(is_safe(source) for source, *_ in node["inputs"])]


def test_the_check_of_graphs_tells_a_guard_from_none():
    a, b, weight = map(mx.sym.var, "abw")

    def twice(guard):
        return mx.sym.Group([mx.sym.linalg.gemm2(guard(x), guard(weight, x.name)) for x in (a, b)])

    assert len(unguarded(twice(lambda x, _="": x))) == 2
    assert len(unguarded(twice(lambda x, _="": mx.sym.identity(x)))) == 2
    assert not unguarded(twice(lambda x, tag="": mx.sym.identity(x, attr={"__tag__": tag})))


class Twice(mx.gluon.HybridBlock):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def hybrid_forward(self, F, first, second):
        return self.block(*first), self.block(*second)


def assert_guarded(block, draw, folder):
    def trace():
        net = Twice(block)
        net.hybridize()
        with mx.autograd.record():
            net(draw(), draw())
        net.export(str(folder / "net"))
        assert not unguarded(mx.sym.load(str(folder / "net-symbol.json")))

    ready(block)(*draw())
    in_every_form(trace)


@over(CASES)
def test_the_graph_of_every_layer_guards_them(case, processor, tmp_path):
    for cls in Euclidean, Sphere, Oblique, Stiefel:
        assert_guarded(Parent(case.build(cls)), case.inputs, tmp_path)


def test_the_graph_of_a_bilinear_layer_in_pieces_guards_them(tmp_path):
    layer = gc.ManifoldBilinear(100, 100, 100, manifold_class=Sphere)
    assert_guarded(layer, lambda: [normal(2, 100), normal(2, 100)], tmp_path)


@manifold_cases.over(manifold_cases.CASES)
def test_the_graph_of_every_manifold_guards_them(cls, shape, args):
    manifold, X = cls(shape, **args), mx.sym.var("X", shape=shape)
    assert not unguarded(mx.sym.Group([manifold.A(X), manifold.C(X), manifold.C(manifold.A(X))]))


def constraint_graphs():
    """Every manifold's formulas, also at a size that takes the fast products, and the folded forms."""
    large = [(cls, (200, 150), {}) for cls in (Sphere, Oblique, Stiefel)]
    for cls, shape, args in [*manifold_cases.CASES, *large]:
        built = cls(shape, **args)
        for manifold in filter(None, [built, built.for_transpose()]):
            X = mx.sym.var("X", shape=manifold.var_shape)
            yield from (manifold.A(X), manifold.C(X), manifold.squared_violation(X))
            for rows, axis in itertools.product([2, 140], [0, 1]) if shape == (200, 150) else ():
                if mapping := manifold.fold(X, rows, axis):
                    yield mapping(mx.sym.var("h"))


def test_where_a_gpu_may_run_it_no_constraint_uses_an_operator_with_tf32(processor, monkeypatch):
    monkeypatch.setattr(_kernels, "HAS_CUDA", True)
    for graph in constraint_graphs():
        nodes = json.loads(graph.tojson())["nodes"]
        assert not {"FullyConnected", "_linalg_gemm", "_linalg_gemm2"} & {node["op"] for node in nodes}
        differentiated = {len(nodes) - 1}
        for index, node in reversed(list(enumerate(nodes))):
            if index in differentiated and node["op"] != "BlockGrad":
                assert node["op"] != "_linalg_syrk"  # Only its backward pass uses TF32.
                differentiated |= {source for source, *_ in node["inputs"]}


UNDER_AMP = """
import gluon_cdopt as gc, mxnet as mx, numpy as np
from mxnet.contrib import amp

def results():
    for gc._kernels.HAS_AVX512 in False, True:
        for cls, args in (gc.manifolds.Stiefel, {}), (gc.manifolds.GeneralizedStiefel, {"B": np.eye(200)}):
            manifold = cls((200, 200), **args)
            X = mx.nd.array(np.linalg.qr(np.random.RandomState(0).standard_normal((200, 200)))[0])
            yield manifold.A(X).asnumpy()
            with mx.autograd.record():
                yield manifold.C(X).asnumpy()
            if not args:
                yield manifold.A(mx.sym.var("X")).eval(X=X)[0].asnumpy()
                yield manifold.fold(X, 100, 0)(X[:100]).asnumpy()

before = list(results())
amp.init("bfloat16")
np.testing.assert_allclose(np.concatenate(list(results())), np.concatenate(before), atol=1e-6)
"""


def test_amp_does_not_lower_the_precision_of_a_constraint():
    # It changes every operator for the rest of its process.
    subprocess.run([sys.executable, "-c", UNDER_AMP], check=True, cwd=ROOT, timeout=300)
