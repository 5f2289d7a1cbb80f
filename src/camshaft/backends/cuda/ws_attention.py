"""FlashAttention-3: a persistent, warp-specialised attention for Hopper, whose softmax overlaps its products.

A consumer starts the scores of one block of keys and the values of the block before. It works out the softmax of
the first while the tensor cores are busy with the second.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from camshaft.backends.cuda.attention_operands import (
    HeadPart,
    KeyValueLoader,
    head_descriptors,
    head_parts,
    stored_head,
)
from camshaft.backends.cuda.gluon import WGMMA_ROWS, Barriers, GluonWriter, Pipeline, SharedTile, SharedTiles
from camshaft.backends.cuda.online_softmax import OnlineSoftmax
from camshaft.backends.cuda.tensor_cores import Math, TensorCoreTactic
from camshaft.backends.cuda.tile import COLUMN, ROW, Tile
from camshaft.backends.query_rows import QueryRows
from camshaft.backends.reads import with_reads
from camshaft.backends.tactic import Code
from camshaft.ir.extents import Extent, Shape, ceil_divide, maximum, minimum, product
from camshaft.ir.indexing import axes, bind
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.primitives import Attention
from camshaft.program.target import Target

QUERY_STAGES = 2


@dataclass(frozen=True)
class WarpSpecializedAttention(TensorCoreTactic):
    """Each consumer has 64 queries of a tile, and takes `block_n` keys in each iteration."""

    consumers: int
    block_n: int
    num_stages: int
    blocks: int  # in the grid, unless there are fewer tiles
    math: Math = Math.FP16
    split_head: bool = False  # whether a head is multiplied in two parts, and so padded less
    ping_pong: bool = False  # whether the consumers take turns to start their products

    def generate(self, layer: Layer, target: Target) -> Code:
        assert isinstance(layer.op, Attention)
        return _Generator(self, layer.op, GluonWriter(layer, target)).write()


class _Slots:
    """Room in shared memory for blocks of an operand's rows, with a tile for each part of the head."""

    def __init__(
        self,
        code: GluonWriter,
        operand: Operand,
        parts: Sequence[HeadPart],
        rows: int,
        count: int,
        is_key: bool = False,
    ) -> None:
        self.operand, self.parts, self._code = operand, parts, code
        self.descriptors = head_descriptors(code, operand, parts, rows, is_key)
        self._tiles = [SharedTiles(code, "slots", count, each.dtype, each.box) for each in self.descriptors]

    def __getitem__(self, slot: Extent) -> list[SharedTile]:
        return [tiles[slot] for tiles in self._tiles]

    def load(self, slot: Extent, head: Sequence[Extent], row: Extent, barrier: str) -> None:
        for descriptor, part, tile in zip(self.descriptors, self.parts, self[slot], strict=True):
            self._code.load_async(descriptor, (*stored_head(self.operand, head), row, part.start), tile, barrier)


class _Generator:
    def __init__(self, tactic: WarpSpecializedAttention, op: Attention[Operand], code: GluonWriter) -> None:
        self.tactic, self.op, self.code, self.queries = tactic, op, code, QueryRows(op, 1)
        consumers, stages, self.key_length = tactic.consumers, tactic.num_stages, op.keys.shape[-1]
        self.block_m, self.key_blocks = consumers * WGMMA_ROWS, maximum(ceil_divide(self.key_length, tactic.block_n), 1)
        self.counts = (*self.queries.matrices, ceil_divide(self.queries.count, self.block_m))

        key_parts, value_parts = (head_parts(x.shape[-1], tactic.split_head) for x in (op.queries, op.values))
        self.q = _Slots(code, op.queries, key_parts, WGMMA_ROWS, QUERY_STAGES * consumers)
        self.k = _Slots(code, op.keys, key_parts, tactic.block_n, stages, is_key=True)
        self.v = _Slots(code, op.values, value_parts, tactic.block_n, stages)
        self.o = _Slots(code, code.layer.result, value_parts, WGMMA_ROWS, consumers)
        self.q_pipe, self.k_pipe, self.v_pipe = (Pipeline(code, n, consumers) for n in (QUERY_STAGES, stages, stages))
        self.turns = Barriers(code, "turn", consumers) if tactic.ping_pong else None

    def write(self) -> Code:
        code, tiles = self.code, product(self.counts)
        for consumer in range(self.tactic.consumers):
            with code.partition("consumer"):
                with self._each_tile() as (number, head, first_row):
                    self._consume(consumer, number, head, first_row + consumer * WGMMA_ROWS)
                code.store_wait()
        with code.partition("producer"), self._each_tile() as (number, head, first_row):
            self._produce(number, head, first_row)
        return code.finish_partitions(minimum(tiles, self.tactic.blocks))

    @contextlib.contextmanager
    def _each_tile(self) -> Iterator[tuple[Extent, Shape, Extent]]:
        """A loop over this block's tiles. Yields a tile's number among them, its head and its first query."""
        code, blocks = self.code, self.tactic.blocks
        first, count = code.own_tiles(product(self.counts), blocks)
        code.pdl_wait()
        with code.loop(count) as number:
            *head, query_block = code.coordinates(first + number * blocks, self.counts)
            yield number, tuple(head), query_block * self.block_m

    def _first_key(self, step: Extent) -> Extent:
        """The keys are taken backwards, so that only the first step can need a mask."""
        return (self.key_blocks - 1 - step) * self.tactic.block_n

    def _query_slot(self, number: Extent, consumer: int) -> Extent:
        return self.q_pipe.stage(number) * self.tactic.consumers + consumer

    def _produce(self, number: Extent, head: Shape, first_row: Extent) -> None:
        slots = [self._query_slot(number, consumer) for consumer in range(self.tactic.consumers)]
        barrier = self.q_pipe.acquire(number, [tile for slot in slots for tile in self.q[slot]])
        for consumer, slot in enumerate(slots):
            self.q.load(slot, head, first_row + consumer * WGMMA_ROWS, barrier)
        with self.code.loop(self.key_blocks) as step:
            iteration = number * self.key_blocks + step
            for ring, pipe in (self.k, self.k_pipe), (self.v, self.v_pipe):
                barrier = pipe.acquire(iteration, ring[stage := pipe.stage(iteration)])
                ring.load(stage, self.op.head_in(ring.operand, head), self._first_key(step), barrier)

    def _consume(self, consumer: int, number: Extent, head: Shape, first_row: Extent) -> None:
        code, arithmetic, first = self.code, self.tactic.math, number * self.key_blocks
        sums = [code.accumulator(WGMMA_ROWS, part.width, arithmetic) for part in self.v.parts]
        softmax, queries = OnlineSoftmax(code, sums, self.key_length), self.q[self._query_slot(number, consumer)]

        def softmax_step(products: Tile, step: Extent, masked: bool | None) -> tuple[Tile, Tile]:
            self.k_pipe.release(first + step)
            key = code.arange(self._first_key(step), self.tactic.block_n, self.key_length, ROW, masked)
            at = self.queries.score_at((*head, self._rows(first_row)), key)
            return softmax.step(products, self.op.scores, at, key)

        self.q_pipe.wait(number)
        with self._turn(consumer, first):
            products = self._start_scores(queries, first)
        code.wgmma_wait([products])
        probs = code.variable(softmax_step(products, 0, None)[0].to(arithmetic.operand_type), "probs")
        with code.loop(self.key_blocks - 1) as before:
            with self._turn(consumer, first + before + 1):
                products = self._start_scores(queries, first + before + 1)
                in_use = self._start_values(probs, sums, first + before)
            code.wgmma_wait([products], pending=len(sums))
            next_probs, rescale = softmax_step(products, before + 1, False)
            # This wait is over at once, but it ends a basic block. Otherwise ptxas moves the next before the softmax.
            self.v_pipe.wait(first + before)
            code.wgmma_wait([*sums, *in_use])
            self.v_pipe.release(first + before)
            for each in sums:
                code.assign(each, softmax.scaled(each, rescale))
            code.assign(probs, next_probs.to(probs.dtype))
        self.q_pipe.release(number)
        last = first + self.key_blocks - 1
        code.wgmma_wait([*sums, *self._start_values(probs, sums, last)])
        self.v_pipe.release(last)
        self._store(softmax, consumer, head, first_row)

    @contextlib.contextmanager
    def _turn(self, consumer: int, iteration: Extent) -> Iterator[None]:
        if self.turns:
            self.turns.wait(consumer, iteration + min(consumer, 1))
        yield
        if self.turns:
            self.turns.arrive((consumer + 1) % self.tactic.consumers)

    def _rows(self, first_row: Extent) -> Extent:
        count = self.queries.count
        return self.code.arange(first_row, WGMMA_ROWS, count, COLUMN, masked=count % self.block_m != 0)

    def _start_scores(self, queries: Sequence[SharedTile], iteration: Extent) -> Tile:
        self.k_pipe.wait(iteration)
        products = self.code.accumulator(WGMMA_ROWS, self.tactic.block_n, self.tactic.math, "products")
        for at, (q, k) in enumerate(zip(queries, self.k[self.k_pipe.stage(iteration)], strict=True)):
            self.code.wgmma(q.as_matrix(), k.as_matrix().transposed(), products, accumulates=at > 0)
        return products

    def _start_values(self, probs: Tile, sums: Sequence[Tile], iteration: Extent) -> list[Tile]:
        """Returns the operands in registers, which must stay there until the products have ended."""
        operands = [self.code.as_left_operand(probs, each, self.tactic.math) for each in sums]
        self.v_pipe.wait(iteration)
        for left, values, each in zip(operands, self.v[self.v_pipe.stage(iteration)], sums, strict=True):
            self.code.wgmma(left, values.as_matrix(), each)
        return operands

    def _store(self, softmax: OnlineSoftmax, consumer: int, head: Shape, first_row: Extent) -> None:
        """Runs the epilogue and stores its outputs."""
        code, op, result, outputs = self.code, self.op, self.o.operand, softmax.outputs()
        if op.zeroes_nan:
            softmax.zero_nan_rows(
                outputs, KeyValueLoader(code, op.values, op.head_in(op.values, head), self.v.parts, 16)
            )
        code.store_wait()
        parts = zip(self.o.parts, self.o.descriptors, self.o[consumer], outputs, strict=True)
        for part, descriptor, staging, output in parts:
            index = (*head, self._rows(first_row), part.positions(code, ROW))
            values = code.value(with_reads(op.body), bind(axes(result.shape), index), [output])
            code.store_async(descriptor, (*stored_head(result, head), first_row, part.start), staging, values)
