"""A narrow MLP as one kernel: a block of rows stays in registers, and loops over blocks of hidden units."""

import dataclasses
from dataclasses import dataclass

from camshaft.backends.cuda.attention_operands import KeyValueLoader, head_parts, load_in_parts
from camshaft.backends.cuda.tensor_cores import Math, dot
from camshaft.backends.cuda.tile import COLUMN, ROW, Tile, where, zeros
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.reads import with_reads
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.extents import Extent, ceil_divide, product
from camshaft.ir.indexing import axes, bind, unflatten
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.primitives import Mlp
from camshaft.ir.scalars import FLOAT32
from camshaft.program.target import Feature, Target

# block_m, block_n, num_warps, num_stages
CONFIGS = [(64, 64, 4, 2), (128, 64, 8, 3), (64, 128, 4, 2), (64, 32, 4, 3), (128, 128, 8, 2)]


@dataclass(frozen=True)
class FusedMlp(Tactic):
    """A thread block has `block_m` rows, and takes `block_n` hidden units in each iteration."""

    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    tma: bool = False  # whether the weights come through TMA

    def generate(self, layer: Layer, target: Target) -> Code:
        assert isinstance(layer.op, Mlp)
        return _Generator(self, layer.op, CudaWriter(layer, target)).write()


class _Generator:
    def __init__(self, tactic: FusedMlp, op: Mlp[Operand], code: CudaWriter) -> None:
        self.tactic, self.op, self.code, self.result = tactic, op, code, code.layer.result
        self.math, m = Math.of(op.weights.dtype, code.target), product(self.result.shape[:-1])
        _, self.hidden, width = op.weights.shape
        self.grid, self.parts = ceil_divide(m, tactic.block_m), head_parts(width, split=True)
        self.rows = code.arange(code.tile_number(self.grid) * tactic.block_m, tactic.block_m, m, COLUMN)
        self.row = unflatten(self.rows, self.result.shape[:-1])
        # The two matrices are loaded as attention loads its keys and its values.
        transposed = dataclasses.replace(
            op.weights, shape=(2, width, self.hidden), strides=(self.hidden * width, 1, width)
        )
        self.up = KeyValueLoader(code, transposed, [0], self.parts, tactic.block_n, True, tactic.tma)
        self.down = KeyValueLoader(code, op.weights, [1], self.parts, tactic.block_n, False, tactic.tma)

    def write(self) -> Code:
        tactic, code = self.tactic, self.code
        code.pdl_wait()
        inputs = load_in_parts(code, self.op.x, self.row, self.rows, tactic.block_m, self.parts)
        row_sums = self._row_sums(inputs) if self.op.row_sums else []
        accumulators = [code.variable(zeros((tactic.block_m, part.width), FLOAT32), "acc") for part in self.parts]
        with code.loop(ceil_divide(self.hidden, tactic.block_n)) as block:
            up, down = self.up.load(block, None), self.down.load(block, None)
            hidden = self._activations(inputs, up, row_sums, block)
            for accumulator, weights in zip(accumulators, down, strict=True):
                code.assign(accumulator, dot(code, hidden, weights, accumulator, self.math))
        for part, accumulator in zip(self.parts, accumulators, strict=True):
            index = (*self.row, columns := part.positions(code, ROW))
            values = code.value(with_reads(self.op.body), bind(axes(self.result.shape), index), [accumulator])
            code.store_result(self.result.address(index), values, [self.rows, columns], accumulator.shape)
        return code.finish(self.grid, tactic.num_warps, tactic.num_stages)

    def _row_sums(self, inputs: list[Tile]) -> list[Tile]:
        wide = [self.code.variable(tile.to(FLOAT32)) for tile in inputs]
        sums = (
            " + ".join(f"tl.sum({term.format(x)}, 1, keep_dims=True)" for x in wide) for term in ("{0}", "{0} * {0}")
        )
        return [self.code.variable(Tile(each, FLOAT32, (self.tactic.block_m, 1)), "row_sum") for each in sums]

    def _activations(self, inputs: list[Tile], up: list[Tile], row_sums: list[Tile], block: Extent) -> Tile:
        """A block of hidden units, with zeros past the last."""
        code, block_n, products = self.code, self.tactic.block_n, None
        for part, weights in zip(inputs, up, strict=True):
            products = code.let(dot(code, part, weights, products, self.math))
        assert products
        units = code.arange(block * block_n, block_n, self.hidden, ROW)
        at = bind(axes((*self.result.shape[:-1], self.hidden)), (*self.row, units))
        hidden = code.value(with_reads(self.op.hidden), at, [products, *row_sums]).broadcast_to(products.shape)
        mask = code.mask_of([units])
        return code.let(where(mask, hidden, "0.0") if mask else hidden)


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    if not isinstance(layer.op, Mlp):
        return []
    tactics = [FusedMlp(*config, tma=context.target.has(Feature.TMA)) for config in CONFIGS]
    return [*tactics, FusedMlp(16, 16, 4, 1)]
