"""Verifies an engine against ONNX Runtime, optimisations off, on the model as it was read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from camshaft.errors import InputError
from camshaft.lowering.state_dims import StateDims
from camshaft.onnx_graph.model import Model
from camshaft.onnx_graph.observing import Arrays
from camshaft.onnx_graph.reference import as_reference
from camshaft.program.program import State
from camshaft.program.report import Verification
from camshaft.runtime.engine import Engine
from camshaft.verification.comparison import Comparer, Finding, SupportsRun
from camshaft.verification.exploration import Exploration
from camshaft.verification.feeds import FeedSource
from camshaft.verification.judge import Judge
from camshaft.verification.plans import PlanCheck
from camshaft.verification.reference import EXPLOSIONS, ReferenceFailure
from camshaft.verification.sessions import SessionCheck
from camshaft.verification.trials import Trials, WrongEngineError

REFERENCE_TIMEOUT = 120  # the reference's timeout on made-up inputs, in seconds


@dataclass(frozen=True)
class VerifierResult:
    verification: Verification
    compared: Sequence[Arrays] = ()  # less the one with ties, which not every framework breaks as ONNX does
    inaccurate_on: Arrays | None = None  # inputs on which more precision might mend the engine
    first_is_runnable: bool = True  # whether the first inputs are safe to time the engine on

    @property
    def has_failed(self) -> bool:
        return self.verification.outcome == "failed"


class Verifier:
    """Holds engines against one model, to the tolerance of `precision`.

    An engine with `states` is given in its stateless form.
    """

    def __init__(
        self, model: Model, precision: str, states: Sequence[State] = (), state_dims: StateDims | None = None
    ) -> None:
        self._comparer = Comparer(Judge(as_reference(model), precision, states))
        self._state_dims = state_dims or StateDims()

    def verify(self, engine: SupportsRun, feeds: Sequence[Arrays], are_real: bool) -> Verification:
        """Returns only the report's part of `check`."""
        return self.check(engine, feeds, FeedSource.GIVEN if are_real else FeedSource.RANDOM).verification

    def is_accurate(self, engine: Engine, feed: Arrays) -> bool:
        """Whether the engine needs no more precision on inputs that the reference is known to run."""
        try:
            wanted = self._comparer.reference.run(feed, None)
            if self._comparer.is_far_off(engine.run(feed), wanted):  # which spares judging the layers
                return False
            found = self._comparer.compare(engine, feed, wanted, is_real=False, is_thorough=False)
        except InputError:
            return False
        return found.finding is not Finding.WRONG and not found.needs_precision

    def check(
        self, engine: SupportsRun, feeds: Sequence[Arrays], source: FeedSource, spares: Iterable[Arrays] = ()
    ) -> VerifierResult:
        """Compares on each feed that the reference can run, or else on the first such of `spares`.

        An Engine is also compared on the inputs that its branches, loops, dimensions, plans and state call for.
        """
        trials = Trials(self._comparer, engine, source, REFERENCE_TIMEOUT)
        try:
            trials.start_with(feeds[0], is_real=source is not FeedSource.RANDOM)
            first_failure = trials.refusals[0].failure if trials.refusals else None
            if first_failure is not ReferenceFailure.TIMED_OUT and self._comparer.reference.is_usable:
                for feed in feeds[1:]:
                    trials.start_with(feed, source.is_real)
                for feed in () if trials.compared else spares:
                    if trials.start_with(feed, is_real=False):
                        break
                if isinstance(engine, Engine) and (trials.compared or not source.is_real):
                    self._explore(trials, engine, feeds[0])
        except WrongEngineError as wrong:
            return VerifierResult(wrong.verification, inaccurate_on=wrong.feed)
        return VerifierResult(
            trials.verification(),
            [feed for feed, _ in trials.compared if feed is not trials.tied_feed],
            trials.imprecise_feed,
            first_failure not in EXPLOSIONS,
        )

    def _explore(self, trials: Trials, engine: Engine, first: Arrays) -> None:
        Exploration(trials, engine).run(first)
        PlanCheck(trials, engine, self._state_dims).run()
        if engine.program.states and trials.compared:
            SessionCheck(trials, engine, self._state_dims).run()
