"""Runs a whole model in ONNX Runtime, for no longer than a time limit."""

import enum
import functools
import re
import threading
from typing import Any

import numpy as np

from camshaft.onnx_graph.model import Model
from camshaft.onnx_graph.observing import Arrays


class ReferenceFailure(enum.Enum):
    """Why there are no outputs to compare."""

    TIMED_OUT = enum.auto()
    REJECTED = enum.auto()  # the model, or these inputs
    TOO_LARGE = enum.auto()  # sizes or trip counts that come from made-up values
    UNDEFINED = enum.auto()  # the model overflows, or is undefined, on made-up values


EXPLOSIONS = (ReferenceFailure.TIMED_OUT, ReferenceFailure.TOO_LARGE)


class NoReferenceError(Exception):
    """ONNX Runtime cannot say what is right."""

    def __init__(self, failure: ReferenceFailure, message: str) -> None:
        super().__init__(message)
        self.failure = failure


class Reference:
    def __init__(self, model: Model) -> None:
        self._model = model

    @functools.cached_property
    def _session(self) -> Any:
        """The session, or the error that opening it gave."""
        try:
            return self._model.session()
        except Exception as error:  # its errors share no base class
            return error

    @property
    def is_usable(self) -> bool:
        return not isinstance(self._session, Exception)

    def run(self, feed: Arrays, timeout: float | None) -> dict[str, np.ndarray]:
        import onnxruntime

        if not self.is_usable:
            raise _rejection(self._session)
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4
        alarm = threading.Timer(timeout or threading.TIMEOUT_MAX, setattr, [options, "terminate", True])
        alarm.daemon = True
        alarm.start()
        try:
            names = [output.name for output in self._session.get_outputs()]
            return dict(zip(names, self._session.run(None, dict(feed), options), strict=True))
        except Exception as error:
            if options.terminate:
                raise NoReferenceError(ReferenceFailure.TIMED_OUT, "ONNX Runtime did not finish") from error
            raise _rejection(error) from error
        finally:
            alarm.cancel()


def _rejection(error: Exception) -> NoReferenceError:
    """Keeps the operator and the reason, without the place in ONNX Runtime's source and the assertion there."""
    text = " ".join(str(error).split())
    reason = re.sub(r"^.*(Status Message:|was false\.) (?=.)", "", text)
    where = "".join(f" in {op_type}" for op_type in re.findall(r"while running (\w+) node", text)[-1:])
    return NoReferenceError(ReferenceFailure.REJECTED, f"ONNX Runtime failed{where} ({reason[-200:]})")
