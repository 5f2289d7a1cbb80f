"""Tunes a plan's layers together with the fusion groups that could stand in for them, and keeps the faster."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from camshaft.autotune.tuner import Choice, Tuner
from camshaft.compiler.assembly import LaidOut
from camshaft.ir.extents import product
from camshaft.ir.tensor import Tensor
from camshaft.passes.groups.group import FusionGroup, with_groups
from camshaft.passes.layers import placed_layers

# By which a group must be faster, so that noise does not choose it. A GPU's times repeat within about 0.5%.
MARGINS = {"cpu": 1.02, "cuda": 1.01}
HANDOVER_BANDWIDTH = 25e9  # bytes a second


def tune_with_groups(
    laid_out: LaidOut, groups: Sequence[FusionGroup], tuner: Tuner, precision_of: Callable[[Tensor], str]
) -> tuple[LaidOut, list[Choice]]:
    """The layers of the fastest cover, and a choice for each. The groups that save most are taken first."""
    if not groups:
        return laid_out, tuner.choose(laid_out.layers)
    layout, steps = laid_out.layout, [group.step for group in groups]
    of_groups = dict(zip(steps, placed_layers(layout, precision_of, steps), strict=True))
    layers = dict(zip(layout.steps, laid_out.layers, strict=True)) | of_groups
    # A group is timed right after its last member, since a shared machine's speed drifts.
    positions = {step: position for position, step in enumerate(layout.steps)}
    positions |= {group.step: positions[group.members[-1]] for group in groups}
    order = sorted(layers, key=positions.__getitem__)
    optional = {position for position, step in enumerate(order) if step in of_groups}
    choices = dict(zip(order, tuner.choose([layers[step] for step in order], optional), strict=True))
    chosen, covered = [], set[Tensor]()
    savings = {group: saving(group, choices, tuner) for group in groups}
    for group in sorted(groups, key=savings.__getitem__, reverse=True):
        if savings[group] > 0 and covered.isdisjoint(group.members):
            chosen.append(group)
            covered.update(group.members)
    layout = with_groups(layout, chosen)
    grouped = dataclasses.replace(laid_out, layout=layout, layers=placed_layers(layout, precision_of))
    return grouped, [choices[step] for step in layout.steps]


def _handover_seconds(group: FusionGroup, tuner: Tuner) -> float:
    """What the members lose, unseen when each is timed alone, as results move between the cores' caches."""
    inner_bytes = sum(tuner.context.hint(product(x.shape)) * x.dtype.itemsize for x in group.members[:-1])
    return inner_bytes / HANDOVER_BANDWIDTH if tuner.target.kind == "cpu" and tuner.target.units > 1 else 0


def saving(group: FusionGroup, choices: Mapping[Tensor, Choice], tuner: Tuner) -> float:
    """The seconds by which the group beats its members, or 0 if any of them was not timed."""
    own, *members = (choices[x].trial_of(choices[x].winner).seconds or 0.0 for x in (group.step, *group.members))
    if not own or not all(members):
        return 0.0
    return sum(members) + _handover_seconds(group, tuner) - MARGINS[tuner.target.kind] * own
