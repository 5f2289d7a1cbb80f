"""Merges the wgmmas of neighbouring strips of columns in PTX, since Triton's widths are all powers of two.

One wgmma of 192 columns reads its left operand from shared memory once, where three of 64 would each read it.
"""

import re

_GROUP = re.compile(r"wgmma\.fence\.sync\.aligned;.*?wgmma\.commit_group\.sync\.aligned;", re.DOTALL)
_MMA = re.compile(r"(wgmma\.mma_async\.sync\.aligned\.m64n)(\d+)(\S+)\s+\{([^}]*)\}([^;]*;)")
_FENCE, _COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
_WAIT = re.compile(r"(?<=wgmma\.wait_group\.sync\.aligned )\d+")


def with_wide_wgmmas(ptx: str, strips: int) -> str:
    """Makes one commit group of each `strips` in a row.

    They must share their left operand, and their right operands must follow each other in shared memory.
    """
    groups, pieces, done = list(_GROUP.finditer(ptx)), list[str](), 0
    assert groups and len(groups) % strips == 0
    for first, last in zip(groups[::strips], groups[strips - 1 :: strips], strict=True):
        pieces += ptx[done : first.start()], _merged(ptx[first.start() : last.end()])
        done = last.end()
    return _WAIT.sub(lambda pending: str(int(pending[0]) // strips), "".join([*pieces, ptx[done:]]))


def _merged(groups: str) -> str:
    """The instructions between the wgmmas, which compute their operands, and then the wide wgmmas."""
    mmas = [_MMA.findall(group) for group in _GROUP.findall(groups)]
    others = _MMA.sub("", groups).replace(_FENCE, "").replace(_COMMIT, "")
    accumulators = {register for group in mmas for mma in group for register in re.findall(r"%\w+", mma[3])}
    assert accumulators.isdisjoint(re.findall(r"%\w+", others)), "an accumulator is copied between its wgmmas"
    wide = []
    for parts in zip(*mmas, strict=True):
        name, width, types, _, operands = parts[0]
        wide.append(f"{name}{int(width) * len(parts)}{types} {{{','.join(part[3] for part in parts)}}}{operands}")
    return "\n".join([others, _FENCE, *wide, _COMMIT])
