"""The scalar functions of the IR as Triton expressions on tiles."""

import math
from typing import Any

from camshaft.backends.cuda.tile import Tile, elementwise, full, type_name
from camshaft.ir.functions import EXPONENT_BITS, FP8_ROUNDER, LEAST_NORMAL_FP8, PREDICATES, ROUNDER
from camshaft.ir.scalars import BOOL, FLOAT32, INT8_TYPES, INT32, UINT8, DType

LOG2_E = math.log2(math.e)
_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/",
    "lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
_ANY_TYPE = {op: f"{{0}} {sign} {{1}}" for op, sign in _OPERATORS.items()} | {
    "select": "tl.where({0}, {1}, {2})",
    "neg": "-{0}",
    "not": "~{0}",
    "abs": "tl.abs({0})",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
}
_INTEGERS = {
    "div": "tl.where({1} == 0, 0, {0} // tl.where({1} == 0, 1, {1})).to({type})",
    "rem": "({0} % tl.where({1} == 0, 1, {1})).to({type})",
    "shl": "tl.where({1}.to(tl.uint64) < {bits}, {0} << {1}, 0).to({type})",
    "shr": "tl.where({1}.to(tl.uint64) < {bits}, {0} >> {1}, {0} >> {bits} - 1 >> 1).to({type})",
}
# Neither LLVM nor ptxas contracts an instruction that names its rounding.
_ROUNDED_MUL = 'tl.inline_asm_elementwise("mul.rn.f{bits} $0, $1, $2;", "={r},{r},{r}", [{0}, {1}], {type}, True, 1)'
_POWER_OF_TWO = f"({{0}}.to(tl.int32, bitcast=True) & {EXPONENT_BITS}).to(tl.float32, bitcast=True)"
_FP8_ROUNDER = f"tl.maximum({_POWER_OF_TWO}, {LEAST_NORMAL_FP8}) * {FP8_ROUNDER}"
_FLOATS = {
    "rounded_mul": _ROUNDED_MUL,
    "neg": "{0} * -1",  # Triton subtracts from 0, which loses the sign of a zero
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "rem": "libdevice.fmod({0}, {1})",
    "round_to_bfloat16": "{0}.to(tl.bfloat16).to(tl.float32)",
    "round_to_half": "{0}.to(tl.float16).to(tl.float32)",
    "round_to_fp8": f"{{0}} + {_FP8_ROUNDER} - {_FP8_ROUNDER}",
    # Without an integer step in between, ptxas 12.8 takes a store of a float's low byte for a saturating conversion.
    "round_to_byte": f"(({{0}} + ({{1}} + {ROUNDER + 128})).to(tl.int32, bitcast=True) ^ 128).to(tl.uint8)",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "erf": "tl.erf({0})",
}
_EXACT = _FLOATS | {"exp": "tl.exp({0})", "sqrt": "tl.sqrt_rn({0})", "div": "tl.div_rn({0}, {1})"}
_APPROXIMATE = _FLOATS | {  # for a result that is stored in 16 bits, where their errors are lost
    "exp": f"tl.exp2({{0}} * {LOG2_E})",  # which spends nothing on subnormal results
    "sqrt": "tl.sqrt({0})",
    "tanh": 'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [{0}], tl.float32, True, 1)',
}


def number(value: Any, dtype: DType) -> Tile:
    is_special = dtype.kind == "f" and not math.isfinite(value)
    return full((), f'float("{value}")' if is_special else repr(int(value) if dtype == BOOL else value), dtype)


def apply(op: str, *args: Tile, approximate: bool = False) -> Tile:
    """The expression for a function of the IR. `approximate` allows faster forms of the FP32 functions."""
    dtype = args[-1].dtype
    if dtype == FLOAT32:
        templates = _APPROXIMATE if approximate else _EXACT
    else:
        templates = _FLOATS if dtype.kind == "f" else _INTEGERS
    template = templates.get(op) or _ANY_TYPE.get(op) or f"libdevice.{op}({', '.join(map(str, args))})"
    expression = template.format(
        *args, type=type_name(dtype), bits=8 * dtype.itemsize, r="d" if dtype.itemsize == 8 else "f"
    )
    result_type = BOOL if op in PREDICATES else UINT8 if op == "round_to_byte" else dtype
    result = elementwise(expression, result_type, *args)
    return result.to(BOOL) if dtype == BOOL and op in ("max", "min") else result


def reduce_rows(op: str, tile: Tile) -> Tile:
    """The expression that reduces each row of a matrix by add, max or min. The result is a column."""
    function = "sum" if op == "add" else op
    return Tile(f"tl.{function}({tile}, 1, keep_dims=True)", tile.dtype, (tile.shape[0], 1)).to(tile.dtype)


def cast(tile: Tile, dtype: DType) -> Tile:
    """The expression that converts a tile as the IR's `cast` does."""
    if tile.dtype == dtype:
        return tile
    if dtype == BOOL:
        return elementwise(f"({tile} != 0)", BOOL, tile)
    if tile.dtype in INT8_TYPES and dtype == FLOAT32:  # the instruction for it is eight times slower than an addition
        return elementwise(f"(({tile.to(INT32)} + 0x4B400000).to(tl.float32, bitcast=True) - {ROUNDER})", dtype, tile)
    wraps = tile.dtype.kind == "f" and dtype.kind != "f" and dtype.itemsize < 4  # a direct conversion would saturate
    return elementwise(f"tl.cast({tile.to(INT32) if wraps else tile}, {type_name(dtype)})", dtype, tile)
