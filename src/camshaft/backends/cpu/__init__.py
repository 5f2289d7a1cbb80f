"""The CPU back end: vector code for AMX, AVX-512, AVX2, SSE4 and NEON, through llvmlite."""

from camshaft.backends.backend import Backend
from camshaft.backends.cpu import (
    amx,
    attention_offer,
    compiler,
    direct_offer,
    expanded_depthwise,
    half_gemm,
    int16_gemm,
    linear,
    loops,
    rnn,
    scan,
    scatter,
    topk,
    winograd_offer,
)
from camshaft.backends.cpu.block_dot import has_block_dot
from camshaft.backends.cpu.int8_dot import activation_type
from camshaft.backends.cpu.linear_microkernels import STRIP_WIDTH
from camshaft.ir.scalars import INT8_TYPES, DType
from camshaft.passes.groups.expanded_depthwise import propose_expanded_depthwise
from camshaft.passes.linear import LinearRules
from camshaft.passes.places import LayoutRules
from camshaft.passes.rewrites.groups import group_rule
from camshaft.passes.rewrites.scatters import overwrite_in_order
from camshaft.passes.rewrites.transposed import overlap_add_rule, swap_operands
from camshaft.passes.rewrites.upsampling import upsampling_rule
from camshaft.program.target import Feature, Target


def _pitch(length: int, dtype: DType) -> int:
    """Pads a row if rows would lie a multiple of 1 KiB apart, and so share a few cache sets.

    The padding is whole cache lines even if the buffer is later narrowed to BF16.
    """
    size, padding = (1, 64) if dtype in INT8_TYPES else (4, 32)
    return length + padding if length * size % 1024 == 0 else length


def _precisions(target: Target) -> list[str]:
    needs = {"fp32": Feature.NONE, "bf16": Feature.AVX512_BF16, "fp16": Feature.ARM_FP16}
    return [precision for precision, feature in needs.items() if target.has(feature)]


BACKEND = Backend(
    families=[
        family.offer
        for family in (
            linear,
            amx,
            winograd_offer,
            half_gemm,
            int16_gemm,
            direct_offer,
            expanded_depthwise,
            attention_offer,
            rnn,
            topk,
            scan,
            scatter,
            loops,
        )
    ],
    compile=compiler.compile_kernel,
    compiler_version=compiler.version,
    layout=LayoutRules(_pitch, needs_row_major_rhs=True, needs_fp32_lhs=True, has_slow_scatters=True),
    linear=LinearRules(STRIP_WIDTH, tuned_rows=(1, 64), fuses_many_rows=True, float_precisions=("fp32",)),
    rules=[
        overlap_add_rule(8),
        swap_operands,
        overwrite_in_order,
        group_rule(16),
        upsampling_rule(has_cheap_copies=False),
    ],
    groups=lambda target: [propose_expanded_depthwise],
    precisions=_precisions,
    int8_types=lambda target: [activation_type(target)],
    reads_bf16=lambda target: amx.reads_bf16 if target.has(Feature.AMX) else None,
    rounded_row_type=lambda target: activation_type(target) if has_block_dot(target) else None,
)
