"""The recipe of docs/fine-tuning.md does what the page says."""

from types import SimpleNamespace

from tests.support import ROOT, assert_close, assert_same_weights, numpy, snapshot
from tests.test_docs import examples

import numpy as np
import pytest


@pytest.mark.filterwarnings("error::gluon_cdopt.ManifoldWarning")
def test_constraining_spoils_a_trained_net_and_a_merged_rotation_adapts_it():
    (training, recipe), page = examples(ROOT / "docs/fine-tuning.md"), SimpleNamespace()
    exec(training, vars(page))
    before, after = snapshot(page.net), snapshot(page.constrained)
    assert list(page.moved) == ["0.weight", "2.weight", "3.weight"]
    for path, moved in page.moved.items():
        assert_close(moved, np.linalg.norm(after[path] - before[path]) / np.linalg.norm(before[path]))
    assert page.accuracy(page.constrained, page.images) < 0.9 < page.accuracy(page.net, page.images)

    exec(recipe, vars(page))
    assert_same_weights(snapshot(page.net), before)
    assert page.accuracy(page.net, page.shifted) < 0.8 and page.accuracy(page.merged, page.shifted) > 0.9
    assert_close(page.merged(page.shifted), page.tuned(page.shifted), 1e-3)  # The trainer's tolerance.
    old, new = before["2.weight"], numpy(page.merged[2].weight)
    assert_close(new @ new.T, old @ old.T)
