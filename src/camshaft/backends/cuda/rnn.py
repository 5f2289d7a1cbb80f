"""Chooses among the kernels that run a whole recurrent layer, in both directions, by the size of its weights."""

from camshaft.backends.cuda.gluon import suits_gluon
from camshaft.backends.cuda.rnn_cell import padded_hidden
from camshaft.backends.cuda.rnn_cooperative import MAX_GATES, CooperativeRnn
from camshaft.backends.cuda.rnn_persistent import PersistentRnn
from camshaft.backends.cuda.rnn_resident import WIDEST_BATCH, ResidentRnn
from camshaft.backends.cuda.rnn_streaming import StreamingRnn
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.backends.cuda.tile import next_power_of_two
from camshaft.backends.tactic import Tactic, TacticContext
from camshaft.ir.indexing import concrete
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import Recurrent
from camshaft.program.target import Feature, Target

REGISTER_BYTES = 128 * 1024  # of weights that one thread block can keep in its registers
STATE_BYTES = 16 * 1024  # of shared memory, beside the weights


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    op, target = layer.op, context.target
    if not isinstance(op, Recurrent):
        return []
    _, gates, hidden, _ = concrete(op.weights.shape)
    math, k = Math.of(op.weights.dtype, target, context.precision), padded_hidden(hidden)
    row_bytes = k * _register_bytes(math, target)  # of the weights of one gate and one unit
    widest = 128 // math.itemsize if math.has_tensor_cores(target) else 32
    streaming = StreamingRnn(min(k, widest), num_warps=4, math=math)
    smallest = StreamingRnn(16, num_warps=4, math=math)  # fits any GPU
    if max(gates, 1) * k * row_bytes <= _room_in_one_block(math, target):
        resident = _resident(layer, math, context) + _persistent(k, math, target)
    elif layer.weights is not None and all(0 < len(group.gates) <= MAX_GATES for group in op.gate_groups):
        resident = _cooperative(layer, len(op.gate_groups) * MAX_GATES * row_bytes, math, context)
    else:
        resident = []
    return list(dict.fromkeys([*resident, streaming, smallest]))


def _register_bytes(math: Math, target: Target) -> int:
    """What one weight takes of a block's registers."""
    if not math.has_tensor_cores(target):
        return 16  # it is in FP32, and several threads have a copy
    return 8 if math is Math.TF32X3 else math.itemsize  # TF32x3 splits each weight in two


def _room_in_one_block(math: Math, target: Target) -> int:
    """Returns the bytes of weights that a block holds. Those for tensor cores must also fit in shared memory."""
    if not math.has_tensor_cores(target):
        return REGISTER_BYTES
    return min(REGISTER_BYTES, target.shared_bytes - STATE_BYTES)


def _resident(layer: Layer, math: Math, context: TacticContext) -> list[Tactic]:
    """While there are SMs to spare, each sample gets one."""
    is_16_bit = math in (Math.FP16, Math.BF16) and context.target.has(Feature.AMPERE_MMA)
    if not is_16_bit or layer.weights is None or not suits_gluon(layer):
        return []
    directions, batch = map(context.hint, layer.result.shape[1:3])
    return [ResidentRnn(1 if directions * batch <= context.target.units else WIDEST_BATCH, math)]


def _persistent(k: int, math: Math, target: Target) -> list[Tactic]:
    warps, stages = max(k // 16, 2), 3 if target.has(Feature.ASYNC_COPY) else 1
    configs = [(warps, 1), (warps, stages), (2 * warps, stages), (2 * warps, 1)]
    return [PersistentRnn(num_warps, num_stages, math) for num_warps, num_stages in configs]


def _cooperative(layer: Layer, bytes_per_unit: int, math: Math, context: TacticContext) -> list[Tactic]:
    directions, batch, hidden = map(context.hint, layer.result.shape[1:])
    tactics = list[Tactic]()
    for block_hidden, num_warps in (16, 4), (32, 8), (8, 2), (4, 1):
        replicas = context.target.units // (directions * -(-hidden // block_hidden))
        if replicas and block_hidden * bytes_per_unit <= 2 * REGISTER_BYTES:
            block_batch = min(max(next_power_of_two(-(-batch // replicas)), 8), 32)
            tactics.append(CooperativeRnn(block_hidden, block_batch, replicas, num_warps, math))
    return tactics
