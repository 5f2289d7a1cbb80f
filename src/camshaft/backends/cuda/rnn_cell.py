"""What the RNN tactics share: the cell's expressions, for a tile of samples by hidden units in one direction."""

from collections.abc import Mapping, Sequence

from camshaft.backends.cuda.tile import COLUMN, ROW, Orientation, Tile, next_power_of_two, where
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.reads import Coordinates, with_reads
from camshaft.ir.extents import Extent, ceil_divide, product
from camshaft.ir.indexing import axes, bind, concrete
from camshaft.ir.layer import Operand
from camshaft.ir.primitives import GateGroup, Recurrent, gate_product
from camshaft.ir.scalars import Scalar

BLOCK_BATCH = 16  # samples in a tile, unless the tactic chooses


def padded_hidden(hidden: int) -> int:
    """The K of a dot over all hidden units, padded as tensor cores need."""
    return max(next_power_of_two(hidden), 16)


class CellWriter:
    """Writes the parts of a recurrent layer. A time step counts from 0 in either direction."""

    direction: Extent
    samples: Extent

    def __init__(self, code: CudaWriter, block_hidden: int, block_batch: int = BLOCK_BATCH) -> None:
        assert isinstance(code.layer.op, Recurrent)
        self.op: Recurrent[Operand] = code.layer.op
        self.code, self.result = code, code.layer.result
        self.block_batch, self.block_hidden = self.shape = block_batch, block_hidden
        rows, self.directions, self.batch, hidden = self.result.shape
        (self.hidden,) = concrete([hidden])
        self.time_steps = rows - len(self.op.initial)
        self.batch_tiles = ceil_divide(self.batch, block_batch)

    def select(self, direction: Extent, batch_tile: Extent) -> None:
        """Sets the direction and the samples that the code from here on is for."""
        self.direction = direction
        self.samples = self.code.arange(batch_tile * self.block_batch, self.block_batch, self.batch, COLUMN)

    def select_by_program_id(self) -> Extent:
        """Gives each thread block a direction and samples of its own. Returns the number of blocks."""
        grid = (self.directions, self.batch_tiles)
        self.select(*self.code.coordinates(self.code.program_id(product(grid)), grid))
        return product(grid)

    def units(self, hidden_tile: Extent, orientation: Orientation = ROW) -> Extent:
        """The hidden units of a tile."""
        return self.code.arange(hidden_tile * self.block_hidden, self.block_hidden, self.hidden, orientation)

    def load_weights(self, gate: int, sources: Extent, units: Extent) -> Tile:
        """A square tile of a gate's weights, where they are not packed."""
        address = self.op.weights.address((self.direction, gate, sources, units))
        return self.code.load_tile(self.op.weights, address, [sources, units], (self.block_hidden, self.block_hidden))

    def initial_states(self, units: Extent) -> list[Tile]:
        """A variable for each state, set to its initial value."""
        return [self.code.variable(self._value(initial, 0, units, {})) for initial in self.op.initial]

    def prefetch_inputs(self, group: GateGroup, time_step: Extent, units: Extent) -> None:
        """Issues the loads that `update` will need, so that their latency is hidden behind a barrier."""
        at = self._coordinates(self._position(time_step), units)
        for _, update in group.updates:
            self.code.read_ahead(with_reads(update), at)

    def update(
        self, group: GateGroup, time_step: Extent, units: Extent, states: Sequence[Tile], products: Mapping[int, Tile]
    ) -> dict[int, Tile]:
        """The new values of the states that a gate group updates, given each gate's product with the weights.

        The last group also stores the time step's output.
        """
        known = dict(enumerate(map(self.code.variable, states)))
        known |= {gate_product(gate).value: self.code.variable(tile) for gate, tile in products.items()}
        position = self._position(time_step)
        updated = {state: self._value(update, position, units, known) for state, update in group.updates}
        if group is self.op.gate_groups[-1]:
            self._store(position, units, self._value(self.op.output, position, units, known | updated))
        return updated

    def update_in_place(
        self, group: GateGroup, time_step: Extent, units: Extent, states: Sequence[Tile], products: Mapping[int, Tile]
    ) -> None:
        """Like `update`, for states that are variables."""
        for state, value in self.update(group, time_step, units, states, products).items():
            self.code.assign(states[state], value)

    def store_final_states(self, units: Extent, states: Sequence[Tile]) -> None:
        for number, state in enumerate(states):
            self._store(self.time_steps + number, units, self.code.variable(state))

    def _position(self, time_step: Extent) -> Extent:
        """The position in the sequence that this direction has reached."""
        return self.op.step(time_step, self.direction, self.time_steps)

    def _coordinates(self, position: Extent, units: Extent) -> Coordinates:
        shape = (self.time_steps, *self.result.shape[1:])
        return bind(axes(shape), (position, self.direction, self.samples, units))

    def _value(self, root: Scalar, position: Extent, units: Extent, known: Mapping[int, Tile]) -> Tile:
        """An expression as a whole tile. Padding units are 0, so that they add nothing to a dot."""
        value = self.code.value(with_reads(root), self._coordinates(position, units), known)
        if mask := self.code.mask_of([units]):
            value = where(mask, value, "0.0")
        return self.code.let(value.broadcast_to(self.shape))

    def _store(self, position: Extent, units: Extent, value: Tile) -> None:
        address = self.result.address((position, self.direction, self.samples, units))
        self.code.store_result(address, value, [self.samples, units], self.shape)
