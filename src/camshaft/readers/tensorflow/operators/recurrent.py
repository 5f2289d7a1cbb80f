"""The fused recurrent cells of TensorFlow 1."""

import functools
from typing import Any

from camshaft.readers.emitter import Emitter, Value
from camshaft.readers.tensorflow.operators.registry import operator, wide
from camshaft.readers.tensorflow.operators.shapes import padded, split

LSTM_RESULTS = "i cs f o ci co h"


def _lstm_step(
    op: Emitter, gates: str, x: Value, memory: Value, hidden: Value,
    weights: Any, forget_bias: float, clip: float, peeps: bool,
) -> list[Value]:  # fmt: skip
    kernel, peep_in, peep_forget, peep_out, bias = weights
    sums = split(op, op.constant(1), op.MatMul(op.Concat(x, hidden, axis=1), kernel) + bias, num_split=4)
    admit, fresh, keep, show = (sums[gates.index(gate)] for gate in "icfo")
    admit = op.Sigmoid(admit + memory * peep_in if peeps else admit)
    keep = op.Sigmoid((keep + memory * peep_forget if peeps else keep) + forget_bias)
    fresh = op.Tanh(fresh)
    memory = fresh * admit + memory * keep
    memory = op.Clip(memory, -clip, clip) if clip > 0 else memory
    show, squashed = op.Sigmoid(show + memory * peep_out if peeps else show), op.Tanh(memory)
    return [admit, memory, keep, show, fresh, squashed, squashed * show]


@operator("LSTMBlockCell", results=LSTM_RESULTS)
def lstm_cell(
    op: Emitter, x: Value, memory: Value, hidden: Value, *weights: Value,
    forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False,
) -> list[Value]:  # fmt: skip
    return _lstm_step(op, "icfo", x, memory, hidden, weights, forget_bias, cell_clip, use_peephole)


def _lstm(
    gates: str, op: Emitter, length: Value, x: Value, memory: Value, hidden: Value, *weights: Value,
    forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False,
) -> list[Value]:  # fmt: skip
    def turn(number: Value, memory: Value, hidden: Value) -> Any:
        step = op.Gather(x, number)
        results = _lstm_step(op, gates, step, memory, hidden, weights, forget_bias, cell_clip, use_peephole)
        return None, [results[1], results[6]], results

    stacks = op.loop(length, None, [memory, hidden], turn)[2:]
    return [padded(op, stack, [0, 0, 0, op.size(x, 0) - wide(op, length), 0, 0]) for stack in stacks]


operator("BlockLSTM", results=LSTM_RESULTS)(functools.partial(_lstm, "icfo"))
operator("BlockLSTMV2", results=LSTM_RESULTS)(functools.partial(_lstm, "ifco", forget_bias=0.0, cell_clip=0.0))


@operator("GRUBlockCell", results="r u c h")
def gru_cell(
    op: Emitter, x: Value, hidden: Value, gating: Value, kernel: Value, gating_bias: Value, bias: Value
) -> Any:
    gates = op.Sigmoid(op.MatMul(op.Concat(x, hidden, axis=1), gating) + gating_bias)
    reset, keep = split(op, op.constant(1), gates, num_split=2)
    fresh = op.Tanh(op.MatMul(op.Concat(x, reset * hidden, axis=1), kernel) + bias)
    return [reset, keep, fresh, keep * hidden + (1 - keep) * fresh]
