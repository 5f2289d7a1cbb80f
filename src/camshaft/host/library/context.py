"""The records that a running program keeps its state in."""

import enum
from collections.abc import Sequence

from camshaft.host.dsl import (
    Field,
    Inline,
    Int,
    Record,
    RecordPointer,
    Word,
    Words,
    call,
    fallible,
    leave,
    unless,
    when,
)

MESSAGE_BYTES = 1024


class Status(enum.IntEnum):
    """The results of the C interface."""

    OK = 0
    BAD_INPUT = 1
    BAD_ARGUMENT = 2
    OUT_OF_MEMORY = 3
    UNSUPPORTED_MACHINE = 4
    DEVICE_FAILURE = 5
    HOOK_FAILED = 6  # in Python, which has the exception


class Event(enum.IntEnum):
    """What a program calls Python's hook for. The hook returns 1 to go on."""

    FALLBACK = 0
    POLL = 1  # now and then in a loop, so that Ctrl-C can end it
    STEP_BEGINS = 2
    STEP_ENDS = 3
    PLAN_PLACED = 4


EVENTS = 8  # an event and its number reach the hook as `number * EVENTS + event`


class GrowingBuffer(Record):
    """Memory that only grows."""

    data = Field()
    capacity = Field()
    allocation = Field()  # what has to be freed, where `data` was aligned


class HostTensor(Record):
    """`net_tensor` of the C interface, but that a program with higher ranks has more room for the shape."""

    data = Field()
    rank = Field()  # only its low half: the other is padding in C
    shape = Words(8)

    def describe(self, shape: Sequence[Int], kept: Sequence[Int] = ()) -> None:
        """Writes the shape, without the dimensions whose entry in `kept` is 0."""
        rank: Int = 0
        for size, is_kept in zip(shape, kept or [1] * len(shape), strict=True):
            self.shape[rank] = size
            rank += is_kept != 0
        self.address("rank").store(rank, 32)


class StateRecord(Record):
    """One state of a context. Its data and shape are among `context.state_tensors`."""

    is_set = Field()  # or else the next call starts it afresh
    current = Inline(GrowingBuffer)
    spare = Inline(GrowingBuffer)  # takes the next value, so that a call that fails changes nothing


class Rollback(Record):
    """The calls that restore the state if a call fails. `context.values` is then still as their plan left it."""

    relocations = Field()
    word_count = Field()
    call_count = Field()


class Context(Record):
    """All that one call in progress needs. It serves one thread at a time, and starts as zeros."""

    message = Words(MESSAGE_BYTES // 8)
    values = Field()  # what plans are resolved from; see `plans.py`
    sizes = Field()  # of the symbolic dimensions
    buffers = RecordPointer(GrowingBuffer)
    arena = Inline(GrowingBuffer)  # on the host
    calls = Inline(GrowingBuffer)
    bad_index = Field()  # the address of the word to which a kernel writes its mark
    memory_limit = Field()  # the most bytes of one buffer on the host, or 0

    pool = Field()
    threads = Field()
    scratch = Inline(GrowingBuffer)

    driver = Field()
    cuda_context = Field()
    has_pdl = Field()
    own_stream = Field()
    stream = Field()
    device_arena = Inline(GrowingBuffer)
    counters = Inline(GrowingBuffer)
    size_table = Inline(GrowingBuffer)  # the sizes that kernels read from memory
    pinned_status = Inline(GrowingBuffer)
    parameters = Inline(GrowingBuffer)  # of the launch that is being made
    nodes = Inline(GrowingBuffer)  # of the graph that is being built
    launches = Field()  # of plans so far, as the clock of the graph caches
    on_device = Field()  # for each input and output, whether it is in the GPU's memory
    is_asynchronous = Field()
    captures_at_once = Field()  # whether even the first launch of a plan builds its graph

    states = RecordPointer(StateRecord)
    state_tensors = Field()
    rollback = Inline(Rollback)
    holds_state = Field()  # whether calls leave the state as it is, as those that are timed do

    handed_out = Field()  # for each output, the memory of ours that the caller last got
    only_prepares = Field()
    hook = Field()
    is_watched = Field()
    exchange = Field()  # the tensors that go to a fallback and come back


@fallible
def call_hook(context: Context, code: Word) -> None:
    with when(context.hook), unless(call(context.hook, code) == 1):
        leave(Status.HOOK_FAILED)


def notify(context: Context, event: Event, number: int = 0) -> None:
    call_hook(context, number * EVENTS + event)


def notify_watcher(context: Context, event: Event, number: int) -> None:
    with when(context.is_watched):
        notify(context, event, number)
