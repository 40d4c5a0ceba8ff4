"""Embeddings, and above all a row-wise manifold on a table with a sparse gradient."""

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Oblique, Sphere, Stiefel
from tests.oracles import effective_rows
from tests.support import array, assert_close, nudge, numpy, ready, sequential
from tests.training.support import OPTIMIZERS, TWO_CONTEXTS, violation

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

TOKENS = [[2, 5, 2], [7, 5, 0]]
USED = [0, 2, 5, 7]
# MXNet's Adamax divides zero by zero in the unused rows of any table.
TABLE_OPTIMIZERS = [name for name in OPTIMIZERS if name != "adamax"]


def ours(cls=Oblique, sparse_grad=True, **constraint):
    return gc.ManifoldEmbedding(9, 3, sparse_grad=sparse_grad, manifold_class=cls, **constraint)


def stock(cls=Oblique, sparse_grad=True, **constraint):
    layer = nn.Embedding(9, 3, sparse_grad=sparse_grad)
    gc.constrain(layer, "weight", cls, **constraint)
    return layer


@pytest.fixture(params=[ours, stock])
def table(request):
    def build(*args, ctx=None, **keywords):
        mx.random.seed(1), np.random.seed(1)
        layer = ready(request.param(*args, **keywords), ctx=ctx)
        nudge(layer.weight, 0.0003)
        layer.weight.restore = keywords.get("restore", True)
        return layer

    return build


def backward(net, tokens=TOKENS, contexts=(None,), penalized=False):
    with mx.autograd.record():
        for ctx, share in zip(contexts, np.split(np.array(tokens), len(contexts))):
            loss = (net(array(share, ctx=ctx)) - 1) ** 2
            (loss + gc.get_quad_penalty(net) if penalized else loss).backward()


def dense_gradient(param):
    return numpy(param.grad().tostype("default") if param.grad().stype != "default" else param.grad())


def changed_rows(param, before):
    return np.flatnonzero((numpy(param) != before).any(axis=1)).tolist()


def test_the_gradient_holds_only_the_rows_that_were_read(table, hybrid):
    sparse, dense = table(), table(sparse_grad=False)
    sparse.hybridize(hybrid)
    assert_close(sparse(array(TOKENS)), effective_rows(Oblique, numpy(sparse.weight))[TOKENS, :])
    backward(sparse), backward(dense)
    assert sparse.weight.grad().stype == "row_sparse"
    assert sparse.weight.grad().indices.asnumpy().tolist() == USED
    assert_close(dense_gradient(sparse.weight), dense.weight.grad())


@pytest.mark.parametrize("optimizer", TABLE_OPTIMIZERS)
def test_every_optimizer_trains_it(table, optimizer):
    layer = table()
    trainer = gc.ManifoldTrainer(layer.collect_params(), optimizer, {"learning_rate": 0.3})
    before = numpy(layer.weight)
    for _ in range(4):
        backward(layer)
        trainer.step(2)
        assert violation(layer.weight, Oblique) <= 1e-3
    assert set(changed_rows(layer.weight, before)) >= set(USED)


@pytest.mark.parametrize("optimizer", TABLE_OPTIMIZERS)
def test_a_stock_trainer_takes_every_optimizer(table, optimizer):
    layer = table()
    trainer, before = mx.gluon.Trainer(layer.collect_params(), optimizer), numpy(layer.weight)
    backward(layer)
    trainer.step(2)
    assert np.isfinite(numpy(layer.weight)).all()
    assert set(changed_rows(layer.weight, before)) >= set(USED)


@pytest.mark.parametrize(("optimizer", "options"), [("sgd", {"momentum": 0.9, "wd": 0.1}), ("adam", {})])
def test_rows_that_a_batch_does_not_use_stay(table, optimizer, options, hybrid):
    layer = table()
    layer.hybridize(hybrid)
    trainer = gc.ManifoldTrainer(layer.collect_params(), optimizer, {"learning_rate": 1, **options})
    for tokens in [[1, 8]], [[3, 3]], TOKENS, [[8, 4]]:
        before = numpy(layer.weight)
        backward(layer, tokens)
        trainer.step(1)
        assert changed_rows(layer.weight, before) == np.unique(tokens).tolist()
        assert np.linalg.norm(numpy(layer.weight) - before, axis=1).max() <= 0.06


def test_the_whole_table_stays_within_the_tolerance_as_batches_cover_it():
    layer = ready(gc.ManifoldEmbedding(2000, 4, sparse_grad=True, manifold_class=Oblique), hybrid=True)
    trainer = gc.ManifoldTrainer(layer.collect_params(), "sgd", {"learning_rate": 100}, max_step=0.1)
    for tokens in np.arange(2000).reshape(100, 1, 20):
        backward(layer, tokens)
        trainer.step(1)
    assert violation(layer.weight, Oblique) <= 1e-3


def trained(layer, net=None, steps=3, **keywords):
    net = net or layer
    trainer = gc.ManifoldTrainer(net.collect_params(), "sgd", {"learning_rate": 0.02})
    for _ in range(steps):
        backward(net, **keywords)
        trainer.step(2)
    return effective_rows(Oblique, numpy(layer.weight))


def test_it_trains_like_the_dense_table(table, mode, hybrid):
    sparse = table()
    sparse.hybridize(hybrid)
    assert_close(trained(sparse), trained(table(sparse_grad=False)), 1e-3)


def test_two_contexts_equal_one(table):
    two = table(ctx=TWO_CONTEXTS)
    assert_close(trained(two, contexts=TWO_CONTEXTS), trained(table()), 1e-5)
    assert_close(*two.weight.list_data(), 0)


class Tied(nn.HybridBlock):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def hybrid_forward(self, F, tokens):
        return F.dot(self.embedding(tokens), gc.effective_weight(self.embedding.weight), transpose_b=True)


def tied_to_dense(layer):
    return sequential(layer, nn.Dense(9, use_bias=False, flatten=False, params=layer.params))


@pytest.mark.parametrize("tie", [Tied, tied_to_dense])
def test_a_tied_decoder_gives_every_row_its_gradient(table, tie, hybrid):
    sparse, dense = table(), table(sparse_grad=False)
    nets = tie(sparse), tie(dense)
    nets[0].hybridize(hybrid)
    backward(nets[0]), backward(nets[1])
    assert_close(dense_gradient(sparse.weight), dense.weight.grad())
    assert_close(trained(sparse, nets[0]), trained(dense, nets[1]), 1e-3)


def test_the_penalty_gives_every_row_its_gradient(table, hybrid):
    sparse, dense = table(penalty_param=1), table(sparse_grad=False, penalty_param=1)
    sparse.hybridize(hybrid)
    backward(sparse, penalized=True), backward(dense, penalized=True)
    assert numpy(dense.weight.grad()).all()
    assert_close(dense_gradient(sparse.weight), dense.weight.grad())


class TwoLookups(Tied):
    def hybrid_forward(self, F, tokens):
        return self.embedding(tokens) * self.embedding(8 - tokens)


def test_two_lookups_add_their_gradients(table, hybrid):
    sparse, dense = table(), table(sparse_grad=False)
    net = TwoLookups(sparse)
    net.hybridize(hybrid)
    backward(net), backward(TwoLookups(dense))
    assert_close(dense_gradient(sparse.weight), dense.weight.grad())


def test_gradients_accumulate_over_batches(table, hybrid):
    sparse, dense = table(), table(sparse_grad=False)
    sparse.hybridize(hybrid)
    for layer in sparse, dense:
        layer.weight.grad_req = "add"
        backward(layer), backward(layer, [[1, 2]])
    assert_close(dense_gradient(sparse.weight), dense.weight.grad())


@pytest.mark.parametrize("cls", [Sphere, Stiefel])
def test_a_manifold_that_couples_the_rows_keeps_a_dense_gradient(table, cls):
    sparse, dense = table(cls), table(cls, sparse_grad=False)
    backward(sparse), backward(dense)
    assert_close(dense_gradient(sparse.weight), dense.weight.grad())


def test_a_nan_in_one_row_is_refused(table):
    layer = table()
    trainer, before = gc.ManifoldTrainer(layer.collect_params(), "adam"), numpy(layer.weight)
    with mx.autograd.record():
        loss = layer(array([3, 4])) * array([[1] * 3, [np.nan] * 3])
    loss.backward()
    with pytest.raises(FloatingPointError, match=layer.weight.name):
        trainer.step(1)
    assert_close(layer.weight, before, 0)


def test_its_checkpoint_is_the_dense_table(table, tmp_path):
    layer = table()
    trained(layer)
    layer.save_parameters(str(tmp_path / "table"))
    (saved,) = mx.nd.load(str(tmp_path / "table")).values()
    assert saved.stype == "default"
    assert_close(saved, layer.weight, 0)


def test_a_step_runs_no_operator_over_the_whole_table(monkeypatch):
    layer = ready(gc.ManifoldEmbedding(5000, 4, sparse_grad=True, manifold_class=Oblique))
    trainer = gc.ManifoldTrainer(layer.collect_params(), "adam", {"learning_rate": 0.1})
    backward(layer)
    trainer.step(2)
    results, invoke = [], mx.nd.register._imperative_invoke

    def recorded(*arguments):
        results.append(invoke(*arguments))
        return results[-1]

    for module in mx.nd.op, mx.nd._internal:
        for function in vars(module).values():
            if "_imperative_invoke" in getattr(function, "__globals__", ()):
                monkeypatch.setitem(function.__globals__, "_imperative_invoke", recorded)
    backward(layer)
    trainer.step(2)
    monkeypatch.undo()
    large = [x for x in results if isinstance(x, mx.nd.NDArray) and x.stype == "default" and x.size >= 5000]
    assert len(results) > 5
    assert all(x.handle.value == layer.weight.data().handle.value for x in large)  # Updates in place.


def test_a_tall_embedding_forms_only_its_small_gram_matrix():
    # The large Gram matrix would take 40 GB.
    layer = ready(gc.ManifoldEmbedding(100_000, 64, manifold_class=Stiefel))
    assert layer.C(layer.weight.data()).shape == (64, 64)
    assert layer.feasibility() < 1e-4
    assert layer(array([[5, 99_999]], "int32")).shape == (1, 2, 64)
