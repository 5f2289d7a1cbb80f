"""SiLU, GELU and erf by the hardware's `tanh`, in a quarter of the instructions or fewer.

Their absolute errors of up to 5e-5 times the argument are lost in a result that is stored in 16 bits. A sigmoid alone
stays as it is, since a small probability needs its relative accuracy.
"""

from camshaft.ir.scalars import FLOAT32, Scalar, apply, literal, walk, with_args

ERF_TERMS = 1.12814338, 0.10408119, -0.00178648  # erf(x) is nearly tanh of these times x, x**3 and x**5
ERF_LIMIT = 4  # beyond which erf is 1, and the polynomial would turn back
LEAST_FACTOR = 2**-10  # so that its fifth power is an ordinary float
ONE = literal(1, FLOAT32)


def with_fast_activations(root: Scalar) -> Scalar:
    new: dict[Scalar, Scalar] = {}
    for node in walk(root):
        fast = _fast_form(node, new) if node.dtype == FLOAT32 else None
        new[node] = fast or with_args(node, [new[arg] for arg in node.args])
    return new[root]


def _fast_form(node: Scalar, new: dict[Scalar, Scalar]) -> Scalar | None:
    """`new` has the fast forms of what the node is computed from."""
    if node.op == "erf":
        x, factor = _factored(node.args[0])
        return _erf(new[x], factor)
    if node.op not in ("mul", "rounded_mul"):
        return None
    for (x, x_factor), (gate, gate_factor) in (map(_factored, each) for each in (node.args, node.args[::-1])):
        factor = x_factor * gate_factor
        if (erf := _less_one(gate)) and erf.op == "erf" and _factored(erf.args[0])[0] is x:
            return new[x] * factor * new[erf] + new[x] * factor
        power = _less_one(gate.args[1]) if gate.op == "div" and gate.args[0] is ONE else None
        if power and power.op == "exp" and (exponent := _factored(power.args[0]))[0] is x:
            half = new[x] * (factor / 2)
            return half * apply("tanh", new[x] * (-exponent[1] / 2)) + half
    return None


def _erf(x: Scalar, factor: float) -> Scalar:
    """Of `factor * x`."""
    first, third, fifth = (term * factor ** (2 * n + 1) for n, term in enumerate(ERF_TERMS))
    square = apply("min", x * x, (ERF_LIMIT / factor) ** 2)
    return apply("tanh", x * (square * (square * fifth + third) + first))


def _less_one(node: Scalar) -> Scalar | None:
    """What 1 is added to, if the node is such a sum."""
    return node.args[node.args[0] is ONE] if node.op == "add" and ONE in node.args else None


def _factored(node: Scalar) -> tuple[Scalar, float]:
    """The node as an expression times a number of moderate size."""
    match node.op, node.args:
        case "neg", (inner,):
            number = -1.0
        case (("mul" | "rounded_mul" | "div"), (inner, last)) if last.op == "literal" and last.value:
            number = 1 / last.value if node.op == "div" else last.value
        case (("mul" | "rounded_mul"), (first, inner)) if first.op == "literal":
            number = first.value
        case _:
            return node, 1.0
    inner, factor = _factored(inner)
    return (inner, factor * number) if LEAST_FACTOR <= abs(factor * number) <= 1 / LEAST_FACTOR else (node, 1.0)
