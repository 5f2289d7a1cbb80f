"""The GEMMs of a `Linear` that are worth timing, by a rough cost model."""

import itertools
import math

from camshaft.backends.cuda.linear_gemm import LinearGemm, plain_input
from camshaft.backends.cuda.linear_parts import ColumnTile
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.backends.cuda.tile import next_power_of_two
from camshaft.backends.linear_problem import LinearProblem
from camshaft.backends.tactic import Tactic, TacticContext, ranked
from camshaft.ir.layer import Layer
from camshaft.ir.linear import Linear
from camshaft.ir.scalars import FLOAT32, HALF_TYPES, DType, variables, walk
from camshaft.passes.linear import FEW_ROWS
from camshaft.passes.precision import STORAGE_TYPES
from camshaft.program.target import Feature

MOST_TIMED_WITH_PROLOGUE = 3
VECTOR = 8  # 16-bit elements that a thread loads at once
# block_m, block_n, block_k, num_warps, num_stages, swap_ab
CONFIGS = [
    (16, 16, 256, 4, 3, False), (16, 32, 256, 4, 3, False), (16, 32, 128, 2, 4, True), (16, 64, 128, 4, 4, True),
    (32, 32, 128, 4, 3, False), (32, 64, 128, 4, 3, True), (64, 32, 128, 4, 3, False), (64, 64, 64, 4, 4, True),
    (64, 64, 128, 4, 3, False), (128, 32, 64, 4, 3, False), (128, 64, 64, 4, 4, True), (128, 128, 64, 8, 3, True),
    (256, 64, 64, 8, 3, False), (256, 128, 64, 8, 3, True),
]  # fmt: skip


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    if not isinstance(layer.op, Linear):
        return []
    problem, target = LinearProblem(layer), context.target
    arithmetic = Math.of(_operand_type(problem, context.precision), target, context.precision)
    longest_k = max(next_power_of_two(problem.k), 32) if arithmetic.has_tensor_cores(target) else 16
    smallest = LinearGemm(16, 16, min(longest_k, 32), 2, 1, arithmetic)  # fits any GPU
    if plain_input(problem) is None and not problem.packed and context.hint(problem.space.m) > FEW_ROWS:
        return [*_with_prologue(problem, arithmetic, longest_k, context)[:MOST_TIMED_WITH_PROLOGUE], smallest]
    costs = {}
    for block_m, block_n, fp16_block_k, num_warps, stages, swap_ab in CONFIGS:
        block_k = min(fp16_block_k * 2 // arithmetic.itemsize, longest_k)
        num_stages = stages if target.has(Feature.ASYNC_COPY) else 1
        tactic = LinearGemm(block_m, block_n, block_k, num_warps, num_stages, arithmetic, swap_ab)
        costs[tactic] = _estimated_cycles(tactic, problem, context)
    return [*ranked(costs, lambda tactic: (tactic.block_m, tactic.block_n)), smallest]


def _operand_type(problem: LinearProblem, precision: str) -> DType:
    """The type that both sides are multiplied in. An input that was kept in FP32 may need its range."""
    if not problem.packed:
        return problem.stored.dtype
    stored = plain_input(problem)
    if stored is None:
        return STORAGE_TYPES.get(precision, FLOAT32)
    return stored.dtype if stored.dtype in HALF_TYPES else FLOAT32


def _estimated_cycles(tactic: LinearGemm, problem: LinearProblem, context: TacticContext) -> float:
    """A rough cost model of an SM. It only has to get the winner into the first few."""
    target, itemsize = context.target, tactic.math.itemsize
    columns = problem.products * tactic.block_n
    stage_bytes = (tactic.block_m * itemsize + columns * problem.weight_bits / 8) * tactic.block_k
    shared_bytes = stage_bytes * tactic.num_stages + columns * tactic.block_k * itemsize
    accumulators = tactic.block_m * columns / (32 * tactic.num_warps)
    has_tensor_cores = tactic.math.has_tensor_cores(target)
    most_shared_bytes = target.shared_bytes * (0.5 if itemsize > 2 else 1)
    if shared_bytes > most_shared_bytes or accumulators > (128 if has_tensor_cores else 32):
        return math.inf
    blocks = ColumnTile.count(problem, tactic.block_n) * -(-context.hint(problem.space.m) // tactic.block_m)
    multiplying = tactic.block_m * columns / (1800 if has_tensor_cores else 100) * itemsize / 2
    unpacking = columns / 16 if problem.packed else 0
    per_iteration = max((multiplying + unpacking) * tactic.block_k, stage_bytes / 40) + 100
    return -(-blocks // target.units) * (-(-problem.k // tactic.block_k) * per_iteration + 1500)


def _with_prologue(problem: LinearProblem, arithmetic: Math, longest_k: int, context: TacticContext) -> list[Tactic]:
    """The tactics for a narrow GEMM whose prologue is most of the work, and is repeated by each tile along N."""
    target, nodes, rows = context.target, walk(problem.x), set(problem.space.row_axes)
    loads = sum(node.op == "read" and not rows.isdisjoint(variables(node)) for node in nodes)
    instructions = 2 * loads + sum(node.dtype == FLOAT32 and node.op not in ("read", "literal") for node in nodes)
    # A pipeline would keep each tap of a stencil in shared memory, and fetch it past the L1 cache.
    stages, most_inputs = (3, 32) if loads <= 2 and target.has(Feature.ASYNC_COPY) else (1, 16)
    widths = [each for each in (16, 32, 64, 128, 256) if each == 16 or each < 2 * problem.space.width]
    lengths = [each for each in (32, 64, 128, 256) if each <= longest_k]
    costs = {}
    for block_m, block_n, block_k in itertools.product((16, 32, 64, 128), widths, lengths):
        columns, iterations = problem.products * block_n, -(-problem.k // block_k)
        num_warps = 8 if block_m * columns > 8192 else 4
        inputs, outputs = (block_m * each // (32 * num_warps) for each in (block_k, columns))  # of a thread
        stage_bytes = (loads * block_m + columns) * block_k * arithmetic.itemsize
        if not VECTOR <= inputs <= most_inputs or outputs > 64 or 2 * stages * stage_bytes > target.shared_bytes:
            continue
        blocks = ColumnTile.count(problem, block_n) * -(-context.hint(problem.space.m) // block_m)
        per_iteration = block_m * block_k * (instructions / 128 + columns / 1000) + stage_bytes / 100
        work = -(-blocks // target.units) * (iterations * per_iteration + block_m * columns / 12)
        latency = iterations * (per_iteration + 700 / stages)
        costs[LinearGemm(block_m, block_n, block_k, num_warps, min(stages, iterations), arithmetic)] = work + latency
    return [*ranked(costs, lambda tactic: (tactic.block_m, tactic.block_n))]
