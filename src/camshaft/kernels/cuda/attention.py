"""Flash attention: a block of queries walks the keys with a running softmax."""

from dataclasses import dataclass

from camshaft.graph.extents import ceil_divide, product
from camshaft.graph.indexing import axes, bind, concrete
from camshaft.graph.layer import Layer
from camshaft.graph.primitives import Attention
from camshaft.kernels.cuda.dots import BYTES_IN, dot, math_for
from camshaft.kernels.cuda.writer import Writer, power_of_two
from camshaft.kernels.reads import with_reads
from camshaft.kernels.tactic import Code, Machine, Tactic


@dataclass(frozen=True)
class Flash(Tactic):
    queries: int
    keys: int
    warps: int
    stages: int
    math: str = "fp16"

    def generate(self, layer: Layer, target: str) -> Code:
        code, op = Writer(layer, target), layer.op
        assert isinstance(op, Attention)
        *heads, length, width = layer.result.shape
        depth, count = op.keys.shape[-2:]
        wide, deep = (max(power_of_two(size), 16) for size in concrete([width, depth]))
        order = (*heads, ceil_divide(length, self.queries))
        *head, block = code.coordinates(code.task(product(order)), order)
        row = code.span(block * self.queries, self.queries, length, "[:, None]")
        across, down = (code.span(0, deep, depth, along) for along in ("[None, :]", "[:, None]"))
        column = code.span(0, wide, width, "[None, :]")
        code.await_inputs()
        queries = code.tile(op.queries, op.queries.address((*head, row, across)), [row, across], (self.queries, deep))
        code.write(f"""
            peak = tl.full([{self.queries}, 1], float("-inf"), tl.float32)
            weight = tl.zeros([{self.queries}, 1], tl.float32)
            total = tl.zeros([{self.queries}, {wide}], tl.float32)
        """)
        with code.loop(ceil_divide(count, self.keys)) as step:
            key, item = (code.span(step * self.keys, self.keys, count, along) for along in ("[None, :]", "[:, None]"))
            keys = code.tile(op.keys, op.keys.address((*head, down, key)), [down, key], (deep, self.keys))
            values = code.tile(op.values, op.values.address((*head, item, column)), [item, column], (self.keys, wide))
            at = bind(axes((*heads, length, count)), (*head, row, key))
            scores = code.value(with_reads(op.scores), at, [code.let(dot(queries, keys, None, self.math))])
            if mask := code.mask_of(key):
                scores = code.let(f'tl.where({mask}, {scores}, float("-inf"))')
            # While all of a row's keys are masked, its peak is -inf, which must not be subtracted.
            code.write(f"""
                higher = tl.maximum(peak, tl.max({scores}, 1, keep_dims=True))
                shift = tl.where(higher == float("-inf"), 0.0, higher)
                shares = tl.exp({scores} - shift)
                fade = tl.exp(peak - shift)
                weight = weight * fade + tl.sum(shares, 1, keep_dims=True)
                total = {dot("shares", values, "total * fade", self.math)}
                peak = higher
            """)
        code.release_next()
        index = (*head, row, column)
        mixed = code.snapshot(f"total * (1 / weight) if {code.index(count)} > 0 else total")
        value = code.value(with_reads(op.body), bind(axes(layer.result.shape), index), [mixed])
        code.put(layer.result.address(index), value, [row, column], (self.queries, wide))
        return code.finish(product(order), self.warps, self.stages)


def offer(layer: Layer, machine: Machine) -> list[Tactic]:
    op = layer.op
    if not isinstance(op, Attention):
        return []
    kind = math_for(op.values.dtype, machine.precision)
    rows, count = machine.usually(product(layer.result.shape[:-1])), machine.usually(op.keys.shape[-1])
    smallest = Flash(16, 16, 4, 1, kind)  # fits any GPU at any head size
    width = power_of_two(max(concrete([op.queries.shape[-1], op.values.shape[-1]])))
    keys = max(min(power_of_two(count), (8192 if BYTES_IN[kind] == 2 else 2048) // width, 128), 16)
    tiles = (
        [(64, keys, 4), (128, min(keys, 64), 8), (64, min(keys, 64), 4)]
        if rows >= 64 * machine.units
        else [(16, keys, 4), (64, keys, 4), (32, keys, 4)]
    )
    return list(dict.fromkeys([*(Flash(*tile, 2, kind) for tile in tiles), smallest]))
