"""How an operator is declared, and what its function may ask of the node it lowers.

The function gets the node, then the inputs by position (None for one left out) and the
attributes by name. An attribute that a later opset made an input is simply the same parameter.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from camshaft.errors import ModelError, UnsupportedError
from camshaft.ir import extents
from camshaft.ir.compose import (
    broadcast_index,
    from_elements,
    generate,
    known_extents,
    make,
    narrow,
    reshape,
    view,
)
from camshaft.ir.dtypes import is_float
from camshaft.ir.extents import LARGEST_SIZE, Compound, Extent, Shape, SymbolicDim, as_atom, at_most, bounds
from camshaft.ir.guards import DO_NOT_BROADCAST, ShapeGuard
from camshaft.ir.host_ops import ReadSizes
from camshaft.ir.indexing import axes, is_static
from camshaft.ir.primitives import Map
from camshaft.ir.scalars import INT64, Scalar
from camshaft.ir.scopes import HostOp, Scope
from camshaft.ir.tensor import Tensor
from camshaft.lowering import lower_bounds
from camshaft.lowering.inputs import Inputs
from camshaft.lowering.operands import (
    Integers,
    elements_of,
)
from camshaft.lowering.ranks.assumptions import Assumptions
from camshaft.lowering.size_arithmetic import truncated

F = TypeVar("F", bound=Callable[..., Any])

LONGEST_SUM = 16  # of symbolic dimensions in one extent; so many come only from data
MOST_LEAVES = 48  # of one extent's tree
LONGEST_OPEN_LIST = 6  # entries of a shape whose own length is symbolic
OPERATORS: dict[str, Callable[..., Any]] = {}  # each gives a tensor, or a list of results


def unknown_form(mismatch: TypeError) -> UnsupportedError:
    """The error for a node whose inputs or attributes do not fit its function's signature."""
    return UnsupportedError(f"this form of it is not known ({mismatch})")


def check_attributes(function: Callable[..., Any], attributes: Mapping[str, Any]) -> None:
    """Raises `UnsupportedError` if the function has no parameter for one of the attributes."""
    try:
        inspect.signature(function).bind_partial(**attributes)
    except TypeError as error:
        raise unknown_form(error) from None


def takes_attributes(function: F) -> F:
    """Marks a function that operators pass their attributes on to, so that an unknown one causes fallback."""

    @functools.wraps(function)
    def checked(*args: Any, **attributes: Any) -> Any:
        if attributes:
            check_attributes(function, attributes)
        return function(*args, **attributes)

    return cast(F, checked)


def operator(*names: str) -> Callable[[F], F]:
    """Registers a function for operators, named as `Relu` or `com.microsoft.FusedConv`."""

    def register(function: F) -> F:
        function = takes_attributes(function)
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass
class Node:
    """The node being lowered, through which an operator adds shape guards and host ops to its scope."""

    label: str
    op_type: str
    opset: int
    wanted: Sequence[bool]  # for each output, whether the model gave it a name
    scope: Scope
    inputs: Inputs
    assumed: Assumptions

    def require(self, slack: Extent, message: str, *quoted: Extent, may_wait: bool = False) -> None:
        """Requires `slack >= 0`. What cannot be decided now becomes a shape guard."""
        if at_most(slack, -1):
            raise ModelError(message.format(*quoted))
        if not at_most(0, slack):
            label = self.label.replace("{", "{{").replace("}", "}}")
            self.scope.guards.append(ShapeGuard(slack, f"{label}: {message}", quoted, may_wait))
            self.scope.lower_bounds |= lower_bounds.implied_bounds(slack, self.scope.lower_bounds)

    def simplified(self, extent: Extent) -> Extent:
        """The extent in a form that is equal wherever the guards so far hold."""
        return lower_bounds.simplified(extent, self.scope.lower_bounds)

    def same(self, first: Extent, second: Extent, what: str) -> Extent:
        """Requires two extents to be equal, and returns the simpler one."""
        for slack in first - second, second - first:
            self.require(slack, what + " must be equal, but are {} and {}", first, second)
        simpler, other = sorted((first, second), key=_complexity)
        if isinstance(atom := as_atom(other), Compound) and atom.op == "broadcast" and simpler in atom.args:
            self.scope.resolved_broadcasts[other] = simpler
        return simpler

    def quotient(self, whole: Extent, divisor: Extent, what: str) -> Extent:
        """Requires a division to be exact, and returns its quotient."""
        rest = whole - whole // divisor * divisor
        self.require(-rest, what + " must be a multiple of {}, but is {}", divisor, whole)
        return whole // divisor

    def either(self, size: Extent, first: Extent, second: Extent, what: str) -> None:
        """Requires `size` to equal one of two extents."""
        mismatch = (size - first) * (size - second)
        self.require(-mismatch * mismatch, what + " must be {} or {}, but is {}", first, second, size)

    def sizes(self, values: Integers, signed: bool = False, most: Extent = LARGEST_SIZE) -> list[Extent]:
        """Integers as extents. Those that depend on data are read when the engine runs, which ends a segment.

        `most` is for counts, which cannot exceed it whatever the data are.
        """
        if not isinstance(values, Tensor):
            return list(values)
        if (found := known_extents(values)) is not None:
            return found
        if not is_static(values.shape):
            return self.sizes(self.short_list(values), signed)
        known = [truncated(element.to(INT64)) for element in elements_of(values)]
        if None not in known:
            return [extent for extent in known if extent is not None]
        flat = reshape(values, [len(known)])
        high = int(min(max(bounds(most)[1], 1), LARGEST_SIZE))
        read_back = [self.inputs.new_data_dim(-LARGEST_SIZE if signed else 0, high) for _ in known]
        sizes = [size.value if extent is None else extent for extent, size in zip(known, read_back, strict=True)]
        is_unknown = from_elements([extent is None for extent in known], flat.shape)
        unknown = generate(flat.shape, lambda i: is_unknown[i] * flat[i].to(INT64))
        self.scope.host_ops.append(HostOp(self.label, ReadSizes(tuple(read_back)), [unknown], sizes=read_back))
        return sizes

    def short_list(self, values: Tensor) -> Tensor:
        """A list with an entry for each dimension, at a fixed length. The node is lowered once for each length."""
        if is_static(values.shape):
            return values
        longest = next((n for n in range(LONGEST_OPEN_LIST) if at_most(values.size, n)), LONGEST_OPEN_LIST)
        for length in range(longest, -1, -1):
            if self.assumed.decide(values.size - length, is_likely_zero=True):
                return narrow(reshape(values, [values.size]), 0, 0, length)
        raise ModelError(f"a list of sizes whose length is symbolic can have at most {LONGEST_OPEN_LIST} entries")

    def size(self, value: Scalar) -> Extent:
        return self.sizes(generate((), lambda _: value.to(INT64)))[0]

    def abbreviated(self, extent: Extent) -> Extent:
        """Replaces a long extent, as the sum of all classes' boxes, by a new dimension, to keep proofs quick."""
        if not _is_long(extent) or not _is_long(extent := self.simplified(extent)):
            return extent
        if extent not in self.scope.abbreviations:
            size = self.inputs.new_data_dim(0)
            value = from_elements([extent], (1,))
            self.scope.host_ops.append(HostOp(self.label, ReadSizes((size,)), [value], sizes=[size]))
            self.scope.abbreviations[extent] = size.value
        return self.scope.abbreviations[extent]

    def with_short_extents(self, x: Tensor) -> Tensor:
        """The tensor with each long extent abbreviated, so that none can grow from node to node without bound."""
        shape = tuple(map(self.abbreviated, x.shape))
        return x if shape == x.shape else view(x, shape, axes(shape))

    def broadcast(self, *shapes: Shape) -> Shape:
        """The shape that the shapes broadcast to, guarded where that depends on symbolic dimensions."""
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        return tuple(self._common([extent for extent in dict.fromkeys(column) if extent != 1]) for column in columns)

    def _common(self, sizes: list[Extent]) -> Extent:
        candidates = [size for size in sizes if not _is_capped(size, sizes)] or [1]
        if len(candidates) > 1:
            candidates = list(map(self.simplified, candidates))
            never_one = [size for size in candidates if lower_bounds.is_at_least(size, 2, self.scope.lower_bounds)]
            candidates = [min(never_one, key=_complexity)] if never_one else candidates
        common = extents.broadcast(*candidates)
        common = self.inputs.resolved_broadcasts.get(common, common)
        for size in sizes:
            mismatch = (size - common) * (size - 1)
            self.require(-mismatch * mismatch, DO_NOT_BROADCAST, size, common)
        return common

    def map(self, function: Callable[..., Scalar], *operands: Tensor) -> Tensor:
        """Applies a scalar function to tensors that broadcast. A float result has the first float operand's type."""
        shape = self.broadcast(*(operand.shape for operand in operands))
        body = function(*(x[broadcast_index(axes(shape), x.shape, shape)] for x in operands))
        floats = [x.dtype for x in operands if is_float(x.dtype) and is_float(body.dtype)]
        return make(Map(body), shape, floats[0] if floats else body.dtype)


def _is_long(extent: Extent) -> bool:
    if isinstance(extent, int) or not all(isinstance(each, SymbolicDim) for each in extents.variables(extent)):
        return False
    return len(extents.variables(extent)) > LONGEST_SUM or extents.leaf_count(extent) > MOST_LEAVES


def _complexity(extent: Extent) -> tuple[bool, int]:
    return not isinstance(extent, int), len(str(extent))


def _is_capped(size: Extent, others: list[Extent]) -> bool:
    """Whether the size is another one cut off at a limit, as in a slice of a table of positions."""
    atom = as_atom(size)
    if not isinstance(atom, Compound) or atom.op != "min":
        return False
    return any(other in atom.args and all(a == other or at_most(2, a) for a in atom.args) for other in others)
