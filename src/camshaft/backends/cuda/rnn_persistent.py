"""A persistent RNN for layers whose weights fit the registers of one thread block."""

from dataclasses import dataclass

from camshaft.backends.cuda.rnn_cell import CellWriter, padded_hidden
from camshaft.backends.cuda.tensor_cores import Math, TensorCoreTactic, dot
from camshaft.backends.cuda.tile import COLUMN
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.tactic import Code
from camshaft.ir.indexing import concrete
from camshaft.ir.layer import Layer
from camshaft.program.target import Target


@dataclass(frozen=True)
class PersistentRnn(TensorCoreTactic):
    """The weights and the states stay in registers from the first time step to the last."""

    num_warps: int
    num_stages: int  # of the loop over time steps
    math: Math = Math.FP16

    def generate(self, layer: Layer, target: Target) -> Code:
        code = CudaWriter(layer, target)
        cell = CellWriter(code, padded_hidden(*concrete(layer.result.shape[3:])))
        grid, groups = cell.select_by_program_id(), cell.op.gate_groups
        units, sources = cell.units(0), cell.units(0, COLUMN)
        if layer.weights is None:
            code.pdl_wait(triggers=False)
        weights = {gate: cell.load_weights(gate, sources, units) for group in groups for gate in group.gates}
        code.pdl_wait(triggers=False)
        states = cell.initial_states(units)
        with code.loop(cell.time_steps, options=f"num_stages={self.num_stages}") as time_step:
            for group in groups:
                state = states[group.state]
                products = {gate: dot(code, state, weights[gate], None, self.math) for gate in group.gates}
                cell.update_in_place(group, time_step, units, states, products)
        code.pdl_trigger()
        cell.store_final_states(units, states)
        return code.finish(grid, self.num_warps)
