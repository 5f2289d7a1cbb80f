"""The part of Gluon that our kernels use, for Triton's interpreter, which knows none of it.

Partitions are threads that run one at a time, each until it has to wait. Asynchronous work is done as late as the
hardware may do it, so a tile that is reused too early gives a wrong result, and a wait that cannot end is an error.
Nothing keeps a GPU's warps in step, so most blocks get an unfair schedule, in which a partition lags as far as it can.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_PARTITION = threading.local()


def _tensor(data, dtype):
    return tl.tensor(interpreter.TensorHandle(data.copy(), dtype), tl.block_type(dtype, list(data.shape)))


def _number(value):
    return value.handle.data.item() if isinstance(value, tl.tensor) else value


class Shared:
    def __init__(self, dtype, data):
        self.dtype, self.data = dtype, data

    def index(self, number):
        assert 0 <= _number(number) < len(self.data)
        return Shared(self.dtype, self.data[_number(number)])

    def reshape(self, shape):
        return Shared(self.dtype, self.data.reshape(shape))

    def permute(self, order):
        return Shared(self.dtype, self.data.transpose(order))

    def load(self, layout=None):
        return _tensor(self.data, self.dtype)

    def store(self, values):
        assert (values.dtype, values.handle.data.shape) == (self.dtype, self.data.shape)
        self.data[...] = values.handle.data


class Barrier:
    def __init__(self, arrivals):
        self.arrivals, self.missing, self.bytes, self.phases, self.loads = arrivals, arrivals, 0, 0, []

    def arrive(self):
        assert self.missing, "an arrival too many"
        self.missing -= 1
        self.settle()

    def settle(self):
        if not self.missing and not self.bytes:
            self.phases, self.missing = self.phases + 1, self.arrivals

    def has_passed(self, parity):
        """Loads land only when someone waits for them."""
        while self.loads and self.phases % 2 == parity:
            tile, values = self.loads.pop(0)
            tile.store(values)
            self.bytes -= tile.data.nbytes
            self.settle()
        return self.phases % 2 != parity


def _allocate(dtype, shape, layout):
    if dtype == tl.int64:
        return Shared(dtype, np.empty(shape, object))
    data = np.empty(shape, interpreter._get_np_dtype(dtype))
    data.view("u1")[...] = 0xFF  # NaN
    return Shared(dtype, data)


def _joined(tiles, first, count, shape, layout):
    return Shared(tiles.dtype, tiles.data[first : first + count].reshape(shape))


def _init(barrier, arrivals):
    barrier.data[0] = Barrier(arrivals)


def _arrive(barrier, pred=True):
    if _number(pred):
        barrier.data[0].arrive()
        _PARTITION.pause(lambda: True)  # so that whoever waits for this runs as early as it can


def _expect(barrier, size, pred=True):
    if _number(pred):
        barrier.data[0].bytes += size
        barrier.data[0].arrive()


def _wait(barrier, parity, pred=True):
    if _number(pred):
        _PARTITION.pause(lambda: barrier.data[0].has_passed(_number(parity)))


def _load(descriptor, origin, barrier, tile, pred=True):
    if _number(pred):
        tile.data.view("u1")[...] = 0xFF
        barrier.data[0].loads.append((tile, descriptor.load(origin)))


def _store(descriptor, origin, tile):
    _PARTITION.stores.append(lambda: descriptor.store(origin, tile.load()))


def _store_wait(pending):
    while len(_PARTITION.stores) > pending:
        _PARTITION.stores.pop(0)()


def _polled(*arguments):
    """A load of what another block writes. The other partitions may have to go on first."""
    _PARTITION.pause(lambda: True, is_spinning=True)
    return tl.load(*arguments)


def _mma(a, b, accumulator, is_async, use_acc=True):
    def run():
        left, right = (x.load() if isinstance(x, Shared) else x for x in (a, b))
        start = accumulator if use_acc else tl.zeros_like(accumulator)
        accumulator.handle.data = interpreter.interpreter_builder.create_dot(
            left.handle, right.handle, start.handle
        ).data

    _PARTITION.mmas.append(run)
    return accumulator


def _mma_wait(pending, deps):
    while len(_PARTITION.mmas) > pending:
        _PARTITION.mmas.pop(0)()
    return deps[0] if len(deps) == 1 else tuple(deps)


def _warp_specialize(partitions, warps, registers):
    block, count = interpreter.interpreter_builder.grid_idx, len(partitions)
    turns, can_run = [threading.Semaphore(0) for _ in partitions], {n: lambda: True for n in range(count)}
    priorities = [range(count), range(count)[::-1], None][sum(block) % 3]  # the producer is the last partition
    failures = []

    def hand_over(number, is_spinning=False):
        in_turn = (n % count for n in range(number + 1, number + 1 + count))
        order = in_turn if is_spinning or not priorities else priorities
        ready = next((n for n in order if n in can_run and (failures or can_run[n]())), None)
        if ready is None and can_run:
            failures.append(AssertionError(f"a deadlock of the partitions {list(can_run)}"))
            hand_over(number)
        elif can_run:
            turns[ready].release()

    def run(number):
        def pause(condition, is_spinning=False):
            can_run[number] = condition
            hand_over(number, is_spinning)
            turns[number].acquire()
            assert not failures

        interpreter.interpreter_builder.grid_idx = block
        vars(_PARTITION).update(pause=pause, stores=[], mmas=[])
        turns[number].acquire()
        try:
            function, arguments = partitions[number]
            with np.errstate(all="ignore"):
                function(*arguments)
            assert not _PARTITION.stores and not _PARTITION.mmas, "the block ends with work in flight"
        except Exception as failure:
            failures.append(failure)
        del can_run[number]
        hand_over(number)

    turns[0].release()
    with ThreadPoolExecutor(count) as threads:
        threads.map(run, range(count))
    if failures:
        raise failures[0]


def _nothing(*_):
    return None


tl.block_type.layout = None
NAMES = {
    "gl": SimpleNamespace(
        allocate_shared_memory=_allocate,
        warp_specialize=_warp_specialize,
        zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
        arange=lambda start, stop, layout: tl.arange(start, stop),
        **dict.fromkeys(["convert_layout", "set_auto_layout"], lambda tile, layout: tile),
        **dict.fromkeys(["AutoLayout", "SliceLayout", "num_warps"], _nothing),
        **dict.fromkeys(["NVMMASharedLayout", "NVMMADistributedLayout", "DotOperandLayout", "BlockedLayout"], _nothing),
    ),
    "hopper": SimpleNamespace(
        mma_v2=lambda a, b, accumulator: tl.dot(a, b, accumulator),
        warpgroup_mma=_mma,
        warpgroup_mma_wait=_mma_wait,
        fence_async_shared=_nothing,
    ),
    "mbarrier": SimpleNamespace(MBarrierLayout=_nothing, init=_init, arrive=_arrive, expect=_expect, wait=_wait),
    "tma": SimpleNamespace(store_wait=_store_wait),
    "joined": _joined,
    "polled": _polled,
    "tma_load": _load,
    "tma_store": _store,
}
