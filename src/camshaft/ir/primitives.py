"""The few operations that every model is made of.

A primitive is a plain value. Its sources are tensors in a graph and operands in a layer.
Expressions see the result's coordinates as `axes(shape)`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from camshaft.ir.extents import Extent, Shape
from camshaft.ir.scalars import FALSE, TRUE, Scalar, Source, accumulator, rewrite, walk

S = TypeVar("S", bound=Source)


class Primitive:
    pass


@dataclass(frozen=True)
class Input(Primitive):
    name: str


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    array: np.ndarray


@dataclass(frozen=True)
class View(Primitive, Generic[S]):
    """Elements of the source, found at `index`. It costs nothing where strides can express it.

    A view that only rearranges has an `inverse`: its own coordinates in terms of the source's.
    """

    source: S
    index: Shape
    inverse: Shape | None = None


@dataclass(frozen=True)
class Concat(Primitive, Generic[S]):
    parts: tuple[S, ...]
    axis: int


@dataclass(frozen=True)
class Compute(Primitive):
    """A primitive that a kernel computes. `body` gives each element of the result, so fusion is substitution."""

    body: Scalar


@dataclass(frozen=True)
class Map(Compute):
    """An elementwise computation or a gather: each element is `body` at its own coordinates."""


@dataclass(frozen=True)
class Reduction:
    """Combines `term` by add, mul, max or min. Later expressions see the result of reduction n as accumulator n."""

    combine: str
    term: Scalar


@dataclass(frozen=True)
class Reduce(Compute):
    """A reduction over a window: each element has its own accumulators, over `axes(window, "r")`."""

    window: Shape
    reductions: tuple[Reduction, ...]


@dataclass(frozen=True)
class Normalize(Compute):
    """A row reduction such as softmax. All elements of a row, which spans the dimensions `over`, share accumulators."""

    over: tuple[int, ...]
    reductions: tuple[Reduction, ...]


@dataclass(frozen=True)
class Scatter(Primitive, Generic[S]):
    """Combines a term for each point of `axes(window, "r")` into the result's element at `index`.

    A point whose index lies outside the result is dropped. Layout adds `onto`: the result's own memory, filled with
    the reduction's identity. If the combination is `set`, no two points may collide, and the other elements keep what
    their memory held: that is `onto`, if it is given, which layout then puts into the result's memory.
    """

    window: Shape
    index: tuple[Scalar, ...]
    reduction: Reduction
    onto: S | None = None


@dataclass(frozen=True)
class TopK(Primitive):
    """Top-k or NMS: each row lists the positions of its best candidates, `axes(window, "r")`, padded with -1.

    Only eligible candidates count, and of those only the best `depth`. For NMS, a candidate has `features` in FP32,
    such as its box. `is_suppressed` sees them as its first accumulators, and then those of an earlier selection.
    """

    window: Shape
    score: Scalar
    largest: bool
    is_eligible: Scalar = TRUE
    features: tuple[Scalar, ...] = ()
    is_suppressed: Scalar = FALSE
    depth: int | None = None

    def is_ahead(self, score: Scalar, other: Scalar, is_earlier: Scalar) -> Scalar:
        """Whether `score` ranks before `other`. A NaN counts as the largest, and the earlier candidate wins a tie."""
        low, high = (other, score) if self.largest else (score, other)
        wins, loses = ((a < b) | (a.equals(a) & ~b.equals(b)) for a, b in [(low, high), (high, low)])
        return wins | (~loses & is_earlier)


@dataclass(frozen=True)
class Compact(Primitive):
    """Stream compaction: each row lists the positions `axes(window, "r")` that meet the condition, padded with -1.

    The result's rows are as long as the window.
    """

    window: Shape
    condition: Scalar


@dataclass(frozen=True)
class Contraction(Compute, Generic[S]):
    """A GEMM or a convolution of `x` and `weights`. The body is its epilogue, and sees the sum as accumulator 0."""

    x: S
    weights: S
    is_exact: bool = dataclasses.field(default=False, kw_only=True)  # whether its rounding must stay the model's own


GATE_RUN = 8  # divides the width of a gated GEMM, whose kernels interleave its halves in runs of so many columns


@dataclass(frozen=True)
class MatMul(Contraction[S]):
    """A GEMM. `weights` is one matrix, or has the same batch dimensions as `x`.

    If it is `gated`, the weights are twice as wide as the result, and their second half gives accumulator 1.
    With a `partner` distance, accumulator 1 is the sum in column `n ^ partner`, as a rotary embedding needs.
    With `row_sums`, the next two accumulators are the sum of a row of `x`, and that of its squares.
    """

    gated: bool = False
    row_sums: bool = False
    partner: int = 0

    @property
    def is_paired(self) -> bool:
        """Whether an output is made of two columns."""
        return self.gated or self.partner > 0

    def columns_of(self, column: Extent) -> Shape:
        """The columns of the weights whose sums an output in this column sees."""
        if self.partner:
            return column, column + self.partner - column // self.partner % 2 * 2 * self.partner
        return (column, column + self.weights.shape[-1] // 2) if self.gated else (column,)


@dataclass(frozen=True)
class Mlp(Compute, Generic[S]):
    """Two GEMMs by `weights`, which is [2, hidden units, width]. The result is as wide as `x`.

    `hidden` is the first one's epilogue, as that of a `MatMul`, and `body` the second's.
    """

    x: S
    weights: S
    hidden: Scalar
    row_sums: bool = False


@dataclass(frozen=True)
class BackToBack(Compute, Generic[S]):
    """The `first` GEMM or convolution, and then a pointwise one by `second`, which is [channels, hidden units]."""

    first: Contraction[S]
    second: S

    def hidden_shape(self, shape: Shape) -> Shape:
        """The shape of the first one's result, given that of the second's."""
        hidden = self.second.shape[1]
        return (shape[0], hidden, *shape[2:]) if isinstance(self.first, Conv) else (*shape[:-1], hidden)


@dataclass(frozen=True)
class GemmNorm(Compute, Generic[S]):
    """The `first` GEMM, and then a norm of its rows.

    The body's accumulators are an element of the GEMM's result, the sum of its row, and the sum of the row's squares.
    """

    first: MatMul[S]


@dataclass(frozen=True)
class ExpandedDepthwise(Compute, Generic[S]):
    """A 1x1 convolution of `x`, whose epilogue is `hidden`, and a depthwise convolution of that, as in MobileNetV2.

    `weights` has a column for each channel of the result: the rows of the first matrix, and then the filter's taps.
    """

    x: S
    weights: S
    hidden: Scalar
    filter_shape: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[int, ...]


@dataclass(frozen=True)
class Conv(Contraction[S]):
    """A convolution in NCHW order. `pads` is the leading padding; the trailing padding follows from the shape.

    A rewrite that pads a group's weights with zeros gives the input and output channels of the `blocks` on their
    diagonal. A kernel may multiply by the zeros, but must not let that bring a NaN into a sum.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Shape
    groups: int = 1
    transposed: bool = False
    blocks: tuple[int, int] | None = None

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.x.shape[1] == self.groups


MASKED_SCORE = -32768.0  # a mask adds this or less to a score, or replaces the score by it
LOWEST_ROW_MAX = MASKED_SCORE / 2  # in a row with a higher score, masked keys have a weight of 0


@dataclass(frozen=True)
class KeyRange:
    """The keys that a query's masks leave: all before `start` and from `stop` on are masked.

    A kernel may skip those, unless the row's highest score is then at most `LOWEST_ROW_MAX`, as when all of its keys
    are masked. Where the range `is_dense`, no mask touches the keys in it, and their scores are `unmasked`.
    """

    start: Scalar
    stop: Scalar
    is_dense: Scalar
    unmasked: Scalar


@dataclass(frozen=True)
class Attention(Compute, Generic[S]):
    """`softmax(scores) @ values`, where `scores` sees `queries @ keys` as accumulator 0.

    In grouped-query attention, keys and values have fewer heads, and neighbouring query heads share them.
    """

    queries: S
    keys: S
    values: S
    scores: Scalar
    zeroes_nan: bool = False  # whether a row whose softmax is NaN, as when all its keys are masked, becomes 0
    key_range: KeyRange | None = None

    def head_in(self, operand: S, head: Sequence[Extent]) -> Shape:
        """The leading coordinates of the keys or values that a head of queries reads."""
        sizes = zip(head, self.queries.shape, operand.shape, strict=False)
        return tuple(
            at if query_heads == kv_heads else at // (query_heads // kv_heads) for at, query_heads, kv_heads in sizes
        )


@dataclass(frozen=True)
class GateGroup:
    """Part of a recurrent step: one state is multiplied by some gates' weights, and then states are updated."""

    state: int
    gates: tuple[int, ...]
    updates: tuple[tuple[int, Scalar], ...]


@dataclass(frozen=True)
class Recurrent(Primitive, Generic[S]):
    """An RNN cell run over a whole sequence.

    The result is [steps + states, direction, batch, hidden]: `output` at each step, then the last value of each
    state. `weights` is [direction, gate, from, to].

    Expressions see `axes((steps, *shape[1:]))`, state n as accumulator n, and the `gate_product` of each gate of
    their own group.
    """

    weights: S
    backwards: tuple[bool, ...]
    initial: tuple[Scalar, ...]
    gate_groups: tuple[GateGroup, ...]
    output: Scalar

    def step(self, iteration: Extent, direction: Extent, steps: Extent) -> Extent:
        """The position in the sequence that a direction works on in the given iteration."""
        is_backwards = self.backwards[0] + (self.backwards[-1] - self.backwards[0]) * direction
        return iteration + is_backwards * (steps - 1 - 2 * iteration)


def gate_product(gate: int) -> Scalar:
    """The placeholder for a state multiplied by one gate's weights."""
    return accumulator(-1 - gate)


P = TypeVar("P")


def _members(item: Any) -> Iterator[Scalar | Source]:
    if isinstance(item, Scalar | Source):
        yield item
    elif isinstance(item, tuple | Primitive | Reduction | GateGroup | KeyRange):
        for member in item if isinstance(item, tuple) else vars(item).values():
            yield from _members(member)


def _transform(item: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, Scalar | Source):
        return change(item)
    if isinstance(item, tuple):
        return tuple(_transform(member, change) for member in item)
    if dataclasses.is_dataclass(item) and not isinstance(item, Constant | type):
        return type(item)(**{name: _transform(member, change) for name, member in vars(item).items()})
    return item


def expressions(op: Primitive) -> list[Scalar]:
    return [member for member in _members(op) if isinstance(member, Scalar)]


def extents_of(op: Primitive) -> Shape:
    """The extents that a primitive holds outside its expressions."""
    return op.index if isinstance(op, View) else op.pads if isinstance(op, Conv) else getattr(op, "window", ())


def loads(op: Primitive) -> list[Scalar]:
    return [node for node in walk(*expressions(op)) if node.is_load]


def whole_sources(op: Primitive) -> list[Any]:
    """The sources that the primitive itself reads, as opposed to its expressions."""
    return [member for member in _members(op) if isinstance(member, Source)]


def sources(op: Primitive) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(whole_sources(op) + [load.value for load in loads(op)]))


def map_expressions(op: P, change: Callable[[Scalar], Scalar]) -> P:
    """The primitive with `change` applied to each of its expressions."""
    return _transform(op, lambda member: change(member) if isinstance(member, Scalar) else member)


def map_sources(op: P, change: Callable[[Any], Source]) -> P:
    """The primitive with `change` applied to each of its sources, including those that it loads."""

    def reload(node: Scalar) -> Scalar | None:
        if node.op == "padded":
            return change(node.value).padded(node.args[:-1], node.args[-1])
        return change(node.value)[node.args] if node.op == "load" else None

    return _transform(op, lambda member: rewrite(member, reload) if isinstance(member, Scalar) else change(member))
