"""When the trainer logged and evaluated."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of, unless_replaced
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of, first_step, log_of
from asrun_verify.context.probes import MOST_EVENTS, event_steps
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.values.numbers import finite
from asrun_verify.values.wording import counted, listed


class EvaluationsRan(Check[int], frozen=True):
    """The log has evaluations from within the run: by steps, or at the ends of epochs."""

    id = "evaluations_ran"
    rules_out = "A run that was to be evaluated as it went, and was not."
    cannot_see = "What was evaluated."
    next_step = "Check the strategy's name, which was evaluation_strategy before transformers 4.41."

    def gather(self, sources: Sources) -> int:
        log, start = log_of(sources), first_step(sources)
        if sources.request not in ("steps", "epoch") or not log.can(Ability.REPORTS_EVENTS):
            raise NotApplicable("the Trainer's evaluation is turned off")
        rows = [row for row in log.rows if start < row["step"] < log.step]
        epochs = [finite(row.get("epoch")) or 0.0 for row in rows if any(key[:5] == "eval_" for key in row)]
        interval = finite(directory_of(sources).argument("eval_steps")) or log.step
        due = (log.epoch or 0) > 2 if sources.request == "epoch" else 1 <= interval < (log.step - start) / 2
        if not epochs and (start or not due or sources.setting("eval_delay")):
            raise Unobserved("no evaluation may have been due before the last step")
        if epochs and sources.request == "epoch" and not any(map(_ends_an_epoch, epochs)):
            raise Unobserved(
                "the evaluations fall where a resume or a short last batch moved the epochs' ends"
            )
        return len(epochs)

    def judge(self, request: Any, evidence: int) -> Outcome:
        return Outcome(evidence > 0, f"{counted(evidence, 'evaluation')} within the run")

    def failures(self, request: Any, evidence: int) -> Iterable[Failure]:
        yield Failure("a run with no evaluation", request, 0)


def _ends_an_epoch(epoch: float) -> bool:
    return round(epoch) > 0 and abs(epoch - round(epoch)) < 0.05


class LogSpacing(Check[tuple[int, int]], frozen=True):
    """The log's entries for training, or of `evaluation`, are the configured number of steps apart."""

    id = "log_spacing"
    rules_out = "A logging or evaluation interval that was dropped."
    cannot_see = "What was evaluated."
    next_step = "Set the matching strategy to steps. A resume keeps the checkpoint's intervals."

    evaluation: bool = False

    def gather(self, sources: Sources) -> tuple[int, int]:
        log = log_of(sources)
        strategy = sources.setting("eval_strategy" if self.evaluation else "logging_strategy", "steps")
        if amount_of(sources.request) <= 0 or not log.can(Ability.REPORTS_EVENTS) or strategy != "steps":
            raise NotApplicable("the Trainer's strategy is not `steps`")
        marker = re.compile(r"eval_(.+_)?runtime" if self.evaluation else "loss")
        keys = filter(marker.fullmatch, {key for row in log.rows for key in row})
        steps = sorted({step for key in keys for step in log.column(key) if step > first_step(sources)})
        gaps = Counter(after - before for before, after in pairwise(steps[-12:]))
        if not gaps or max(gaps.values()) < 2:
            entries = (
                f"the log has {counted(len(steps), 'evaluation' if self.evaluation else 'training loss')}"
            )
            raise Unobserved(
                f"{entries}, {'too few to show their' if len(steps) < 3 else 'with no regular'} spacing"
            )
        evidence = gaps.most_common(1)[0][0], log.planned or log.step
        if not self.judge(sources.request, evidence).agrees and _divides(sources.request, evidence, steps):
            raise Unobserved("a callback may have added log entries between the configured ones")
        return unless_replaced(self, sources, evidence)

    def judge(self, request: Any, evidence: tuple[int, int]) -> Outcome:
        return Outcome(
            _interval(request, evidence[1]) == evidence[0],
            f"a log entry every {counted(evidence[0], 'step')}",
        )

    def failures(self, request: Any, evidence: tuple[int, int]) -> Iterable[Failure]:
        yield Failure("twice the interval", 2 * _interval(request, evidence[1]), evidence)


def _interval(request: Any, total: int) -> int:
    return math.ceil(total * float(request)) if float(request) < 1 else int(float(request))


def _divides(request: Any, evidence: tuple[int, int], steps: list[int]) -> bool:
    """Whether every configured step of the log's span has its log entry."""
    interval = _interval(request, evidence[1])
    return sum(step % interval == 0 for step in steps) == steps[-1] // interval - (steps[0] - 1) // interval


class Timetable(NamedTuple):
    setting: str
    steps: list[int]
    first: int
    last: int
    planned: int
    epochs: float


class Cadence(Check[Timetable], frozen=True):
    """Trainer logged, or evaluated, at the steps that the setting calls for. `kind` is `log` or `eval`.

    A callback may add further ones.
    """

    id = "cadence"
    rules_out = "An interval, a delay or a strategy that was ignored, as after a resume."
    cannot_see = "An interval that is longer than the run."
    next_step = "A resume keeps the checkpoint's intervals; check also that the strategy is `steps`."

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
        times = Timetable(
            setting,
            event_steps(sources, self.kind),
            numbers[0],
            numbers[-1],
            plan.total_steps or 1,
            ending.epochs or 0,
        )
        strategy = sources.setting(f"{'eval' if self.kind == 'eval' else 'logging'}_strategy")
        if setting.endswith("_steps"):
            delay = finite(sources.setting("eval_delay")) or 0 if self.kind == "eval" else 0
            times = times._replace(first=max(times.first, math.ceil(delay)))
            if (strategy != "steps" and self.kind == "log") or strategy == "epoch":
                raise NeverReached("the strategy is not `steps`, so it does not apply")
            if not _due(request, times):
                raise NeverReached("the run has no step at which it applies")
        elif not times.steps and setting not in ("eval_on_start", "logging_first_step"):
            if setting == "do_eval":
                raise Unobserved("no evaluation ran during the training")
            if request != "epoch" or times.epochs < 2 or times.first > 1 or sources.setting("eval_delay"):
                raise NeverReached("the run has no step at which it applies")
        elif setting == "logging_first_step" and times.first > 1:
            raise NotApplicable("the launch resumed")
        sources.gap = sources.gap or _why_unclear(sources, times)
        return times

    def judge(self, request: Any, evidence: Timetable) -> Outcome:
        setting, steps = evidence.setting, evidence.steps
        if setting.endswith("_steps"):
            agrees = set(_due(request, evidence)) <= set(steps)
        elif setting in ("eval_on_start", "logging_first_step"):
            agrees = evidence.first - (setting == "eval_on_start") in steps
        elif setting == "eval_delay":
            agrees = bool(steps) and not any(0 < step < min(float(request), evidence.last) for step in steps)
        else:
            agrees = len(steps) >= (
                max(1, int(evidence.epochs) - 1) if request == "epoch" and evidence.first == 1 else 1
            )
        return Outcome(
            agrees, f"{counted(len(steps), self.kind)}, after steps {listed(map(str, steps)) or 'none'}"
        )

    def failures(self, request: Any, evidence: Timetable) -> Iterable[Failure]:
        yield Failure("a run that never did it", request, evidence._replace(steps=[]))


def _why_unclear(sources: Sources, times: Timetable) -> str | None:
    """Why steps that fit the setting would have fitted it anyway."""
    between = [step for step in times.steps if times.first < step < times.last]
    if times.setting.endswith("_steps"):
        due = _due(sources.request, times)
        others = sum(step not in due for step in between)
        return (
            "as many came between them, as under a shorter interval" if others >= max(2, len(due)) else None
        )
    if sources.request == "epoch" and len(between) > 2 * times.epochs + 1:
        return "that is more often than once an epoch"
    if times.setting == "eval_delay":
        if sources.setting("eval_strategy") == "epoch":
            return "it counts epochs here, whose ends were not recorded"
        if (finite(sources.setting("eval_steps")) or 0) >= float(sources.request):
            raise NeverReached("no evaluation was due before the delay was over")
    return None


def _due(request: Any, times: Timetable) -> range:
    interval = math.ceil(float(request) * times.planned) if float(request) < 1 else int(float(request))
    return range(
        -(-times.first // interval) * interval, min(times.last, interval * MOST_EVENTS) + 1, interval
    )
