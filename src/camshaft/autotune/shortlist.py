"""Chooses the tactics of a layer that are worth compiling."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from camshaft.backends.tactic import Family, Tactic, TacticContext
from camshaft.ir.extents import evaluate
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import Contraction
from camshaft.passes.layers import PlacedLayer

MAJOR_SHARE = 0.08  # of the network's cost, from which a layer has more of its tactics timed
# On Hopper two families offer each GEMM. Most of a build would go into compiling those of layers too small to matter.
MINOR_SHARE, TINY_SHARE = 0.02, 0.005
OPERATIONS_PER_BYTE = 64  # on a GPU, so that a GEMM that is bound by its weights does not count as small


@dataclass(frozen=True)
class Shortlist:
    tactics: list[Tactic]  # the cost model's favourite first
    reference: Tactic  # plain loops, which check the others and stand in when all of them fail
    reserves: list[Tactic] = field(default_factory=list)  # for when none of the tactics works


@dataclass(frozen=True)
class Breadth:
    """How many tactics are taken from each family's offer."""

    usual: int
    first_well_ranked: int  # from a well-ranked family that is the layer's best guess
    later_well_ranked: int
    rival_gemms: int  # where several families offer one GEMM or convolution on a GPU

    def counts(self, offers: Sequence[Sequence[Tactic]], is_gpu_gemm: bool) -> list[int]:
        if is_gpu_gemm and len(offers) > 1:
            return [self.rival_gemms] * len(offers)
        ranked = itertools.chain([self.first_well_ranked], itertools.repeat(self.later_well_ranked))
        return [count if offer[0].is_well_ranked else self.usual for offer, count in zip(offers, ranked, strict=False)]


def rough_cost(layer: Layer, context: TacticContext) -> int:
    """A rough measure of a layer's time, in operations."""
    per_byte = OPERATIONS_PER_BYTE if context.target.kind == "cuda" else 0
    return context.hint(layer.operations + per_byte * layer.traffic)


def breadth_for(effort: int, share: float | None) -> Breadth:
    """The breadth for a layer. `share` is the part of the network's cost in the layers with its signature.

    A fusion group has no share, since it is not yet part of the network.
    """
    if effort != 2:
        count = {0: 8, 1: 2, 3: 24}[effort]  # untimed, the next is compiled only if the one before it fails
        return Breadth(count, count, count, count)
    if share is None:
        return Breadth(5, 2, 2, 5)
    rival_gemms = 1 if share < TINY_SHARE else 2 if share < MINOR_SHARE else 5
    return Breadth(5, 5 if share >= MAJOR_SHARE else 2, 2, rival_gemms)


def shortlist(
    placed: PlacedLayer, families: Sequence[Family], context: TacticContext, breadth: Breadth, workspace: int | None
) -> Shortlist:
    """The first few of each family's offer, among those whose scratch memory fits `workspace`."""
    layer, target = placed.layer, context.target

    def fits(tactic: Tactic) -> bool:
        if workspace is None:
            return True
        copies = target.units if target.kind == "cpu" else 1  # each thread has its own
        return evaluate(tactic.generate(layer, target).kernel.workspace, context.opt_sizes) * copies <= workspace

    *offers, loops = filter(None, (family(layer, context) for family in families))
    if context.shares_weights and layer.weights is not None:
        unpadded = ([tactic for tactic in offer if not tactic.pads_weights(layer)] for offer in offers)
        offers = list(filter(None, unpadded)) or offers
    counts = breadth.counts(offers, is_gpu_gemm=target.kind == "cuda" and isinstance(layer.op, Contraction))
    counted = list(zip(offers, counts, strict=True))
    contenders = [(offer, count) for offer, count in counted if not offer[0].is_outclassed(layer, context)] or counted
    taken = (itertools.islice(filter(fits, offer), count) for offer, count in contenders)
    tactics = list(itertools.chain(*taken)) or list(loops[: breadth.usual])
    favourites_and_smallest = dict.fromkeys(offer[end] for end in (0, -1) for offer in offers)
    reserves = [tactic for tactic in favourites_and_smallest if tactic not in tactics and fits(tactic)]
    return Shortlist(tactics, loops[-1], reserves)
