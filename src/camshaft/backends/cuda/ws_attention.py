"""FlashAttention-3: a persistent, warp-specialised attention for Hopper, whose softmax overlaps its products.

A consumer starts the scores of one block of keys and the values of the block before. It works out the softmax of
the first while the tensor cores are busy with the second.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from camshaft.backends.cuda.attention_operands import HeadSlots, KeyValueLoader, head_parts, stored_head
from camshaft.backends.cuda.gluon import WGMMA_ROWS, GluonWriter, SharedTile
from camshaft.backends.cuda.key_blocks import KeySpan
from camshaft.backends.cuda.mbarriers import Barriers, Pipeline
from camshaft.backends.cuda.online_softmax import OnlineSoftmax
from camshaft.backends.cuda.tensor_cores import Math, TensorCoreTactic
from camshaft.backends.cuda.tile import COLUMN, ROW, Tile
from camshaft.backends.query_rows import QueryRows
from camshaft.backends.reads import Coordinates, with_reads
from camshaft.backends.tactic import Code
from camshaft.ir.extents import Extent, Shape, ceil_divide, maximum, minimum, product
from camshaft.ir.indexing import axes, bind
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.primitives import Attention
from camshaft.program.target import Target

QUERY_STAGES = 2
FEW_KEYS = 16  # in an iteration of the rare loops that bypass the producer, and so have only registers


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
        return OverlappedGenerator(self, layer.op, GluonWriter(layer, target)).write()


@dataclass(frozen=True)
class QueryTile:
    """A block's queries of one head, and the blocks of keys that they visit, of which there is at least one."""

    number: Extent  # among the block's tiles
    head: Shape
    first_row: Extent
    keys: KeySpan
    first_iteration: Extent  # of the pipelines of keys and values

    def key_block(self, step: Extent) -> Extent:
        """The keys are taken backwards, so that only the first step can run past the last one."""
        return self.keys.first + self.keys.count - 1 - step


class OverlappedGenerator:
    def __init__(self, tactic: WarpSpecializedAttention, op: Attention[Operand], code: GluonWriter) -> None:
        self.tactic, self.op, self.code, self.queries = tactic, op, code, QueryRows(op, 1)
        consumers, stages, self.key_length = tactic.consumers, tactic.num_stages, op.keys.shape[-1]
        self.block_m, self.key_blocks = consumers * WGMMA_ROWS, maximum(ceil_divide(self.key_length, tactic.block_n), 1)
        self.counts = (*self.queries.matrices, ceil_divide(self.queries.count, self.block_m))

        key_parts, value_parts = (head_parts(x.shape[-1], tactic.split_head) for x in (op.queries, op.values))
        self.q = HeadSlots(code, op.queries, key_parts, WGMMA_ROWS, QUERY_STAGES * consumers)
        self.k = HeadSlots(code, op.keys, key_parts, tactic.block_n, stages, is_key=True)
        self.v = HeadSlots(code, op.values, value_parts, tactic.block_n, stages)
        self.o = HeadSlots(code, code.layer.result, value_parts, WGMMA_ROWS, consumers)
        self.q_pipe, self.k_pipe, self.v_pipe = (Pipeline(code, n, consumers) for n in (QUERY_STAGES, stages, stages))
        self.turns = Barriers(code, "turn", consumers) if tactic.ping_pong else None

    def write(self) -> Code:
        code = self.code
        for consumer in range(self.tactic.consumers):
            with code.partition("consumer"):
                with self._each_tile() as tile:
                    self._consume(consumer, tile)
                code.store_wait()
        with code.partition("producer"), self._each_tile() as tile:
            self._produce(tile)
        return code.finish_partitions(minimum(product(self._shares), self.tactic.blocks))

    @property
    def _shares(self) -> Shape:
        """The grid of what the blocks take in turn."""
        return self.counts

    def _share(self, number: Extent) -> list[Extent]:
        """The coordinates of the share that is taken in this place."""
        return self.code.coordinates(self.code.serpentine(number, product(self._shares)), self._shares)

    @contextlib.contextmanager
    def _each_tile(self) -> Iterator[QueryTile]:
        """A loop over this block's tiles."""
        code, blocks = self.code, self.tactic.blocks
        first, count = code.own_tiles(product(self.counts), blocks)
        code.pdl_wait()
        with code.loop(count) as number:
            *head, query_block = self._share(first + number * blocks)
            keys = KeySpan(0, self.key_blocks)
            yield QueryTile(number, tuple(head), query_block * self.block_m, keys, number * self.key_blocks)

    def _query_slot(self, tile: QueryTile, consumer: int) -> Extent:
        return self.q_pipe.stage(tile.number) * self.tactic.consumers + consumer

    def _produce(self, tile: QueryTile) -> None:
        slots = [self._query_slot(tile, consumer) for consumer in range(self.tactic.consumers)]
        barrier = self.q_pipe.acquire(tile.number, [part for slot in slots for part in self.q[slot]])
        for consumer, slot in enumerate(slots):
            self.q.load(slot, tile.head, tile.first_row + consumer * WGMMA_ROWS, barrier)
        with self.code.loop(tile.keys.count) as step:
            iteration, first_key = tile.first_iteration + step, tile.key_block(step) * self.tactic.block_n
            for ring, pipe in (self.k, self.k_pipe), (self.v, self.v_pipe):
                barrier = pipe.acquire(iteration, ring[stage := pipe.stage(iteration)])
                ring.load(stage, self.op.head_in(ring.operand, tile.head), first_key, barrier)

    def _consume(self, consumer: int, tile: QueryTile) -> None:
        code, arithmetic, first = self.code, self.tactic.math, tile.first_iteration
        sums = [code.accumulator(WGMMA_ROWS, part.width, arithmetic) for part in self.v.parts]
        softmax, queries = OnlineSoftmax(code, sums, self.key_length), self.q[self._query_slot(tile, consumer)]
        self.q_pipe.wait(tile.number)
        with self._turn(consumer, first):
            products = self._start_scores(queries, first)
        code.wgmma_wait([products])
        self.k_pipe.release(first)
        probs, _ = self._softmax_step(softmax, products, consumer, tile, 0)
        probs = code.variable(probs.to(arithmetic.operand_type), "probs")
        with code.loop(tile.keys.count - 1) as before:
            with self._turn(consumer, first + before + 1):
                products = self._start_scores(queries, first + before + 1)
                in_use = self._start_values(probs, sums, first + before)
            code.wgmma_wait([products], pending=len(sums))
            self.k_pipe.release(first + before + 1)
            next_probs, rescale = self._softmax_step(softmax, products, consumer, tile, before + 1)
            # This wait is over at once, but it ends a basic block. Otherwise ptxas moves the next before the softmax.
            self.v_pipe.wait(first + before)
            code.wgmma_wait([*sums, *in_use])
            self.v_pipe.release(first + before)
            for each in sums:
                code.assign(each, softmax.scaled(each, rescale))
            code.assign(probs, next_probs.to(probs.dtype))
        last = first + tile.keys.count - 1
        code.wgmma_wait([*sums, *self._start_values(probs, sums, last)])
        self.v_pipe.release(last)
        self._attend_to_the_rest(softmax, queries, consumer, tile)
        self.q_pipe.release(tile.number)
        self._store(softmax, consumer, tile)

    def _softmax_step(
        self, softmax: OnlineSoftmax, products: Tile, consumer: int, tile: QueryTile, step: Extent
    ) -> tuple[Tile, Tile]:
        at, key = self._score_positions(consumer, tile, tile.key_block(step), products, None if step == 0 else False)
        return softmax.step(products, self.op.scores, at, key)

    def _score_positions(
        self, consumer: int, tile: QueryTile, key_block: Extent, products: Tile, masked: bool | None = None
    ) -> tuple[Coordinates, Extent]:
        """The coordinates of a block's scores, and the range of its keys."""
        _, width = products.shape
        key = self.code.arange(key_block * width, width, self.key_length, ROW, masked)
        return self.queries.score_at((*tile.head, self._rows(consumer, tile)), key), key

    def _attend_to_the_rest(
        self, softmax: OnlineSoftmax, queries: Sequence[SharedTile], consumer: int, tile: QueryTile
    ) -> None:
        """Sees to the keys that the tile left out. Here there are none."""

    @contextlib.contextmanager
    def _turn(self, consumer: int, iteration: Extent) -> Iterator[None]:
        if self.turns:
            self.turns.wait(consumer, iteration + min(consumer, 1))
        yield
        if self.turns:
            self.turns.arrive((consumer + 1) % self.tactic.consumers)

    def _rows(self, consumer: int, tile: QueryTile) -> Extent:
        count, first_row = self.queries.count, tile.first_row + consumer * WGMMA_ROWS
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

    def _few_values(self, tile: QueryTile) -> KeyValueLoader:
        return KeyValueLoader(
            self.code, self.op.values, self.op.head_in(self.op.values, tile.head), self.v.parts, FEW_KEYS
        )

    def _store(self, softmax: OnlineSoftmax, consumer: int, tile: QueryTile) -> None:
        """Runs the epilogue and stores its outputs."""
        head, first_row = tile.head, tile.first_row + consumer * WGMMA_ROWS
        code, op, result, outputs = self.code, self.op, self.o.operand, softmax.outputs()
        if op.zeroes_nan:
            softmax.zero_nan_rows(outputs, self._few_values(tile))
        code.store_wait()
        parts = zip(self.o.parts, self.o.descriptors, self.o[consumer], outputs, strict=True)
        for part, descriptor, staging, output in parts:
            index = (*head, self._rows(consumer, tile), part.positions(code, ROW))
            values = code.value(with_reads(op.body), bind(axes(result.shape), index), [output])
            code.store_async(descriptor, (*stored_head(result, head), first_row, part.start), staging, values)
