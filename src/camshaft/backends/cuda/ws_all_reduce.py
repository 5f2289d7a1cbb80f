"""An all-reduce of sums by row among neighbouring blocks of a persistent kernel, through mailboxes in L2.

A word of a mailbox is 0 until its sum has come, so the sum is its own flag and no fence is needed. A reader subtracts
what it has read, which commutes with the next message and leaves the kernel's counters at 0.

The launch is not cooperative, since that would rule out PDL. As stream-K does, it relies on blocks starting in order:
only the last few can lack their peers, and those start when earlier ones end.
"""

import contextlib
from collections.abc import Iterator, Sequence

from camshaft.backends.cuda.gluon import GluonWriter
from camshaft.backends.cuda.operations import reduce_rows
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.backends.cuda.tile import COLUMN, ROW, PointerTile, Tile, elementwise, next_power_of_two, where
from camshaft.backends.cuda.writer import COUNTERS
from camshaft.ir.extents import Extent, ceil_divide, minimum, product
from camshaft.ir.indexing import dense_strides, dot
from camshaft.ir.scalars import BOOL, FLOAT32, INT32

SUMS = 2  # of each row; a thread holds as many neighbouring columns of an accumulator
NARROWEST = 8  # columns of an accumulator
MINUS_ZERO = -(1 << 31)  # as bits; it is sent in the place of 0


class Mailboxes:
    """The mailbox of each consumer, in which the same consumer of each of its `peers` blocks leaves its sums."""

    def __init__(self, code: GluonWriter, rows: int, peers: int, consumers: int, tiles: Extent, blocks: int) -> None:
        assert blocks % peers == 0
        self._code, self.rows, self.peers, self._grid = code, rows, peers, minimum(tiles, blocks)
        buffers = minimum(ceil_divide(tiles, blocks), 2)  # a peer may be one turn ahead
        self._shape = buffers, self._grid, consumers, peers, SUMS, rows
        self.counters = product(self._shape)

    def address(self, consumer: int, turn: Extent, reader: Extent, writer: Extent, *within: Extent) -> PointerTile:
        """`reader` and `writer` are ranks among the peers, and `within` are the sum and the row."""
        block = self._code.program_id(self._grid) // self.peers * self.peers + reader
        return COUNTERS + self._code.index(
            dot((turn % 2, block, consumer, writer, *within), dense_strides(self._shape))
        )

    def prefetch(self, consumer: int, turn: Extent, rank: Extent) -> None:
        self._code.prefetch_start(self.address(consumer, turn, rank, 0, 0, 0), product(self._shape[-3:]))


class AllReduce:
    """One exchange. Making it sends a consumer's sums, so that other work can hide their way."""

    def __init__(
        self, code: GluonWriter, arithmetic: Math, mailboxes: Mailboxes, consumer: int, turn: Extent, rank: Extent,
        sums: Sequence[Tile],
    ) -> None:  # fmt: skip
        self._code, height, words = code, mailboxes.rows, SUMS * mailboxes.peers
        zeros = code.accumulator(height, max(next_power_of_two(words), NARROWEST), arithmetic, "zeros")
        rows, columns = code.arange(0, height, height, COLUMN), code.arange(0, zeros.shape[1], words, ROW, masked=False)
        peer, within = columns // SUMS, (columns % SUMS, rows)
        # Pointers and masks take their layout from the zeros.
        theirs, self._own = (
            code.variable(mailboxes.address(consumer, turn, *ranks, *within) + zeros.to(INT32))
            for ranks in [(peer, rank), (rank, peer)]
        )
        is_peer = elementwise(f"{code.index(columns)} + {zeros.to(INT32)} < {words}", BOOL, zeros)
        self._mask = code.variable(is_peer)
        self._is_first = code.variable(elementwise(f"{code.index(columns % SUMS)} == 0", BOOL, zeros))
        bits = code.variable(where(self._is_first, *(code.laid_out_like(x, zeros) for x in sums)).bitcast(INT32))
        self._add(theirs, f"tl.where({bits} == 0, {MINUS_ZERO}, {bits})")

    @contextlib.contextmanager
    def totals(self) -> Iterator[list[Tile]]:
        """Waits for all peers. The mailbox is emptied after the body, whose fences would otherwise wait for that."""
        code, poll = self._code, self._own.load(self._mask, MINUS_ZERO, "volatile=True")
        received = code.variable(poll, "received")
        with code.block(f"while tl.max(({received} == 0).to(tl.int32)) > 0"):
            code.assign(received, poll)
        sums, is_second = received.bitcast(FLOAT32), elementwise(f"~{self._is_first}", BOOL, self._is_first)
        yield [code.variable(reduce_rows("add", where(each, sums, "0.0"))) for each in (self._is_first, is_second)]
        self._add(self._own, f"0 - {received}")

    def _add(self, words: PointerTile, values: str) -> None:
        self._code.write(f'tl.atomic_add({words}, {values}, {self._mask}, sem="relaxed")')
