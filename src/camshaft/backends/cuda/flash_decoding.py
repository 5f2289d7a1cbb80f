"""Flash-Decoding: attention for a few queries, split over the keys so that a long KV cache keeps all SMs busy."""

import functools
from dataclasses import dataclass

from camshaft.backends.cuda.attention import AttentionGenerator, FlashAttention
from camshaft.backends.cuda.online_softmax import MINUS_INFINITY, OnlineSoftmax, plain_scale
from camshaft.backends.cuda.operations import LOG2_E
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.backends.cuda.tile import (
    COLUMN,
    PointerTile,
    Tile,
    arange,
    elementwise,
    next_power_of_two,
    strided_offsets,
    where,
)
from camshaft.backends.cuda.writer import BYPASS_L1, CACHE_LINE_BYTES, COUNTERS, WORKSPACE, CudaWriter, pointer_to
from camshaft.backends.query_rows import QueryRows, group_size
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.extents import Extent, bounds, ceil_divide, maximum, minimum, product
from camshaft.ir.indexing import concrete
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.primitives import Attention
from camshaft.ir.scalars import BOOL, FLOAT32
from camshaft.program.target import Feature, Target

BLOCK_M = 16
MOST_SPLITS = 16


@dataclass(frozen=True)
class FlashDecoding(FlashAttention):
    """Up to `splits` thread blocks share the keys. A short cache takes fewer, so that each has `least_iterations`."""

    splits: int = 1
    least_iterations: int = 1

    def generate(self, layer: Layer, target: Target) -> Code:
        assert isinstance(layer.op, Attention)
        return _Generator(self, layer.op, CudaWriter(layer, target), self.splits).write()


class _Generator(AttentionGenerator):
    tactic: FlashDecoding

    def write(self) -> Code:
        tactic, code = self.tactic, self.code
        key_blocks = ceil_divide(self.key_length, tactic.block_n)
        share = maximum(ceil_divide(key_blocks, tactic.splits), tactic.least_iterations)
        used = code.index(maximum(ceil_divide(key_blocks, share), 1))
        first = self.split * share
        code.pdl_trigger()  # the next GEMV fetches its weights meanwhile
        for operand, transposed in (self.op.keys, True), (self.op.values, False):
            self._prefetch(operand, first * tactic.block_n, transposed)
        code.pdl_wait(triggers=False)
        with code.block(f"if {code.index(self.split)} < {used}"):
            queries, softmax = self._load_queries(), self._new_softmax()
            with code.loop(minimum(share, key_blocks - first)) as iteration:
                self._attend(softmax, queries, first + iteration, self.op.scores, masked=True)
            is_last = code.variable(Tile(f"{used} == 1", BOOL), "is_last")
            if tactic.splits > 1:
                with code.block(f"if {used} > 1"):
                    self._merge(softmax, used, is_last)
            with code.block(f"if {is_last}"):
                self._store(softmax)
        grid = product(self.grid)
        workspace, counters = (4 * grid * self._partial_size, grid // tactic.splits) if tactic.splits > 1 else (0, 0)
        return code.finish(grid, tactic.num_warps, tactic.num_stages, workspace, counters)

    def _prefetch(self, operand: Operand, first_key: Extent, transposed: bool) -> None:
        """Fetches this block's first keys or values into L2, which is coherent, so a row may still be written."""
        code, (along_key, along_d) = self.code, operand.strides[-2:][:: -1 if transposed else 1]
        if along_d != 1 or not code.target.has(Feature.PDL):
            return
        count = next_power_of_two(min(self.tactic.least_iterations * self.tactic.block_n, 512))
        key = code.arange(first_key, count, first_key + count, masked=False)
        row = operand.address((*self.queries.head_in(operand, self.matrix), 0, 0))
        row += maximum(minimum(key, self.key_length - 1), 0) * along_key
        (head_dim,) = concrete([operand.shape[-2 if transposed else -1]])
        for d in range(0, head_dim, CACHE_LINE_BYTES // operand.dtype.itemsize):
            code.prefetch(pointer_to(operand) + code.index(row + d))

    @property
    def _width(self) -> int:
        (whole_head,) = self.value_parts
        return whole_head.width

    @property
    def _partial_size(self) -> int:
        return self.tactic.block_m * (self._width + 4)  # the accumulator, the maxima, the sums, and padding

    def _partials(self, split: Extent) -> list[PointerTile]:
        """Where a split's maxima, sums and accumulator are in the workspace."""
        code, block_m, splits = self.code, self.tactic.block_m, self.tactic.splits
        start = WORKSPACE + code.index((self.pid // splits * splits + split) * self._partial_size)
        by_row = start + arange(block_m, COLUMN) + block_m * self._width
        return [by_row, by_row + block_m, start + strided_offsets((block_m, self._width), (self._width, 1))]

    def _merge(self, softmax: OnlineSoftmax, used: Tile, is_last: Tile) -> None:
        """Stores this block's softmax. The last block to arrive merges all of them, always in the same order."""
        code, counter = self.code, COUNTERS + self.code.index(self.pid // self.tactic.splits)
        own = softmax.row_max, softmax.row_sum, *softmax.accumulators
        for pointers, value in zip(self._partials(self.split), own, strict=True):
            code.store(pointers, value, code.mask_of([self.rows]), BYPASS_L1)
        code.barrier()
        code.assign(is_last, Tile(f"tl.atomic_add({counter}, 1) == {used} - 1", BOOL))
        with code.block(f"if {is_last}"):
            code.store(counter, code.index(0))
            maxima, sums, accumulators = zip(*(self._load(n, used) for n in range(self.tactic.splits)), strict=True)
            largest = code.variable(functools.reduce(_larger, maxima))
            shift = code.variable(where(elementwise(f"{largest} > {MINUS_INFINITY}", BOOL, largest), largest, "0.0"))
            factor = (plain_scale(self.op.scores) or 1) * LOG2_E
            weights = [code.variable(elementwise(f"tl.exp2(({x} - {shift}) * {factor})", FLOAT32, x)) for x in maxima]
            for total, parts in (softmax.row_sum, sums), (softmax.accumulators[0], accumulators):
                terms = " + ".join(f"{weight} * {part}" for weight, part in zip(weights, parts, strict=True))
                code.assign(total, elementwise(terms, FLOAT32, total))

    def _load(self, split: int, used: Tile) -> list[Tile]:
        """A split that is not used has a maximum of -inf, and so a weight of 0."""
        code, is_used = self.code, Tile(f"({split} < {used})", BOOL)
        mask = code.mask_of([self.rows], is_used)
        row_max, *others = (code.variable(each.load(mask, options=BYPASS_L1)) for each in self._partials(split))
        return [code.variable(where(is_used, row_max, MINUS_INFINITY)), *others]


def _larger(first: Tile, second: Tile) -> Tile:
    return elementwise(f"tl.maximum({first}, {second})", FLOAT32, first)


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    op = layer.op
    if not isinstance(op, Attention):
        return []
    queries, arithmetic = QueryRows(op, group_size(op)), Math.of(op.values.dtype, context.target, context.precision)
    matrices, longest = context.hint(product(queries.matrices)), bounds(op.keys.shape[-1])[1]
    if context.hint(queries.count) > BLOCK_M or longest <= 64 or not arithmetic.has_tensor_cores(context.target):
        return []
    head_bytes = next_power_of_two(max(concrete([op.queries.shape[-1], op.values.shape[-1]]))) * arithmetic.itemsize
    tactics = []
    for tile_bytes, num_warps, least_iterations in (
        (16384, 4, 4),
        (8192, 4, 1),
        (32768, 8, 2),
        (16384, 4, 1),
        (65536, 8, 1),
    ):
        block_n = max(min(tile_bytes // head_bytes, next_power_of_two(int(longest)), 512), 16)
        splits = min(
            -(-context.target.units // matrices), -(-int(longest) // (block_n * least_iterations)), MOST_SPLITS
        )
        stages = min(least_iterations + 1, 3) if context.target.has(Feature.ASYNC_COPY) and tile_bytes < 65536 else 1
        tactics.append(
            FlashDecoding(BLOCK_M, block_n, num_warps, stages, arithmetic, queries.group, splits, least_iterations)
        )
    return list(dict.fromkeys(tactics))
