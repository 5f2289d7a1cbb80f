"""An RNN of any size: the states live in the workspace, and the weights stream from L2 at each time step."""

import math
from dataclasses import dataclass

from camshaft.backends.cuda.indexing import PROGRAM_ID
from camshaft.backends.cuda.rnn_cell import CellWriter
from camshaft.backends.cuda.tensor_cores import Math, TensorCoreTactic, dot
from camshaft.backends.cuda.tile import COLUMN, PointerTile, Tile, strided_offsets, zeros
from camshaft.backends.cuda.writer import WORKSPACE, CudaWriter
from camshaft.backends.tactic import Code
from camshaft.ir.extents import Extent
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import GateGroup
from camshaft.ir.scalars import FLOAT32, INT32
from camshaft.program.target import Target


@dataclass(frozen=True)
class StreamingRnn(TensorCoreTactic):
    """A thread block has one direction and a tile of samples, and computes `block_hidden` units at a time."""

    block_hidden: int
    num_warps: int
    math: Math = Math.FP16

    def generate(self, layer: Layer, target: Target) -> Code:
        return _Generator(self, CudaWriter(layer, target)).write()


class _Generator:
    """A block's workspace has two slots for each state. The second holds its new value while the old is still read."""

    def __init__(self, tactic: StreamingRnn, code: CudaWriter) -> None:
        self.tactic, self.code = tactic, code
        self.cell = cell = CellWriter(code, tactic.block_hidden)
        self.grid, self.state_count = cell.select_by_program_id(), len(cell.op.initial)
        self.hidden_tiles = -(-cell.hidden // tactic.block_hidden)
        self.floats_per_block = 2 * self.state_count * self.hidden_tiles * math.prod(cell.shape)
        offsets = code.variable(strided_offsets(cell.shape, (tactic.block_hidden, 1)), "offsets")
        start = WORKSPACE + Tile(f"{PROGRAM_ID} * {self.floats_per_block}", INT32)
        self.slots = code.variable(start + offsets, "slots")

    def write(self) -> Code:
        code, cell = self.code, self.cell
        code.pdl_wait(triggers=False)
        with code.loop(self.hidden_tiles) as tile:
            for state, initial in enumerate(cell.initial_states(cell.units(tile))):
                code.store(self._slot(state, tile), initial)
        with code.loop(cell.time_steps) as time_step:
            for group in cell.op.gate_groups:
                self._update(group, time_step)
        code.barrier()
        with code.loop(self.hidden_tiles) as tile:
            cell.store_final_states(cell.units(tile), self._states(tile))
        workspace = self.grid * self.floats_per_block * FLOAT32.itemsize
        return code.finish(self.grid, self.tactic.num_warps, num_stages=2, workspace=workspace)

    def _update(self, group: GateGroup, time_step: Extent) -> None:
        code, cell = self.code, self.cell
        code.barrier()
        with code.loop(self.hidden_tiles) as tile:
            units = cell.units(tile)
            updated = cell.update(group, time_step, units, self._states(tile), self._products(group, units))
            for state, value in updated.items():
                code.store(self._slot(self.state_count + state, tile), value)
        code.barrier()
        with code.loop(self.hidden_tiles) as tile:
            for state, _ in group.updates:
                code.store(self._slot(state, tile), self._slot(self.state_count + state, tile).load())

    def _products(self, group: GateGroup, units: Extent) -> dict[int, Tile]:
        """The main loop: multiplies a state by each gate's weights for these units, and returns the accumulators."""
        code, cell = self.code, self.cell
        accumulators = {gate: code.variable(zeros(cell.shape, FLOAT32)) for gate in group.gates}
        with code.loop(self.hidden_tiles) as k_tile:
            state = code.variable(self._states(k_tile)[group.state])
            sources = cell.units(k_tile, COLUMN)
            for gate, accumulator in accumulators.items():
                weights = cell.load_weights(gate, sources, units)
                code.assign(accumulator, dot(code, state, weights, accumulator, self.tactic.math))
        return accumulators

    def _slot(self, slot: int, hidden_tile: Extent) -> PointerTile:
        return self.slots + self.code.index((slot * self.hidden_tiles + hidden_tile) * math.prod(self.cell.shape))

    def _states(self, hidden_tile: Extent) -> list[Tile]:
        """The expressions that load a tile of each state."""
        return [self._slot(state, hidden_tile).load() for state in range(self.state_count)]
