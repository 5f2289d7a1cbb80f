"""Vector code for AVX-512, AVX2, SSE4 and NEON, through llvmlite."""

from camshaft.kernels.backend import Backend
from camshaft.kernels.cpu import compiler, direct, loops, picking, recurrent, scatter, winograd
from camshaft.passes.layout import LayoutRules


def _pitch(length: int) -> int:
    """Rows a multiple of a kilobyte apart would crowd into a few sets of the cache."""
    return length + 16 if length % 256 == 0 else length


BACKEND = Backend(
    families=[winograd.offer, direct.offer, recurrent.offer, picking.offer, scatter.offer, loops.offer],
    compile=compiler.compile_kernel,
    compiler_version=compiler.version,
    support=compiler.compile_pool,
    layout=LayoutRules(_pitch, multiplies_rows_only=True),
)
