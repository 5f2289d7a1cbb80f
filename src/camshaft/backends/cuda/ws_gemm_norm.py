"""A warp-specialised GEMM that normalises its rows. Blocks whose tiles share rows exchange their partial sums."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from camshaft.backends.cuda import ws_gemm_offers
from camshaft.backends.cuda.gemm_parts import gemm_before_norm, row_moments
from camshaft.backends.cuda.gluon import GluonWriter, suits_gluon
from camshaft.backends.cuda.tile import Tile
from camshaft.backends.cuda.tma_tiling import TilePart
from camshaft.backends.cuda.writer import pointer_to
from camshaft.backends.cuda.ws_all_reduce import AllReduce, Mailboxes
from camshaft.backends.cuda.ws_epilogue import Epilogue
from camshaft.backends.cuda.ws_gemm import GemmGenerator, WarpSpecializedGemm
from camshaft.backends.gemm_problem import gemm_of
from camshaft.backends.reads import with_reads
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.extents import Extent, Shape
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import GemmNorm
from camshaft.ir.scalars import walk
from camshaft.program.target import Target

MOST_PEERS = 8
MOST_TIMED = 3


@dataclass(frozen=True)
class NormalizingGemm(WarpSpecializedGemm):
    """Its `blocks` are a multiple of the tiles in a row, so that neighbouring blocks always have the same rows."""

    def generate(self, layer: Layer, target: Target) -> Code:
        return _Generator(self, gemm_of(gemm_before_norm(layer)), GluonWriter(layer, target)).write()

    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        return super().pack(gemm_before_norm(layer), target, weights)

    def pads_weights(self, layer: Layer) -> bool:
        return super().pads_weights(gemm_before_norm(layer))


class _Generator(GemmGenerator):
    def _epilogue(self) -> Epilogue:
        return _NormEpilogue(self)


class _NormEpilogue(Epilogue):
    def __init__(self, kernel: GemmGenerator) -> None:
        code, tactic, op = kernel.code, kernel.tactic, kernel.code.layer.op
        assert isinstance(op, GemmNorm)
        super().__init__(code, kernel.gemm, kernel.tiling, tactic.box_m, tactic.strips, tactic.consumers)
        self._body, self._block_n, self._math = with_reads(op.body), tactic.block_n, kernel.math
        self._mailboxes = None
        if (peers := _peers(kernel.gemm.n, self._block_n)) > 1:
            rows = math.prod(tactic.box_m)
            self._mailboxes = Mailboxes(code, rows, peers, tactic.consumers, kernel.tiles, tactic.blocks)
            self.counters = self._mailboxes.counters

    def start(
        self, consumer: int, turn: Extent, origin: Shape, batch: Extent, column: Extent, reads_ahead: bool
    ) -> list[TilePart]:
        if self._mailboxes:
            self._mailboxes.prefetch(consumer, turn, column // self._block_n)
        for operand in dict.fromkeys(node.value for node in walk(self._body) if node.op == "read"):
            if operand.is_constant:  # the gain and the bias, for which there are no registers yet
                self._code.prefetch_start(pointer_to(operand), operand.span)
        return super().start(consumer, turn, origin, batch, column, reads_ahead)

    def _outputs(
        self, consumer: int, turn: Extent, column: Extent, parts: list[TilePart], sums: list[Tile], row_sums: list[Tile]
    ) -> Iterator[Tile]:
        code, strips = self._code, list(super()._outputs(consumer, turn, column, parts, sums, row_sums))
        places = [self._gemm.output_element(part.row, part.batch, part.column)[0] for part in parts]
        moments = row_moments(code, strips, [part.column for part in parts])
        all_reduce = None
        if self._mailboxes:
            all_reduce = AllReduce(code, self._math, self._mailboxes, consumer, turn, column // self._block_n, moments)
            for at in places:
                code.read_ahead(self._body, at, constants=True)
        with all_reduce.totals() if all_reduce else contextlib.nullcontext(moments) as totals:
            for x, at in zip(strips, places, strict=True):
                yield code.value(self._body, at, [x, *map(code.with_auto_layout, totals)])


def _peers(n: Extent, block_n: int) -> int:
    assert isinstance(n, int)
    return -(-n // block_n)


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    """The best tactics for the GEMM alone whose rows are in few tiles."""
    first = gemm_before_norm(layer)
    n = gemm_of(first).n
    configs = [x for x in ws_gemm_offers.CONFIGS if not x.swap_ab and _peers(n, x.block_n) <= MOST_PEERS]
    tactics = []
    for each in ws_gemm_offers.best_of(configs, first, context) if suits_gluon(layer) else ():
        peers = _peers(n, each.block_n)
        if blocks := each.blocks // peers * peers:
            tactics.append(dataclasses.replace(NormalizingGemm(**vars(each)), blocks=blocks))
    return [*tactics[:MOST_TIMED]]
