"""What the GEMV and the GEMM of a `Linear` share: its weights, its prologue and its epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from camshaft.backends.cuda import operations
from camshaft.backends.cuda.gemm_parts import stored_columns
from camshaft.backends.cuda.tile import COLUMN, ROW, Tile, TileShape, elementwise, where
from camshaft.backends.cuda.writer import CudaWriter, pointer_to
from camshaft.backends.linear_problem import LinearProblem
from camshaft.backends.packing import row_major
from camshaft.backends.tactic import Tactic
from camshaft.ir.extents import Extent
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.scalars import BOOL, FLOAT32, INT32
from camshaft.program.target import Target

STRIP_WIDTH = 4  # so that one load of 16 bytes gives a thread the same few K of four columns


class LinearTactic(Tactic):
    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        """Floats become [N, K], as for the other GEMM tactics. Low-bit weights come packed."""
        problem = LinearProblem(layer)
        if problem.packed:
            return weights
        return row_major(weights.T, (stored_columns(weights.shape[1]), problem.k), problem.stored.dtype)


@dataclass(frozen=True)
class Codes:
    """A tile of packed weights, as [word, strip, column in the strip]. Each word has its block's scale and zero.

    In this order Triton spreads threads along K, as it does for a row of the input, so no values change threads.
    """

    words: Tile
    scales: Tile
    zeros: Tile


class ColumnTile:
    """The `block_n` neighbouring positions of a `LinearSpace` that one thread block computes."""

    def __init__(self, code: CudaWriter, problem: LinearProblem, block_n: int, number: Extent) -> None:
        self.code, self.problem, self.block_n = code, problem, block_n
        space = problem.space
        *group, tile = code.coordinates(number, (*space.group_shape, -(-space.width // block_n)))
        self.group, self.first = tuple(group), tile * block_n

    @staticmethod
    def count(problem: LinearProblem, block_n: int) -> int:
        return problem.space.groups * -(-problem.space.width // block_n)

    def load_floats(self, first_k: Extent, block_k: int) -> list[Tile]:
        """A tile of [N, K] for each of the products."""
        code, problem = self.code, self.problem
        positions = code.arange(self.first, self.block_n, problem.space.width, COLUMN)
        k = code.arange(first_k, block_k, problem.k, ROW)
        return [
            code.load_tile(problem.stored, column * problem.k + k, [positions, k], (self.block_n, block_k))
            for column in problem.space.columns_at(self.group, positions)
        ]

    def load_codes(self, first_k: Extent, block_k: int) -> list[Codes]:
        """The same tiles of low-bit weights. Outside the matrix their scales are 0."""
        code, packed, width = self.code, self.problem.packed, self.problem.space.width
        assert packed
        shape = (block_k // packed.codes_per_word, self.block_n // STRIP_WIDTH, STRIP_WIDTH)
        offset, strip, member = (_range_along(shape, dimension) for dimension in range(3))
        word = code.let(elementwise(f"{code.index(first_k // packed.codes_per_word)} + {offset}", INT32, offset))
        block = code.let(elementwise(f"{word} // {packed.block // packed.codes_per_word}", INT32, word))
        checks = []
        if packed.words.shape[1] % shape[0] != 0:
            checks.append(f"({word} < {packed.words.shape[1]})")
        if width % self.block_n:
            checks.append(f"({code.index(self.first)} + {strip} * {STRIP_WIDTH} < {width})")
        mask = code.let(Tile(" & ".join(checks), BOOL, shape)) if checks else None

        def load(operand: Operand, column: Extent, along_k: Tile) -> Tile:
            pitch = operand.shape[1] * STRIP_WIDTH
            offsets = Tile(f"({strip} * {pitch} + {along_k} * {STRIP_WIDTH} + {member})", INT32, shape)
            return code.let((pointer_to(operand) + code.index(column // STRIP_WIDTH * pitch) + offsets).load(mask))

        middle = operations.number(float(packed.middle_code), FLOAT32)
        return [
            Codes(
                load(packed.words, column, word),
                load(packed.scales, column, block),
                load(packed.zeros, column, block) if packed.zeros else middle,
            )
            for column in self.problem.space.columns_at(self.group, self.first)
        ]

    def store(self, row: Extent, positions: Extent, products: Sequence[Tile]) -> None:
        """Runs the epilogue for the one or two outputs at each position."""
        code, problem = self.code, self.problem
        for at, accumulators in problem.outputs(row, self.group, positions, products):
            values = code.value(problem.epilogue, at, accumulators)
            code.store_result(problem.address(at), values, [row, positions], products[0].shape)


def _range_along(shape: TileShape, dimension: int) -> Tile:
    subscript = ", ".join(":" if each == dimension else "None" for each in range(len(shape)))
    lengths = tuple(length if each == dimension else 1 for each, length in enumerate(shape))
    return Tile(f"tl.arange(0, {shape[dimension]})[{subscript}]", INT32, lengths)


def input_tile(
    code: CudaWriter, problem: LinearProblem, row: Extent, k: Extent, shape: TileShape, statistics: Sequence[Tile]
) -> Tile:
    """The prologue's result in FP32, with zeros beyond K."""
    values = code.let(code.value(problem.x, problem.input_at(row, k), statistics).broadcast_to(shape))
    mask = code.mask_of([k])
    return code.let(where(mask, values, "0.0")) if mask else values
