"""Writes warp-specialised kernels for Hopper in Gluon, the dialect of Triton that leaves the schedule to its user.

Such a kernel has partitions of warps, which run side by side and meet at mbarriers in shared memory. Gluon's own
functions are named `gl`, `hopper`, `tma` and `mbarrier`. Scalar expressions are written as for any other kernel,
and their tiles take their register layouts from the accumulators that they meet.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from camshaft.backends.cuda.index_width import index_width
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.backends.cuda.tensor_maps import Descriptor
from camshaft.backends.cuda.tile import PointerTile, Tile, TileShape, elementwise, type_name
from camshaft.backends.cuda.writer import CACHE_LINE_BYTES, CudaWriter, pointer_to
from camshaft.backends.tactic import Code
from camshaft.ir.extents import Extent, Shape, ceil_divide, minimum
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.primitives import expressions
from camshaft.ir.scalars import INT32, UINT8, DType, walk
from camshaft.program.target import Feature, Target

WARPGROUP = 4  # warps
WGMMA_ROWS = 64
WIDEST_SWIZZLE = 128  # bytes
RESERVED_BYTES = 1280  # of a block's shared memory: the barriers, and what the driver keeps
# By the number of consumers: a thread's registers at launch, and then in a consumer and in the producer.
# One consumer leaves half of the SM to another thread block.
REGISTERS = {1: (128, 216, 40), 2: (168, 232, 40), 3: (128, 160, 32)}


@dataclass(frozen=True)
class GluonCode(Code):
    registers: int | None = None  # of each thread at launch, if partitions then share them out
    strips: int = 1  # wgmmas in a row that the compiler merges; see `with_wide_wgmmas`


@dataclass(frozen=True)
class SharedTile:
    """A tile in shared memory, swizzled for TMA and wgmma."""

    name: str
    dtype: DType
    shape: TileShape

    def __str__(self) -> str:
        return self.name

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def as_matrix(self) -> "SharedTile":
        """The tile with all dimensions but the last as its rows."""
        shape = (math.prod(self.shape[:-1]), self.shape[-1])
        return self if shape == self.shape else SharedTile(f"{self}.reshape({list(shape)})", self.dtype, shape)

    def transposed(self) -> "SharedTile":
        return SharedTile(f"{self}.permute((1, 0))", self.dtype, self.shape[::-1])


def suits_gluon(layer: Layer) -> bool:
    """Whether its indices fit TMA's 32 bits, and it checks none, since that store would have no layout."""
    has_checks = any(node.op == "checked" for node in walk(*expressions(layer.op)))
    return not has_checks and not index_width(layer).is_64_bit


def shared_layout(dtype: DType, shape: TileShape) -> str:
    swizzle = min(shape[-1] * dtype.itemsize, WIDEST_SWIZZLE)
    return f"NVMMASharedLayout({swizzle if swizzle >= 32 else 0}, {8 * dtype.itemsize}, {len(shape)})"


def mma_layout(columns: int, arithmetic: Math) -> str:
    """The register layout of a warpgroup's accumulator."""
    return f"gl.NVMMADistributedLayout([3, 0], [{WARPGROUP}, 1], [16, {columns}, {32 // arithmetic.itemsize}])"


class GluonWriter(CudaWriter):
    """Shared memory is allocated first. Then come the consumers, each a warpgroup, and the producer, one warp."""

    def __init__(self, layer: Layer, target: Target) -> None:
        super().__init__(layer, target)
        self.use(Feature.TENSOR_CORES)
        self._shared: list[str] = []
        self._partitions: dict[str, list[str]] = {}

    def allocate(self, hint: str, arguments: str) -> str:
        self._shared.append(name := self.fresh(hint))
        self.write(f"{name} = gl.allocate_shared_memory({arguments})")
        return name

    @contextlib.contextmanager
    def partition(self, role: str) -> Iterator[None]:
        with self.apart() as lines:
            yield
        self._partitions[self.fresh(role)] = lines

    def own_tiles(self, tiles: Extent, blocks: int) -> tuple[Extent, Extent]:
        """This block's first tile and its count of them, when a persistent kernel's `blocks` take them in turn."""
        first = self.program_id(minimum(tiles, blocks))
        return first, self.position(self.index(ceil_divide(tiles - first, blocks)), tiles + 1)

    def laid_out_like(self, tile: Tile, accumulator: Tile) -> Tile:
        return Tile(f"gl.convert_layout({tile}, {accumulator}.type.layout)", tile.dtype, tile.shape)

    def with_auto_layout(self, tile: Tile) -> Tile:
        """A copy that takes its layout from the tiles that it meets, which must all have the same."""
        return self.variable(Tile(f"gl.convert_layout({tile}, gl.AutoLayout())", tile.dtype, tile.shape))

    def spread_column(self, start: Extent, length: int) -> Tile:
        """A column of consecutive positions that meets no accumulator, and so has a layout of its own."""
        layout = "gl.SliceLayout(1, gl.BlockedLayout([1, 1], [32, 1], [gl.num_warps(), 1], [0, 1]))"
        return Tile(f"{self.index(start)} + gl.arange(0, {length}, {layout})[:, None]", INT32, (length, 1))

    def mma(self, a: SharedTile | Tile, b: Tile, accumulator: Tile) -> Tile:
        """`a @ b + accumulator` in 16 bits by Ampere's MMA, which needs no shared memory and no wait."""
        layout = f"gl.NVMMADistributedLayout([2, 0], [{WARPGROUP}, 1], [16, 8])"
        left, right = (f"gl.DotOperandLayout({side}, {layout}, 2)" for side in range(2))
        left = f"{a}.load({left})" if isinstance(a, SharedTile) else f"gl.convert_layout({a}, {left})"
        total = f"hopper.mma_v2({left}, gl.set_auto_layout({b}, {right}), gl.convert_layout({accumulator}, {layout}))"
        return self.laid_out_like(Tile(total, accumulator.dtype, accumulator.shape), accumulator)

    def as_left_operand(self, tile: Tile, accumulator: Tile, arithmetic: Math) -> Tile:
        """An accumulator's values as the left operand of a wgmma into another. They stay in their registers."""
        layout = f"gl.DotOperandLayout(0, {mma_layout(accumulator.shape[1], arithmetic)}, {4 // arithmetic.itemsize})"
        return self.variable(Tile(f"gl.convert_layout({tile}, {layout})", tile.dtype, tile.shape))

    def accumulator(self, rows: int, columns: int, arithmetic: Math, hint: str = "acc") -> Tile:
        dtype = arithmetic.accumulator_type
        zeros = f"gl.zeros([{rows}, {columns}], {type_name(dtype)}, {mma_layout(columns, arithmetic)})"
        return self.variable(Tile(zeros, dtype, (rows, columns)), hint)

    def wgmma(self, a: SharedTile | Tile, b: SharedTile, accumulator: Tile, accumulates: bool = True) -> None:
        """Starts `accumulator += a @ b`. Until `wgmma_wait` has seen it end, none of the three may be touched."""
        options = "is_async=True" + ", use_acc=False" * (not accumulates)
        self.write(f"{accumulator} = hopper.warpgroup_mma({a}, {b}, {accumulator}, {options})")

    def wgmma_wait(self, tiles: Sequence[Tile], pending: int = 0) -> None:
        """Waits for all wgmmas but the last `pending`. The tiles are those in registers that they use."""
        names = ", ".join(map(str, tiles))
        self.write(f"{names} = hopper.warpgroup_mma_wait({pending}, deps=[{names}])")

    def load_async(
        self, descriptor: Descriptor, origin: Shape, tile: SharedTile, barrier: str, when: Tile | None = None
    ) -> None:
        """Starts a TMA load, whose bytes count towards what the barrier expects."""
        arguments = f"{descriptor.name}, {descriptor.coordinates(origin)}, {barrier}, {tile}{predicate(when)}"
        self.write(f"tma_load({arguments})")

    def store_async(self, descriptor: Descriptor, origin: Shape, tile: SharedTile, values: Tile) -> None:
        """Puts the values into the tile, and starts its TMA store."""
        self.write(f"{tile.as_matrix()}.store({values.to(tile.dtype)})")
        self.write("hopper.fence_async_shared()")
        self.write(f"tma_store({descriptor.name}, {descriptor.coordinates(origin)}, {tile})")

    def loaded_like(self, tile: SharedTile, accumulator: Tile) -> Tile:
        """A tile's values, in the same threads as the accumulator's."""
        return self.variable(Tile(f"{tile.as_matrix()}.load({accumulator}.type.layout)", tile.dtype, accumulator.shape))

    def coalesced(self, values: Tile, staging: SharedTile, vector: int) -> Tile:
        """Passes an accumulator's values through shared memory, so that a warp's vectors then lie along its rows."""
        across = min(values.shape[1] // vector, 32)
        layout = f"gl.BlockedLayout([1, {vector}], [{32 // across}, {across}], [{WARPGROUP}, 1], [1, 0])"
        self.write(f"{staging.as_matrix()}.store({values.to(staging.dtype)})")
        return self.variable(Tile(f"{staging.as_matrix()}.load({layout})", staging.dtype, values.shape))

    def prefetch_share(self, operand: Operand, size: int, blocks: Extent) -> None:
        """Has one thread fetch this block's share of an operand's first `size` bytes into L2."""
        share = ceil_divide(size // CACHE_LINE_BYTES, blocks) * CACHE_LINE_BYTES
        start = minimum(self.program_id(blocks) * share, size - share)
        fetch = "elect.sync _|is_first, -1; @is_first cp.async.bulk.prefetch.L2.global [$1], $2;"
        instructions = f"{{ .reg .pred is_first; {fetch} mov.u32 $0, 0; }}"
        operands = f"{pointer_to(operand).to(UINT8) + self.index(start)}, {self.index(share)}"
        self.write(f'tl.inline_asm_elementwise("{instructions}", "=r,l,r", [{operands}], tl.int32, False, 1)')

    def prefetch_start(self, start: PointerTile, length: Extent) -> None:
        """Has each thread of a consumer fetch one of the first cache lines of so many elements into L2."""
        lines, per_line = self.variable(self.spread_column(0, 32 * WARPGROUP)), CACHE_LINE_BYTES // start.dtype.itemsize
        self.prefetch(start + elementwise(f"tl.minimum({lines} * {per_line}, {self.index(length - 1)})", INT32, lines))

    def store_wait(self) -> None:
        """Waits until the TMA stores have read their tiles."""
        self.write("tma.store_wait(0)")

    def finish_partitions(self, grid: Extent, counters: Extent = 0, strips: int = 1) -> GluonCode:
        consumers = len(self._partitions) - 1
        at_launch, of_consumer, of_producer = REGISTERS[consumers]
        arguments = ", ".join([*self.parameters, *self._shared])
        calls = ", ".join(f"({name}, ({arguments}))" for name in self._partitions)
        # The first partition runs in the kernel's own warps, with the registers that the others leave.
        warps, registers = [WARPGROUP] * (consumers - 1) + [1], [of_consumer] * (consumers - 1) + [of_producer]
        self.write("hopper.fence_async_shared()")
        self.write(f"gl.warp_specialize([{calls}], {warps}, {registers})")
        code = self.finish(grid, WARPGROUP, counters=counters)
        functions = [f"def {name}({arguments}):\n" + "\n".join(lines) for name, lines in self._partitions.items()]
        code = dataclasses.replace(code, source="\n".join([*functions, code.source]))
        return GluonCode(**vars(code), registers=at_launch, strips=strips)


class SharedTiles:
    """An array of equal tiles in shared memory."""

    def __init__(self, code: GluonWriter, hint: str, count: int, dtype: DType, shape: TileShape) -> None:
        self._code, self._dtype, self._shape = code, dtype, shape
        self._name = code.allocate(hint, f"{type_name(dtype)}, {[count, *shape]}, gl.{shared_layout(dtype, shape)}")

    def __getitem__(self, number: Extent) -> SharedTile:
        return SharedTile(f"{self._name}.index({self._code.index(number)})", self._dtype, self._shape)

    def joined(self, first: int, shape: TileShape) -> SharedTile:
        """As many tiles from the `first` on as make up one of this shape. Its rows must be as long as theirs."""
        count, layout = math.prod(shape) // math.prod(self._shape), shared_layout(self._dtype, shape)
        return SharedTile(f"joined({self._name}, {first}, {count}, {list(shape)}, gl.{layout})", self._dtype, shape)


def predicate(when: Tile | None) -> str:
    """The last argument of an instruction that runs only under a condition."""
    return f", pred={when}" if when else ""
