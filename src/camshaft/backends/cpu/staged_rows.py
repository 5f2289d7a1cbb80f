"""The ways in which a task brings a GEMM's input into evenly spaced rows, of the type that its microkernel takes."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from camshaft.backends.cpu.dsl import LlvmValue
from camshaft.backends.cpu.memory import CACHE_LINE_BYTES, Pointer, active_lanes, odd_pitch
from camshaft.backends.cpu.writer import CpuWriter
from camshaft.backends.gemm_problem import ConvProblem, GemmProblem
from camshaft.ir.extents import Extent, Shape, at_most, maximum, minimum, product
from camshaft.ir.indexing import concrete, dense_strides, dot, is_static, round_up, unflatten
from camshaft.ir.scalars import BFLOAT16, FLOAT16, FLOAT32, UINT8, DType, Scalar, within
from camshaft.program.target import Feature


@dataclass(frozen=True)
class Microtile:
    """What a microkernel works on."""

    m: int
    n: int
    k: int  # the elements that it takes of each row at once
    dtype: DType  # of the rows

    def padded_k(self, gemm: GemmProblem) -> int:
        """The length of a row after im2col."""
        return round_up(gemm.taps * concrete([gemm.k])[0], self.k)


class StagedRows(ABC):
    """The rows of a task. Each is some runs of `run_length` elements, which follow one another along K."""

    pitch: Extent  # in bytes

    def __init__(self, code: CpuWriter, gemm: GemmProblem, tile: Microtile) -> None:
        self.code, self.gemm, self.tile = code, gemm, tile
        self.m, self.run_length = gemm.m, tile.padded_k(gemm)

    def fill(self, batch: Extent, first_row: Extent) -> None:  # noqa: B027
        """Copies what the task needs into scratch memory."""

    def first_row(self, tile: Extent) -> Extent:
        """Where one of the whole GEMM's tiles of rows begins."""
        return tile * self.tile.m

    @abstractmethod
    def start(self, first_row: Extent, m_tile: Extent) -> Pointer:
        """The first byte of a tile, given its first row and its number in the task."""

    def runs(self) -> Iterator[tuple[Extent, Extent]]:
        """Emits the caller's loop body for the runs. Gives the number of each, and its offset in bytes."""
        yield 0, 0

    def output(self, row: Extent, batch: Extent) -> tuple[Shape, Scalar]:
        """A row's coordinates in `gemm.m_shape`, and the condition that it is part of the result."""
        index = unflatten(row, self.gemm.m_shape)
        return index, self.gemm.output_guard(index, batch)

    def _copy_pixel(self, address: Extent, in_bounds: Scalar, out: Pointer) -> None:
        """Converts and copies K elements, or zeros for the padding. After floats, zeros fill up the last vector."""
        code, gemm, (k,) = self.code, self.gemm, concrete([self.gemm.k])
        words = -(-k * gemm.x.dtype.itemsize // 4)
        pixel = (code.pointer(gemm.x) + address).or_padding(code.value(in_bounds), code.number(0), words)
        out = out.of(self.tile.dtype)
        if gemm.is_int8:
            for start, length in code.panels(k, 4 * code.lanes // out.dtype.itemsize):
                codes = (pixel + start).unaligned(pixel.dtype, *concrete([length]))
                (out + start).set(codes if out.dtype.itemsize == 1 else code.convert("zext", codes, out.dtype))
            return
        for lanes, count in code.vectors(k):
            start = lanes - code.lane.value
            real = gemm.blocks[0] - start if gemm.blocks else count  # the others have weights of 0
            (out + start).set(narrowed((pixel + start).load(active_lanes(code, real)), out.dtype))


class RowsInPlace(StagedRows):
    """The input itself. The last tile overlaps the one before it."""

    def __init__(self, code: CpuWriter, gemm: GemmProblem, tile: Microtile) -> None:
        super().__init__(code, gemm, tile)
        row_stride = gemm.input_row_stride()
        assert row_stride is not None
        self.pitch = row_stride * tile.dtype.itemsize

    @staticmethod
    def suit(gemm: GemmProblem, tile: Microtile) -> bool:
        has_whole_tiles = gemm.k % tile.k == 0 and at_most(tile.m, gemm.m) and not gemm.blocks
        return gemm.x.dtype == tile.dtype and has_whole_tiles and gemm.input_row_stride() is not None

    def first_row(self, tile: Extent) -> Extent:
        last = self.m - self.tile.m
        return self.code.let(minimum(tile * self.tile.m, last), last + 1)

    def start(self, first_row: Extent, m_tile: Extent) -> Pointer:
        address, _ = self.gemm.input_address(first_row, 0, (0,) * len(self.gemm.filter_shape))
        return (self.code.pointer(self.gemm.x) + address).of(UINT8)


class Im2colRows(StagedRows):
    """A copy of each output's window, as one row."""

    def __init__(self, code: CpuWriter, gemm: GemmProblem, tile: Microtile, block_m: int) -> None:
        super().__init__(code, gemm, tile)
        self._block_m, self._row_bytes = block_m, self.run_length * tile.dtype.itemsize
        self.pitch = odd_pitch(self._row_bytes + CACHE_LINE_BYTES, itemsize=1)  # the last store may need a line more
        self._memory = code.scratch(block_m * self.pitch // 4).of(UINT8)

    def fill(self, batch: Extent, first_row: Extent) -> None:
        code, gemm, tile = self.code, self.gemm, self.tile
        with code.loop(minimum(self.m - first_row, self._block_m), below=self._block_m) as offset:
            row, out = code.let(first_row + offset, self.m), self._memory + offset * self.pitch
            if gemm.taps * gemm.k % tile.k and not gemm.is_int8:  # a weight of 0 would not cancel a NaN in the tail
                (out + (self._row_bytes - tile.k * tile.dtype.itemsize)).of(FLOAT32).store(code.zeros())
            for number, tap in enumerate(itertools.product(*map(range, gemm.filter_shape))):
                self._copy_pixel(*gemm.input_address(row, batch, tap), out + number * gemm.k * tile.dtype.itemsize)

    def start(self, first_row: Extent, m_tile: Extent) -> Pointer:
        return self._memory + m_tile * (self.tile.m * self.pitch)


@dataclass(frozen=True)
class PaddedImage:
    """The input of a stride-1 convolution with its padding, as one flat list of pixels.

    An output's window then starts at the pixel with the output's own number, and each tap lies at a constant distance.
    The price is some outputs in the padding, which are dropped. The padding before a line also follows the one before.
    """

    shape: Shape  # samples, and the spatial dimensions
    tap_strides: Shape  # in pixels
    m: Extent  # the outputs up to the last that is kept
    halo: Extent  # the pixels that a window reaches beyond its first

    @staticmethod
    def of(gemm: GemmProblem, tile: Microtile) -> "PaddedImage | None":
        if type(gemm) is not ConvProblem or gemm.taps == 1 or set(gemm.strides) != {1} or gemm.k % tile.k != 0:
            return None
        if not is_static(gemm.pads) or min(concrete(gemm.pads)) < 0:
            return None
        samples, *outputs = gemm.m_shape
        reaches = [(taps - 1) * dilation for taps, dilation in zip(gemm.filter_shape, gemm.dilations, strict=True)]
        dimensions = zip(gemm.x.shape[2:], outputs, reaches, gemm.pads, strict=True)
        shape = (samples, *(maximum(size + pad, out + maximum(reach - pad, 0)) for size, out, reach, pad in dimensions))
        strides = dense_strides(shape)[1:]
        m = maximum(product(shape) - (shape[1] - outputs[0]) * strides[0], 0)
        tap_strides = tuple(stride * dilation for stride, dilation in zip(strides, gemm.dilations, strict=True))
        return PaddedImage(shape, tap_strides, m, dot(reaches, strides))


class ImageRows(StagedRows):
    """A copy of part of a `PaddedImage`, for an implicit GEMM. Each tap is a run."""

    def __init__(self, code: CpuWriter, gemm: GemmProblem, tile: Microtile, block_m: int) -> None:
        super().__init__(code, gemm, tile)
        image = PaddedImage.of(gemm, tile)
        assert image
        self._image, self._pixels = image, block_m + image.halo
        self.m, (self.run_length,) = image.m, concrete([gemm.k])
        self.pitch = odd_pitch(self.run_length * tile.dtype.itemsize, itemsize=1)
        self._memory = code.scratch(self._pixels * (self.pitch // 4)).of(UINT8)

    def fill(self, batch: Extent, first_row: Extent) -> None:
        code, gemm, image = self.code, self.gemm, self._image
        end = self.m + image.halo
        with code.loop(minimum(end - first_row, self._pixels), below=self._pixels) as offset:
            # The last windows reach into the padding of one more sample.
            sample, *pixel = code.coordinates(code.let(first_row + offset, end), (end, *image.shape[1:]))
            index = gemm.input_index((sample, *pixel), batch, (0,) * len(pixel))
            in_bounds = within((sample, *index[2:]), (gemm.x.shape[0], *gemm.x.shape[2:]))
            self._copy_pixel(gemm.x.address(index), in_bounds, self._memory + offset * self.pitch)

    def start(self, first_row: Extent, m_tile: Extent) -> Pointer:
        return self._memory + m_tile * (self.tile.m * self.pitch)

    def runs(self) -> Iterator[tuple[Extent, Extent]]:
        with contextlib.ExitStack() as loops:
            tap = [loops.enter_context(self.code.loop(taps)) for taps in self.gemm.filter_shape]
            yield dot(tap, dense_strides(self.gemm.filter_shape)), dot(tap, self._image.tap_strides) * self.pitch

    def output(self, row: Extent, batch: Extent) -> tuple[Shape, Scalar]:
        index = self.code.coordinates(row, self._image.shape)
        # From here on the coordinates are known to lie in the result, so that the epilogue's indices simplify.
        return tuple(map(self.code.let, index, self.gemm.m_shape)), within(index[1:], self.gemm.m_shape[1:])


def narrowed(values: LlvmValue, dtype: DType) -> LlvmValue:
    """Rounds a vector of floats to 16 bits, by one instruction. As in the multiplications, BF16's subnormals are 0."""
    code = values.code
    if values.dtype == dtype:
        return values
    if dtype == FLOAT16:
        return code.convert("fptrunc", values, FLOAT16)
    code.require(Feature.AVX512_BF16)
    rounded = code.emit(code.call("llvm.x86.avx512bf16.cvtneps2bf16.512", "<16 x bfloat>", values), BFLOAT16)
    return code.emit(f"bitcast <16 x bfloat> {rounded.name} to <16 x i16>", BFLOAT16, 16)
