"""Chooses the values of the symbolic dimensions that kernels are tuned for, where the user gave none."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from camshaft.ir.extents import SymbolicDim, as_atom, evaluate, variables
from camshaft.ir.guards import ShapeGuard
from camshaft.ir.tensor import Tensor
from camshaft.lowering.state_dims import StateDims

GUESSES = (128, 64, 32, 256, 96, 160, 320, 512, 1024, 16, 8, 4, 2)  # for a symbolic dimension that is not the batch
ROUND, LONGEST_SEARCHED, MOST_SEARCHED_DIMS = 32, 4096, 8


def choose_opt_sizes(
    inputs: Iterable[Tensor], specified: Mapping[int, int], guards: Sequence[ShapeGuard], labels: Sequence[str]
) -> dict[int, int]:
    """The first guess that satisfies the shape guards. A symbolic first dimension is taken for a batch of 1."""
    sizes = {
        atom: (at, x.rank)
        for x in inputs
        for at, atom in enumerate(map(as_atom, x.shape))
        if isinstance(atom, SymbolicDim)
    }

    def guess(length: int, batch: int) -> dict[int, int]:
        def guess_one(size: SymbolicDim, at: int, rank: int) -> int:
            label = labels[size.number].lower()
            is_batch = (at == 0 and rank > 1) or "batch" in label
            is_sum = "+" in label or "total" in label  # a decoder's mask covers its KV cache and new tokens
            return max(batch if is_batch else 2 * length if is_sum else length, int(size.low))

        return {size.number: guess_one(size, *where) for size, where in sizes.items()} | dict(specified)

    first = guess(GUESSES[0], 1)
    free = sorted((size for size in sizes if size.number not in specified), key=lambda size: size.number)
    broken = [guard for guard in guards if not guards_hold([guard], first)]
    suspects = [dim for dim in free if any(dim in guard.sizes for guard in broken)]
    if not suspects:
        return first
    lengths = _lengths_to_try(broken)

    def fitting(leading: Sequence[ShapeGuard]) -> Iterator[dict[int, int]]:
        wanted = [*leading, *guards]  # those that are likely to fail are checked first
        candidates = itertools.chain(
            (guess(length, 1) for length in lengths),
            (guess(length, length) for length in GUESSES),
            (each for length in GUESSES[:3] for each in _with_one_sum(guess(length, 1), [x.number for x in free])),
            _one_by_one(first, suspects[:MOST_SEARCHED_DIMS], lengths, wanted),
            [guess(1, 1)],
        )
        return (each for each in candidates if guards_hold(wanted, each))

    # An image of one patch broadcasts against a table of positions, but is not what the model is for.
    strict = [guard.without_broadcasting() for guard in broken]
    return next(itertools.chain(fitting(strict), fitting(broken) if strict != broken else ()), first)


def _lengths_to_try(broken: Iterable[ShapeGuard]) -> list[int]:
    """Any of them may be the only one that a traced model takes, such as 77 tokens or 224 pixels."""

    def distance(length: int) -> float:
        """In octaves from the first guess. Each factor of 2 makes up for a fifth of one."""
        return abs(math.log2(length / GUESSES[0])) - math.log2(math.gcd(length, ROUND)) / 5

    usual = (length for length in GUESSES if length >= ROUND)
    quoted = {size for guard in broken for size in guard.quoted if isinstance(size, int) and size > LONGEST_SEARCHED}
    return list(dict.fromkeys([*usual, *sorted(range(2, LONGEST_SEARCHED + 1), key=distance), *sorted(quoted)]))


def _one_by_one(
    sizes: dict[int, int], dims: Sequence[SymbolicDim], lengths: Sequence[int], guards: Sequence[ShapeGuard]
) -> Iterator[dict[int, int]]:
    """Gives one dimension after another the first of the lengths that satisfies its own guards."""
    for dim in dims:
        own = [guard for guard in guards if dim in guard.sizes]
        variants = (sizes | {dim.number: size} for size in [sizes[dim.number], *lengths] if dim.low <= size <= dim.high)
        yield (sizes := next((each for each in variants if guards_hold(own, each)), sizes))


def _with_one_sum(sizes: dict[int, int], free: Sequence[int]) -> Iterator[dict[int, int]]:
    """Variants in which one size is the sum of two others, as a decoder's mask spans its KV cache and new tokens."""
    pairs = itertools.combinations_with_replacement(sorted({1, *sizes.values()}, reverse=True), 2)
    return (sizes | {number: sum(pair)} for pair in pairs for number in free)


def within_capacity(sizes: Mapping[int, int], dims: StateDims, guards: Sequence[ShapeGuard]) -> dict[int, int]:
    """The sizes, with the state shortened as far as the new tokens need, and with masks that span both."""

    def with_length(length: int) -> dict[int, int]:
        lengths = {dim.number: max(min(sizes[dim.number], length), int(dim.low)) for dim in dims.lengths}
        return {**sizes, **lengths} | {dim.number: max(lengths.values(), default=0) + tokens for dim in dims.totals}

    dims = dims.among(sizes)
    if not dims.ever_changing or guards_hold(guards, sizes):
        return dict(sizes)
    tokens = max((sizes[dim.number] for dim in dims.tokens), default=1)
    room = min(int(dim.high) for dim in dims.ever_changing) - tokens
    return next((each for each in map(with_length, [room, 0]) if guards_hold(guards, each)), dict(sizes))


def guards_hold(guards: Iterable[ShapeGuard], sizes: Mapping[int, int]) -> bool:
    """Whether the sizes satisfy the guards. Guards that involve other symbolic dimensions are ignored."""

    def is_decidable(guard: ShapeGuard) -> bool:
        return all(isinstance(each, SymbolicDim) and each.number in sizes for each in variables(guard.slack))

    return all(evaluate(guard.slack, sizes) >= 0 for guard in guards if is_decidable(guard))
