"""Watching and forcing the choice between a layer's equivalent forms."""

import contextlib
from unittest import mock

from gluon_cdopt import _kernels


@contextlib.contextmanager
def choosing(forced=None):
    """Yield a dict that fills with the form chosen from each set on offer; `forced` is one like it."""
    chosen, cheapest = {}, _kernels.cheapest

    def choose(costs):
        offer = tuple(sorted(costs))
        chosen[offer] = (forced or {}).get(offer) or cheapest(costs)
        return chosen[offer]

    with mock.patch.object(_kernels, "cheapest", choose):
        yield chosen


def in_every_form(run):
    """Call `run` once for each combination of forms that it is offered. Returns those, with its results."""
    pending, results = [{}], []
    while pending:
        forced = pending.pop()
        with choosing(forced) as chosen:
            results.append((chosen, run()))
        settled = dict(forced)
        for offer, form in chosen.items():
            if offer not in forced:
                pending += [{**settled, offer: other} for other in offer if other != form]
                settled[offer] = form
    return results
