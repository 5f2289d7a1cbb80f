"""The GEMV of a `Linear` with one row or a few, which runs at the speed of the memory.

A thread block loads its columns of the weights into registers before the PDL wait, and releases the next kernel on
entry. So the weights of several layers are on their way while an earlier one still runs.
"""

import functools
import math
from dataclasses import dataclass

from camshaft.backends.cuda import operations
from camshaft.backends.cuda.linear_parts import STRIP_WIDTH, Codes, ColumnTile, LinearTactic, input_tile
from camshaft.backends.cuda.row_reductions import row_statistics
from camshaft.backends.cuda.tile import COLUMN, ROW, Tile, elementwise, next_power_of_two
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.linear_problem import LinearProblem
from camshaft.backends.tactic import Code, Tactic, TacticContext, ranked
from camshaft.ir.layer import Layer
from camshaft.ir.linear import Linear
from camshaft.ir.scalars import FLOAT32
from camshaft.passes.linear import FEW_ROWS
from camshaft.program.target import Target

# The low 24 bits of a word, read as FP32, are that integer times 2^-149. GPUs multiply such subnormals at full speed,
# so a code takes one AND and one FMA. The input is scaled up to keep the products in the normal range.
LINEAR_BITS, SUBNORMAL_EXPONENT, INPUT_EXPONENT = 24, -149, 75


@dataclass(frozen=True)
class Gemv(LinearTactic):
    """A thread block computes `block_n` positions of one row, with all of K at once."""

    block_n: int
    num_warps: int

    def generate(self, layer: Layer, target: Target) -> Code:
        code, problem = CudaWriter(layer, target), LinearProblem(layer)
        tiles, block_k = ColumnTile.count(problem, self.block_n), _block_k(problem)
        number, row = code.coordinates(code.program_id(tiles * problem.space.m), (tiles, problem.space.m))
        tile = ColumnTile(code, problem, self.block_n, number)
        k = code.arange(0, block_k, problem.k, ROW)
        positions = code.arange(tile.first, self.block_n, problem.space.width, COLUMN)
        input_at = problem.input_at(row, k)
        expressions = [
            (problem.x, input_at),
            *((problem.epilogue, at) for at, _ in problem.outputs(row, tile.group, positions, ())),
        ]

        code.pdl_trigger()
        weights = tile.load_codes(0, block_k) if problem.packed else tile.load_floats(0, block_k)
        for root, at in expressions:
            code.read_ahead(root, at, constants=True)
        code.pdl_wait(triggers=False)
        for root, at in expressions:
            code.read_ahead(root, at, constants=False)
        statistics = row_statistics(code, problem.statistics, (1, block_k), lambda: iter([(input_at, k)]))
        x = input_tile(code, problem, row, k, (1, block_k), statistics)
        products = [
            _low_bit_product(code, each, x, problem.weight_bits) if isinstance(each, Codes) else _product(code, each, x)
            for each in weights
        ]
        tile.store(row, positions, products)
        return code.finish(tiles * problem.space.m, self.num_warps)


def _block_k(problem: LinearProblem) -> int:
    return max(next_power_of_two(problem.k), 32)


def _product(code: CudaWriter, weights: Tile, x: Tile) -> Tile:
    return code.let(operations.reduce_rows("add", elementwise(f"{weights.to(FLOAT32)} * {x}", FLOAT32, weights, x)))


def _low_bit_product(code: CudaWriter, codes: Codes, x: Tile, bits: int) -> Tile:
    """The products of a row with some columns of low-bit weights, as a column."""
    words, strips, _ = shape = codes.words.shape
    parts = _deinterleaved(code, x, words)
    unit = 2.0 ** (INPUT_EXPONENT + SUBNORMAL_EXPONENT)
    x_sum = code.let(elementwise(f"({' + '.join(map(str, parts))}) * {-unit!r}", FLOAT32, *parts))
    total = code.let(elementwise(f"{codes.zeros.to(FLOAT32)} * {x_sum}", FLOAT32, codes.zeros, x_sum))
    for number, part in enumerate(parts):
        shift = 0 if (number + 1) * bits <= LINEAR_BITS else 32 - LINEAR_BITS
        place = number * bits - shift
        subnormal = f"(({codes.words} >> {shift}) & {(2**bits - 1) << place}).to(tl.float32, bitcast=True)"
        factor = code.let(elementwise(f"{part} * {2.0 ** (INPUT_EXPONENT - place)!r}", FLOAT32, part))
        total = code.let(Tile(f"{subnormal} * {factor} + {total}", FLOAT32, shape))
    sums = Tile(f"(tl.sum({total} * {codes.scales.to(FLOAT32)}, 0) * {1 / unit!r})", FLOAT32, (strips, STRIP_WIDTH))
    return code.let(sums.reshaped((strips * STRIP_WIDTH, 1)))


def _deinterleaved(code: CudaWriter, x: Tile, words: int) -> list[Tile]:
    """For each code of a word, the elements of the row that it multiplies, as [word, 1, 1]."""
    halvings = int(math.log2(x.shape[1] // words))

    def halves(parts: list[Tile], _: int) -> list[Tile]:
        pairs = [[code.let(Tile(f"tl.split({part})[{n}]", FLOAT32, part.shape[:-1])) for part in parts] for n in (0, 1)]
        return pairs[0] + pairs[1]

    parts = functools.reduce(halves, range(halvings), [code.let(x.reshaped((words, *[2] * halvings)))])
    return [code.let(Tile(f"{part}[:, None, None]", FLOAT32, (words, 1, 1))) for part in parts]


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    if not isinstance(layer.op, Linear):
        return []
    problem = LinearProblem(layer)
    if context.hint(problem.space.m) > FEW_ROWS:
        return []
    widths = [
        n for n in ((4, 8, 16, 32) if problem.packed else (1, 2, 4, 8, 16, 32)) if n < 2 * max(problem.space.width, 4)
    ]
    tactics = [Gemv(block_n, num_warps) for block_n in widths for num_warps in (1, 2, 4, 8, 16)]
    return [*ranked({each: _cost(each, problem, context) for each in tactics}, lambda tactic: tactic.block_n)]


def _cost(tactic: Gemv, problem: LinearProblem, context: TacticContext) -> float:
    """How far the tactic is from what suits most layers: some blocks for each SM, and 32 registers of weights."""
    block_k, threads = _block_k(problem), 32 * tactic.num_warps
    words = problem.products * tactic.block_n * block_k * problem.weight_bits / 32 / threads
    inputs = block_k / threads
    registers = words * (1.5 if problem.packed else 1) + inputs
    if registers > min(176, 40960 / threads) or (inputs < 4 and tactic.num_warps > 1):
        return math.inf
    blocks_per_sm = ColumnTile.count(problem, tactic.block_n) / context.target.units
    idle = max(-math.log2(blocks_per_sm / 1.5), 0)
    prologue = 16 / (problem.products * tactic.block_n * problem.weight_bits)  # beside the work on the weights
    return 2 + idle + prologue + 0.3 * abs(math.log2(words / 32)) + 0.3 * abs(math.log2(tactic.num_warps / 3))
