"""The CUDA back end: Triton kernels for NVIDIA GPUs, compiled ahead of time."""

from camshaft.backends.backend import Backend
from camshaft.backends.cuda import (
    attention_offers,
    back_to_back,
    compact,
    compiler,
    flash_decoding,
    gemm_norm,
    gemm_offers,
    gemv,
    linear_offers,
    loops,
    mlp,
    rnn,
    scatter,
    topk,
    transpose,
    ws_gemm_offers,
)
from camshaft.backends.cuda.linear_parts import STRIP_WIDTH
from camshaft.ir.scalars import BYTE_TYPES, INT8, INT8_TYPES, DType
from camshaft.passes.groups.back_to_back import propose_back_to_back
from camshaft.passes.groups.gemm_norm import propose_gemm_norm
from camshaft.passes.groups.group import Proposal
from camshaft.passes.groups.mlp import propose_mlp
from camshaft.passes.groups.norm_gemm import propose_norm_gemm
from camshaft.passes.groups.prologue import propose_prologue
from camshaft.passes.linear import LinearRules
from camshaft.passes.places import LayoutRules
from camshaft.passes.precision import FLOATS
from camshaft.passes.rewrites.groups import group_rule
from camshaft.passes.rewrites.scan import expand_scan
from camshaft.passes.rewrites.top_k import compact_in_pieces, expand_top_k
from camshaft.passes.rewrites.transposed import overlap_add_rule
from camshaft.passes.rewrites.upsampling import upsampling_rule
from camshaft.program.target import Feature, Target


def _pitch(length: int, dtype: DType) -> int:
    """Pads a row so that the next starts on 16 bytes, as vector loads and TMA need."""
    step = 16 if dtype in BYTE_TYPES else 8
    return length if length < 8 else -(-length // step) * step


def _precisions(target: Target) -> tuple[str, ...]:
    """Lists a GPU's float precisions. FP16 is there even without tensor cores, as it halves the memory traffic."""
    return ("fp32", "tf32", "fp16", "bf16") if target.has(Feature.AMPERE_MMA) else ("fp32", "fp16")


def _int8_types(target: Target) -> tuple[DType, ...]:
    """Unsigned activations need a patch of the MMA's types, which `dp4a` and tensor memory's MMA cannot have."""
    return INT8_TYPES if target.has(Feature.TENSOR_CORES) and not target.tensor_memory_columns else (INT8,)


def _groups(target: Target) -> tuple[Proposal, ...]:
    proposals = propose_norm_gemm, propose_gemm_norm, propose_mlp, propose_prologue, propose_back_to_back
    return proposals if target.has(Feature.AMPERE_MMA) else ()


BACKEND = Backend(
    families=[
        *(
            family.offer
            for family in (gemv, linear_offers, gemm_offers, ws_gemm_offers, flash_decoding, attention_offers)
        ),
        attention_offers.offer_tma,
        attention_offers.offer_warp_specialized,
        attention_offers.offer_reference,
        *(family.offer for family in (mlp, back_to_back, gemm_norm, rnn, topk, compact, scatter, transpose, loops)),
    ],
    compile=compiler.compile_kernel,
    compiler_version=compiler.version,
    layout=LayoutRules(_pitch, needs_row_major_rhs=False),
    linear=LinearRules(
        STRIP_WIDTH, tuned_rows=(1, 8, 256), fuses_many_rows=False, float_precisions=FLOATS, has_paired_gemm=True
    ),
    rules=[
        expand_top_k,
        compact_in_pieces,
        expand_scan,
        overlap_add_rule(2),
        group_rule(32),
        upsampling_rule(has_cheap_copies=True),
    ],
    groups=_groups,
    precisions=_precisions,
    int8_types=_int8_types,
    stores_16_bit=True,
    overlaps_layers=True,
)
