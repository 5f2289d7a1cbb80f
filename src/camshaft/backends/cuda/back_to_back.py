"""Back-to-back GEMMs: a tile that holds all of the first one's columns goes from registers into the second."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from camshaft.backends.cuda.gemm import Gemm, PointerGemmGenerator
from camshaft.backends.cuda.gemm_offers import ranked_gemms, smallest_gemm
from camshaft.backends.cuda.gemm_parts import epilogue
from camshaft.backends.cuda.tensor_cores import Math, dot
from camshaft.backends.cuda.tile import COLUMN, ROW, Tile, next_power_of_two, where
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.gemm_problem import gemm_of
from camshaft.backends.reads import Coordinates, with_reads
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.extents import Extent, ceil_divide
from camshaft.ir.indexing import axes, bind, concrete, dense_strides, unflatten
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.primitives import BackToBack
from camshaft.program.target import Target

NARROWEST = 16  # of a dot
MOST_TIMED = 3
REGISTERS = 32  # of a thread, for each of the second GEMM's weights and its accumulator
# Of the first GEMM: block_m, block_k, num_stages
CONFIGS = [(16, 256, 3), (16, 64, 4), (32, 128, 4), (32, 64, 4), (64, 128, 3), (64, 64, 4)]


@dataclass(frozen=True)
class BackToBackGemm(Gemm):
    """Each tile of the first GEMM is computed by `copies` thread blocks, which share out the second one's columns."""

    _: KW_ONLY
    second_block_n: int
    copies: int = 1

    def generate(self, layer: Layer, target: Target) -> Code:
        return _Generator(self, CudaWriter(layer, target)).write()

    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        return super().pack(_first_layer(layer), target, weights)

    def pads_weights(self, layer: Layer) -> bool:
        return super().pads_weights(_first_layer(layer))


def _first_layer(layer: Layer) -> Layer:
    """The first GEMM by itself. Its result is never stored."""
    op = layer.op
    assert isinstance(op, BackToBack)
    shape = op.hidden_shape(layer.result.shape)
    return Layer(op.first, Operand(0, op.second.dtype, shape, dense_strides(shape)))


class _Generator(PointerGemmGenerator):
    def __init__(self, tactic: BackToBackGemm, code: CudaWriter) -> None:
        op = code.layer.op
        assert isinstance(op, BackToBack)
        super().__init__(tactic, gemm_of(_first_layer(code.layer)), code, tactic.copies)
        self.second, self.body, self.row = op.second, with_reads(op.body), unflatten(self.rows, self.gemm.m_shape)
        self.second_width, columns_at_once = tactic.second_block_n, tactic.second_block_n * tactic.copies
        self.second_tiles = ceil_divide(op.second.shape[0], columns_at_once)  # of each block
        self.is_ragged = op.second.shape[0] % columns_at_once != 0
        self.only_tile = self._load_second(0) if self.second_tiles == 1 else None
        if self.only_tile:  # its constants are all loaded ahead of the PDL wait
            code.read_ahead(self.body, self._output_at(self.only_tile[0])[0], constants=True)

    def _load_second(self, tile: Extent) -> tuple[Extent, Tile]:
        """The columns of one of the block's tiles of the second GEMM, and their weights."""
        code, second, shape = self.code, self.second, (self.tactic.block_n, self.second_width)
        first = (self.copy * self.second_tiles + tile) * self.second_width
        columns = code.arange(first, self.second_width, second.shape[0], ROW, self.is_ragged)
        k = code.arange(0, self.tactic.block_n, second.shape[1], COLUMN)
        return columns, code.load_tile(second, second.address((columns, k)), [k, columns], shape)

    def _output_at(self, columns: Extent) -> tuple[Coordinates, Extent]:
        """The coordinates of the block's outputs in these columns, and their addresses."""
        result, index = self.code.layer.result, self.gemm.output_index(self.row, 0, columns)
        return bind(axes(result.shape), index), result.address(index)

    def _store(self, accumulator: Tile) -> None:
        code, arithmetic, mask = self.code, self.tactic.math, self.code.mask_of([self.columns])
        hidden = epilogue(code, self.gemm, accumulator, self.row, 0, self.columns).values
        hidden = code.let((where(mask, hidden, "0.0") if mask else hidden).broadcast_to(accumulator.shape))
        with code.loop(self.second_tiles) as tile:
            columns, weights = self.only_tile or self._load_second(tile)
            sums, (at, address) = code.let(dot(code, hidden, weights, None, arithmetic)), self._output_at(columns)
            code.store_result(address, code.value(self.body, at, [sums]), [self.rows, columns], sums.shape)


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    """The best tactics for the first GEMM that are just wide enough, and then the plainest."""
    if not isinstance(layer.op, BackToBack):
        return []
    first, (n, hidden) = gemm_of(_first_layer(layer)), concrete(layer.op.second.shape)
    width, arithmetic = max(next_power_of_two(hidden), NARROWEST), Math.of(first.x.dtype, context.target)

    def completed(gemm: Gemm) -> Tactic:
        registers = REGISTERS * 32 * gemm.num_warps
        block_n = max(min(next_power_of_two(n), 2 * registers // width, registers // gemm.block_m), NARROWEST)
        blocks, tiles = math.ceil(context.hint(first.m) / gemm.block_m) * gemm.split_k, math.ceil(n / block_n)
        tiles_per_block = math.ceil(tiles / max(context.target.units // blocks, 1))  # copies take only idle SMs
        return BackToBackGemm(**vars(gemm), second_block_n=block_n, copies=math.ceil(tiles / tiles_per_block))

    configs = [(block_m, width, block_k, 4, num_stages) for block_m, block_k, num_stages in CONFIGS]
    plainest = BackToBackGemm(**vars(smallest_gemm(width, arithmetic, context.target)), second_block_n=NARROWEST)
    return [*map(completed, ranked_gemms(first, configs, arithmetic, context)[:MOST_TIMED]), plainest]
