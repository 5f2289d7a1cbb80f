"""Makes one layer of a narrow MLP, whose wide hidden tensor then never reaches memory."""

from collections.abc import Iterator, Sequence

import numpy as np

from camshaft.ir import compose
from camshaft.ir.primitives import MatMul, Mlp
from camshaft.ir.tensor import Tensor
from camshaft.passes.groups.group import FusionGroup, GroupContext

WIDEST = 256  # a block's inputs and accumulators must fit its registers


def propose_mlp(step: Tensor, context: GroupContext, earlier: Sequence[FusionGroup]) -> Iterator[FusionGroup]:
    """Proposes the two GEMMs as a group, and again with the norm if that has been proposed for the first."""
    down, dtype = step.op, context.half_type(step)
    if not dtype or not isinstance(down, MatMul) or down.is_paired or step.shape[-1] not in range(16, WIDEST + 1, 8):
        return
    first = context.private_writer(down.x)
    if not first or first is not down.x or context.half_type(first) != dtype:
        return
    for start in FusionGroup((first,), first), *(group for group in earlier if group.members[-1] is first):
        up = start.step.op
        if not isinstance(up, MatMul) or up.is_paired or up.x.shape != step.shape:
            continue
        weights = np.stack([np.asarray(up.weights.array.T, dtype), np.asarray(down.weights.array, dtype)])
        mlp = Mlp(down.body, up.x, compose.constant(weights), up.body, up.row_sums)
        yield context.group([*start.members, step], Tensor(mlp, step.shape, step.dtype))
