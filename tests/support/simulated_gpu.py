"""A GPU for machines that have none: kernels run in Triton's interpreter, on host memory."""

import contextlib
import functools
import gc
import inspect
import os
import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor

os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported; compile workers do not inherit it


import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from camshaft import DeviceError
from camshaft.backends.cuda import compiler
from camshaft.backends.cuda.tile import signature_type
from camshaft.ir.dtypes import bfloat16, float8
from camshaft.ir.functions import FUNCTIONS
from camshaft.program.target import Feature
from camshaft.runtime.cuda.device import CudaDevice
from camshaft.runtime.cuda.driver import cuda
from support import simulated_gluon
from support.fake_driver import FakeDriver, words

CODES = {}  # by the key that takes the place of their cubin
DRIVERS = []  # engines that outlive a test still free their memory through its driver
STEPS = {}  # of each TMA descriptor, by its address and its block; Triton knows nothing of them
MMA_TYPES = []  # of the running kernel's INT8 dots, or `dp4a`
FAILURES = []  # of the running cooperative kernel's blocks


def compile_in_process(jobs, after_each=None):
    """Replaces the compile workers: a kernel's binary is only a key to its source."""
    kernels = []
    for job in jobs:
        code = job.tactic.generate(job.layer, job.target)
        CODES[key := repr(code).encode()] = code
        kernels.append(type(code.kernel)(**vars(code.kernel) | {"binary": key}))
    return kernels


def _library_function(name):
    function = {"fmod": np.fmod}.get(name) or FUNCTIONS[name]

    def call(*args):
        args = functools.reduce(tl.broadcast, args) if len(args) > 1 else args
        data = function(*(arg.handle.data for arg in args))
        return tl.tensor(interpreter.TensorHandle(data, args[0].dtype), args[0].type)

    return call


class _Library:
    def __getattr__(self, name):
        return _library_function(name)


def _pointer(address, dtype):
    kind = tl.str_to_ty(f"*{signature_type(np.dtype(dtype))}", None)
    return tl.tensor(interpreter.TensorHandle(np.array([address], np.uint64), kind), kind)


def _patch_index(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton patches again in each call of its library, while other blocks run, so its `__index__` must never show."""

    def set_attr(owner, name, value):
        scope.set_attr(owner, name, (lambda self: self.handle.data.item()) if name == "__index__" else value)

    patch(tensor, types.SimpleNamespace(set_attr=set_attr))


def _numbers(handle):
    """The interpreter holds BF16 as UINT16, and knows that only when it casts from or to FP32, by truncating."""
    named = {tl.bfloat16: bfloat16(), tl.float8e4nv: float8()}
    return handle.data.view(named.get(handle.dtype.scalar, handle.data.dtype))


def _cast(builder, source, kind):
    if kind.scalar == tl.float8e4nv:
        return interpreter.TensorHandle(np.clip(_numbers(source), -448, 448).astype(float8()).view("u1"), kind.scalar)
    if kind.scalar == tl.bfloat16:
        return interpreter.TensorHandle(_numbers(source).astype(bfloat16()).view("u2"), kind.scalar)
    return interpreter.TensorHandle(_numbers(source).astype(interpreter._get_np_dtype(kind)), kind.scalar)


def _fast_dot(builder, a, b, accumulator, *_):
    """A dot through BLAS, since NumPy's is slow for FP16. INT8 operands get the types that they would have in PTX."""
    if MMA_TYPES == ["dp4a"]:  # the floats are four bytes each, and the accumulator's bits are an integer
        a, b = (np.ascontiguousarray(words).view("i1") for words in (a.data, b.data.T))
        sums = np.matmul(a, b.T, dtype="f8").astype("i4") + accumulator.data.view("i4")
        return interpreter.TensorHandle(sums.view("f4"), accumulator.dtype.scalar)
    if a.data.dtype == np.int8:
        a, b = (x.data.view(sign[0].replace("s", "i") + "1") for x, sign in zip((a, b), MMA_TYPES, strict=True))
        return interpreter.TensorHandle(
            np.matmul(a, b, dtype="f8").astype("i4") + accumulator.data, accumulator.dtype.scalar
        )
    product = np.matmul(_numbers(a).astype("f4"), _numbers(b).astype("f4"))
    return interpreter.TensorHandle(product + accumulator.data, accumulator.dtype.scalar)


def _box_pointers(descriptor, origin):
    """The addresses of a TMA box, and which of them lie inside the tensor."""
    base, block = descriptor.base, tuple(map(int, descriptor.block_shape))
    itemsize, steps = base.dtype.element_ty.primitive_bitwidth // 8, STEPS[base.data.item(), block]
    assert origin[-1].data * itemsize % 16 == 0
    offsets, inside = np.zeros(block, "i8"), np.ones(block, bool)
    dimensions = np.indices(block, sparse=True), steps, origin, descriptor.shape, descriptor.strides
    for positions, step, start, size, stride in zip(*dimensions, strict=True):
        at = start.data + positions * step
        offsets += at * stride.data * itemsize
        inside &= (at >= 0) & (at < size.data)
    return interpreter.TensorHandle(base.data + offsets.astype("u8"), base.dtype.scalar), inside


def _unless_a_block_failed(read):
    """The peers of a block that has failed would poll for ever."""

    def checked(*arguments, **keywords):
        assert not FAILURES
        return read(*arguments, **keywords)

    return checked


for _name in "create_masked_load", "create_atomic_rmw":
    setattr(
        interpreter.InterpreterBuilder, _name, _unless_a_block_failed(getattr(interpreter.InterpreterBuilder, _name))
    )
interpreter.TensorDescHandle.materialize_pointers = _box_pointers
interpreter._patch_lang_tensor = _patch_index
interpreter.InterpreterBuilder.create_dot = _fast_dot
interpreter.InterpreterBuilder.cast_impl = _cast
interpreter.InterpreterBuilder.create_fp_to_fp = lambda builder, source, kind, _: _cast(builder, source, kind)
interpreter.InterpreterBuilder.get_bf16 = lambda builder, x: _cast(builder, builder.get_fp32(x), tl.bfloat16)
object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)  # thrice the work
_BLOCK = threading.local()
interpreter.InterpreterBuilder.grid_idx = property(lambda _: _BLOCK.at, lambda _, at: setattr(_BLOCK, "at", at))


def _cooperatively(kernel, blocks):
    """A launcher that gives each block a thread, since the blocks of a cooperative launch wait for each other."""

    def block(number, arguments):
        _BLOCK.at = (number, 0, 0)
        try:
            with np.errstate(all="ignore"):
                kernel(**arguments)
        except Exception as failure:
            FAILURES.append(failure)

    def launch(**arguments):
        with ThreadPoolExecutor(blocks) as threads:
            threads.map(block, range(blocks), [arguments] * blocks)
        if FAILURES:
            first = FAILURES[0]
            FAILURES.clear()
            raise first

    launch.__signature__ = inspect.signature(kernel)
    return launch


@functools.cache
def _function(source):
    source = re.sub(r'tl.inline_asm_elementwise\("tanh.*?\[(.*?)\].*?\)', r"libdevice.tanh(\1)", source)
    source = re.sub(r'tl.inline_asm_elementwise\("mul.*?\[(.*), (.*?)\].*\)', r"\1 * \2", source)
    source = re.sub(r"(received_\d+) = tl.load\((.*), volatile=True\)", r"\1 = polled(\2)", source)
    source = "\n".join(line for line in source.splitlines() if "inline_asm" not in line) + "\n"
    nothing = lambda: None  # noqa: E731
    names = {"libdevice": _Library(), "gdc_wait": nothing, "gdc_launch_dependents": nothing} | simulated_gluon.NAMES
    *partitions, kernel = map(interpreter.InterpretedFunction, compiler.define(source, **names).values())
    kernel.fn.__globals__.update({each.fn.__name__: each.rewrite() for each in partitions})
    return kernel


def _descriptor(tensor_map, encoded):
    rank = len(tensor_map.shape)
    data, *rest = words(encoded, 3 * rank)
    base = types.SimpleNamespace(dtype=tl.str_to_ty(signature_type(tensor_map.dtype), None), data_ptr=lambda: data)
    strides = [stride // tensor_map.dtype.itemsize for stride in rest[rank:-rank]]
    descriptor = interpreter.TensorDescriptor(base, rest[:rank], [*strides, 1], list(tensor_map.block))
    return descriptor, {(data, tensor_map.block): rest[-rank:]}


@contextlib.contextmanager
def _without_garbage_collection():
    """A kernel's own thread that freed an old engine would wait for the driver's lock, which its launcher holds."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _launch(code, blocks, parameters):
    """Reads the parameters now, as the driver does, and returns the kernel's work."""
    kernel, places = code.kernel, iter(words(parameters, 1 << 10))

    def take():
        return words(next(places))[0]

    addresses = [take() for _ in code.pointers]
    assert all(address % alignment == 0 for address, (_, alignment) in zip(addresses, code.pointers, strict=True))
    arguments = [_pointer(address, dtype) for address, (dtype, _) in zip(addresses, code.pointers, strict=True)]
    arguments += [_pointer(take(), dtype) for dtype in ("f4", "i4", "i4")]  # the workspace, counters and status
    arguments += [take() for _ in range(1 + len(kernel.sizes))]
    steps = {}
    for tensor_map in kernel.maps:
        descriptor, its_steps = _descriptor(tensor_map, next(places))
        arguments.append(descriptor)
        steps |= its_steps
        shape, strides = ([take() for _ in tensor_map.shape] for _ in range(2))
        assert ([max(size, 1) for size in shape], strides) == (descriptor.shape, descriptor.strides)

    def work():
        STEPS.update(steps)
        MMA_TYPES[:] = ["dp4a"] if Feature.DP4A in code.features else (code.int8_mma_types or "s8.s8").split(".")
        function = _function(code.source)
        is_cooperative = kernel.cooperative_blocks > 0 or "received_0" in code.source  # an all-reduce
        run, grid = (_cooperatively(function.rewrite(), blocks), 1) if is_cooperative else (function.rewrite(), blocks)
        executor = interpreter.GridExecutor(run, function.arg_names, (grid,))
        executor._init_args_hst, executor._restore_args_dev = lambda *given: given, lambda *_: None
        with np.errstate(all="ignore"), _without_garbage_collection():
            executor(*arguments)

    return work


def new_driver(**card):
    """A fake driver whose kernels run in the interpreter."""
    DRIVERS.append(fake := FakeDriver(lambda image: functools.partial(_launch, CODES[image]), **card))
    return fake


def install(monkeypatch, **card):
    """Makes `cuda` mean such a driver, and returns it."""
    fake = new_driver(**card)
    monkeypatch.setattr(cuda, "__dict__", {"lookup": fake.lookup})
    monkeypatch.setattr(CudaDevice, "open", staticmethod(functools.cache(CudaDevice.open.__wrapped__)))
    with contextlib.suppress(DeviceError):  # it may be too old
        DRIVERS.append(cuda.table)
    new_context = CudaDevice.new_context

    def capturing(device, size):
        context = new_context(device, size)
        context.captures_at_once = fake.captures_at_once
        return context

    fake.captures_at_once = True  # so that even one call tries the graph's edges
    monkeypatch.setattr(CudaDevice, "new_context", capturing)
    return fake
