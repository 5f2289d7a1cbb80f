"""The online softmax of FlashAttention, which takes a row of scores a block at a time."""

from collections.abc import Sequence

from camshaft.backends.cuda.attention_operands import KeyValueLoader
from camshaft.backends.cuda.operations import LOG2_E
from camshaft.backends.cuda.tile import Tile, elementwise, full, where, zeros
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.reads import Coordinates, with_reads
from camshaft.ir import scalars
from camshaft.ir.extents import Extent, at_most
from camshaft.ir.primitives import LOWEST_ROW_MAX
from camshaft.ir.scalars import BOOL, FLOAT32, Scalar

MINUS_INFINITY = 'float("-inf")'


class OnlineSoftmax:
    """The variables that the main loop carries. The sum and the accumulators are relative to the maximum."""

    def __init__(self, code: CudaWriter, accumulators: Sequence[Tile], key_length: Extent) -> None:
        """There is one accumulator for each part of the head."""
        self._code, self._key_length, self.accumulators = code, key_length, accumulators
        column = (accumulators[0].shape[0], 1)
        self.row_max = code.variable(full(column, MINUS_INFINITY, FLOAT32), "row_max")
        self.row_sum = code.variable(zeros(column, FLOAT32), "row_sum")

    def step(self, products: Tile, score: Scalar, at: Coordinates, key: Extent) -> tuple[Tile, Tile]:
        """Scores a block of keys. Returns their probabilities, and the factor by which to rescale the accumulators."""
        scale = plain_scale(score)
        return self.update(self.scores(products, scalars.accumulator(0) if scale else score, at, key), scale)

    def scores(self, products: Tile, score: Scalar, at: Coordinates, key: Extent) -> Tile:
        """A block's scores, with -inf past the last key."""
        scores, mask = self._code.value(with_reads(score), at, [products]), self._code.mask_of([key])
        return self._code.let(where(mask, scores, MINUS_INFINITY)) if mask else scores

    def update(self, scores: Tile, scale: float | None = None) -> tuple[Tile, Tile]:
        """The rest of a `step`. If there is a `scale`, the scores are yet to be multiplied by it."""
        code, row_max, row_sum = self._code, self.row_max, self.row_sum

        def per_row(expression: str) -> Tile:
            return Tile(expression, FLOAT32, row_max.shape)

        new_max = code.variable(per_row(f"tl.maximum({row_max}, tl.max({scores}, 1, keep_dims=True))"), "new_max")
        # While all of a row's keys are masked, its maximum is -inf, which must not be subtracted.
        shift = code.variable(per_row(f"tl.where({new_max} == {MINUS_INFINITY}, 0.0, {new_max})"), "shift")
        factor = (scale or 1) * LOG2_E
        # A plain scale takes one FMA for each score. Otherwise a mask may have made the score too large to multiply.
        power = f"{scores} * {factor} - {shift} * {factor}" if scale else f"({scores} - {shift}) * {factor}"
        probs = code.variable(elementwise(f"tl.exp2({power})", FLOAT32, scores, shift), "probs")
        rescale = code.variable(per_row(f"tl.exp2(({row_max} - {shift}) * {factor})"), "rescale")
        code.assign(row_sum, per_row(f"{row_sum} * {rescale} + tl.sum({probs}, 1, keep_dims=True)"))
        code.assign(row_max, new_max)
        return probs, rescale

    def any_row_is_lost(self, rows: Extent) -> str:
        """The condition that some query has no score yet that outweighs a masked key's."""
        is_low = elementwise(f"({self.row_max} <= {LOWEST_ROW_MAX})", BOOL, self.row_max)
        return f"tl.max({self._code.mask_of([rows], is_low)}.to(tl.int32)) > 0"

    def scaled(self, accumulator: Tile, factor: Tile) -> Tile:
        """The expression that multiplies each row of an accumulator by its factor."""
        return elementwise(f"{accumulator} * {self._code.laid_out_like(factor, accumulator)}", FLOAT32, accumulator)

    def outputs(self) -> list[Tile]:
        """Divides the accumulators by the row sums. Without any keys, the output is 0."""
        code, inverse = self._code, elementwise(f"(1 / {self.row_sum})", FLOAT32, self.row_sum)
        outputs = [self.scaled(each, inverse) for each in self.accumulators]
        if not at_most(1, self._key_length):
            outputs = [where(Tile(f"{code.index(self._key_length)} > 0", BOOL), each, "0.0") for each in outputs]
        return [code.variable(each, "output") for each in outputs]

    def zero_nan_rows(self, outputs: Sequence[Tile], values: KeyValueLoader) -> None:
        """Gives probabilities of 0 to the rows whose softmax is NaN. Those still let a NaN in the values through."""
        code, is_valid = self._code, elementwise(f"({self.row_sum} > 0)", BOOL, self.row_sum)
        with code.block(f"if tl.min({is_valid}.to(tl.int32)) == 0"):
            for output, part in zip(outputs, values.parts, strict=True):
                fallback = code.variable(zeros((1, part.width), FLOAT32), "zero_or_nan")
                with code.loop(values.blocks) as key_block:
                    loaded = values.load_part(key_block, part).to(FLOAT32)
                    code.write(f"{fallback} += tl.sum({loaded} * 0, 0, keep_dims=True)")
                code.assign(output, where(code.laid_out_like(is_valid, output), output, fallback))


def plain_scale(scores: Scalar) -> float | None:
    """The scale, if the scores are just the dot products times a positive number."""
    dot_product = scalars.accumulator(0)
    if scores is dot_product:
        return 1.0
    is_scaled = scores.op == "mul" and scores.args[0] is dot_product and scores.args[1].op == "literal"
    return scores.args[1].value if is_scaled and scores.args[1].value > 0 else None
