"""The merging of neighbouring strips' wgmmas in PTX."""

import pytest

from camshaft.backends.cuda.wide_wgmma import with_wide_wgmmas

NAME = "wgmma.mma_async.sync.aligned.m64n{}k16.f32.f16.f16"
COMMIT = "wgmma.commit_group.sync.aligned;"


def strip(accumulator, right, between=""):
    first, second = (f"{NAME.format(32)} {{{accumulator}}}, %a{k}, %{right}{k}, %p, 1, 1, 0, 0;" for k in range(2))
    return f"wgmma.fence.sync.aligned; {first} add.s64 %{right}1, %{right}0, 2; {between} {second} {COMMIT}"


def statements(ptx):
    return [" ".join(each.split()) for each in ptx.split(";") if each.strip()]


def test_strips_become_one_group_that_reads_from_the_first():
    ptx = strip("%r1,%r2", "b") + strip("%r3,%r4", "c") + strip("%r5,%r6", "d") + "wgmma.wait_group.sync.aligned 3;"
    assert statements(with_wide_wgmmas(2 * ptx, 3)) == 2 * [
        *(f"add.s64 %{right}1, %{right}0, 2" for right in "bcd"),
        "wgmma.fence.sync.aligned",
        *(f"{NAME.format(96)} {{%r1,%r2,%r3,%r4,%r5,%r6}}, %a{k}, %b{k}, %p, 1, 1, 0, 0" for k in range(2)),
        "wgmma.commit_group.sync.aligned",
        "wgmma.wait_group.sync.aligned 1",
    ]


def test_a_copy_of_an_accumulator_is_not_moved_ahead_of_its_wgmma():
    with pytest.raises(AssertionError, match="an accumulator is copied"):
        with_wide_wgmmas(strip("%r1", "b", between="mov.b32 %r9, %r1;") + strip("%r2", "c"), 2)
