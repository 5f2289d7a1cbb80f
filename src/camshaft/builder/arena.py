"""Packs buffers into one arena. The plan fixes who lies above whom, so it holds at any sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from camshaft.graph.extents import Extent, evaluate
from camshaft.runtime.program import Slot
from camshaft.runtime.segment import aligned


@dataclass(frozen=True)
class Need:
    size: Extent  # bytes
    users: Sequence[int]  # launches


def plan_arena(
    needs: Sequence[Need], after: Sequence[Sequence[int]], usual: Mapping[int, int]
) -> tuple[list[Slot], list[int]]:
    """The slots, and each need's slot. `after` lists what each launch waits for.

    Two needs may share memory only if all users of one are sure to end before any of the other starts.
    """
    earlier: list[int] = []  # sets of launches, as bits
    for waits in after:
        earlier.append(0)
        for launch in waits:
            earlier[-1] |= earlier[launch] | 1 << launch
    users, over_by_then = [], []
    for need in needs:
        users.append(sum(1 << launch for launch in set(need.users)))
        over_by_then.append(-1)
        for launch in need.users:
            over_by_then[-1] &= earlier[launch]

    sizes = [aligned(max(evaluate(need.size, usual), 1)) for need in needs]
    starts: dict[int, int] = {}
    rivals: dict[int, list[int]] = {}
    for new in sorted(range(len(needs)), key=lambda number: -sizes[number]):
        rivals[new] = [old for old in starts if users[old] & ~over_by_then[new] and users[new] & ~over_by_then[old]]
        start = 0
        for old in sorted(rivals[new], key=starts.__getitem__):
            rivals[old].append(new)
            if starts[old] < start + sizes[new]:
                start = max(start, starts[old] + sizes[old])
        starts[new] = start
    order = sorted(starts, key=starts.__getitem__)
    slot_of = {need: slot for slot, need in enumerate(order)}
    slots = [Slot(needs[n].size, tuple(sorted(slot_of[r] for r in rivals[n] if starts[r] < starts[n]))) for n in order]
    return slots, [slot_of[number] for number in range(len(needs))]
