"""A small grid asks for so much shared memory that its blocks cannot crowd onto a few SMs."""

import pytest

from camshaft.compiler.occupancy import spread_over_sms
from camshaft.program.known_targets import GPUS
from camshaft.program.program import Kernel

SM_BYTES, KIB = 228 << 10, 1 << 10
FILLING = Kernel(b"", 96, warps=12, shared_bytes=220 * KIB)


def gemm(blocks, kib=50):
    return Kernel(b"", blocks, warps=4, shared_bytes=kib * KIB)


def blocks_per_sm(*chain, target="sm_90"):
    spread = spread_over_sms(chain, [range(n)[-1:] for n in range(len(chain))], GPUS[target])
    return [SM_BYTES // (kernel.shared_bytes + KIB) for kernel in spread[1:]]


@pytest.mark.parametrize(("blocks", "wanted"), [(48, 1), (132, 1), (133, 2), (264, 2), (265, 4)])
def test_after_a_kernel_that_fills_its_sms_each_takes_only_its_share(blocks, wanted):
    assert blocks_per_sm(FILLING, gemm(blocks)) == [wanted]


def test_many_small_blocks_fill_an_sm_too():
    assert blocks_per_sm(Kernel(b"", 5000, warps=4), gemm(100)) == [1]


def test_the_next_kernel_still_starts_beside_a_padded_one():
    assert blocks_per_sm(FILLING, gemm(100), gemm(100, kib=104)) == [1, 2]


def test_nothing_is_padded_without_pdl():
    assert blocks_per_sm(FILLING, gemm(48), target="sm_80") == [4]
