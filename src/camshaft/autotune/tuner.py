"""Finds each layer's fastest correct tactic. Layers with one signature are tuned once.

With no device to time on, a tactic is chosen by the timing cache, or else by the cost model.
"""

import collections
import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field

from camshaft.autotune.benchmark import Benchmark, Candidate
from camshaft.autotune.cache import code_version
from camshaft.autotune.context import BuildContext
from camshaft.autotune.shortlist import Shortlist, breadth_for, rough_cost, shortlist
from camshaft.autotune.worker import Job
from camshaft.autotune.worker_pool import WORKERS
from camshaft.backends.backend import backend_for
from camshaft.backends.tactic import Tactic, TacticContext
from camshaft.errors import UnsupportedError
from camshaft.ir.extents import evaluate, product
from camshaft.passes.layers import PlacedLayer
from camshaft.program.program import Kernel
from camshaft.program.report import Rejection, Trial
from camshaft.runtime.device import Device


@dataclass
class Choice:
    """The state of one layer's tuning, and in the end its result."""

    placed: PlacedLayer  # the first layer with this signature
    shortlist: Shortlist
    timing_key: tuple[object, ...] = ()  # empty if there is nothing to time
    outcomes: dict[Tactic, Trial] = field(default_factory=dict)  # of those that were timed or rejected
    kernels: dict[Tactic, Kernel] = field(default_factory=dict)

    @property
    def tactics(self) -> list[Tactic]:
        """The tactics in the running. The reserves join once all others are rejected."""
        listed = self.shortlist
        has_hope = any(not self.trial_of(tactic).problem for tactic in listed.tactics)
        return listed.tactics if has_hope else listed.tactics + listed.reserves

    @property
    def reference(self) -> Tactic:
        return self.shortlist.reference

    def trial_of(self, tactic: Tactic) -> Trial:
        return self.outcomes.get(tactic) or Trial(str(tactic), None)

    @property
    def trials(self) -> tuple[Trial, ...]:
        winner = self.winner
        return tuple(self.trial_of(tactic) for tactic in self.tactics if tactic in self.outcomes or tactic == winner)

    @property
    def sound(self) -> list[Tactic]:
        return [tactic for tactic in self.tactics if not self.trial_of(tactic).problem]

    @property
    def winner(self) -> Tactic:
        return min(self.sound, key=lambda tactic: self.trial_of(tactic).seconds or float("inf"), default=self.reference)

    @property
    def problem(self) -> str:
        """Why even the winner cannot run, if that is so."""
        return self.trial_of(self.winner).problem

    @property
    def kernel(self) -> Kernel:
        return self.kernels[self.winner]

    @property
    def untried(self) -> list[Tactic]:
        return [tactic for tactic in self.tactics if tactic not in self.outcomes] if self.timing_key else []


class Tuner:
    def __init__(self, build: BuildContext, context: TacticContext, timer: Device | None, effort: int) -> None:
        self.build, self.context, self.timer, self.effort = build, context, timer, effort
        self.target, self.progress, self.backend = context.target, build.progress, backend_for(context.target.kind)
        self.timed = self.reused = 0

    def choose(self, layers: Sequence[PlacedLayer], optional: Container[int] = ()) -> list[Choice]:
        """A choice for each layer, timed in their order. Those at the `optional` positions may end with no kernel."""
        choices: dict[tuple[str, str], Choice] = {}
        costs = collections.Counter[tuple[str, str]]()
        for position, placed in enumerate(layers):
            if position not in optional:
                costs[placed.signature] += rough_cost(placed.layer, self.context)
        total = costs.total()
        shares = {signature: cost / total for signature, cost in costs.items()}
        for placed in layers:
            if placed.signature not in choices:
                choices[placed.signature] = self._start(placed, shares.get(placed.signature))
        while self.timer and (untimed := [choice for choice in choices.values() if choice.untried]):
            self._time(untimed, self.timer, layers)
        while unsettled := [x for x in choices.values() if x.winner not in x.kernels and not x.problem]:
            self._compile((choice, choice.winner) for choice in unsettled)
        for choice in map(choices.__getitem__, shares):
            if choice.winner not in choice.kernels:
                nodes = ", ".join(map(repr, choice.placed.origins))
                raise UnsupportedError(f"no kernel compiles for {nodes}: {choice.problem}")
        for choice in choices.values():
            self._log(choice)
        return [choices[placed.signature] for placed in layers]

    def _start(self, placed: PlacedLayer, share: float | None) -> Choice:
        """The layer's shortlist, with what the timing cache knows of it. An optional layer has no `share`."""
        layer, context = placed.layer, dataclasses.replace(self.context, precision=placed.precision)
        breadth = breadth_for(self.effort, share)
        listed = shortlist(placed, self.backend.families, context, breadth, self.build.options.workspace)
        choice = Choice(placed, listed)
        is_empty = evaluate(product(layer.result.shape), context.opt_sizes) == 0
        has_rivals = listed.tactics != [listed.reference] or share is None
        if self.effort and not is_empty and has_rivals:
            version = code_version(self.target.kind), self.backend.compiler_version()
            choice.timing_key = (self.target.device_name, version, placed.signature, sorted(context.opt_sizes.items()))
            known = {trial.tactic: trial for trial in self.build.timings.get(choice.timing_key)}
            offered = listed.tactics + listed.reserves
            choice.outcomes = {tactic: known[str(tactic)] for tactic in offered if str(tactic) in known}
            self.reused += len(choice.outcomes)
        return choice

    def _compile(
        self, wanted: Iterable[tuple[Choice, Tactic]], when_ready: Callable[[Choice], None] = lambda _: None
    ) -> None:
        """Calls `when_ready` as soon as a layer's kernels are all there, while those of later layers are compiled."""
        needed = list({(id(c), tactic): (c, tactic) for c, tactic in wanted if tactic not in c.kernels}.values())
        self.progress.begin("Compiling kernels", len(needed))
        pending = collections.deque(needed)

        def take(result: Kernel | Trial) -> None:
            choice, tactic = pending.popleft()
            if isinstance(result, Trial):
                choice.outcomes[tactic] = result
            elif shortfall := self.target.shortfall(result):
                choice.outcomes[tactic] = Trial(str(tactic), None, shortfall, Rejection.TOO_LARGE)
            else:
                choice.kernels[tactic] = result
            self.progress.advance()
            if not pending or pending[0][0] is not choice:
                when_ready(choice)

        jobs = [Job(self.target, choice.placed.layer, tactic, self.build.cache) for choice, tactic in needed]
        results = WORKERS.compile(jobs, take)
        for result in results[len(needed) - len(pending) :]:
            take(result)

    def _time(self, choices: Sequence[Choice], timer: Device, layers: Sequence[PlacedLayer]) -> None:
        """Checks tactics while others are being compiled, but times them only once the workers are quiet."""
        # Those from the cache run again, since a machine's speed changes from one build to the next.
        entered = {id(choice): choice.sound for choice in choices}
        constants = [operand for placed in layers for operand in placed.layer.operands if operand.is_constant]
        weight_bytes = sum(self.context.hint(operand.span) * operand.dtype.itemsize for operand in constants)
        benchmark, checked = Benchmark(timer, self.context.opt_sizes, weight_bytes), dict[int, list[Candidate]]()

        def check(choice: Choice) -> None:
            if ready := [tactic for tactic in entered[id(choice)] if tactic in choice.kernels]:
                reference = choice.reference if choice.reference in choice.kernels else ready[0]
                first, *candidates = (Candidate(tactic, choice.kernels[tactic]) for tactic in [reference, *ready])
                checked[id(choice)] = benchmark.check(choice.placed, candidates, first)

        self._compile(((c, tactic) for c in choices for tactic in [*entered[id(c)], c.reference]), check)
        self.progress.begin("Timing tactics", len(choices))
        for choice in choices:
            if id(choice) not in checked:  # it needed no new kernel
                check(choice)
            if candidates := checked.get(id(choice)):
                trials = benchmark.time(choice.placed, candidates)
                choice.outcomes.update(zip([each.tactic for each in candidates], trials, strict=True))
                self.timed += len(candidates)
            lasting = [trial for trial in choice.outcomes.values() if trial.rejection != Rejection.COMPILER_CRASHED]
            self.build.timings.add(choice.timing_key, lasting)
            self.progress.advance()

    def _log(self, choice: Choice) -> None:
        is_timed = any(trial.seconds for trial in choice.trials)
        origin = ", not timed" if not is_timed else "" if len(choice.kernels) > 1 else ", from the timing cache"
        self.progress.log(f"Tactics for {choice.placed.name} ({choice.placed.layer.kind}{origin})")
        for trial in choice.trials:
            if outcome := f"{trial.seconds * 1e3:.5f} ms" if trial.seconds else trial.problem:
                self.progress.log(f"  {trial.tactic}: {outcome}")
        self.progress.log(f"  Fastest: {choice.winner}")
