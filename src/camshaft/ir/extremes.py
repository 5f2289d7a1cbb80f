"""Bounds of an extent over some symbolic dimensions, while the others stay symbolic."""

from collections.abc import Set

from camshaft.ir.extents import (
    Atom,
    Compound,
    Extent,
    SymbolicDim,
    bounds,
    maximum,
    minimum,
    partition,
    product,
    terms,
    total,
)


def upper_bound(extent: Extent, dims: Set[SymbolicDim]) -> Extent:
    """An extent without `dims` that is at least as large, whatever values they take in their ranges."""
    return _extreme(extent, dims, is_upper=True)


def _extreme(extent: Extent, dims: Set[SymbolicDim], is_upper: bool) -> Extent:
    varying, fixed = partition(extent, dims.__contains__)
    if any(atom.low < 0 for monomial in terms(varying) if len(monomial) > 1 for atom in monomial):
        return fixed + int(bounds(varying)[is_upper])  # such a product need not be monotonic
    return fixed + total(
        factor * product(_atom_extreme(atom, dims, is_upper == (factor > 0)) for atom in monomial)
        for monomial, factor in terms(varying).items()
    )


def _atom_extreme(atom: Atom, dims: Set[SymbolicDim], is_upper: bool) -> Extent:
    if atom.variables.isdisjoint(dims):
        return atom.value
    if isinstance(atom, Compound) and atom.op != "floordiv":
        combine = maximum if atom.op == "max" or (atom.op == "broadcast" and is_upper) else minimum
        return combine(*(_extreme(arg, dims, is_upper) for arg in atom.args))
    if isinstance(atom, Compound):
        dividend, divisor = atom.args
        if isinstance(divisor, int) or bounds(dividend)[0] >= 0:  # a negative quotient would rise with its divisor
            return _extreme(dividend, dims, is_upper) // maximum(_extreme(divisor, dims, not is_upper), 1)
    return int(atom.high if is_upper else atom.low)
