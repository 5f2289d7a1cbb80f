"""Writes the body of a Triton function: statements, blocks and variables with fresh names."""

import collections
import contextlib
import dataclasses
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import TypeVar

from camshaft.backends.cuda.tile import PointerTile, Tile

T = TypeVar("T", Tile, PointerTile)


class SourceWriter:
    """Every variable gets its name here, so pieces of code cannot clash, however many share a kernel."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._indent = 1
        self._temporaries = itertools.count()
        self._hints = collections.Counter[str]()
        self._named = collections.ChainMap[str, str]()  # the variable of each pure expression in scope

    def write(self, statement: str) -> None:
        self.lines.append(textwrap.indent(statement, "    " * self._indent))

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """The body of an `if`, a `for` or a `while`."""
        self.write(f"{header}:")
        self._indent += 1
        self._named = self._named.new_child()
        yield
        self._indent -= 1
        self._named = self._named.parents

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[str]]:
        """What is written inside goes to the list that this yields, and reuses no expression from outside."""
        outer, named, self.lines, self._named = self.lines, self._named, [], collections.ChainMap()
        yield self.lines
        self.lines, self._named = outer, named

    @contextlib.contextmanager
    def prologue(self) -> Iterator[None]:
        """What is written inside goes ahead of all other lines."""
        with self.apart() as first:
            yield
        self.lines[:0] = first

    def temporary(self, prefix: str = "v") -> str:
        """A fresh name that says nothing of its value, such as `v7`."""
        return f"{prefix}{next(self._temporaries)}"

    def fresh(self, hint: str) -> str:
        """A fresh name that is made from the hint, such as `acc_0`."""
        self._hints[hint] += 1
        return f"{hint}_{self._hints[hint] - 1}"

    def variable(self, initial: T, hint: str = "") -> T:
        """A new variable that holds the present value of `initial`. It may be assigned again."""
        variable = dataclasses.replace(initial, name=self.fresh(hint) if hint else self.temporary())
        self.assign(variable, initial)
        return variable

    def assign(self, variable: T, value: T) -> None:
        """Triton wants a variable to keep its type and its shape through a loop or a branch."""
        assert (variable.dtype, variable.shape) == (value.dtype, value.shape), f"{variable!r} = {value!r}"
        self.write(f"{variable} = {value}")

    def split_in_four(self, quads: Tile) -> list[Tile]:
        """Splits a tile along its last two dimensions, which are 2 by 2. The parts are in row-major order."""
        (first, third), (second, fourth) = map(self.split, self.split(quads))
        return [first, second, third, fourth]

    def split(self, pairs: Tile) -> list[Tile]:
        """Splits a tile along its last dimension, which is 2."""
        parts = [Tile(self.fresh("part"), pairs.dtype, pairs.shape[:-1]) for _ in range(2)]
        self.write(f"{parts[0]}, {parts[1]} = tl.split({pairs})")
        return parts

    def split_columns(self, matrix: Tile, width: int) -> list[Tile]:
        """Splits a matrix into runs of so many columns, from left to right."""
        rows, columns = matrix.shape
        if columns == width:
            return [matrix]
        halves = matrix.reshaped((rows, 2, columns // 2)).permuted(0, 2, 1)
        return [run for half in self.split(halves) for run in self.split_columns(half, width)]

    def join_columns(self, runs: Sequence[Tile]) -> Tile:
        """The inverse of `split_columns`."""
        if len(runs) == 1:
            return runs[0]
        left, right = self.join_columns(runs[: len(runs) // 2]), self.join_columns(runs[len(runs) // 2 :])
        rows, columns = left.shape
        pairs = Tile(f"tl.join({left}, {right})", left.dtype, (rows, columns, 2))
        return self.variable(pairs.permuted(0, 2, 1).reshaped((rows, 2 * columns)))

    def let(self, value: T) -> T:
        """Names a pure expression, reusing the name of an equal one in scope.

        The expression must not read a variable that is assigned later on: copy that with `variable` first.
        """
        if value.name.isidentifier():
            return value
        if value.name not in self._named:
            self._named[value.name] = self.variable(value).name
        return dataclasses.replace(value, name=self._named[value.name])
