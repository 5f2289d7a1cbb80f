"""The warp-specialised attention under a `KeyRange`, such as a causal mask's. It leaves out masked blocks of keys."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from camshaft.backends.cuda.attention_operands import KeyValueLoader
from camshaft.backends.cuda.gluon import GluonWriter, SharedTile
from camshaft.backends.cuda.key_blocks import KeyBlocks, KeySpan
from camshaft.backends.cuda.online_softmax import OnlineSoftmax
from camshaft.backends.cuda.tile import Tile, full
from camshaft.backends.cuda.ws_attention import FEW_KEYS, OverlappedGenerator, QueryTile, WarpSpecializedAttention
from camshaft.backends.tactic import Code
from camshaft.ir.extents import LARGEST_SIZE, Extent, Shape, ceil_divide, maximum, minimum, product
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import Attention
from camshaft.ir.scalars import INT32
from camshaft.program.target import Target


@dataclass(frozen=True)
class SkippingAttention(WarpSpecializedAttention):
    """It has two consumers, since the queries of a tile must be a power of two."""

    def generate(self, layer: Layer, target: Target) -> Code:
        assert isinstance(layer.op, Attention)
        return _Generator(self, layer.op, GluonWriter(layer, target)).write()


class _Generator(OverlappedGenerator):
    _unmasked: KeySpan  # of the present tile

    @property
    def _shares(self) -> Shape:
        """A block takes two tiles at a time, one from each end. Under a causal mask, all pairs have equal work."""
        return (*self.counts[:-1], ceil_divide(self.counts[-1], 2))

    @contextlib.contextmanager
    def _each_tile(self) -> Iterator[QueryTile]:
        code, blocks, last = self.code, self.tactic.blocks, self.counts[-1] - 1
        first, count = code.own_tiles(product(self._shares), blocks)
        iterations = code.variable(full((), 0, INT32), "iterations")
        code.pdl_wait()
        with code.loop(2 * count) as number:
            *head, pair = self._share(first + number // 2 * blocks)
            query_block = code.position(code.index(last - pair + number % 2 * (2 * pair - last)), last + 1)
            keys = self._visible_keys(head, first_row := query_block * self.block_m)
            yield QueryTile(number, tuple(head), first_row, keys, code.position(iterations, LARGEST_SIZE))
            code.write(f"{iterations} += {code.index(keys.count)}")

    def _visible_keys(self, head: Sequence[Extent], first_row: Extent) -> KeySpan:
        """Each partition works these out for all of the tile's queries, and so they agree."""
        code, key_range, count = self.code, self.op.key_range, self.queries.count
        assert key_range
        rows = code.block_variable(code.spread_column(first_row, self.block_m), count, count % self.block_m != 0)
        at = self.queries.score_at((*head, rows), 0)
        blocks = KeyBlocks(code, key_range, at, rows, self.key_length, self.tactic.block_n)
        visible, self._unmasked = blocks.visible(), blocks.unmasked()
        return KeySpan(minimum(visible.first, self.key_blocks - 1), maximum(visible.count, 1))

    def _softmax_step(
        self, softmax: OnlineSoftmax, products: Tile, consumer: int, tile: QueryTile, step: Extent
    ) -> tuple[Tile, Tile]:
        code, key_range, key_block = self.code, self.op.key_range, tile.key_block(step)
        assert key_range
        past_first, scores = code.index(key_block - self._unmasked.first), code.variable(products, "scores")
        is_unmasked = f"if ({past_first} >= 0) & ({past_first} < {code.index(self._unmasked.count)})"
        for header, score, masked in (is_unmasked, key_range.unmasked, False), ("else", self.op.scores, None):
            with code.block(header):
                at, key = self._score_positions(consumer, tile, key_block, products, masked)
                code.assign(scores, softmax.scores(products, score, at, key))
        return softmax.update(scores)

    def _attend_to_the_rest(
        self, softmax: OnlineSoftmax, queries: Sequence[SharedTile], consumer: int, tile: QueryTile
    ) -> None:
        """If some query has found no key, the consumer visits the others by itself, without the producer."""
        code, op, per_block = self.code, self.op, self.tactic.block_n // FEW_KEYS
        keys = KeyValueLoader(code, op.keys, op.head_in(op.keys, tile.head), self.k.parts, FEW_KEYS, transposed=True)
        values = self._few_values(tile)
        is_lost = softmax.any_row_is_lost(self._rows(consumer, tile))
        with code.block(f"if {is_lost}"), code.loop(ceil_divide(self.key_length, FEW_KEYS)) as key_block:
            past_first = code.index(key_block - tile.keys.first * per_block)
            with code.block(f"if ({past_first} < 0) | ({past_first} >= {code.index(tile.keys.count * per_block)})"):
                products = code.accumulator(queries[0].as_matrix().shape[0], FEW_KEYS, self.tactic.math, "products")
                for q, k in zip(queries, keys.load(key_block, None), strict=True):
                    code.assign(products, code.mma(q.as_matrix(), k, products))
                scores = softmax.scores(
                    products, op.scores, *self._score_positions(consumer, tile, key_block, products)
                )
                probs, rescale = softmax.update(code.variable(code.laid_out_like(scores, softmax.row_max)))
                for each, v in zip(softmax.accumulators, values.load(key_block, None), strict=True):
                    code.assign(each, code.mma(probs.to(v.dtype), v, code.variable(softmax.scaled(each, rescale))))
