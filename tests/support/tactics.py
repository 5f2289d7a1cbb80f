"""Makes builds take tactics that would not have won."""

import itertools
import os
from unittest import mock

from camshaft.autotune import tuner
from camshaft.autotune.shortlist import Shortlist, shortlist
from camshaft.backends.backend import backend_for
from camshaft.backends.cpu import winograd_offer
from camshaft.backends.cuda import transpose
from camshaft.passes.rewrites import stem

TRIED = int(os.environ.get("CAMSHAFT_TEST_TACTICS", "2"))  # of each family, spread from its first to its last


def sampled(layer, families, context):
    """Some tactics of each family that applies to the layer."""
    offers = [offer for family in families if (offer := family(layer, context))]
    if context.target.device_name.startswith("simulated GPU") and len(offers) > 1:
        offers.pop()  # a large layer's loop nest takes the interpreter minutes
    return list(dict.fromkeys(each[n * (len(each) - 1) // (TRIED - 1)] for each in offers for n in range(TRIED)))


def each_tactic(monkeypatch):
    """Yields once for each build. A build takes every layer's next sampled tactic, and fails if that is dropped."""
    counts = [1]

    def forced(placed, families, context, *_):
        op = placed.layer.op
        is_scaffolding = placed.origins in (("a",), ("y",)) and hasattr(op, "strides") and op.weights.shape[-1] == 1
        tactics = sampled(placed.layer, families, context)[: 1 if is_scaffolding else None]
        counts.append(len(tactics))
        tactic = tactics[min(iteration, len(tactics) - 1)]
        return Shortlist([tactic], tactic)

    monkeypatch.setattr(tuner, "shortlist", forced)
    monkeypatch.setattr(transpose, "FEWEST_ELEMENTS_PER_SM", 0)
    monkeypatch.setattr(stem, "FEWEST_FLOAT_PIXELS", 0)
    monkeypatch.setattr(winograd_offer, "FEWEST_STRIDED_PIXELS", 0)
    for iteration in itertools.count():
        if iteration >= max(counts):
            return
        yield


def forcing(kind, choose):
    """Within it, layers of this kind get the tactic `choose(layer, context)`, and the others their first."""

    def forced(placed, families, context, *limits):
        if placed.layer.kind.startswith(kind):
            tactic = choose(placed.layer, context)
        else:
            tactic = shortlist(placed, families, context, *limits).tactics[0]
        return Shortlist([tactic], tactic)

    return mock.patch.object(tuner, "shortlist", forced)


def first_offered(layer, context, rank=0):
    """For `forcing`: of the first family that has any, the tactic of this rank or else its last."""
    families = backend_for(context.target.kind).families
    offered = next(filter(None, (family(layer, context) for family in families)))
    return offered[min(rank, len(offered) - 1)]


def reference_alone(placed, families, context, *_):
    """In the place of `shortlist`, it leaves each layer only the kernel that checks the others."""
    *_, last = filter(None, (family(placed.layer, context) for family in families))
    return Shortlist([], last[-1])
