"""A persistent RNN in Gluon, for 16-bit weights that fit the registers of one thread block.

Plain Triton reads such weights from shared memory again in every time step. Here they stay in registers as the left
operand of the MMA, so the samples are its narrow side, and few of them are padding.
"""

from dataclasses import dataclass

from camshaft.backends.cuda.gluon import GluonCode
from camshaft.backends.cuda.rnn_cell import CellWriter, padded_hidden
from camshaft.backends.cuda.tensor_cores import Math, TensorCoreTactic
from camshaft.backends.cuda.tile import COLUMN, Tile
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.tactic import Code
from camshaft.ir.indexing import concrete
from camshaft.ir.layer import Layer
from camshaft.ir.scalars import FLOAT32
from camshaft.program.target import Feature, Target

UNITS_PER_WARP, WIDEST_BATCH = 16, 8  # the M and the N of an MMA


@dataclass(frozen=True)
class ResidentRnn(TensorCoreTactic):
    """A thread block has `block_batch` samples in one direction, and a warp has 16 of the hidden units."""

    block_batch: int
    math: Math = Math.FP16

    def generate(self, layer: Layer, target: Target) -> Code:
        code, hidden = CudaWriter(layer, target), padded_hidden(*concrete(layer.result.shape[3:]))
        code.use(Feature.TENSOR_CORES)
        cell, num_warps = CellWriter(code, hidden, self.block_batch), hidden // UNITS_PER_WARP
        grid, groups = cell.select_by_program_id(), cell.op.gate_groups
        layout = f"gl.NVMMADistributedLayout([2, 0], [{num_warps}, 1], [{UNITS_PER_WARP}, {WIDEST_BATCH}])"
        left, right = (f"gl.DotOperandLayout({side}, {layout}, 2)" for side in range(2))
        zeros = code.variable(Tile(f"gl.zeros([{hidden}, {self.block_batch}], tl.float32, {layout})", FLOAT32))

        def keep(state: Tile, value: Tile) -> None:
            """Gives a state the layout of the products, whatever its value was computed from."""
            code.write(f"{state} = tl.broadcast({value}, {zeros}.T)[0]")

        sources, targets = cell.units(0, COLUMN), cell.units(0)
        weights = {}
        for gate in (gate for group in groups for gate in group.gates):
            loaded = cell.load_weights(gate, sources, targets).transposed()
            weights[gate] = code.variable(Tile(f"gl.set_auto_layout({loaded}, {left})", loaded.dtype), "weights")
        code.pdl_wait(triggers=False)
        states = cell.initial_states(units := cell.units(0))
        for state in states:
            keep(state, state)
        with code.loop(cell.time_steps) as time_step:
            for group in groups:
                cell.prefetch_inputs(group, time_step, units)
                state = states[group.state].to(self.math.operand_type).transposed()
                operand = code.variable(Tile(f"gl.convert_layout({state}, {right})", state.dtype))
                products = {
                    gate: Tile(f"hopper.mma_v2({weights[gate]}, {operand}, {zeros}).T", FLOAT32, cell.shape)
                    for gate in group.gates
                }
                for number, value in cell.update(group, time_step, units, states, products).items():
                    keep(states[number], value)
        code.pdl_trigger()
        cell.store_final_states(units, states)
        return GluonCode(**vars(code.finish(grid, num_warps)))
