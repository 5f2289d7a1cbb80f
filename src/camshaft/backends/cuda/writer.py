"""Writes the Triton kernel of a layer: scalar expressions as tiles, loads and stores, and the signature.

No name from a user's model ever enters the source.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from camshaft.backends import reads
from camshaft.backends.cuda import operations
from camshaft.backends.cuda.activations import with_fast_activations
from camshaft.backends.cuda.index_width import index_width, unproven
from camshaft.backends.cuda.indexing import PROGRAM_ID, IndexWriter
from camshaft.backends.cuda.tile import PointerTile, Tile, TileShape, elementwise, where
from camshaft.backends.tactic import Code
from camshaft.ir import scalars
from camshaft.ir.extents import Atom, Extent, at_most, bounds, minimum, product, variables
from camshaft.ir.extremes import upper_bound
from camshaft.ir.functions import PREDICATES
from camshaft.ir.layer import DeviceSizes, Layer, Operand
from camshaft.ir.primitives import Map
from camshaft.ir.rounding import decided_values
from camshaft.ir.scalars import BOOL, FLOAT8, FLOAT32, HALF_TYPES, INT32, INT64, TRUE, UINT8, Scalar
from camshaft.program.program import DIRECTIONS, Kernel, TensorMap
from camshaft.program.target import Feature, Target

# The parameters that follow the operands in every kernel; see `Kernel`.
WORKSPACE = PointerTile("workspace", FLOAT32)
COUNTERS = PointerTile("counters", INT32)
STATUS = PointerTile("status", INT32)
MARK = Tile("mark", INT32)

CACHE_LINE_BYTES = 128
L2_BYTES_PER_SM = 1 << 17  # about what a layer can count on
BYPASS_L1 = 'cache_modifier=".cg"'  # an option of loads and stores, for data that thread blocks exchange


def pointer_to(operand: Operand) -> PointerTile:
    """The kernel's parameter for an operand. Booleans are bytes in memory."""
    return PointerTile(f"p{operand.slot}", UINT8 if operand.dtype == BOOL else operand.dtype)


class CudaWriter(IndexWriter):
    def __init__(self, layer: Layer, target: Target) -> None:
        super().__init__(INT64 if index_width(layer).is_64_bit else INT32)
        self.layer, self.target = layer, target
        self._tensor_maps: list[TensorMap] = []
        self._guard = TRUE
        self._int8_mma_types: str | None = None
        self._features = Feature.FP8 if any(x.dtype == FLOAT8 for x in layer.operands) else Feature.NONE

    def serpentine(self, number: Extent, count: Extent) -> Extent:
        """Which of `count` tiles is taken in place `number`. If the layer outgrows L2, an odd mark reverses the order.

        The host gives neighbouring layers opposite orders, so that each starts on what the one before left in L2.
        """
        streamed = sum(bounds(x.distinct)[1] * x.dtype.itemsize for x in self.layer.operands if not x.is_constant)
        if self.layer.device_sizes or streamed <= L2_BYTES_PER_SM * self.target.units:
            return number
        backwards = self.index(count - 1 - number)
        return self.position(where(Tile(f"{MARK} % {DIRECTIONS} == 1", BOOL), backwards, self.index(number)), count)

    def tile_number(self, grid: Extent) -> Extent:
        """The tile of this thread block, in a grid that has one block for each."""
        return self.serpentine(self.program_id(grid), grid)

    def value(
        self,
        root: Scalar,
        at: Mapping[Atom, Extent] | None = None,
        accumulators: Mapping[int, Tile] | Sequence[Tile] = (),
    ) -> Tile:
        """The tile of a scalar expression's values at some coordinates."""
        approximate = self._may_approximate(root)
        if approximate and self.target.has(Feature.FAST_TANH):
            root = with_fast_activations(root)
        all_variables = frozenset().union(*map(variables, (at or {}).values()))

        def render_node(node: Scalar, value_of: Callable[[Scalar], Tile]) -> Tile:
            if node.op not in ("read", "checked"):
                return self.let(self._compute(node, value_of, approximate))
            # An accumulator is undefined wherever any of the coordinates is masked.
            reads_accumulator = any(inner.op == "accumulator" for inner in scalars.walk(node))
            used = all_variables if reads_accumulator else scalars.variables(node)
            render = self._read if node.op == "read" else self._checked
            return self.let(render(node, value_of, used))

        return reads.render(root, at or {}, accumulators, render_node)

    def _may_approximate(self, root: Scalar) -> bool:
        """Whether rounding the result to 16 or 8 bits hides the error of the fast approximate functions."""
        is_quantized = any(node.op == "round_to_byte" for node in scalars.walk(root))
        is_requantized = is_quantized and not isinstance(self.layer.op, Map)
        is_narrow = self.layer.result.dtype in (*HALF_TYPES, FLOAT8) or is_requantized
        return is_narrow and not decided_values(root)

    def _compute(self, node: Scalar, value_of: Callable[[Scalar], Tile], approximate: bool) -> Tile:
        match node.op:
            case "literal":
                return operations.number(node.value, node.dtype)
            case "index":
                return operations.cast(self.index(node.value), INT64)
            case "cast" if node.args[0].op == "index":
                return operations.cast(self.index(node.args[0].value), node.dtype)
            case "cast":
                return operations.cast(value_of(node.args[0]), node.dtype)
        compares_indices = node.op in PREDICATES and all(map(_fits_int32, node.args))
        args = [self.index(arg.value) if compares_indices else value_of(arg) for arg in node.args]
        has_fast_form = node.op != "tanh" or self.target.has(Feature.FAST_TANH)
        return operations.apply(node.op, *args, approximate=approximate and has_fast_form)

    def read_ahead(self, root: Scalar, at: Mapping[Atom, Extent], constants: bool | None = None) -> None:
        """Starts an expression's loads, so that their latency is hidden. `value` later finds them by name.

        `constants` keeps to those of constants, or to the others. Loads whose addresses depend on data are left out.
        """
        for node in scalars.walk(scalars.substitute(root, at)):
            is_wanted = node.op == "read" and constants in (None, node.value.is_constant)
            if is_wanted and not any(each.op in ("read", "accumulator") for each in scalars.walk(*node.args)):
                self._load(node, self.value, scalars.variables(node))

    def _load(self, node: Scalar, value_of: Callable[[Scalar], Tile], used: frozenset[Atom]) -> Tile:
        offset, indirect, guard, _ = node.args
        indirect_offset = None if indirect is reads.NO_OFFSET else value_of(indirect)
        pointers = pointer_to(node.value) + self.index(offset.value)
        if indirect_offset:
            pointers += indirect_offset
        guards = [guard] if self.is_scalar(used & scalars.variables(self._guard)) else [guard, self._guard]
        mask = self.mask(used, *(value_of(each) for each in guards if each is not TRUE))
        if mask and self.is_scalar(variables(offset.value)):
            pointers += _zeros_like(mask)
        return self.let(pointers.load(mask))

    def _read(self, node: Scalar, value_of: Callable[[Scalar], Tile], used: frozenset[Atom]) -> Tile:
        loaded, (guard, fill) = operations.cast(self._load(node, value_of, used), node.dtype), node.args[2:]
        fills_with_zero = guard is TRUE or (fill.op == "literal" and repr(fill.value) in ("0", "0.0", "False"))
        return loaded if fills_with_zero else where(value_of(guard), loaded, value_of(fill))

    def _checked(self, node: Scalar, value_of: Callable[[Scalar], Tile], used: frozenset[Atom]) -> Tile:
        """An index from data. If it is out of range, the kernel reports that and goes on with 0."""
        position, limit = map(value_of, node.args)
        is_invalid = self.let(elementwise(f"({position} < 0) | ({position} >= {limit})", BOOL, position, limit))
        mask = self.mask(used, is_invalid)
        assert mask
        self.store(STATUS + _zeros_like(mask), MARK, mask)
        return elementwise(f"tl.where({is_invalid}, 0, {position})", position.dtype, is_invalid)

    @contextlib.contextmanager
    def guarded(self, guard: Scalar) -> Iterator[None]:
        """Masks the reads that share a block with the guard, for a tile that has rows outside the result."""
        outer, self._guard = self._guard, self._guard & guard
        yield
        self._guard = outer

    def load_tile(
        self, operand: Operand, address: Extent, ranges: Sequence[Extent], shape: TileShape, guard: Scalar = TRUE
    ) -> Tile:
        """A tile of an operand in its stored type, with zeros where the `ranges` are masked or the guard is false."""
        pointers, mask = self._masked_pointers(operand, address, ranges, shape, guard)
        return self.let(pointers.load(mask))

    def store_result(
        self, address: Extent, value: Tile, ranges: Sequence[Extent], shape: TileShape, guard: Scalar = TRUE
    ) -> None:
        """Stores a tile into the layer's result, except where the `ranges` are masked or the guard is false."""
        pointers, mask = self._masked_pointers(self.layer.result, address, ranges, shape, guard)
        self.store(pointers, value.to(pointers.dtype), mask)

    def _masked_pointers(
        self, operand: Operand, address: Extent, ranges: Sequence[Extent], shape: TileShape, guard: Scalar
    ) -> tuple[PointerTile, Tile | None]:
        pointers = (pointer_to(operand) + self.index(address)).broadcast_to(shape)
        conditions = [] if guard is TRUE else [self.value(guard)]
        return pointers, self.mask_of(ranges, *conditions)

    def store(self, pointers: PointerTile, value: Tile, mask: Tile | None = None, options: str = "") -> None:
        """`tl.store`, whose keyword arguments are the `options`."""
        arguments = [each for each in (pointers, value, mask, options) if each]
        self.write(f"tl.store({', '.join(map(str, arguments))})")

    def laid_out_like(self, tile: Tile, accumulator: Tile) -> Tile:
        """A tile with its rows in the same threads as the accumulator's. Plain Triton sees to that by itself."""
        return tile

    def prefetch(self, pointers: PointerTile) -> None:
        """Fetches the cache lines into L2."""
        instruction = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        self.write(f'tl.inline_asm_elementwise("{instruction}", "=r,l", [{pointers}], tl.int32, False, 1)')

    def touch(self, variable: Tile, is_pure: bool = True) -> None:
        """Passes an FP32 tile through an empty instruction. Unless that `is_pure`, Triton moves nothing across it."""
        self.write(f'{variable} = tl.inline_asm_elementwise("", "=f,0", [{variable}], tl.float32, {is_pure}, 1)')

    def barrier(self) -> None:
        """Synchronizes the threads of a block, so that each sees what the others have stored."""
        self.write("tl.debug_barrier()")

    def pdl_wait(self, triggers: bool = True) -> None:
        """Waits for the preceding kernel, which PDL lets overlap with this one. Only constants may be read before.

        If it `triggers`, the next kernel may then start, and so has all of this one's time to reach its own wait.
        """
        if self.target.has(Feature.PDL):
            self.write("gdc_wait()")
        if triggers:
            self.pdl_trigger()

    def pdl_trigger(self) -> None:
        """Lets the next kernel start, if the target has PDL."""
        if self.target.has(Feature.PDL):
            self.write("gdc_launch_dependents()")

    def add_tensor_map(self, tensor_map: TensorMap) -> str:
        """Adds a TMA descriptor to the kernel's parameters, and returns its name."""
        self._tensor_maps.append(tensor_map)
        return f"map{len(self._tensor_maps) - 1}"

    def use(self, feature: Feature) -> None:
        """Records the unit that a dot runs on, which the compiler has to know."""
        assert self.target.has(feature)
        self._features |= feature

    def use_int8_mma(self, types: str) -> None:
        """Records the operand types of an INT8 dot. The compiler sets them for a whole kernel, so all must agree."""
        assert self._int8_mma_types in (None, types)
        self._int8_mma_types = types

    def _read_device_sizes(self, on_device: DeviceSizes, grid: Extent) -> None:
        """Starts the kernel with the sizes, and ends the blocks that only their upper bounds need."""
        assert not self._tensor_maps, "the host makes TMA descriptors, and it does not know these sizes"
        dims, elements = set(on_device.dims), product(self.layer.result.shape)
        with self.prologue():
            for dim in on_device.dims:  # they were written before the graph was launched, so they need no PDL wait
                size = (pointer_to(on_device.table) + self.index(dim.number)).load()
                self.write(f"size{dim.number} = {size.to(INT32)}")
            is_idle = [f"({PROGRAM_ID} >= {self.index(grid)})"] if variables(grid) & dims else []
            if variables(elements) & dims and not at_most(1, elements):
                is_idle.append(f"({self.index(minimum(*self.layer.result.shape))} <= 0)")
            if is_idle:
                with self.block(f"if {' | '.join(is_idle)}"):
                    self.pdl_wait()  # the next kernel takes this one's end for that of all before it
                    self.write("return")
            for operand, offset in zip(self.layer.operands, on_device.offsets, strict=False):
                if offset != 0:
                    self.write(f"{pointer_to(operand)} += {self.index(offset)}")
        for dim in dims:
            self.sizes.pop(dim.number, None)

    @property
    def parameters(self) -> list[str]:
        """The names of the kernel's parameters, as far as it has been written."""
        pointers = [*map(pointer_to, self.layer.operands), WORKSPACE, COUNTERS, STATUS, MARK]
        maps = [f"map{n}" for n in range(len(self._tensor_maps))]
        return [*map(str, pointers), *(f"size{n}" for n in self.sizes), *maps]

    def finish(
        self,
        grid: Extent,
        num_warps: int,
        num_stages: int = 1,
        workspace: Extent = 0,
        counters: Extent = 0,
        cooperative_blocks: int = 0,
    ) -> Code:
        """The finished kernel, to be launched with `grid` thread blocks. `workspace` is in bytes."""
        if on_device := self.layer.device_sizes:
            self._read_device_sizes(on_device, grid)
            grid, workspace, counters = (upper_bound(x, set(on_device.dims)) for x in (grid, workspace, counters))
        operands, sizes, maps = self.layer.operands, tuple(self.sizes), tuple(self._tensor_maps)
        source = "\n".join([f"def kernel({', '.join(self.parameters)}):", *self.lines, ""])
        # Positions in the workspace and TMA's coordinates may have 32 bits in any kernel.
        narrow = [workspace // WORKSPACE.dtype.itemsize, *(extent for each in maps for extent in each.shape)]
        largest = unproven(self.layer, [*index_width(self.layer).largest_indices, *narrow])
        kernel = Kernel(
            b"", grid, sizes, workspace, counters, num_warps, 0, maps, cooperative_blocks, largest_indices=largest
        )
        pointers = tuple((operand.dtype, operand.alignment) for operand in operands)
        return Code(source, kernel, num_stages, pointers, self._int8_mma_types or "", self._features)


def _fits_int32(node: Scalar) -> bool:
    return node.op == "index" or (node.extent is not None and abs(node.value) < 2**31)


def _zeros_like(mask: Tile) -> Tile:
    """Offsets that give a scalar pointer the shape of a mask, which Triton does not do by itself."""
    return elementwise(f"0 * {mask.to(INT32)}", INT32, mask)
