"""FlashAttention: a block of queries loops over blocks of keys, with an online softmax."""

from dataclasses import KW_ONLY, dataclass

from camshaft.backends.cuda.attention_operands import KeyValueLoader, head_parts, load_in_parts
from camshaft.backends.cuda.key_blocks import KeyBlocks, KeySpan
from camshaft.backends.cuda.online_softmax import OnlineSoftmax, plain_scale
from camshaft.backends.cuda.tensor_cores import Math, TensorCoreTactic, dot
from camshaft.backends.cuda.tile import COLUMN, ROW, Tile, elementwise, zeros
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.query_rows import QueryRows
from camshaft.backends.reads import Coordinates, with_reads
from camshaft.backends.tactic import Code
from camshaft.ir.extents import Extent, Shape, ceil_divide, product
from camshaft.ir.indexing import axes, bind
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.primitives import Attention, KeyRange
from camshaft.ir.scalars import FLOAT32, Scalar
from camshaft.program.target import Target


@dataclass(frozen=True)
class FlashAttention(TensorCoreTactic):
    """A thread block has `block_m` queries of `group` heads, and takes `block_n` keys in each iteration."""

    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    math: Math = Math.FP16
    group: int = 1
    _: KW_ONLY
    split_head: bool = False  # whether a head is multiplied in two parts, and so padded less
    skips: bool = False  # whether blocks of keys that are masked for all queries are left out
    unmasked_loop: bool = False  # whether those that are masked for none have a loop of their own
    tma: bool = False  # whether keys and values come through TMA

    def generate(self, layer: Layer, target: Target) -> Code:
        assert isinstance(layer.op, Attention)
        return AttentionGenerator(self, layer.op, CudaWriter(layer, target)).write()


class AttentionGenerator:
    def __init__(self, tactic: FlashAttention, op: Attention[Operand], code: CudaWriter, splits: int = 1) -> None:
        self.tactic, self.op, self.code, self.result = tactic, op, code, code.layer.result
        self.queries, self.key_length = QueryRows(op, tactic.group), op.keys.shape[-1]
        self.grid = (*self.queries.matrices, ceil_divide(self.queries.count, tactic.block_m), splits)
        blocks = product(self.grid)
        self.pid = code.program_id(blocks) if tactic.skips else code.tile_number(blocks)  # skipping has its own order
        *self.matrix, query_block, self.split = self._coordinates()
        self.rows = code.arange(query_block * tactic.block_m, tactic.block_m, self.queries.count, COLUMN)
        self.query = self.queries.query(self.matrix, self.rows)
        self.key_parts, self.value_parts = (head_parts(x.shape[-1], tactic.split_head) for x in (op.queries, op.values))
        self.keys, self.values = (
            KeyValueLoader(code, x, self.queries.head_in(x, self.matrix), parts, tactic.block_n, transposed, tactic.tma)
            for x, parts, transposed in [(op.keys, self.key_parts, True), (op.values, self.value_parts, False)]
        )

    def _coordinates(self) -> Shape:
        """This block's place in the grid. Under a causal mask, the last queries have most work, so they start first."""
        if not self.tactic.skips or len(self.grid) < 3:
            return tuple(self.code.coordinates(self.pid, self.grid))
        *samples, heads, query_blocks, splits = self.grid
        *sample, from_end, head, split = self.code.coordinates(self.pid, (*samples, query_blocks, heads, splits))
        return (*sample, head, query_blocks - 1 - from_end, split)

    def write(self) -> Code:
        tactic, code = self.tactic, self.code
        code.pdl_wait()
        queries, softmax = self._load_queries(), self._new_softmax()
        if tactic.skips and self.op.key_range:
            self._loop_over_range(softmax, queries, self.op.key_range)
        else:
            self._loop_over_all(softmax, queries)
        self._store(softmax)
        return code.finish(product(self.grid), tactic.num_warps, tactic.num_stages)

    def _load_queries(self) -> list[Tile]:
        return load_in_parts(self.code, self.op.queries, self.query, self.rows, self.tactic.block_m, self.key_parts)

    def _new_softmax(self) -> OnlineSoftmax:
        shapes = [(self.tactic.block_m, part.width) for part in self.value_parts]
        accumulators = [self.code.variable(zeros(shape, FLOAT32), "acc") for shape in shapes]
        return OnlineSoftmax(self.code, accumulators, self.key_length)

    def _loop_over_all(self, softmax: OnlineSoftmax, queries: list[Tile]) -> None:
        length, block_n, scores = self.key_length, self.tactic.block_n, self.op.scores
        # Only the last block of keys can be partial. A long loop has it peeled off, so that the others need no mask.
        is_peeled = isinstance(length, int) and length % block_n != 0 and length > 2 * block_n
        with self.code.loop(length // block_n if is_peeled else ceil_divide(length, block_n)) as key_block:
            self._attend(softmax, queries, key_block, scores, masked=False if is_peeled else None)
        if is_peeled:
            self._attend(softmax, queries, length // block_n, scores, masked=True)

    def _loop_over_range(self, softmax: OnlineSoftmax, queries: list[Tile], key_range: KeyRange) -> None:
        """Visits the blocks that the masks leave, and then the others if some query has found no key."""
        code, row_max = self.code, softmax.row_max
        blocks = KeyBlocks(code, key_range, self._score_at(0), self.rows, self.key_length, self.tactic.block_n)
        visible = blocks.visible()
        unmasked = KeySpan(0, 0)
        if self.tactic.unmasked_loop:
            unmasked = blocks.unmasked()
            with code.loop(unmasked.count) as number:
                self._attend(softmax, queries, unmasked.first + number, key_range.unmasked, masked=False)
            if scale := plain_scale(key_range.unmasked):  # which that loop left out of the maximum
                code.assign(row_max, elementwise(f"{row_max} * {scale}", FLOAT32, row_max))
        count, block_of = blocks.around(unmasked, visible)
        with code.loop(count) as number:
            self._attend(softmax, queries, block_of(number), self.op.scores)

        with code.block(f"if {softmax.any_row_is_lost(self.rows)}"):
            count, block_of = blocks.around(visible, blocks.all)
            with code.loop(count, options="num_stages=1") as number:
                self._attend(softmax, queries, block_of(number), self.op.scores)

    def _score_at(self, key: Extent) -> Coordinates:
        return self.queries.score_at(self.query, key)

    def _attend(
        self, softmax: OnlineSoftmax, queries: list[Tile], key_block: Extent, score: Scalar, masked: bool | None = None
    ) -> None:
        """One iteration of the main loop: scores a block of keys, and adds its values to the accumulators."""
        code, block_n = self.code, self.tactic.block_n
        keys, values = self.keys.load(key_block, masked), self.values.load(key_block, masked)
        scores = None
        for query_part, key_part in zip(queries, keys, strict=True):
            scores = code.let(dot(code, query_part, key_part, scores, self.tactic.math))
        assert scores
        key = code.arange(key_block * block_n, block_n, self.key_length, ROW, masked)
        probs, rescale = softmax.step(scores, score, self._score_at(key), key)
        for accumulator, part in zip(softmax.accumulators, values, strict=True):
            code.assign(accumulator, dot(code, probs, part, softmax.scaled(accumulator, rescale), self.tactic.math))

    def _store(self, softmax: OnlineSoftmax) -> None:
        """Runs the epilogue and stores its outputs."""
        code, outputs = self.code, softmax.outputs()
        if self.op.zeroes_nan:
            softmax.zero_nan_rows(outputs, self.values)
        for part, output in zip(self.value_parts, outputs, strict=True):
            index = (*self.query, columns := part.positions(code, ROW))
            at = bind(axes(self.result.shape), index)
            values = code.value(with_reads(self.op.body), at, [code.variable(output)])
            code.store_result(self.result.address(index), values, [self.rows, columns], output.shape)
