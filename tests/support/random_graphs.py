"""Draws random graphs, and inputs for them, in several kinds of values."""

import dataclasses

import numpy as np
import onnx
from hypothesis import strategies as st

from support.models import model, noise


class Grower:
    """Adds nodes to tensors of rank 4, whose first dimension is the batch. Its values are noise."""

    STEPS = """conv conv conv transposed pool activation binary binary batch_norm concat concat transpose reshape slice
        pad matmul softmax reduce resize gather"""
    ACTIVATIONS = "Relu Tanh Sigmoid Elu Erf HardSwish Neg"
    BINARY, POOLS, REDUCTIONS, RESIZING = "Add Mul Sub Max", "MaxPool AveragePool", "Mean Max", "nearest linear"
    dtype = np.dtype("f4")

    def __init__(self, draw, shape):
        self.draw, self.shapes, self.lines, self.constants = draw, {"x": shape}, [], {}

    def number(self, low, high):
        return self.draw(st.integers(low, high))

    def one_of(self, words):
        return self.draw(st.sampled_from(words.split()))

    def values(self, *shape, scale=1.0):
        """The contents of a constant."""
        return noise(*shape, scale=scale, seed=len(self.constants))

    def input(self, *shape):
        return self.values(*shape)

    def step(self, name, x):
        return getattr(self, name)(x, *self.shapes[x])

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def add(self, call, shape):
        self.shapes[name := f"t{len(self.lines)}"] = tuple(shape)
        self.lines.append(f"{name} = {call}")
        return name

    def chain(self, x, calls, shape):
        """Applies each call to the result of the one before. Later steps may read only the last, if it has a shape."""
        for call in calls:
            x = self.add(call.format(x), ())
            del self.shapes[x]
        self.shapes |= {} if shape is None else {x: tuple(shape)}
        return x

    def window(self, sides):
        kernel, strides = [self.number(1, min(side, 3)) for side in sides], [self.number(1, 2) for _ in sides]
        pads = [self.number(0, taps - 1) for taps in kernel * 2]
        new = [(n + pads[d] + pads[d + 2] - kernel[d]) // strides[d] + 1 for d, n in enumerate(sides)]
        return kernel, f"kernel_shape={kernel}, strides={strides}, pads={pads}", new

    def conv(self, x, c, h, w):
        groups = self.draw(st.sampled_from([g for g in (1, 1, 2, 4, c) if c % g == 0]))
        filters = groups * self.draw(st.sampled_from([1, 3, 16, 17] if groups <= 2 else [1, 2]))
        kernel, text, sides = self.window([h, w])
        taps = self.values(filters, c // groups, *kernel, scale=(c // groups * np.prod(kernel)) ** -0.5)
        given = self.constant(taps), self.constant(self.values(filters))
        return self.add(f"Conv<{text}, group={groups}>({x}, {', '.join(given)})", [filters, *sides])

    def transposed(self, x, c, h, w):
        taps, filters = self.number(2, 4), self.number(1, 18)
        given = self.constant(self.values(c, filters, taps, taps, scale=c**-0.5))
        return self.add(
            f"ConvTranspose<strides=[2,1], pads=[1,0,0,1]>({x}, {given})", [filters, 2 * h + taps - 3, w + taps - 2]
        )

    def pool(self, x, c, h, w):
        _, text, sides = self.window([h, w])
        return self.add(f"{self.one_of(self.POOLS)}<{text}>({x})", [c, *sides])

    def activation(self, x, *shape):
        return self.add(f"{self.one_of(self.ACTIVATIONS)}({x})", shape)

    def binary(self, x, *shape):
        fitting = [
            name for name, other in self.shapes.items() if all(n in (1, m) for n, m in zip(other, shape, strict=True))
        ]
        other = self.draw(st.sampled_from([*fitting, self.constant(self.values(shape[0], 1, 1))]))
        return self.add(f"{self.one_of(self.BINARY)}({x}, {other})", shape)

    def batch_norm(self, x, c, h, w):
        given = [self.constant(value) for value in (noise(c), noise(c, seed=1), noise(c, seed=2), 1 + noise(c) ** 2)]
        return self.add(f"BatchNormalization({x}, {', '.join(given)})", [c, h, w])

    def concat(self, x, *shape):
        at = self.number(0, 2)
        fitting = [
            name for name, other in self.shapes.items() if np.array_equal(np.delete(other, at), np.delete(shape, at))
        ]
        other = self.draw(st.sampled_from(fitting))
        return self.add(
            f"Concat<axis={at + 1}>({other}, {x})", [n + self.shapes[other][d] * (d == at) for d, n in enumerate(shape)]
        )

    def transpose(self, x, *shape):
        order = self.draw(st.permutations([0, 1, 2]))
        return self.add(f"Transpose<perm={[0, *(d + 1 for d in order)]}>({x})", [shape[d] for d in order])

    def reshape(self, x, c, h, w):
        shape = self.draw(st.sampled_from([(c * h, 1, w), (c, h * w, 1), (w, c, h), (1, c, h * w)]))
        return self.add(f"Reshape({x}, {self.constant([-1, *shape])})", shape)

    def slice(self, x, *shape):
        at = self.number(0, 2)
        start, step = self.number(0, shape[at] - 1), self.draw(st.sampled_from([1, 2, -1]))
        given = ", ".join(self.constant([value]) for value in (start, step * 2**30, at + 1, step))
        return self.add(
            f"Slice({x}, {given})", [len(range(n)[start::step]) if d == at else n for d, n in enumerate(shape)]
        )

    def pad(self, x, c, h, w):
        top, right, mode = self.number(0, 2), self.number(0, 2), self.draw(st.sampled_from(["constant", "edge"]))
        return self.add(
            f'Pad<mode="{mode}">({x}, {self.constant([0, 0, top, 0, 0, 0, 0, right])})', [c, h + top, w + right]
        )

    def matmul(self, x, c, h, w):
        width = self.number(1, 40)
        return self.add(f"MatMul({x}, {self.constant(self.values(w, width, scale=w**-0.5))})", [c, h, width])

    def softmax(self, x, *shape):
        return self.add(f"Softmax<axis={self.number(1, 3)}>({x})", shape)

    def reduce(self, x, *shape):
        over, op = (
            sorted(self.draw(st.sets(st.integers(1, 3), min_size=1))),
            self.one_of(self.REDUCTIONS),
        )
        return self.add(
            f"Reduce{op}({x}, {self.constant(over)})", [1 if d + 1 in over else n for d, n in enumerate(shape)]
        )

    def resize(self, x, c, h, w):
        mode = self.one_of(self.RESIZING)
        return self.add(f'Resize<mode="{mode}">({x}, , {self.constant(np.float32([1, 1, 2, 1]))})', [c, 2 * h, w])

    def gather(self, x, c, h, w):
        picked = self.draw(st.lists(st.integers(-c, c - 1), min_size=1, max_size=5))
        return self.add(f"Gather<axis=1>({x}, {self.constant(picked)})", [len(picked), h, w])


class MobileBlocks(Grower):
    """Mostly the pointwise and depthwise layers that fusion groups are made of."""

    STEPS = "pointwise pointwise pointwise depthwise depthwise excite conv activation binary concat slice matmul matmul"

    def pointwise(self, x, c, h, w, filters=None):
        filters = filters or self.draw(st.sampled_from([1, 5, 16, 24, 33]))
        given = self.constant(self.values(filters, c, 1, 1, scale=c**-0.5)), self.constant(self.values(filters))
        return self.add(f"Conv({x}, {', '.join(given)})", [filters, h, w])

    def depthwise(self, x, c, h, w):
        kernel, text, sides = self.window([h, w])
        return self.add(
            f"Conv<{text}, group={c}>({x}, {self.constant(self.values(c, 1, *kernel, scale=0.4))})", [c, *sides]
        )

    def excite(self, x, c, h, w):
        squeezed = self.pointwise(self.add(f"GlobalAveragePool({x})", [c, 1, 1]), c, 1, 1)
        gains = self.pointwise(self.activation(squeezed, *self.shapes[squeezed]), *self.shapes[squeezed], c)
        return self.add(f"Mul({x}, {gains})", [c, h, w])


class Infinities(Grower):
    """A few inputs are infinite or NaN. No node takes a maximum, since runtimes differ on whether that keeps a NaN."""

    STEPS = Grower.STEPS.replace("softmax", "conv")
    ACTIVATIONS, BINARY, POOLS, REDUCTIONS = "Neg Abs", "Add Mul Sub", "AveragePool", "Mean"

    def input(self, *shape):
        x = noise(*shape)
        for value in self.draw(st.lists(st.sampled_from([np.inf, -np.inf, np.nan]), min_size=1, max_size=2)):
            x.flat[self.number(0, x.size - 1)] = value
        return x


class WholeNumbers(Grower):
    """Small whole numbers, with many ties. All sums are exact, so each result has only one right value."""

    STEPS = """conv conv transposed pool activation binary concat transpose reshape slice pad matmul reduce resize
        decide decide decide rank"""
    ACTIVATIONS, POOLS, REDUCTIONS, RESIZING = "Relu Neg Abs Sign", "MaxPool", "Max Min", "nearest"
    LARGEST = 2000  # a sum of its multiples, or its square, stays below 2**24

    def __init__(self, draw, shape):
        super().__init__(draw, shape)
        self.largest = 2

    def values(self, *shape, scale=1.0):
        return np.random.default_rng([len(self.constants), *shape]).integers(-1, 3, shape).astype("f4")

    def step(self, name, x):
        y = super().step(name, x)
        c, _, w = self.shapes[x]
        gain = {"conv": 20 * c, "transposed": 32 * c, "matmul": 2 * w, "binary": self.largest}.get(name, 1)
        if self.largest * gain <= self.LARGEST:
            self.largest *= gain
            return y
        if self.number(0, 1):
            y = self.decide(y, *self.shapes.pop(y))
        self.largest = max(self.largest, 23)
        return self.add(f"Mod<fmod=1>({y}, {self.constant(np.float32(23))})", self.shapes.pop(y))

    def decide(self, x, *shape):
        """Scales the numbers, so that they are no longer whole, and then rounds or compares them."""
        divisor = self.draw(st.sampled_from([3, 7, 10, 41, 49]))
        scaling, factor = self.draw(st.sampled_from([("Div", divisor), ("Mul", 1 / divisor)]))
        calls = [f"{scaling}({{}}, {self.constant(np.float32(factor))})"]
        number = self.constant(np.float32(self.number(-3, 3) / divisor))
        calls += [f"{self.one_of('Add Sub')}({{}}, {number})"] * self.number(0, 1)
        decision = self.one_of("Floor Ceil Round Sign Cast<to=6> Less GreaterOrEqual Equal")
        is_comparison = decision in ("Less", "GreaterOrEqual", "Equal")
        return self.chain(x, [*calls, f"{decision}({{}}{f', {number}' * is_comparison})", "Cast<to=1>({})"], shape)

    def rank(self, x, *shape):
        at, self.largest = self.number(0, 2), max(self.largest, *shape)
        call = f"{self.one_of('ArgMax ArgMin')}<axis={at + 1}, select_last_index={self.number(0, 1)}>({{}})"
        return self.chain(x, [call, "Cast<to=1>({})"], [1 if d == at else n for d, n in enumerate(shape)])


class ExtremeIntegers(Grower):
    """Integers from all over their type's range, and from its ends, so that arithmetic wraps."""

    STEPS = "activation binary binary concat transpose reshape slice pad matmul reduce gather divide narrow count"
    ACTIVATIONS, BINARY, REDUCTIONS = "Neg Abs BitwiseNot Sign", "Add Mul Sub Max Min BitwiseXor", "Max Min"

    def __init__(self, draw, shape):
        super().__init__(draw, shape)
        self.dtype = np.dtype(self.one_of("i4 i8"))
        self.to = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)

    def values(self, *shape, scale=1.0):
        random, limits = np.random.default_rng([len(self.constants), *shape]), np.iinfo(self.dtype)
        ends = random.choice(np.array([limits.min, limits.min + 1, -1, 0, 1, limits.max - 1, limits.max]), shape)
        anywhere = random.integers(limits.min, limits.max, shape) >> random.integers(0, limits.bits, shape)
        return np.where(random.random(shape) < 0.4, ends, anywhere).astype(self.dtype)

    def divide(self, x, *shape):
        divisor = self.draw(st.sampled_from([2, -3, 97, np.iinfo(self.dtype).max]))
        return self.add(f"{self.one_of('Div Mod')}({x}, {self.constant(self.dtype.type(divisor))})", shape)

    def narrow(self, x, *shape):
        to = self.draw(st.sampled_from([2, 3, 4, 5, 6, 7, 9, 12, 13]))
        return self.chain(x, [f"Cast<to={to}>({{}})", f"Cast<to={self.to}>({{}})"], shape)

    def count(self, x, *shape):
        """Adds a hash of each element's position, which the compiler knows without any data."""
        zero, one, prime, buckets = (self.constant(self.dtype.type(n)) for n in (0, 1, 1_000_003, 97))
        positions = [f"Cast<to={self.to}>({{}})", f"Range({zero}, {{}}, {one})"]
        hashing = [f"Mul({{}}, {prime})", f"Mul({{}}, {self.constant(self.dtype.type(self.number(1, 999)))})"]
        sizes = self.chain(x, ["Shape({})"], None)
        calls = ["Size({})", *positions, *hashing, f"Mod({{}}, {buckets})", f"Reshape({{}}, {sizes})"]
        return self.chain(x, [*calls, f"Add({{}}, {x})"], shape)


@dataclasses.dataclass
class RandomGraph:
    text: str  # for the report of a failure
    proto: onnx.ModelProto = dataclasses.field(repr=False)
    feeds: list = dataclasses.field(repr=False)


@st.composite
def graphs(draw, largest, kind=Grower):
    shape = (draw(st.sampled_from([1, 3, 8, 16, 20])), draw(st.integers(1, largest)), draw(st.integers(1, largest)))
    grower, latest = kind(draw, shape), "x"
    for step in draw(st.lists(st.sampled_from(kind.STEPS.split()), min_size=4, max_size=9)):
        x = draw(st.sampled_from([latest, latest, latest, draw(st.sampled_from(list(grower.shapes)))]))
        latest = grower.step(step, x)
    outputs = ", ".join(dict.fromkeys([latest, draw(st.sampled_from(list(grower.shapes)[1:]))]))
    batch, body = draw(st.sampled_from([1, 2, "N"])), "\n".join(grower.lines)
    proto = model(body, {"x": [batch, *shape]}, outputs, **grower.constants)
    proto.graph.input[0].type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(grower.dtype)
    feeds = [{"x": grower.input(rows, *shape)} for rows in ([1, 3] if batch == "N" else [batch])]
    return RandomGraph(f"x: {grower.dtype}{[batch, *shape]} {body} -> {outputs}", proto, feeds)
