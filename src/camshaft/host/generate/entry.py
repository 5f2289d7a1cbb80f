"""A program's entry points. Each takes a context, and those that can fail return a `Status`."""

import itertools

from camshaft.host.cuda import driver
from camshaft.host.cuda import memory as gpu_memory
from camshaft.host.cuda.modules import DeviceSymbol
from camshaft.host.dsl import Module, Routine, Word, count, table, text, when
from camshaft.host.generate import state
from camshaft.host.generate.bindings import Bindings
from camshaft.host.generate.inputs import check_inputs
from camshaft.host.generate.layout import HostLayout
from camshaft.host.generate.sizes import SizeArithmetic, byte_size, check_guards
from camshaft.host.generate.steps import BodyWriter
from camshaft.host.generate.tensors import GpuSpace, HostSpace
from camshaft.host.library import memory, plans
from camshaft.host.library.context import Context, Status
from camshaft.host.library.errors import StringAt, fail
from camshaft.ir.extents import Extent, as_atom, variables
from camshaft.program.program import DIRECTIONS, Program, Segment

UNKNOWN = -1  # a size in an output's shape that depends on data
NON_BLOCKING_STREAM = 1


class HostProgram:
    """Adds a program's code to a module. A context is `layout.context_words` zeros, with its device's fields set."""

    def __init__(self, program: Program, on_gpu: bool, module: Module) -> None:
        self.program, self.on_gpu, self.layout = program, on_gpu, HostLayout(program, on_gpu)
        self._input_dims = {as_atom(extent) for port in program.inputs for extent in port.shape}
        guards = [guard for step in program.body.steps if isinstance(step, Segment) for guard in step.guards]
        self._input_guards = [guard for guard in guards if all(map(self._is_known, (guard.slack, *guard.quoted)))]

        self.open, self.close = Routine(self._open, True, "open_context"), Routine(self._close, False, "close_context")
        self.infer_shapes = Routine(self._infer_shapes, True, "infer_shapes")
        self.run, self.wait = Routine(self._run, True, "run_program"), Routine(self._wait, True, "wait_for_program")
        self._check_inputs = Routine(self._check_inputs_and_guards, True, "check_inputs")
        self._name_bad_index = Routine(self._fail_on_bad_index, True, "name_bad_index")
        self.reserve_state = Routine(self._reserve_state, True, "reserve_state")
        self.entry_points = [self.run, self.infer_shapes, self.wait, self.reserve_state, self.open, self.close]
        for each in self.entry_points:  # the first numbers the buffers that the last two refer to
            each.add_to(module)

    def _is_known(self, extent: Extent) -> bool:
        """Whether the inputs' shapes give its value."""
        return variables(extent) <= self._input_dims

    def _check_inputs_and_guards(self, context: Context, inputs: Word) -> None:
        check_inputs(self.layout, context, inputs)
        check_guards(context, self._input_guards)

    def _infer_shapes(self, context: Context, inputs: Word, outputs: Word) -> None:
        """Checks the inputs' shapes and fills in the outputs', without reading any data."""
        self._check_inputs(context, inputs)
        sizes = SizeArithmetic(context)
        for number, port in enumerate(self.program.call_outputs):
            shape = [sizes(extent) if self._is_known(extent) else UNKNOWN for extent in port.shape]
            if all(map(self._is_known, port.kept)):
                self.layout.tensor(outputs, number).describe(shape, sizes.shape(port.kept))
            else:
                marked = [size if kept == 1 else UNKNOWN for size, kept in zip(shape, port.kept, strict=True)]
                self.layout.tensor(outputs, number).describe(marked)
            if all(map(self._is_known, port.shape)) and not self.on_gpu:
                memory.check_fits(context, byte_size(shape, port.dtype))

    def _run(self, context: Context, inputs: Word, outputs: Word) -> Word:
        self._check_inputs(context, inputs)
        if self.on_gpu:
            driver.enter(context)
        context.rollback.call_count = 0
        status = Routine(self._execute, True, "execute").status(context, inputs, outputs)
        with when(status):  # so that the context can be used again
            if self.program.states:
                Routine(self._roll_back, True, "roll_back").status(context)
            if self.on_gpu:
                driver.try_cuda(context, "cuStreamSynchronize", context.stream)
            context.bad_index[0] = 0
        if self.on_gpu:
            driver.leave_gpu(context)
        return status

    def _execute(self, context: Context, inputs: Word, outputs: Word) -> None:
        space, program = self._space(context), self.program
        bindings, states = Bindings(space, inputs, outputs), state.StateWriter(space)
        writer = BodyWriter(space, self._check_indices, frozenset(self._input_guards))
        tensors = writer.run(
            program.body, bindings.inputs() | states.inputs(), {**bindings.places(), **states.places()}
        )
        results = {port.name: tensor for port, tensor in zip(program.outputs, tensors, strict=True)}
        states.stage(results)
        bindings.deliver([results[port.name] for port in program.call_outputs], self._check_indices)
        states.commit(results)

    def _roll_back(self, context: Context) -> None:
        if self.on_gpu:
            gpu_memory.wait(context)
        state.roll_back(context, self.on_gpu)

    def _space(self, context: Context) -> HostSpace:
        return (GpuSpace if self.on_gpu else HostSpace)(self.layout, context)

    def _reserve_state(self, context: Context, number: Word, size: Word) -> Word:
        """Makes room for a value that the caller then writes."""
        if self.on_gpu:
            driver.enter(context)
        reserve = gpu_memory.reserve_device if self.on_gpu else memory.reserve
        status = reserve.status(context, context.states[number].current, size)
        if self.on_gpu:
            driver.leave_gpu(context)
        return status

    def _wait(self, context: Context) -> None:
        """Blocks until an asynchronous call has ended, and fails if any since the last wait met a bad index."""
        if self.on_gpu:
            driver.enter(context)
            result = driver.try_cuda(context, "cuStreamSynchronize", context.stream)
            driver.leave_gpu(context)
            driver.check(context, result, text("cuStreamSynchronize"))
        self._check_indices(context)

    def _check_indices(self, context: Context) -> None:
        with when(context.bad_index[0]):
            self._name_bad_index(context)

    def _fail_on_bad_index(self, context: Context) -> None:
        code, context.bad_index[0] = context.bad_index[0] // DIRECTIONS, 0
        names = [name.replace("\0", " ").encode(errors="backslashreplace").decode() for name in self.layout.layer_names]
        starts = table(itertools.accumulate((len(name.encode()) + 1 for name in names), initial=0))
        name = StringAt(text("\0".join(names)) + starts[code - 1])
        fail(context, Status.BAD_INPUT, "an index is out of range in ", name, "; check the inputs that it comes from")

    def _open(self, context: Context, symbols: DeviceSymbol) -> Word | None:
        """`close` has to follow in the end, also if this fails."""
        arrays, symbol_count = self.layout.arrays, len(self.layout.symbols)
        for field, start in zip(arrays, itertools.accumulate(arrays.values(), initial=Context.WORDS), strict=False):
            context.address(field).store(context.start.offset(start))
        context.values = context.values.offset(symbol_count)
        for number in count(symbol_count):
            context.values[-1 - number] = symbols[number].value
        context.values[plans.STATUS] = context.bad_index
        if not self.on_gpu:
            return None
        driver.enter(context)
        status = Routine(self._open_on_gpu, True, "open_on_gpu").status(context)
        driver.leave_gpu(context)
        return status

    def _open_on_gpu(self, context: Context) -> None:
        context.stream = context.own_stream = driver.cuda_result(context, "cuStreamCreate", NON_BLOCKING_STREAM)
        gpu_memory.reserve_pinned(context, context.pinned_status, 8)  # the host reads it without a copy
        context.values[plans.STATUS] = context.bad_index = context.pinned_status.data.fill([0])

    def _close(self, context: Context) -> None:
        if self.on_gpu:
            driver.try_cuda(context, "cuCtxPushCurrent", context.cuda_context)
            for buffer in context.device_arena, context.counters, context.size_table:
                gpu_memory.release_device(context, buffer)
            gpu_memory.release_pinned(context, context.pinned_status)
            with when(context.own_stream):
                driver.try_cuda(context, "cuStreamDestroy", context.own_stream)
        state.release(self._space(context), len(self.program.states))
        for number, release in enumerate(self.layout.releases):
            release(context, context.buffers[number])
        for buffer in context.arena, context.calls, context.scratch, context.parameters, context.nodes:
            memory.release(context, buffer)
        if self.on_gpu:
            driver.leave_gpu(context)
