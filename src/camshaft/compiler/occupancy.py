"""Keeps the blocks of a small grid from crowding onto a few SMs.

With PDL, blocks start wherever there is room. If the kernel before fills its SMs, an SM that is idle or comes free
first takes as many blocks as fit, while others get none. Asking for more shared memory limits each SM to its share.
"""

import dataclasses
from collections.abc import Sequence

from camshaft.ir.extents import bounds
from camshaft.program.program import Kernel
from camshaft.program.target import Feature, Target

DRIVER_BYTES = 1024  # of shared memory, that the driver adds to each block's
GRANULE = 128  # bytes, in which shared memory is handed out
FEWEST_BYTES = 16 << 10  # a kernel with less has no pipeline of tiles: its blocks are short, and it may need L1
LARGEST_SHARE = 2  # blocks for each SM, beyond which one more matters little
MOST_WARPS = 32  # beyond which an SM is likely to be out of registers


def spread_over_sms(kernels: Sequence[Kernel], after: Sequence[Sequence[int]], target: Target) -> list[Kernel]:
    """The kernels of a plan's launches, padded where needed. `after` has the launches that each waits for."""
    spread = list(kernels)
    for number, kernel in enumerate(kernels if target.has(Feature.PDL) else ()):
        share = _share(kernel, target)
        is_small = 0 < share <= LARGEST_SHARE and kernel.shared_bytes >= FEWEST_BYTES and not kernel.cooperative_blocks
        if is_small and after[number] and not _fits_beside(kernel, spread[max(after[number])], target):
            too_much = (target.shared_bytes + DRIVER_BYTES) // (int(share) + 1) + GRANULE - DRIVER_BYTES
            spread[number] = dataclasses.replace(kernel, shared_bytes=max(kernel.shared_bytes, too_much))
    return spread


def _share(kernel: Kernel, target: Target) -> float:
    """The most blocks that an SM gets, if they are spread evenly."""
    return -(-bounds(kernel.tasks)[1] // target.units)


def _fits_beside(kernel: Kernel, before: Kernel, target: Target) -> bool:
    """Whether every SM has room for a block while the kernel before is still running."""
    share = _share(before, target)
    shared_bytes = share * (before.shared_bytes + DRIVER_BYTES) + kernel.shared_bytes
    return shared_bytes <= target.shared_bytes and share * before.warps + kernel.warps <= MOST_WARPS
