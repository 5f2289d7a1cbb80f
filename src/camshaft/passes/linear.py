"""Decides which GEMMs become `Linear` layers, and what is fused into them, for each size that a segment is tuned for.

A decoder gets one plan for its prompt and another for a single token, since reading the weights is all that the
second costs, and every kernel saved counts.
"""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass

from camshaft.ir.extents import Extent, SymbolicDim, at_most, evaluate, product, substitute, variables
from camshaft.ir.linear import Linear, LinearSpace
from camshaft.ir.primitives import Attention, Contraction, Conv, MatMul
from camshaft.ir.rounding import sums_exactly
from camshaft.ir.scalars import FLOAT32, HALF_TYPES, DType
from camshaft.ir.tensor import Graph, Tensor
from camshaft.passes.driver import Rule, rewrite_graph
from camshaft.passes.rewrites import fuse
from camshaft.passes.rewrites.gates import gated_gemm_rule
from camshaft.passes.rewrites.linear import gate_rule, linear_rule, norm_rule, reader_rule
from camshaft.passes.rewrites.low_bit import LowBitPacker, dequantize_constant, is_low_bit_gemm
from camshaft.passes.rewrites.rotary import rotary_rule
from camshaft.passes.rewrites.rounded_rows import rounded_rows_rule

FEW_ROWS = 4  # up to which a GEMM is run as a GEMV
SMALLEST_IN_DECODER, SMALLEST_ELSEWHERE = 1 << 12, 1 << 20  # elements of float weights that a GEMV is worth it for


@dataclass(frozen=True)
class LinearRules:
    """What a back end's kernels for `Linear` can do."""

    strip_width: int  # of its `PackedWeights`
    tuned_rows: tuple[int, ...]  # the numbers of tokens that a decoder gets a plan for
    fuses_many_rows: bool  # whether prologues and pairs of columns are as fast in a GEMM as in a GEMV
    float_precisions: tuple[str, ...]  # in which its other GEMM kernels are no better
    has_paired_gemm: bool = False  # whether those can run a `MatMul` whose outputs are made of two columns


class LinearPlanner:
    """Holds what the plans of one segment share, so that their weights are packed and stored once."""

    def __init__(
        self,
        graph: Graph,
        opt_sizes: Mapping[int, int],
        appended: Set[SymbolicDim],
        rules: LinearRules,
        packer: LowBitPacker,
        precision_of: Callable[[Tensor], str],
    ) -> None:
        """`appended` has the dimensions by which a state grows."""
        self._rules, self._packer, self._precision_of = rules, packer, precision_of
        tensors = graph.tensors()
        queries = [x.op.queries.shape for x in tensors if isinstance(x.op, Attention) and _is_decoding(x.op)]
        lengths = _dims(*(shape[-2] for shape in queries)) | appended
        batches = _dims(*(product(shape[:-2]) for shape in queries)) - lengths
        if not queries and not any(isinstance(x.op, Conv) for x in tensors):
            # Low-bit layers that are tuned as GEMVs need a second plan, should they meet many rows.
            rows = [
                product(x.shape[:-1]) for x in tensors if isinstance(x.op, MatMul) and is_low_bit_gemm(x, x.op.weights)
            ]
            lengths |= _dims(*(each for each in rows if evaluate(each, opt_sizes) <= FEW_ROWS))
        # One query may also pool an image encoder's result, so most of the weights must serve the tokens.
        weighted = {x: x.op.weights.size for x in tensors if isinstance(x.op, Contraction) and not x.op.weights.inputs}
        sizes = {x: size for x, size in weighted.items() if isinstance(size, int)}
        if not queries:  # as when the attention's weights are outputs, which keeps it from being fused
            batches = _dims(*(product(x.shape[:-1]) for x in sizes if _dims(*x.shape) & appended)) - lengths
        by_token = sum(size for x, size in sizes.items() if _can_be_few(x, lengths | batches))
        self._is_decoder = bool(appended) or (bool(queries or lengths) and 2 * by_token > sum(sizes.values()))
        self.token_dims = [*sorted(lengths), *sorted(batches)] if self._is_decoder else []  # the length comes first

    def round_rows(self, graph: Graph, opt_sizes: Mapping[int, int], dtype: DType | None) -> Graph:
        """Makes INT8 GEMMs of an encoder's 8-bit weights. A decoder's stay packed, so that its plans share them."""
        if dtype is None or self._is_decoder:
            return graph
        return rewrite_graph(graph, [rounded_rows_rule(dtype, FEW_ROWS)], opt_sizes)

    def pair_columns(self, graph: Graph, opt_sizes: Mapping[int, int]) -> Graph:
        """The graph that all plans start from, with gates and rotary embeddings in their GEMMs where that can be."""

        def is_wanted(tensor: Tensor) -> bool:
            assert isinstance(tensor.op, MatMul)
            return is_low_bit_gemm(tensor, tensor.op.weights) or self._takes_floats(tensor)

        def stays_gemm(tensor: Tensor) -> bool:
            return not self._takes_floats(tensor)

        if not self._rules.has_paired_gemm or self._is_decoder:  # whose plans share their weights
            return rewrite_graph(graph, [gate_rule(is_wanted)], opt_sizes)
        graph = rewrite_graph(graph, [gate_rule(is_wanted), gated_gemm_rule(stays_gemm)], opt_sizes)
        return rewrite_graph(graph, [rotary_rule(graph, opt_sizes, stays_gemm)], opt_sizes)

    def specialized(self, graph: Graph, sizes: Mapping[int, int]) -> Graph:
        """The graph for one plan. It is the very same graph if it has no GEMM of this kind."""

        def is_fused(rows: Extent) -> bool:
            return self._rules.fuses_many_rows or evaluate(rows, sizes) <= FEW_ROWS

        def takes_floats(tensor: Tensor) -> bool:
            return self._takes_floats(tensor) and is_fused(product(tensor.shape[:-1]))

        def takes_neighbours(tensor: Tensor) -> bool:
            space = LinearSpace.of(tensor.op, tensor.shape) if isinstance(tensor.op, Linear) else None
            return space is not None and is_fused(space.m)

        def rewritten(graph: Graph, *rules: Rule) -> Graph:
            return rewrite_graph(graph, rules, sizes)

        if (made := rewritten(graph, linear_rule(self._packer, takes_floats))) is not graph:
            graph = rewritten(made, norm_rule(made, takes_neighbours))
            graph = rewritten(graph, reader_rule(graph, takes_neighbours, lambda extent: evaluate(extent, sizes)))
            graph = rewritten(graph, fuse.fuse_epilogue)
        return rewritten(graph, dequantize_constant)

    def _takes_floats(self, tensor: Tensor) -> bool:
        """Whether the tensor is a GEMM of floats that has few rows, at least for a decoder's single token."""
        op = tensor.op
        if not isinstance(op, MatMul) or op.weights.array is None or op.weights.rank != 2 or op.weights.shape[1] == 1:
            return False
        are_floats = not op.is_paired and all(each.dtype in (FLOAT32, *HALF_TYPES) for each in (op.x, op.weights))
        if not are_floats or self._precision_of(tensor) not in self._rules.float_precisions:
            return False
        smallest = SMALLEST_IN_DECODER if self._is_decoder else SMALLEST_ELSEWHERE
        is_worth_it = _can_be_few(tensor, self.token_dims) and op.weights.array.size >= smallest
        return is_worth_it and not (op.is_exact and sums_exactly(op.weights.array))


def _can_be_few(tensor: Tensor, token_dims: Iterable[SymbolicDim]) -> bool:
    """Whether the tensor is a GEMM with few rows when there is one token."""
    rows = substitute(product(tensor.shape[:-1]), dict.fromkeys(token_dims, 1))
    return isinstance(tensor.op, MatMul) and at_most(rows, FEW_ROWS)


def _is_decoding(op: Attention[Tensor]) -> bool:
    """Whether its queries are few, or follow the tokens of a KV cache."""
    queries, keys = op.queries.shape[-2], op.keys.shape[-1]
    return at_most(queries, FEW_ROWS) or (bool(_dims(queries)) and keys != queries and at_most(queries, keys))


def _dims(*extents: Extent) -> set[SymbolicDim]:
    return {each for extent in extents for each in variables(extent) if isinstance(each, SymbolicDim)}
