import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from camshaft.ir import extents
from camshaft.ir.extents import SymbolicDim, at_most, bounds, divisor, evaluate, maximum, minimum, substitute
from camshaft.ir.extremes import upper_bound
from camshaft.ir.indexing import affine, axes, axis, dense_strides, dot, flatten, unflatten

N, T = SymbolicDim(0).value, SymbolicDim(1, 1, 512).value
LEAVES = {"n": N, "t": T, "i": axis("i", 6), "j": axis("j", T)}
trees = st.recursive(
    st.integers(-9, 9) | st.sampled_from(list(LEAVES)),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, st.integers(1, 12) | st.just("t"))
    ),
    max_leaves=7,
)
points = st.tuples(st.integers(0, 40), st.integers(1, 512), st.integers(0, 5), st.integers(0, 511))


def evaluated(tree, leaves, least=min, most=max):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    a, b = (evaluated(side, leaves, least, most) for side in tree[1:])
    by_name = {"+": lambda: a + b, "-": lambda: a - b, "*": lambda: a * b, "//": lambda: a // b, "%": lambda: a % b}
    return (by_name | {"min": lambda: least(a, b), "max": lambda: most(a, b)})[tree[0]]()


@settings(max_examples=600)
@given(trees, trees, points)
def test_simplifying_keeps_values_and_proofs_hold(first, second, point):
    n, t, i, j = *point[:3], point[3] % point[1]
    a, b = (evaluated(tree, LEAVES, minimum, maximum) for tree in (first, second))
    x, y = (evaluated(tree, {"n": n, "t": t, "i": i, "j": j}) for tree in (first, second))
    placed = substitute(a, {extents.as_atom(LEAVES["i"]): i, extents.as_atom(LEAVES["j"]): j})
    assert evaluate(placed, {0: n, 1: t}) == x
    assert bounds(a)[0] <= x <= bounds(a)[1]
    assert x % (divisor(a) or 1) == 0
    assert x <= y or not at_most(a, b)


def test_splitting_a_position_and_striding_it_cancels():
    shape = (N, (T - 1) // 2 + 1, 7, 64)
    position = axis("m", extents.product(shape))
    assert dot(unflatten(position, shape), dense_strides(shape)) == position


def test_splitting_heads_is_a_stride_and_flattening_channels_last_is_not():
    heads, rows = (N, T, 12, 64), (N, T, 768)
    index = unflatten(flatten(axes(heads), heads), rows)
    assert affine(dot(index, (T * 800, 800, 1)), axes(heads)) == (0, (T * 800, 800, 64, 1))
    flat = axes([32])
    assert affine(dot(unflatten(flat[0], (8, 2, 2)), (1, 16, 8)), flat) is None


def test_a_slice_to_the_largest_integer_is_the_whole():
    assert minimum(N, 2**63 - 1) == N
    assert maximum(minimum(T, 100), T) == T


def test_an_extent_survives_a_trip_to_a_worker():
    extent = (N + 3) // 4 * T
    assert {extent: 1}[pickle.loads(pickle.dumps(extent))] == 1


def test_the_upper_bound_of_a_quotient_keeps_the_other_dimensions():
    """The dividend's interval includes negative values. The bound was once that of all dimensions, N's too."""
    grid = (N * (maximum(T, 100) - T) + 3) // 4
    bound = upper_bound(grid, {extents.as_atom(T)})
    assert max(evaluate(grid, {0: 2, 1: t}) for t in range(1, 513)) <= evaluate(bound, {0: 2}) <= 256
