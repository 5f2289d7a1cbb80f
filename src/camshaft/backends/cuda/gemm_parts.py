"""What the GEMM tactics share: the packing of weights, the sums of rows, and the epilogue."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from camshaft.backends.cuda.operations import reduce_rows
from camshaft.backends.cuda.tile import Tile, elementwise, where, zeros
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.gemm_problem import GemmProblem
from camshaft.backends.packing import row_major, zero_padded
from camshaft.backends.reads import Coordinates
from camshaft.ir.extents import Extent, Shape
from camshaft.ir.indexing import concrete, round_up
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import GATE_RUN, GemmNorm
from camshaft.ir.scalars import FLOAT32, Scalar

WIDEST_TILE = 256  # columns


@dataclass(frozen=True)
class OutputTile:
    """A tile of a layer's outputs that is still in registers."""

    values: Tile
    address: Extent  # in the result
    guard: Scalar  # the condition that a row is part of the result


class RowSums:
    """Sums the input's rows and their squares in a GEMM's main loop. It is made before that loop."""

    RUN = 8  # elements of a row that one thread holds. Threads add theirs up only after the loop.

    def __init__(self, code: CudaWriter, block_m: int, block_k: int) -> None:
        self._code, self._shape = code, (block_m, block_k // self.RUN)
        self._sums = [code.variable(zeros(self._shape, FLOAT32), "row_sum") for _ in range(2)]

    def add(self, tile: Tile, accumulator: Tile) -> None:
        """Adds a tile that has just been multiplied into the accumulator."""
        runs = self._code.variable(tile.to(FLOAT32).reshaped((*self._shape, self.RUN)))
        for total, term in zip(self._sums, (runs, f"{runs} * {runs}"), strict=True):
            self._code.write(f"{total} += tl.sum({term}, 2)")
        # Triton gives a tile with two readers one buffer too few for a dot that runs on into the next iteration.
        # This empty instruction has the dot end within its own.
        self._code.touch(accumulator)

    def columns(self) -> list[Tile]:
        return [self._code.variable(reduce_rows("add", each)) for each in self._sums]


def epilogue(
    code: CudaWriter,
    gemm: GemmProblem,
    accumulator: Tile,
    row: Shape,
    batch: Extent,
    column: Extent,
    row_sums: Sequence[Tile] = (),
) -> OutputTile:
    """Applies the layer's fused operations to the accumulator of a main loop."""
    at, address = gemm.output_element(row, batch, column)
    guard = gemm.output_guard(row, batch)
    with code.guarded(guard):
        if gemm.partner:
            runs = code.split_columns(accumulator, gemm.partner)
            outputs = {
                number: code.value(gemm.epilogue, place, [runs[number], runs[number ^ 1], *row_sums])
                for number, place in _runs_of(code, gemm, row, batch, column).items()
            }
            values = code.join_columns([outputs[number] for number in range(len(runs))])
        else:
            values = code.value(gemm.epilogue, at, [*_halves(code, gemm, code.variable(accumulator)), *row_sums])
    return OutputTile(values, address, guard)


def gemm_before_norm(layer: Layer) -> Layer:
    """The GEMM of a `GemmNorm` by itself, with the norm's result as its own."""
    assert isinstance(layer.op, GemmNorm)
    return dataclasses.replace(layer, op=layer.op.first)


def row_moments(code: CudaWriter, strips: Sequence[Tile], columns: Sequence[Extent]) -> list[Tile]:
    """The sums of the rows of some equal strips, and of their squares. Columns past the result's are left out."""
    masks = [code.mask_of([each]) for each in columns]
    strips = [code.let(where(mask, x, "0.0")) if mask else x for x, mask in zip(strips, masks, strict=True)]
    terms = " + ".join(map(str, strips)), " + ".join(f"{x} * {x}" for x in strips)
    return [code.variable(reduce_rows("add", elementwise(term, FLOAT32, *strips))) for term in terms]


def start_epilogue_loads(
    code: CudaWriter, gemm: GemmProblem, row: Shape, batch: Extent, column: Extent, constants: bool
) -> None:
    """Starts the loads of constants, or of the other operands, that `epilogue` will need for the same tile."""
    at, _ = gemm.output_element(row, batch, column)
    with code.guarded(gemm.output_guard(row, batch)):
        for place in _runs_of(code, gemm, row, batch, column).values() if gemm.partner else [at]:
            code.read_ahead(gemm.epilogue, place, constants)


def _runs_of(code: CudaWriter, gemm: GemmProblem, row: Shape, batch: Extent, column: Extent) -> dict[int, Coordinates]:
    """The coordinates of each half of a head in a tile, by its number.

    Taken one by one, the heads share their loads of sines and cosines. All first halves come first, so that fewer of
    those are live at once.
    """
    runs = sorted(enumerate(code.runs_of(column, gemm.partner)), key=lambda run: run[0] % 2)
    return {number: gemm.output_element(row, batch, columns)[0] for number, columns in runs}


def _halves(code: CudaWriter, gemm: GemmProblem, accumulator: Tile) -> list[Tile]:
    """A gated GEMM's two sums. Columns that are one run apart lie in the same thread, so parting them is free."""
    if gemm.halves == 1:
        return [accumulator]
    m, n = accumulator.shape
    pairs = accumulator.reshaped((m, n // (2 * GATE_RUN), 2, GATE_RUN)).permuted(0, 1, 3, 2)
    return [code.variable(half.reshaped((m, n // 2))) for half in code.split(pairs)]


def stored_columns(n: int) -> int:
    """A long N, such as a vocabulary, is padded for the widest tile, so that all tactics read one copy of it."""
    return round_up(n, WIDEST_TILE) if n >= 16 * WIDEST_TILE else n


def tiles_overhang(gemm: GemmProblem, block_n: int, block_k: int) -> bool:
    """Whether `pack_k_major` has to pad a matrix for tiles of this size."""
    n, k = concrete([gemm.n, gemm.k])
    return gemm.taps == 1 and bool(stored_columns(n) % block_n or k % block_k)


def pack_k_major(
    gemm: GemmProblem, weights: np.ndarray, block_n: int, block_k: int, split_k: int, has_flat_k: bool
) -> np.ndarray:
    """The weights as [batch, N, K of all taps], padded with zeros so that no load needs a mask.

    Unless `has_flat_k`, each tap is padded to whole K tiles.
    """
    matrices = gemm.weight_matrices(weights).transpose(0, 3, 1, 2)
    batch, n, taps, k = matrices.shape
    if not has_flat_k:
        matrices = zero_padded(matrices, (batch, n, taps, round_up(k, block_k)))
    elif gemm.k_stride != 1:  # the input is channels-first, so the taps vary fastest
        matrices = matrices.transpose(0, 1, 3, 2)
    flat = matrices.reshape(batch, n, -1)
    padded_shape = (
        batch,
        round_up(stored_columns(n) if batch == 1 else n, block_n),
        round_up(flat.shape[2], block_k * split_k),
    )
    return row_major(flat, padded_shape, gemm.weights.dtype)
