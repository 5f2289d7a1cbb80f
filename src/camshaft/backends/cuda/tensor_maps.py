"""TMA descriptors, and the layouts in which they can describe a GEMM's input and result."""

from typing import TypeAlias

from camshaft.backends.cuda.operations import cast
from camshaft.backends.cuda.tile import Tile, TileShape
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.gemm_problem import ConvProblem, GemmProblem, TransposedConvProblem
from camshaft.ir.extents import Extent, Shape, at_most, divisor
from camshaft.ir.layer import Operand
from camshaft.ir.scalars import BYTE_TYPES, HALF_TYPES, INT32
from camshaft.program.program import TensorMap

TmaLayout: TypeAlias = tuple[Shape, Shape]  # a shape and its strides
ALIGNMENT = 16  # bytes, of the base address and of every stride but the last
MAX_RANK = 5
LONGEST_BOX, LONGEST_STEP = 256, 8  # elements along one dimension


class Descriptor:
    """A kernel's parameter through which it loads or stores boxes of an operand."""

    def __init__(
        self, code: CudaWriter, operand: Operand, layout: TmaLayout, box: TileShape, steps: tuple[int, ...] = ()
    ) -> None:
        self._code, self.dtype, self.box = code, operand.dtype, box
        self.name = code.add_tensor_map(TensorMap(operand.slot, operand.dtype, *layout, box, steps=steps))

    def load(self, *origin: Extent) -> Tile:
        """The expression for the box at `origin`, with zeros outside the operand."""
        return Tile(f"{self.name}.load({self.coordinates(origin)})", self.dtype, self.box)

    def coordinates(self, origin: Shape) -> str:
        return f"[{', '.join(cast(self._code.index(position), INT32).name for position in origin)}]"


def pixel_of(index: Shape) -> Shape:
    """An index or a shape without its channel dimension."""
    return (index[0], *index[2:])


def m_dimensions(gemm: GemmProblem) -> Shape:
    """M as TMA sees it: one dimension if the input's rows are evenly spaced, otherwise samples and pixels."""
    input_stride = gemm.input_row_stride()
    return gemm.m_shape if input_stride is None else (gemm.m,)


def m_steps(gemm: GemmProblem) -> tuple[int, ...]:
    """How far apart in the input two rows are that are neighbours along each of `m_dimensions`."""
    return (1, *gemm.strides) if isinstance(gemm, ConvProblem) and len(m_dimensions(gemm)) > 1 else (1,)


def input_layout(gemm: GemmProblem) -> TmaLayout | None:
    """The input as [*m_dimensions, K], if TMA can load it."""
    row_stride = gemm.input_row_stride()
    if row_stride is not None:
        return supported_layout(gemm.x, (gemm.m, gemm.k), (row_stride, gemm.k_stride))
    is_plain = isinstance(gemm, ConvProblem) and gemm.groups == 1 and max(gemm.strides) <= LONGEST_STEP
    return _channels_last(gemm.x) if is_plain else None


def result_layout(gemm: GemmProblem, other: Operand | None = None) -> TmaLayout | None:
    """The result, or another operand of its shape, as [*m_dimensions, N], if TMA can store and load it."""
    result = other or gemm.result
    if result.dtype not in HALF_TYPES + BYTE_TYPES or gemm.batch != 1 or isinstance(gemm, TransposedConvProblem):
        return None
    if gemm.result_n * result.dtype.itemsize % ALIGNMENT != 0:
        return None  # TMA would write on to the next multiple of 16 bytes
    if len(m_dimensions(gemm)) > 1:
        return _channels_last(result)
    row_stride = gemm.row_stride_in(result)
    column_stride = gemm.column_stride_in(result)
    return (
        None if row_stride is None else supported_layout(result, (gemm.m, gemm.result_n), (row_stride, column_stride))
    )


def _channels_last(operand: Operand) -> TmaLayout | None:
    shape, strides = ((*pixel_of(each), each[1]) for each in (operand.shape, operand.strides))
    return supported_layout(operand, shape, strides)


def supported_layout(operand: Operand, shape: Shape, strides: Shape) -> TmaLayout | None:
    """The layout, if it meets TMA's requirements. A dimension of 1 is given a stride that does."""

    def is_valid(stride: Extent) -> bool:
        return divisor(stride) * operand.dtype.itemsize % ALIGNMENT == 0 and at_most(0, stride) and stride != 0

    outer = [ALIGNMENT if extent == 1 else stride for extent, stride in zip(shape[:-1], strides, strict=False)]
    is_aligned = operand.alignment == ALIGNMENT and all(map(is_valid, outer))
    return (shape, (*outer, 1)) if is_aligned and strides[-1] == 1 and len(shape) <= MAX_RANK else None
