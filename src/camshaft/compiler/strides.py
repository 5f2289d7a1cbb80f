"""Enlarges the opt sizes of a model whose strides would leave next to nothing of them.

Attention over one frame is a copy, and a convolution of one pixel uses one tap. Neither is tuned or verified by that.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from camshaft.compiler.opt_sizes import guards_hold
from camshaft.ir.extents import SymbolicDim, as_atom, evaluate
from camshaft.ir.scopes import Scope, dims_in
from camshaft.ir.tensor import Tensor

FEWEST_POSITIONS = 16  # frames or pixels, after the last stride
MOST_POSITIONS = 1 << 18  # samples or pixels of an input


def enlarged_for_strides(
    sizes: Mapping[int, int], inputs: Collection[Tensor], specified: Collection[int], scope: Scope
) -> dict[int, int]:
    """Doubles the sizes that windows slide over, until each convolution, pooling and STFT has enough positions."""
    axes = [[atom for atom in map(as_atom, x.shape) if isinstance(atom, SymbolicDim)] for x in inputs]
    free = {dim for dims in axes for dim in dims if dim.number not in specified}
    windows = [extent for extent in set(scope.window_outputs) if set() < dims_in([extent]) <= free]
    if not (strided := dims_in(windows)):
        return dict(sizes)
    spatial = max(([dim for dim in dims if dim in strided] for dims in axes), key=len)

    def positions(sizes: Mapping[int, int]) -> int:
        shortest = max(min(evaluate(extent, sizes) for extent in windows), 0)
        return min(math.prod(shortest for _ in spatial), FEWEST_POSITIONS)

    # A shape guard may tie another size to them, such as a mask's.
    alike = {dim for dim in free if any(sizes[dim.number] == sizes[each.number] for each in strided)}
    doubled = (each for dims in (strided, alike) for each in _doublings(sizes, dims, spatial))
    return max([dict(sizes), *(each for each in doubled if guards_hold(scope.guards, each))], key=positions)


def _doublings(
    sizes: Mapping[int, int], dims: Collection[SymbolicDim], spatial: Sequence[SymbolicDim]
) -> Iterator[dict[int, int]]:
    for power in range(1, MOST_POSITIONS.bit_length()):
        larger = {**sizes} | {dim.number: sizes[dim.number] << power for dim in dims}
        is_in_range = all(larger[dim.number] <= dim.high for dim in dims)
        if is_in_range and math.prod(larger[dim.number] for dim in spatial) <= MOST_POSITIONS:
            yield larger
