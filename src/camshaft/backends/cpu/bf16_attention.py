"""Fused attention in BF16, for a tile of queries at a time. A task first packs its head's keys and values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from camshaft.backends.cpu import maths, operations
from camshaft.backends.cpu.attention_parts import SoftmaxSums
from camshaft.backends.cpu.bf16_tiles import AmxTileGemm, Interval, PackedMatrix, TileGemm, TileRows, VectorTileGemm
from camshaft.backends.cpu.dsl import LlvmValue, LlvmVariable
from camshaft.backends.cpu.key_panels import AllKeys, VisibleKeys
from camshaft.backends.cpu.matrix_unit import TILE
from camshaft.backends.cpu.memory import active_lanes
from camshaft.backends.cpu.microkernel import balanced_size
from camshaft.backends.cpu.staged_rows import narrowed
from camshaft.backends.cpu.writer import CpuWriter
from camshaft.backends.query_rows import QueryRows, group_size
from camshaft.backends.reads import read, with_reads
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.extents import Extent, Shape, ceil_divide, minimum, product
from camshaft.ir.indexing import concrete
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.primitives import Attention
from camshaft.ir.scalars import BFLOAT16, FLOAT32
from camshaft.program.target import Feature, Target

FEWEST_QUERIES = 16  # with fewer, packing the keys and values costs more than it saves


@dataclass(frozen=True)
class Bf16Attention(Tactic):
    """A task is `m_tiles` tiles of the queries of `group` heads."""

    gemm: ClassVar[type[TileGemm]] = VectorTileGemm

    m_tiles: int
    group: int = 1

    def generate(self, layer: Layer, target: Target) -> Code:
        assert isinstance(layer.op, Attention)
        return _Generator(self, layer.op, CpuWriter(layer, target)).write()

    def precision(self, layer: Layer) -> str:
        return "bf16"


class AmxAttention(Bf16Attention):
    gemm = AmxTileGemm


class _Generator:
    def __init__(self, tactic: Bf16Attention, op: Attention[Operand], code: CpuWriter) -> None:
        self.tactic, self.op, self.code = tactic, op, code
        self.gemm, self.rows = tactic.gemm(code), QueryRows(op, tactic.group)
        self.key_length = op.keys.shape[-1]
        (self.head_dim,) = concrete([op.keys.shape[-2]])
        self.keys, self.values = PackedMatrix(code, op.keys), PackedMatrix(code, op.values)
        self.queries = TileRows(code, self.keys.steps, is_bf16=True)
        self.scores = TileRows(code, self.keys.panels, is_bf16=False)
        self.probabilities = TileRows(code, self.keys.panels, is_bf16=True)
        self.outputs = TileRows(code, self.values.panels, is_bf16=False)
        self.softmax_sums = SoftmaxSums(code, op, TILE)
        self.visible = AllKeys(code, self.key_length)
        if op.key_range:
            self.visible = VisibleKeys(code, self.key_length, op.key_range, TILE, TILE, most_tiles=1)

    def write(self) -> Code:
        code, m_tiles, tiles = self.code, self.tactic.m_tiles, ceil_divide(self.rows.count, TILE)
        matrices, blocks = product(self.rows.matrices), ceil_divide(tiles, m_tiles)
        packed = LlvmVariable(code, code.index(-1))  # the matrix whose keys and values are in scratch memory
        with self.gemm.configured(), code.tasks(matrices * blocks) as task:
            number, block = code.coordinates(task, [matrices, blocks])
            matrix = code.coordinates(number, self.rows.matrices)
            with code.when(code.binary("icmp ne", packed.get(), code.index(number))):
                packed.set(code.index(number))
                self.keys.fill(self.rows.head_in(self.op.keys, matrix))
                self.values.fill(self.rows.head_in(self.op.values, matrix))
            with code.loop(minimum(tiles - block * m_tiles, m_tiles), below=m_tiles) as tile:
                self._attend(matrix, code.let(block * m_tiles + tile, tiles) * TILE)
        return code.finish()

    def _attend(self, matrix: Sequence[Extent], first: Extent) -> None:
        """Computes the tile whose first query is given. Rows beyond the last query hold anything, and are dropped."""
        code = self.code
        count = code.let(minimum(self.rows.count - first, TILE), TILE + 1)

        def query(row: Extent) -> Shape:
            return self.rows.query(matrix, code.let(minimum(first + row, self.rows.count - 1), self.rows.count))

        with code.loop(count, below=TILE) as row:
            self._copy_query(row, query(row))
        with self.visible.attempts(1, lambda row: self.rows.score_at(query(row), 0)):
            tiles, vectors = self._visible(TILE), self._visible(code.lanes)
            self.gemm.multiply(self.queries, self.keys, self.scores, count, tiles, Interval(0, self.keys.steps))
            with code.loop(count, below=TILE) as row:
                row_max = self._finish_scores(row, query(row), vectors)
                self._softmax(row, row_max, vectors)
                self.visible.note_maximum(0, row_max)
        panels = Interval(0, self.values.panels)
        self.gemm.multiply(self.probabilities, self.values, self.outputs, count, panels, self._visible(TILE))
        with code.loop(count, below=TILE) as row:
            self.softmax_sums.store_output(row, query(row), self.outputs.at)

    def _visible(self, width: int) -> Interval:
        """The keys that the tile's masks leave, counted in runs of `width`."""
        start, stop = self.visible.of(0)
        limit = ceil_divide(self.key_length, width) + 1
        return Interval(self.code.let(start // width, limit), self.code.let(ceil_divide(stop, width), limit))

    def _copy_query(self, row: Extent, query: Shape) -> None:
        code, queries = self.code, self.op.queries
        for start in range(0, concrete([self.keys.steps])[0] * TILE, code.lanes):
            element = read(queries, queries.address((*query, start + code.lane.value)))
            value = code.value(element, count=self.head_dim - start) if start < self.head_dim else code.zeros()
            if mask := active_lanes(code, self.head_dim - start):
                value = code.select(mask, value, 0)
            self.queries.at(row, start).set(narrowed(code.widen(value, code.lanes), BFLOAT16))

    def _finish_scores(self, row: Extent, query: Shape, vectors: Interval) -> LlvmValue:
        """Scales and masks a row of products, and returns the largest. Lanes past the last key get a score of -inf."""
        code = self.code
        lane_max = LlvmVariable(code, code.number(-math.inf, FLOAT32, code.lanes))
        for keys, count in code.vectors(self.key_length, *vectors):
            scores = self.scores.at(row, keys - code.lane.value)
            score = code.value(with_reads(self.op.scores), self.rows.score_at(query, keys), [scores.load()], count)
            if mask := active_lanes(code, count):
                score = code.select(mask, score, -math.inf)
            scores.store(score)
            lane_max.set(maths.fast_max(lane_max.get(), score))
        return operations.reduce_lanes("max", lane_max.get())

    def _softmax(self, row: Extent, row_max: LlvmValue, vectors: Interval) -> None:
        """Turns a row's scores into exponentials."""
        code = self.code
        lane_sum = LlvmVariable(code, code.zeros())
        with code.loop(vectors.stop, vectors.start) as vector:
            exponentials = maths.exp(self.scores.at(row, vector * code.lanes).load() - row_max, flushes=True)
            self.probabilities.at(row, vector * code.lanes).set(narrowed(exponentials, BFLOAT16))
            lane_sum.set(lane_sum.get() + exponentials)
        is_empty = self.softmax_sums.set(row, lane_sum.get())
        # Zeros replace an empty row, and fill up the last tile.
        first_zero = code.position(code.select(is_empty, *map(code.index, vectors)), vectors.stop + 1)
        with code.loop(2 * ceil_divide(vectors.stop, 2), first_zero) as vector:
            self.probabilities.at(row, vector * code.lanes).set(code.number(0, FLOAT32, code.lanes // 2))


def offer(op: Attention[Operand], context: TacticContext) -> list[Tactic]:
    if context.precision != "bf16" or not context.target.has(Feature.AVX512_BF16):
        return []
    rows, threads = QueryRows(op, group_size(op)), context.target.units
    count, matrices = context.hint(rows.count), context.hint(product(rows.matrices))
    if count < FEWEST_QUERIES:
        return []
    tiles = -(-count // TILE)
    sizes = (
        balanced_size(tiles, tiles * matrices // tasks) for tasks in ([4 * threads, threads] if threads > 1 else [1])
    )
    kind = AmxAttention if context.target.has(Feature.AMX) else Bf16Attention
    return [kind(m_tiles, rows.group) for m_tiles in dict.fromkeys(sizes)]
