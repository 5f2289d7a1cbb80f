"""The statistics of a norm that is folded into a warp-specialised GEMM."""

from camshaft.backends.cuda.gluon import GluonWriter, SharedTile, mma_layout
from camshaft.backends.cuda.operations import reduce_rows
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.backends.cuda.tile import Tile
from camshaft.ir.scalars import FLOAT32

PERIOD = 8  # columns of an accumulator, after which the same threads come again


class SharedRowSums:
    """Sums the input's rows and their squares while the tensor cores multiply them. It is made before the main loop.

    A thread reads the rows whose outputs it holds, so threads exchange nothing until the loop has ended.
    """

    def __init__(self, code: GluonWriter, rows: int, arithmetic: Math) -> None:
        self._code, self._math = code, arithmetic
        self._sums = [code.accumulator(rows, PERIOD, arithmetic, "row_sum") for _ in range(2)]

    def add(self, stage: SharedTile) -> None:
        code, matrix = self._code, stage.as_matrix()
        rows, depth = matrix.shape
        loaded = Tile(f"{matrix}.load({mma_layout(depth, self._math)})", matrix.dtype, matrix.shape)
        x = code.variable(loaded.to(FLOAT32).reshaped((rows, depth // PERIOD, PERIOD)))
        for total, term in zip(self._sums, (x, f"{x} * {x}"), strict=True):
            part = Tile(f"tl.sum({term}, 1)", FLOAT32, total.shape)
            code.write(f"{total} += {code.laid_out_like(part, total)}")

    def columns(self) -> list[Tile]:
        return [self._code.variable(reduce_rows("add", each)) for each in self._sums]
