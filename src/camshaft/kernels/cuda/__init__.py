"""Triton kernels for NVIDIA GPUs, compiled ahead of time."""

from camshaft.kernels.backend import Backend
from camshaft.kernels.cuda import attention, compiler, gemm, loops, picking, recurrent, scatter, tma
from camshaft.passes.attention import fuse_attention
from camshaft.passes.layout import LayoutRules
from camshaft.passes.ranking import merge_ranking


def _pitch(length: int) -> int:
    """Rows that start on 16 bytes can be moved in vectors and by the copy engine."""
    return length if length < 8 else -(-length // 8) * 8


BACKEND = Backend(
    families=[gemm.offer, tma.offer, attention.offer, recurrent.offer, picking.offer, scatter.offer, loops.offer],
    compile=compiler.compile_kernel,
    compiler_version=compiler.version,
    layout=LayoutRules(_pitch, multiplies_rows_only=False),
    rules=[fuse_attention, merge_ranking],
    precisions=("fp32", "tf32", "fp16"),
    overlaps_layers=True,
)
