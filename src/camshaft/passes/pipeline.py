"""The order of the rewrites. Each phase runs until none of its rules applies."""

from collections.abc import Callable, Mapping, Sequence

from camshaft.ir.low_bit import LowBitConstant
from camshaft.ir.quantized import Dequantize, Quantize
from camshaft.ir.scalars import INT8_TYPES, DType
from camshaft.ir.tensor import Graph
from camshaft.passes.driver import Rule, rewrite_graph
from camshaft.passes.exactness import mark_exact
from camshaft.passes.precision import FP32, STORAGE_TYPES, Precisions
from camshaft.passes.rewrites import attention, concats, fuse, gathers, quantization, simplify, split_reductions
from camshaft.passes.rewrites.fp8 import fp8_rule, store_as_fp8
from camshaft.passes.rewrites.heads import split_merged_heads
from camshaft.passes.rewrites.integers import integer_rule
from camshaft.passes.rewrites.low_bit import LowBitPacker
from camshaft.passes.rewrites.masks import mask_rule
from camshaft.passes.rewrites.pooling import convolve_before_average
from camshaft.passes.rewrites.requantization import fold_requantization
from camshaft.passes.rewrites.rows import normalize_in_reader
from camshaft.passes.rewrites.siblings import sibling_rule
from camshaft.passes.rewrites.stem import stem_rule

SIMPLIFYING = (
    simplify.copy_to_view,
    simplify.fold_padding,
    concats.activate_before_concat,
    concats.join_slices,
    attention.scale_after_gemm,
    split_reductions.normalize_groups_by_channel,
)
FUSING_EPILOGUES = (simplify.drop_repeated_activation, fuse.fuse_epilogue, fuse.map_before_view, fuse.inline_map)
FINDING_PATTERNS = (split_merged_heads, attention.fuse_attention, attention.fuse_transposed_attention)
FUSING_THE_REST = (
    fuse.fuse_rows,
    fuse.chain_rows,
    fuse.fuse_epilogue,
    fuse.inline_remaining,
    gathers.inline_into_gather,
    gathers.inline_into_padding,
    simplify.copy_to_view,
)
SPLITTING_REDUCTIONS = (
    split_reductions.separate_statistics,
    split_reductions.reduce_in_two_steps,
    fuse.fuse_epilogue,
    fuse.inline_map,
)


def optimize(
    graph: Graph,
    opt_sizes: Mapping[int, int],
    device_rules: Sequence[Rule] = (),
    after_phase: Callable[[str, Graph], None] = lambda name, graph: None,
    int8_types: Sequence[DType] = INT8_TYPES,
    precisions: Precisions = FP32,
    packer: LowBitPacker | None = None,
    has_fp8: bool = False,
) -> Graph:
    """Runs all phases. `device_rules` are the back end's own, and `int8_types` the activations that it multiplies."""

    def phase(name: str, *rules: Rule) -> None:
        nonlocal graph
        graph = rewrite_graph(graph, rules, opt_sizes)
        after_phase(name, graph)

    if packer and any(isinstance(tensor.op, LowBitConstant) for tensor in graph.tensors()):
        phase("unpack low bits", packer.unpack_in_reader)
    if any(isinstance(tensor.op, Quantize | Dequantize) for tensor in graph.tensors()):
        if has_fp8:
            phase("multiply fp8", store_as_fp8, fp8_rule(lambda x: not precisions.pin_of(x)))
        phase("choose signs", quantization.sign_rule(int8_types))
        multiply_integers = integer_rule(int8_types, lambda x: not precisions.pin_of(x))
        phase("multiply integers", quantization.quantize_early, multiply_integers)
        phase("dequantize in readers", quantization.dequantize_in_reader)
        phase("expand conversions", quantization.expand_conversion)
    phase("nest concats", concats.extend_concat)
    graph = mark_exact(graph)
    phase("simplify", *SIMPLIFYING)
    phase("fuse epilogues", *FUSING_EPILOGUES)
    graph = mark_exact(graph)  # only now does a leaky ReLU of several nodes show that it decides nothing
    phase("fold scaling", simplify.fold_scaling, fold_requantization, simplify.multiply_by_reciprocal)
    phase("reshape convolutions", convolve_before_average, stem_rule(lambda x: precisions.of(x) in STORAGE_TYPES))
    phase("find patterns", *FINDING_PATTERNS, *device_rules)
    phase("merge siblings", sibling_rule(graph))
    phase("fuse the rest", *FUSING_THE_REST)
    phase("fuse after norms", normalize_in_reader)
    phase("find masks", mask_rule())
    phase("split reductions", *SPLITTING_REDUCTIONS)
    return graph
