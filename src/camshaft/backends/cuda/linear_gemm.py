"""The GEMM of a `Linear`. Low-bit weights are dequantised tile by tile, on their way to the tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass

from camshaft.backends.cuda.linear_parts import Codes, ColumnTile, LinearTactic, input_tile
from camshaft.backends.cuda.row_reductions import row_statistics
from camshaft.backends.cuda.tensor_cores import Math, TensorCoreTactic, dot
from camshaft.backends.cuda.tile import COLUMN, ROW, Tile, zeros
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.linear_problem import LinearProblem
from camshaft.backends.reads import NO_OFFSET, Coordinates
from camshaft.backends.tactic import Code
from camshaft.ir.extents import Extent, ceil_divide, substitute
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.scalars import FLOAT32, TRUE
from camshaft.program.target import Target

INTEGER_EXPONENT = 0x4B000000  # the bits of 2^23, whose mantissa is then a small integer


@dataclass(frozen=True)
class LinearGemm(TensorCoreTactic, LinearTactic):
    """A thread block computes `block_m` rows by `block_n` positions, `block_k` of the sum at a time."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    math: Math = Math.FP16
    swap_ab: bool = False  # whether the transpose is computed, so that the weights go from registers to tensor cores

    def generate(self, layer: Layer, target: Target) -> Code:
        code, problem = CudaWriter(layer, target), LinearProblem(layer)
        n_tiles, m_tiles = ColumnTile.count(problem, self.block_n), ceil_divide(problem.space.m, self.block_m)
        number, m_tile = code.coordinates(code.tile_number(n_tiles * m_tiles), (n_tiles, m_tiles))
        tile = ColumnTile(code, problem, self.block_n, number)
        rows = code.arange(m_tile * self.block_m, self.block_m, problem.space.m, COLUMN)
        code.pdl_wait()
        products = self._main_loop(code, problem, tile, rows)
        tile.store(rows, code.arange(tile.first, self.block_n, problem.space.width, ROW), products)
        return code.finish(n_tiles * m_tiles, self.num_warps, self.num_stages)

    def _main_loop(self, code: CudaWriter, problem: LinearProblem, tile: ColumnTile, rows: Extent) -> list[Tile]:
        """Returns an accumulator of [M, N] for each product."""
        k_tiles, input_shape = -(-problem.k // self.block_k), (self.block_m, self.block_k)

        def each_tile() -> Iterator[tuple[Coordinates, Extent]]:
            with code.loop(k_tiles) as k_tile:
                k = code.arange(k_tile * self.block_k, self.block_k, problem.k, ROW)
                yield problem.input_at(rows, k), k

        statistics = row_statistics(code, problem.statistics, input_shape, each_tile)
        shape = (self.block_n, self.block_m) if self.swap_ab else (self.block_m, self.block_n)
        accumulators = [code.variable(zeros(shape, FLOAT32), "acc") for _ in range(problem.products)]
        with code.loop(k_tiles) as k_tile:
            first_k = k_tile * self.block_k
            k = code.arange(first_k, self.block_k, problem.k, ROW)
            if (stored := plain_input(problem)) is not None:  # with no arithmetic in between, it can be pipelined
                address = substitute(problem.x.args[0].value, problem.input_at(rows, k))
                x = code.load_tile(stored, address, [rows, k], input_shape)
            else:
                x = input_tile(code, problem, rows, k, input_shape, statistics)
                if self.num_stages == 1:  # or Triton takes each of the prologue's loads through shared memory
                    code.touch(x := code.variable(x), is_pure=False)
            if problem.packed:
                weights = [self._dequantized(code, each, problem) for each in tile.load_codes(first_k, self.block_k)]
            else:
                weights = tile.load_floats(first_k, self.block_k)
            for accumulator, each in zip(accumulators, weights, strict=True):
                left, right = (each, x) if self.swap_ab else (x, each)
                code.assign(accumulator, dot(code, left, right.transposed(), accumulator, self.math))
        return [code.variable(each.transposed() if self.swap_ab else each) for each in accumulators]

    def _dequantized(self, code: CudaWriter, codes: Codes, problem: LinearProblem) -> Tile:
        """The weights' values as [N, K]."""
        bits = problem.weight_bits
        shape = (*codes.words.shape, 32 // bits)

        def spread(tile: Tile) -> str:
            return f"{tile}[:, :, :, None]" if tile.shape else tile.name

        shifts = f"(tl.arange(0, {shape[-1]}) * {bits})[None, None, None, :]"
        biased = (
            f"({spread(codes.words)} >> {shifts} & {2**bits - 1} | {INTEGER_EXPONENT}).to(tl.float32, bitcast=True)"
        )
        zero = spread(codes.zeros.to(FLOAT32))
        centred = f"{biased} - {2.0**23} - {zero}" if codes.zeros.shape else f"{biased} - ({2.0**23} + {zero})"
        values = Tile(f"(({centred}) * {spread(codes.scales.to(FLOAT32))})", FLOAT32, shape).to(self.math.operand_type)
        return code.let(values.permuted(1, 2, 0, 3).reshaped((self.block_n, self.block_k)))


def plain_input(problem: LinearProblem) -> Operand | None:
    """The operand that is multiplied as it lies in memory, if there is no prologue."""
    x = problem.x
    return x.value if x.op == "read" and x.args[1:3] == (NO_OFFSET, TRUE) else None
