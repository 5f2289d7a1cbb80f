"""A persistent RNN whose weights are spread over the registers of many thread blocks, in a cooperative launch.

Each block owns a few hidden units. Before every dot, the blocks all-gather the state through the
workspace and meet at a grid barrier.
"""

import math
from dataclasses import dataclass

import numpy as np

from camshaft.backends.cuda.rnn_cell import CellWriter, padded_hidden
from camshaft.backends.cuda.tensor_cores import Math, TensorCoreTactic, dot
from camshaft.backends.cuda.tile import COLUMN, ROW, PointerTile, Tile, arange, elementwise, full, strided_offsets
from camshaft.backends.cuda.writer import BYPASS_L1, COUNTERS, WORKSPACE, CudaWriter, pointer_to
from camshaft.backends.packing import zero_padded
from camshaft.backends.tactic import Code
from camshaft.ir.extents import Extent, minimum, product
from camshaft.ir.indexing import concrete, round_up
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import GateGroup, Recurrent
from camshaft.ir.scalars import INT32
from camshaft.program.target import Target

MAX_GATES = 4  # in one gate group


@dataclass(frozen=True)
class CooperativeRnn(TensorCoreTactic):
    """A replica is a set of blocks that holds one direction's weights, and takes `block_batch` samples at a time."""

    block_hidden: int
    block_batch: int
    replicas: int  # the most for each direction, so that all blocks are resident at once
    num_warps: int = 4
    math: Math = Math.FP16

    def generate(self, layer: Layer, target: Target) -> Code:
        return _Generator(self, CudaWriter(layer, target)).write()

    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        """The weights as [direction, gate group, unit, gate, K], with each group padded to `MAX_GATES` gates."""
        assert isinstance(layer.op, Recurrent)
        directions, _, hidden, _ = weights.shape
        shape = (directions, round_up(hidden, self.block_hidden), MAX_GATES, padded_hidden(hidden))
        groups = [weights[:, list(group.gates)].transpose(0, 3, 1, 2) for group in layer.op.gate_groups]
        return np.stack([zero_padded(group, shape) for group in groups], axis=1).astype(layer.op.weights.dtype)


class _GridBarrier:
    """A barrier among some thread blocks, on a counter of their arrivals that only grows."""

    def __init__(self, code: CudaWriter, counter: PointerTile, blocks: int) -> None:
        self.code, self.blocks = code, blocks
        self.counter = code.variable(counter, "counter")
        self.generation = code.variable(full((), 0, INT32), "generation")  # how often this block has waited

    def wait(self) -> None:
        code = self.code
        code.barrier()
        code.write(f"{self.generation} += 1")
        arrivals = code.variable(Tile(f"tl.atomic_add({self.counter}, 1) + 1", INT32), "arrivals")
        with code.block(f"while {arrivals} < {self.generation} * {self.blocks}"):
            code.assign(arrivals, Tile(f'tl.atomic_add({self.counter}, 0, sem="acquire")', INT32))

    def reset(self) -> None:
        """The last block to get here sets the counter back to 0, as the next launch expects."""
        with self.code.block(f"if tl.atomic_add({self.counter}, 1) == ({self.generation} + 1) * {self.blocks} - 1"):
            self.code.store(self.counter, self.code.index(0))


class _Generator:
    def __init__(self, tactic: CooperativeRnn, code: CudaWriter) -> None:
        self.tactic, self.code = tactic, code
        self.cell = CellWriter(code, tactic.block_hidden, tactic.block_batch)
        self.k = padded_hidden(self.cell.hidden)
        self.hidden_tiles = -(-self.cell.hidden // tactic.block_hidden)

    def write(self) -> Code:
        tactic, code, cell, groups = self.tactic, self.code, self.cell, self.cell.op.gate_groups
        replicas = minimum(cell.batch_tiles, tactic.replicas)
        grid = (cell.directions, replicas, self.hidden_tiles)
        direction, replica, hidden_tile = code.coordinates(code.program_id(product(grid)), grid)
        units, replica_id = cell.units(hidden_tile), code.index(direction * replicas + replica)
        weights = [self._load_weights(direction * len(groups) + n, hidden_tile) for n in range(len(groups))]
        code.pdl_wait(triggers=False)

        barrier = _GridBarrier(code, COUNTERS + replica_id, self.hidden_tiles)
        buffer_size = 2 * tactic.block_batch * self.k
        buffers_start = WORKSPACE.to(tactic.math.operand_type) + Tile(f"{replica_id} * {buffer_size}", INT32)
        buffers = code.variable(buffers_start, "buffers")
        with code.loop(cell.batch_tiles, code.index(replica), replicas) as batch_tile:
            cell.select(direction, batch_tile)
            states = cell.initial_states(units)
            with code.loop(cell.time_steps) as time_step:
                for group, matrix in zip(groups, weights, strict=True):
                    cell.prefetch_inputs(group, time_step, units)
                    state = self._all_gather(states[group.state], units, buffers, barrier)
                    products = self._split_gates(group, dot(code, matrix, state, None, tactic.math))
                    cell.update_in_place(group, time_step, units, states, products)
            cell.store_final_states(units, states)
        barrier.reset()

        all_replicas = cell.directions * replicas
        return code.finish(
            product(grid),
            tactic.num_warps,
            workspace=all_replicas * buffer_size * buffers.dtype.itemsize,
            counters=all_replicas,
            cooperative_blocks=concrete([cell.directions])[0] * tactic.replicas * self.hidden_tiles,
        )

    def _load_weights(self, group_number: Extent, hidden_tile: Extent) -> Tile:
        """This block's part of a gate group's packed weights, as [unit and gate, K]."""
        code, shape = self.code, (MAX_GATES * self.tactic.block_hidden, self.k)
        first = (group_number * self.hidden_tiles + hidden_tile) * math.prod(shape)
        start = pointer_to(self.cell.op.weights) + code.index(first)
        return code.let((start + strided_offsets(shape, (self.k, 1))).load())

    def _all_gather(self, state: Tile, units: Extent, buffers: PointerTile, barrier: _GridBarrier) -> Tile:
        """Publishes this block's units of a state, and returns those of all blocks as [K, samples].

        The exchange is double-buffered, since a slow block may still be reading the one before.
        """
        code, hidden, block_batch = self.code, self.cell.hidden, self.tactic.block_batch
        sources = code.arange(0, self.k, hidden, COLUMN, masked=self.k != hidden)
        mask, samples = code.mask_of([sources]), arange(block_batch)
        offsets = elementwise(f"({barrier.generation} % 2 * {block_batch} + {samples}) * {self.k}", INT32, samples)
        rows = code.variable(buffers + offsets, "rows")
        code.store(rows.oriented(COLUMN) + code.index(units), state.to(buffers.dtype))
        barrier.wait()
        return code.variable((rows.oriented(ROW) + code.index(sources)).load(mask, options=BYPASS_L1), "gathered")

    def _split_gates(self, group: GateGroup, products: Tile) -> dict[int, Tile]:
        """Splits products of [unit and gate, samples] into a tile of [samples, units] for each gate."""
        gates = self.code.split_in_four(products.transposed().reshaped((*self.cell.shape, 2, 2)))
        return dict(zip(group.gates, gates, strict=False))
