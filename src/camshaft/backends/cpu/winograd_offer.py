"""Chooses Winograd's tiles by their rounding error, and ranks them and their blockings by a cost model."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from camshaft.backends.cook_toom import INTEGER_TILE, POINT_PAIRS
from camshaft.backends.cpu.int16_winograd import Int16Winograd
from camshaft.backends.cpu.microkernel import CACHE_LINE, microkernel_shapes, row_cycles
from camshaft.backends.cpu.winograd import Winograd
from camshaft.backends.cpu.winograd_steps import WinogradTactic, vectors_per_block
from camshaft.backends.gemm_problem import ConvProblem, as_gemm
from camshaft.backends.tactic import Tactic, TacticContext, ranked
from camshaft.ir.extents import ceil_divide
from camshaft.ir.indexing import concrete, round_up
from camshaft.ir.layer import Layer
from camshaft.ir.scalars import FLOAT32, UINT8
from camshaft.program.target import Feature, Target

MOST_AMPLIFICATION = 25.5  # of rounding errors, which then stay near 3e-6; F(6x6, 3x3) has 20
MAX_POINTS = 121  # in a tile, and so times as many weights as a 1x1 filter has
LONGEST_PHASE = 9  # taps
FEWEST_STRIDED_PIXELS = 400  # of the result; with fewer, the gain is not worth up to nine times the weights
MOST_ROWS = 9  # of a microkernel; the transformed input comes from L2, once for each panel
L3_FLOATS = 1_500_000  # of weights that a layer's later tasks still find there


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    conv = as_gemm(layer, aligned=True)
    if layer.weights is None or not isinstance(conv, ConvProblem) or len(conv.filter_shape) > 2:
        return []
    if conv.groups > 1 or conv.k_stride != 1 or set(conv.dilations) != {1}:
        return []
    # At the peak of FP32: two FMAs a cycle.
    direct_cycles = context.hint(layer.operations) / (4 * context.target.lanes) / context.target.units
    if conv.x.dtype == FLOAT32:
        return _float_offer(conv, context, direct_cycles)
    return _integer_offer(conv, context, direct_cycles) if conv.x.dtype == UINT8 and layer.has_small_sums else []


def _float_offer(conv: ConvProblem, context: TacticContext, direct_cycles: float) -> list[Tactic]:
    dimensions = list(zip(conv.filter_shape, conv.strides, strict=True))
    phase_taps = [-(-taps // stride) for taps, stride in dimensions]  # of the longest phase
    if not 1 < max(phase_taps) <= LONGEST_PHASE or any(taps < stride for taps, stride in dimensions):
        return []
    if context.hint(conv.k) < 16 or conv.is_exact or conv.blocks:
        return []
    if set(conv.strides) != {1} and context.hint(conv.m) < FEWEST_STRIDED_PIXELS:
        return []
    limit = direct_cycles * (1.9 if set(conv.strides) == {1} else 1.3)
    return _ranked(Winograd, conv, _output_tiles(conv, phase_taps), context, limit)


def _integer_offer(conv: ConvProblem, context: TacticContext, direct_cycles: float) -> list[Tactic]:
    """INT16 has half the rate of VNNI's INT8, which F(4x4, 3x3) more than makes up for. AMX is out of its reach."""
    target = context.target
    if target.architecture != "x86_64" or target.has(Feature.AMX) or context.hint(conv.k) < 2 * target.lanes:
        return []
    if set(conv.strides) != {1} or max(conv.filter_shape) not in (2, 3):
        return []
    tile = tuple(INTEGER_TILE + 1 - taps if taps > 1 else 1 for taps in conv.filter_shape)
    if target.has(Feature.VNNI):
        return _ranked(Int16Winograd, conv, [tile], context, direct_cycles / 4 * 1.15)
    spare = dataclasses.replace(target, registers=target.registers - 1)  # each product passes through a register
    return _ranked(Int16Winograd, conv, [tile], dataclasses.replace(context, target=spare), direct_cycles / 2 * 1.5)


def _ranked(
    kind: type[WinogradTactic],
    conv: ConvProblem,
    tiles: Iterable[tuple[int, ...]],
    context: TacticContext,
    limit: float,
) -> list[Tactic]:
    """The tactics that promise to take fewer cycles than the limit."""
    (n, batch), target = concrete([conv.n, conv.batch]), context.target
    cycles = {
        tactic: _cycles(tactic, sizes, target)
        for tile in tiles
        for n_blocks in {1, min(target.units, batch * n // 64 or 1)}
        for sizes in [_sizes(kind, conv, tile, n_blocks, context)]
        for tactic in _blockings(kind, tile, n_blocks, sizes, target)
    }
    promising = {tactic: cost for tactic, cost in cycles.items() if cost < limit}
    return [*ranked(promising, kind=lambda tactic: (*sorted(tactic.output_tile), tactic.n_blocks))]


def _output_tiles(conv: ConvProblem, phase_taps: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The tiles that are accurate enough. Of the sizes that cover an image in as many steps, the smallest is taken."""
    choices = []
    for taps, extent in zip(phase_taps, conv.m_shape[1:], strict=True):
        sizes = range(max(POINT_PAIRS) - taps + 1, 1, -1) if taps > 1 else [1]
        choices.append({ceil_divide(extent, size): size for size in sizes}.values())
    for tile in itertools.product(*choices):
        by_axis = Winograd.transforms(conv, tile)
        is_accurate = math.prod(each.amplification for each in by_axis) <= MOST_AMPLIFICATION
        if is_accurate and math.prod(len(each.input) for each in by_axis) <= MAX_POINTS:
            yield tile


class _Sizes(NamedTuple):
    """The number and the sizes of the GEMMs in one N block."""

    points: int
    m: int
    k: int  # words
    n_vectors: int


def _sizes(
    kind: type[WinogradTactic], conv: ConvProblem, tile: tuple[int, ...], n_blocks: int, context: TacticContext
) -> _Sizes:
    k, samples, *image = map(context.hint, (conv.k, *conv.m_shape))
    points = math.prod(len(each.input) for each in kind.transforms(conv, tile))
    m = samples * math.prod(-(-extent // size) for extent, size in zip(image, tile, strict=True))
    return _Sizes(points, m, -(-k // kind.per_word), vectors_per_block(conv, context.target.lanes, n_blocks))


def _blockings(
    kind: type[WinogradTactic], tile: tuple[int, ...], n_blocks: int, sizes: _Sizes, target: Target
) -> Iterator[WinogradTactic]:
    """Tactics whose scratch memory is from one to several times what the cache holds."""
    points, m, k, n_vectors = sizes
    for times in 1, 2, 6:
        m_blocks = -(-m // max(times * _cached_floats(target) // (points * max(k, n_vectors * target.lanes)), 6))
        m_blocks = min(round_up(m_blocks * n_blocks, target.units) // n_blocks or 1, m)
        rows = -(-m // m_blocks)
        tile_m, vectors = microkernel_shapes(target, rows, n_vectors, MOST_ROWS)[0]
        yield kind(tile, tile_m, vectors, -(-rows // tile_m), n_blocks)


def _cached_floats(target: Target) -> int:
    """The floats that stay in L2 while weights stream through it. Processors with wider vectors have larger caches."""
    return 8192 * max(target.lanes, 8)


def _cycles(tactic: WinogradTactic, sizes: _Sizes, target: Target) -> float:
    """The layer's time. The factors are fitted to timings of 40 layers on a Zen 3."""
    points, m, k, n_vectors = sizes
    tiles = -(-m // tactic.tile_m)
    m_blocks, weights = -(-tiles // tactic.m_tiles), points * k * n_vectors * target.lanes
    multiplying = tiles * points * (k + 4) * row_cycles(target, tactic.tile_m, tactic.vectors, n_vectors)
    is_in_l3 = weights * tactic.n_blocks <= L3_FLOATS
    fetching = weights / CACHE_LINE * (16 + (m_blocks - 1) * (6 if is_in_l3 else 9.5))
    scratch = tactic.m_tiles * tactic.tile_m * points * max(k, n_vectors * target.lanes)
    per_pass = 2.2 + 0.65 * min(max(scratch / _cached_floats(target) - 1, 0), 2.5)
    passes = sum(size > 1 for size in tactic.output_tile)
    transforming = tiles * tactic.tile_m * points * (k / target.lanes + 0.8 * n_vectors) * passes * per_pass
    n_block = max(multiplying, fetching) + 0.37 * min(multiplying, fetching) + transforming
    waves = math.ceil(m_blocks * tactic.n_blocks / target.units)
    busiest = waves * tactic.m_tiles / tiles if tactic.n_blocks % target.units else tactic.n_blocks / target.units
    return n_block * busiest
