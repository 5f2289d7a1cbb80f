"""Calls: kernel launches with all their numbers filled in, as both devices read them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from camshaft.host.dsl import Field, Record, Words
from camshaft.ir.extents import Extent, SymbolicDim, maximum
from camshaft.program.program import DIRECTIONS, Kernel, TensorMap

LARGEST_TMA_RANK = 5


class NativeCall(Record):
    function = Field()
    arguments = Field()
    tasks = Field()
    elements = Field()  # with none, the call is skipped
    # On a CPU
    work = Field()
    scratch = Field()  # bytes for each thread
    chunks = Field()
    # On a GPU
    argument_count = Field()
    block_threads = Field()
    shared_bytes = Field()
    is_cooperative = Field()
    map_count = Field()
    maps = Field()
    dependency_count = Field()
    dependencies = Field()


class NativeTensorMap(Record):
    """The arguments of `cuTensorMapEncodeTiled`. Dimensions are listed from the fastest."""

    argument = Field()  # which of the kernel's it is
    element_type = Field()
    rank = Field()
    data = Field()
    swizzle = Field()
    shape = Words(LARGEST_TMA_RANK)
    strides = Words(LARGEST_TMA_RANK)  # in bytes, without the first
    box = Words(3)  # as 32-bit numbers
    steps = Words(3)  # likewise


class Relocation(NamedTuple):
    """A word that is known only when the program runs: `values[base] + values[offset] + addend`."""

    base: int = 0
    offset: int = 0
    addend: int = 0


Value: TypeAlias = int | Relocation


def plus(left: Value, right: Value) -> Value:
    if isinstance(left, int):
        return left + right if isinstance(right, int) else right._replace(addend=right.addend + left)
    if isinstance(right, int):
        return plus(right, left)
    assert not left.offset and not right.offset
    return Relocation(left.base, right.base, left.addend + right.addend)


@dataclass(frozen=True)
class CallSite:
    kernel: Kernel
    function: Value
    pointers: Sequence[Value]
    workspace: Value  # an address, on a GPU
    elements: Value
    work: Value
    code: int  # from 1, by which a bad index is traced to it
    after: Sequence[int]  # the calls that must have ended


@dataclass(frozen=True)
class CallBlock:
    """Lays calls out as one block of words: their records, and then what those point to."""

    start: Value  # the block's own address
    status: Value
    counters: Value
    evaluate: Callable[[Extent], Value]
    on_gpu: bool

    def words(self, sites: Sequence[CallSite]) -> list[Value]:
        records, rest = list[Value](), list[Value]()

        def append(words: Sequence[Value]) -> Value:
            rest.extend(words)
            return plus(self.start, 8 * (len(sites) * NativeCall.WORDS + len(rest) - len(words)))

        waits, marks = (_direct_dependencies(sites), _marks(sites)) if self.on_gpu else ([], [])
        for number, (site, counters) in enumerate(zip(sites, counter_offsets([s.kernel for s in sites]), strict=False)):
            kernel = site.kernel
            fields = {"function": site.function, "tasks": self.evaluate(kernel.tasks), "elements": site.elements}
            sizes = [self.evaluate(SymbolicDim(size).value) for size in kernel.sizes]
            if not self.on_gpu:
                arguments = [*site.pointers, self.status, DIRECTIONS * site.code, *sizes]
                fields |= {"work": site.work, "scratch": self.evaluate(kernel.workspace)}
            else:
                own_counters = plus(self.counters, self.evaluate(counters))
                arguments, maps = [*site.pointers, site.workspace, own_counters, self.status, marks[number], *sizes], []
                for each in kernel.maps:
                    maps += self._tensor_map(each, len(arguments), site.pointers[each.slot])
                    arguments += [0, *map(self.evaluate, each.shape + each.strides)]
                arguments += [0, 0]  # Triton's scratch pointers
                fields |= {
                    "argument_count": len(arguments),
                    "block_threads": 32 * kernel.warps,
                    "shared_bytes": kernel.shared_bytes,
                    "is_cooperative": int(kernel.cooperative_blocks > 0),
                    "map_count": len(kernel.maps),
                    "maps": append(maps),
                    "dependency_count": len(waits[number]),
                    "dependencies": append(waits[number]),
                }
            records += _record(NativeCall, arguments=append(arguments), **fields)
        return records + rest

    def _tensor_map(self, each: TensorMap, argument: int, data: Value) -> list[Value]:
        size, steps = each.dtype.itemsize, each.steps or (1,) * len(each.shape)
        return _record(
            NativeTensorMap,
            argument=argument,
            element_type={1: 0, 2: 1, 4: 2, 8: 4}[size],  # the unsigned types: a copy cares only for the size
            rank=len(each.shape),
            data=data,
            swizzle=each.swizzle,
            shape=[self.evaluate(maximum(extent, 1)) for extent in reversed(each.shape)],
            strides=[self.evaluate(stride * size) for stride in reversed(each.strides[:-1])],
            box=_in_pairs([length * step for length, step in zip(each.box or each.block, steps, strict=True)][::-1]),
            steps=_in_pairs(steps[::-1]),
        )


def _marks(sites: Sequence[CallSite]) -> list[int]:
    """Each call takes its tiles in the opposite direction to the last call that it follows."""
    marks = list[int]()
    for site in sites:
        marks.append(DIRECTIONS * site.code + (not site.after or marks[max(site.after)] % DIRECTIONS == 0))
    return marks


def _in_pairs(numbers: Sequence[int]) -> list[int]:
    """32-bit numbers as words."""
    return [low | high << 32 for low, high in itertools.zip_longest(numbers[::2], numbers[1::2], fillvalue=0)]


def counter_offsets(kernels: Sequence[Kernel]) -> list[Extent]:
    """Where the counters of each kernel start, in bytes, and where the last end."""
    return list(itertools.accumulate((4 * kernel.counters for kernel in kernels), initial=0))


def _record(kind: type[Record], **fields: Any) -> list[Value]:
    words: list[Value] = []
    for name, size in kind.FIELDS:
        given = fields.get(name, 0)
        words += [*given, *[0] * (size - len(given))] if size > 1 else [given]
    return words


def _direct_dependencies(sites: Sequence[CallSite]) -> list[list[int]]:
    """The transitive reduction: it leaves out each dependency that another implies, as that of a residual does."""
    earlier: list[int] = []  # sets of calls, as bits
    direct = []
    for site in sites:
        implied = 0
        for before in site.after:
            implied |= earlier[before]
        direct.append([before for before in site.after if not implied >> before & 1])
        earlier.append(implied | sum(1 << before for before in direct[-1]))
    return direct
