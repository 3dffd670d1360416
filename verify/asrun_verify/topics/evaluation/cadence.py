"""Checks the steps at which the probes saw the trainer log and evaluate."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.probes import MOST_EVENTS, event_steps
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.evaluation.intervals import interval_of
from asrun_verify.values.numbers import finite
from asrun_verify.values.wording import counted, listed

_AT_THE_START = ("eval_on_start", "logging_first_step")
_NEVER_DUE = "the run has no step at which it applies"


class Timetable(NamedTuple):
    """The steps after which a launch logged, or evaluated, and the setting that they are judged for."""

    setting: str
    steps: list[int]
    first: int
    """The launch's first step or, for an interval, the first after the evaluation delay."""
    last: int
    planned: int
    epochs: float

    @property
    def is_interval(self) -> bool:
        return self.setting.endswith("_steps")

    def due(self, request: Any) -> range:
        """Return the steps that a configured interval calls for."""
        interval = interval_of(request, self.planned)
        start = -(-self.first // interval) * interval
        return range(start, min(self.last, interval * MOST_EVENTS) + 1, interval)

    def inner_steps(self) -> list[int]:
        return [step for step in self.steps if self.first < step < self.last]


def _none_may_have_been_due(judged: Judged[Timetable]) -> None:
    """Abstain on a strategy or a delay if nothing happened at all, unless whole epochs went by."""
    sources, times = judged.sources, judged.evidence
    if times.steps or times.is_interval or times.setting in _AT_THE_START:
        return
    if times.setting == "do_eval":
        raise Unobserved("no evaluation ran during the training")
    if sources.request != "epoch" or times.epochs < 2 or times.first > 1 or sources.setting("eval_delay"):
        raise NeverReached(_NEVER_DUE)


def _delay_is_within_the_first_interval(judged: Judged[Timetable]) -> None:
    sources = judged.sources
    if judged.evidence.setting != "eval_delay" or sources.setting("eval_strategy") == "epoch":
        return
    if (finite(sources.setting("eval_steps")) or 0) >= amount_of(sources.request):
        raise NeverReached("no evaluation was due before the delay was over")


def _interval_never_came(judged: Judged[Timetable]) -> None:
    if judged.evidence.is_interval and not judged.evidence.due(judged.sources.request):
        raise NeverReached(_NEVER_DUE)


def _more_often_than_configured(judged: Judged[Timetable]) -> None:
    """Abstain on so many further steps that the configured ones would have been among them anyway."""
    request, times, observed = judged.sources.request, judged.evidence, judged.outcome.observed
    if times.is_interval:
        due = times.due(request)
        if sum(step not in due for step in times.inner_steps()) >= max(2, len(due)):
            raise Unobserved(f"{observed}, but as many came between them, as under a shorter interval")
    elif request == "epoch" and len(times.inner_steps()) > 2 * times.epochs + 1:
        raise Unobserved(f"{observed}, but that is more often than once an epoch")


class Cadence(Check[Timetable], frozen=True):
    """Trainer logged, or evaluated, at the steps that the setting calls for. `kind` is `log` or `eval`.

    A callback may add further ones.
    """

    id = "cadence"
    rules_out = "An interval, a delay or a strategy that was ignored, as after a resume."
    cannot_see = "An interval that is longer than the run."
    next_step = "A resume keeps the checkpoint's intervals; check also that the strategy is `steps`."
    excuses = (_none_may_have_been_due, _delay_is_within_the_first_interval)
    doubts = (_interval_never_came, _more_often_than_configured, _delay_is_within_the_first_interval)

    kind: str

    def gather(self, sources: Sources) -> Timetable:
        setting, request, plan = sources.field.setting or "", sources.request, probes.plan(sources)
        if not request or request == "no" or sources.field.origin == "default":
            raise NotApplicable("nothing is configured")
        if not plan.can(Ability.REPORTS_EVENTS):
            raise Unobserved("only Trainer's logging and evaluation are watched")
        if setting.endswith(("_steps", "_delay")) and amount_of(request) <= 0:
            raise NotApplicable("no interval is configured")
        ending, numbers = probes.ending(sources), sources.steps()[0].numbers
        steps = event_steps(sources, self.kind)
        times = Timetable(setting, steps, numbers[0], numbers[-1], plan.total_steps or 1, ending.epochs or 0)
        strategy = sources.setting("eval_strategy" if self.kind == "eval" else "logging_strategy")
        if times.is_interval:
            if (strategy != "steps" and self.kind == "log") or strategy == "epoch":
                raise NeverReached("the strategy is not `steps`, so it does not apply")
            delay = finite(sources.setting("eval_delay")) if self.kind == "eval" else None
            return times._replace(first=max(times.first, math.ceil(delay or 0)))
        if setting == "logging_first_step" and times.first > 1:
            raise NotApplicable("the launch resumed")
        if setting == "eval_delay" and strategy == "epoch" and steps:
            sources.gap = sources.gap or "it counts epochs here, whose ends were not recorded"
        return times

    def judge(self, request: Any, evidence: Timetable) -> Outcome:
        setting, steps = evidence.setting, evidence.steps
        if evidence.is_interval:
            agrees = set(evidence.due(request)) <= set(steps)
        elif setting == "eval_on_start":
            agrees = evidence.first - 1 in steps
        elif setting == "logging_first_step":
            agrees = evidence.first in steps
        elif setting == "eval_delay":
            agrees = bool(steps) and not any(0 < step < min(float(request), evidence.last) for step in steps)
        elif request == "epoch" and evidence.first == 1:
            agrees = len(steps) >= max(1, int(evidence.epochs) - 1)
        else:
            agrees = bool(steps)
        observed = f"{counted(len(steps), self.kind)}, after steps {listed(map(str, steps)) or 'none'}"
        return Outcome(agrees, observed)

    def failures(self, request: Any, evidence: Timetable) -> Iterable[Failure]:
        yield Failure("a run that never did it", request, evidence._replace(steps=[]))
