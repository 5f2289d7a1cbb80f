"""What each DLA takes, by NVIDIA's documentation of TensorRT."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from camshaft.errors import OptionError


def _to(last: int, first: int = 1) -> range:
    return range(first, last + 1)


@dataclass(frozen=True)
class Chip:
    name: str
    subgraphs: int  # that one core holds
    operators: frozenset[str]
    limits: Mapping[str, Collection[int]]  # the values that each quantity may have
    resizes: Collection[str]  # each a mode, its coordinates and its rounding
    averages_without_padding: bool  # whether an average can leave the padding out


OPERATORS = frozenset({
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "AveragePool", "MaxPool", "LRN", "Resize", "Upsample"),
    *("Relu", "Sigmoid", "Tanh", "Clip", "LeakyRelu", "PRelu", "Abs", "Add", "Sub", "Mul", "Max", "Min"),
    *("Concat", "Slice", "Identity", "Cast"),
})  # fmt: skip
LIMITS = {
    "batch": _to(4096),
    "dimension": _to(8192),
    "memory in MiB": _to(1023, 0),
    "kernel": _to(32),
    "stride": _to(8),
    "padding": _to(31, 0),
    "dilation": _to(32),
    "transposed kernel or stride": _to(32),
    "long transposed kernel or stride": (64, 96, 128),  # with 1 in the other dimension
    "pooling window": _to(8),
    "pooling stride": _to(16),
    "pooling padding": _to(7, 0),
    "window": (3, 5, 7, 9),  # of LRN
    "nearest scale": _to(32),
    "linear scale": _to(4),
    "softmax axis": _to(1024),  # unless the other dimensions are 1
}

CHIPS = {
    "xavier": Chip(
        name="Xavier",
        subgraphs=8,
        operators=OPERATORS,
        limits=LIMITS,
        resizes=["nearest asymmetric floor"],
        averages_without_padding=False,
    ),
    "orin": Chip(
        name="Orin",
        subgraphs=16,
        operators=OPERATORS.union(
            ("BatchNormalization", "Softmax", "Div", "Pow", "Equal", "Greater", "Less"),
            ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
        ),
        limits=LIMITS,
        resizes=[
            "nearest asymmetric floor",
            "nearest half_pixel round_prefer_floor",
            "nearest half_pixel round_prefer_ceil",
            "linear half_pixel",
        ],
        averages_without_padding=True,
    ),
}


def chip_named(name: str) -> Chip:
    if name not in CHIPS:
        raise OptionError(f"the DLA must be that of {' or '.join(CHIPS)}, not {name!r}")
    return CHIPS[name]
