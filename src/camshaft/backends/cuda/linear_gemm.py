"""The GEMM of a `Linear`. Low-bit weights are dequantised tile by tile, on their way to the tensor cores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from camshaft.backends.cuda.linear_parts import STRIP_WIDTH, Codes, ColumnTile, LinearTactic, input_tile
from camshaft.backends.cuda.row_reductions import row_statistics
from camshaft.backends.cuda.tensor_cores import Math, TensorCoreTactic, dot
from camshaft.backends.cuda.tile import COLUMN, ROW, Tile, next_power_of_two, zeros
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.linear_problem import LinearProblem
from camshaft.backends.reads import NO_OFFSET, Coordinates
from camshaft.backends.tactic import Code, Tactic, TacticContext, ranked
from camshaft.ir.extents import Extent, ceil_divide, substitute
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.linear import Linear
from camshaft.ir.scalars import FLOAT32, HALF_TYPES, TRUE, DType
from camshaft.passes.precision import STORAGE_TYPES
from camshaft.program.target import Feature, Target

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
        number, m_tile = code.coordinates(code.program_id(n_tiles * m_tiles), (n_tiles, m_tiles))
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
            if (stored := _plain_input(problem)) is not None:  # with no arithmetic in between, it can be pipelined
                address = substitute(problem.x.args[0].value, problem.input_at(rows, k))
                x = code.load_tile(stored, address, [rows, k], input_shape)
            else:
                x = input_tile(code, problem, rows, k, input_shape, statistics)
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
        by_column = Tile(f"{values}.permute(1, 2, 0, 3)", values.dtype, (shape[1], STRIP_WIDTH, shape[0], shape[3]))
        return code.let(by_column.reshaped((self.block_n, self.block_k)))


def _plain_input(problem: LinearProblem) -> Operand | None:
    """The operand that is multiplied as it lies in memory, if there is no prologue."""
    x = problem.x
    return x.value if x.op == "read" and x.args[1:3] == (NO_OFFSET, TRUE) else None


# block_m, block_n, block_k, num_warps, num_stages, swap_ab
CONFIGS = [
    (16, 16, 256, 4, 3, False), (16, 32, 256, 4, 3, False), (16, 32, 128, 2, 4, True), (16, 64, 128, 4, 4, True),
    (32, 32, 128, 4, 3, False), (32, 64, 128, 4, 3, True), (64, 32, 128, 4, 3, False), (64, 64, 64, 4, 4, True),
    (64, 64, 128, 4, 3, False), (128, 32, 64, 4, 3, False), (128, 64, 64, 4, 4, True), (128, 128, 64, 8, 3, True),
    (256, 64, 64, 8, 3, False), (256, 128, 64, 8, 3, True),
]  # fmt: skip


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    if not isinstance(layer.op, Linear):
        return []
    problem, target = LinearProblem(layer), context.target
    arithmetic = Math.of(_operand_type(problem, context.precision), target, context.precision)
    longest_k = max(next_power_of_two(problem.k), 32) if arithmetic.has_tensor_cores(target) else 16
    costs = {}
    for block_m, block_n, fp16_block_k, num_warps, stages, swap_ab in CONFIGS:
        block_k = min(fp16_block_k * 2 // arithmetic.itemsize, longest_k)
        num_stages = stages if target.has(Feature.ASYNC_COPY) else 1
        tactic = LinearGemm(block_m, block_n, block_k, num_warps, num_stages, arithmetic, swap_ab)
        costs[tactic] = _estimated_cycles(tactic, problem, context)
    smallest = LinearGemm(16, 16, min(longest_k, 32), 2, 1, arithmetic)  # fits any GPU
    return [*ranked(costs, lambda tactic: (tactic.block_m, tactic.block_n)), smallest]


def _operand_type(problem: LinearProblem, precision: str) -> DType:
    """The type that both sides are multiplied in. An input that was kept in FP32 may need its range."""
    if not problem.packed:
        return problem.stored.dtype
    stored = _plain_input(problem)
    if stored is None:
        return STORAGE_TYPES.get(precision, FLOAT32)
    return stored.dtype if stored.dtype in HALF_TYPES else FLOAT32


def _estimated_cycles(tactic: LinearGemm, problem: LinearProblem, context: TacticContext) -> float:
    """A rough cost model of an SM. It only has to get the winner into the first few."""
    target, itemsize = context.target, tactic.math.itemsize
    columns = problem.products * tactic.block_n
    stage_bytes = (tactic.block_m * itemsize + columns * problem.weight_bits / 8) * tactic.block_k
    shared_bytes = stage_bytes * tactic.num_stages + columns * tactic.block_k * itemsize
    accumulators = tactic.block_m * columns / (32 * tactic.num_warps)
    has_tensor_cores = tactic.math.has_tensor_cores(target)
    most_shared_bytes = target.shared_bytes * (0.5 if itemsize > 2 else 1)
    if shared_bytes > most_shared_bytes or accumulators > (128 if has_tensor_cores else 32):
        return math.inf
    blocks = ColumnTile.count(problem, tactic.block_n) * -(-context.hint(problem.space.m) // tactic.block_m)
    multiplying = tactic.block_m * columns / (1800 if has_tensor_cores else 100) * itemsize / 2
    unpacking = columns / 16 if problem.packed else 0
    per_iteration = max((multiplying + unpacking) * tactic.block_k, stage_bytes / 40) + 100
    return -(-blocks // target.units) * (-(-problem.k // tactic.block_k) * per_iteration + 1500)
