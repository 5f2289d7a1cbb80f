"""Turns a TorchDynamo graph and one real call of it into a program that `camshaft.build` takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from camshaft.errors import UnsupportedError
from camshaft.torch_backend.arguments import GraphArguments


@dataclass(frozen=True)
class EagerRun:
    """What a graph did in PyTorch, on copies of its tensors."""

    results: Sequence[Any]
    written: dict[int, Any]  # the tensors that it changed in place, by their positions

    @classmethod
    def of(cls, graph: Any, arguments: GraphArguments, given: Sequence[Any]) -> "EagerRun":
        """Raises an `UnsupportedError` if the graph did something that an engine cannot."""
        with torch.inference_mode(False), torch.no_grad():  # so that the copies count their versions
            copies = {at: given[at].clone() for at in (*arguments.inputs, *arguments.weights)}
        gpus = list({tensor.device for tensor in copies.values() if tensor.is_cuda})
        with torch.random.fork_rng(gpus), torch.no_grad():
            seeds = _random_states(gpus)
            results = graph(*(copies.get(at, argument) for at, argument in enumerate(given)))
            if _random_states(gpus) != seeds:
                raise UnsupportedError("it draws random numbers; if the module is in training mode, call .eval()")
        if not all(result is None or isinstance(result, torch.Tensor | int) for result in results):
            raise UnsupportedError("it returns something other than tensors and sizes")
        storages = {copy.untyped_storage().data_ptr() for copy in copies.values() if copy.numel()}
        if any(torch.is_tensor(result) and result.untyped_storage().data_ptr() in storages for result in results):
            raise UnsupportedError("it returns a view of one of its inputs")
        written = {at: copy for at, copy in copies.items() if _was_written(copy, given[at])}
        if any(copy.shape != given[at].shape for at, copy in written.items()):
            raise UnsupportedError("it changes the shape of one of its inputs")
        return cls(results, written)

    @property
    def outputs(self) -> list[Any]:
        """What the engine's outputs stand for, in their order."""
        return [*(result for result in self.results if result is not None), *self.written.values()]


def _random_states(gpus: Sequence[Any]) -> list[bytes]:
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus))]


def _was_written(copy: Any, original: Any) -> bool:
    """Batch normalisation updates its statistics without counting a version."""
    return copy._version > 0 or not (copy.equal(original) or original.isnan().any())


class _Functional(torch.nn.Module):
    """The graph with its weights inside it. It returns the inputs that it writes to, instead of changing them."""

    def __init__(self, graph: Any, arguments: GraphArguments, given: Sequence[Any], written: Sequence[int]) -> None:
        super().__init__()
        self.graph, self._arguments, self._written = graph, arguments, written
        self._constants = arguments.constants(given)
        for at in arguments.weights:
            self.register_buffer(f"weight_{at}", given[at].detach())

    def forward(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """The inputs are one argument, since PyTorch 2.9 writes broken shape guards for `*inputs`."""
        arguments = self._arguments
        values = dict(zip(arguments.inputs, inputs, strict=True)) | self._constants
        values |= {at: getattr(self, f"weight_{at}") for at in arguments.weights}
        values |= {at: values[at].clone() for at in self._written}
        values |= {at: values[tensor].shape[axis] for at, (tensor, axis) in arguments.sizes.items()}
        results = [each for each in self.graph(*map(values.get, range(arguments.count))) if each is not None]
        tensors = [each if torch.is_tensor(each) else torch.scalar_tensor(each, dtype=torch.int64) for each in results]
        return (*tensors, *(values[at] for at in self._written))


def exported(graph: Any, arguments: GraphArguments, given: Sequence[Any], eager: EagerRun) -> Any:
    """Returns an `ExportedProgram` whose dynamic axes are those that TorchDynamo left dynamic."""
    module = _Functional(graph, arguments, given, list(eager.written))
    axes = tuple(dict.fromkeys(arguments.dynamic_axes[at], torch.export.Dim.AUTO) for at in arguments.inputs)
    with torch.no_grad():
        examples = tuple(given[at].clone(memory_format=torch.contiguous_format) for at in arguments.inputs)
        return torch.export.export(module, (examples,), dynamic_shapes=(axes,) if axes else None, strict=False)
