"""Checks in the saved log when the trainer logged and evaluated."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.checks.requests import amount_of
from asrun_verify.context.directory import directory_of, first_step, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.numbers import finite
from asrun_verify.values.wording import counted


def interval_of(request: Any, total_steps: int) -> int:
    """Return a configured interval in steps. A value below 1 is a share of the run."""
    return math.ceil(total_steps * float(request)) if float(request) < 1 else int(float(request))


class LoggedEvaluations(NamedTuple):
    epochs: list[float]
    """The epoch of each evaluation between the launch's first step and its last."""


def _none_may_have_been_due(judged: Judged[LoggedEvaluations]) -> None:
    sources, log = judged.sources, log_of(judged.sources)
    interval = finite(directory_of(sources).argument("eval_steps")) or log.step
    was_due = (log.epoch or 0) > 2 if sources.request == "epoch" else 1 <= interval < log.step / 2
    if first_step(sources) or not was_due or sources.setting("eval_delay"):
        raise Unobserved("no evaluation may have been due before the last step")


def _none_ends_an_epoch(judged: Judged[LoggedEvaluations]) -> None:
    at_an_end = (round(epoch) > 0 and abs(epoch - round(epoch)) < 0.05 for epoch in judged.evidence.epochs)
    if judged.sources.request == "epoch" and not any(at_an_end):
        raise Unobserved("the evaluations fall where a resume or a short last batch moved the epochs' ends")


class EvaluationsRan(Check[LoggedEvaluations], frozen=True):
    """The log has evaluations from within the run: by steps, or at the ends of epochs."""

    id = "evaluations_ran"
    rules_out = "A run that was to be evaluated as it went, and was not."
    cannot_see = "What was evaluated."
    next_step = "Check the strategy's name, which was evaluation_strategy before transformers 4.41."
    excuses = (_none_may_have_been_due,)
    doubts = (_none_ends_an_epoch,)

    def gather(self, sources: Sources) -> LoggedEvaluations:
        log, start = log_of(sources), first_step(sources)
        if sources.request not in ("steps", "epoch") or not log.can(Ability.REPORTS_EVENTS):
            raise NotApplicable("the Trainer's evaluation is turned off")
        rows = [row for row in log.rows if start < row["step"] < log.step]
        evaluations = [row for row in rows if any(key.startswith("eval_") for key in row)]
        return LoggedEvaluations([finite(row.get("epoch")) or 0.0 for row in evaluations])

    def judge(self, request: Any, evidence: LoggedEvaluations) -> Outcome:
        return Outcome(bool(evidence.epochs), f"{counted(len(evidence.epochs), 'evaluation')} within the run")

    def failures(self, request: Any, evidence: LoggedEvaluations) -> Iterable[Failure]:
        yield Failure("a run with no evaluation", request, LoggedEvaluations([]))


class LoggedSteps(NamedTuple):
    """The steps that have a log entry, and the steps of the whole run."""

    steps: list[int]
    total: int

    def spacing(self) -> int | None:
        """Return the commonest distance between the last entries, or None if no distance occurs twice."""
        gaps = Counter(after - before for before, after in pairwise(self.steps[-12:]))
        return next((gap for gap, times in gaps.most_common(1) if times > 1), None)


def _callback_may_add_entries(judged: Judged[LoggedSteps]) -> None:
    """Abstain if every configured step within the log's span has its entry."""
    steps, total = judged.evidence
    interval = interval_of(judged.sources.request, total)
    due = steps[-1] // interval - (steps[0] - 1) // interval
    if sum(step % interval == 0 for step in steps) == due:
        raise Unobserved("a callback may have added log entries between the configured ones")


class LogSpacing(Check[LoggedSteps], frozen=True):
    """The log's entries for training, or of `evaluation`, are the configured number of steps apart."""

    id = "log_spacing"
    rules_out = "A logging or evaluation interval that was dropped."
    cannot_see = "What was evaluated."
    next_step = "Set the matching strategy to steps. A resume keeps the checkpoint's intervals."
    excuses = (_callback_may_add_entries, default_was_replaced)

    evaluation: bool = False

    def gather(self, sources: Sources) -> LoggedSteps:
        log = log_of(sources)
        strategy = sources.setting("eval_strategy" if self.evaluation else "logging_strategy", "steps")
        if amount_of(sources.request) <= 0 or not log.can(Ability.REPORTS_EVENTS) or strategy != "steps":
            raise NotApplicable("the Trainer's strategy is not `steps`")
        marker = re.compile(r"eval_(.+_)?runtime" if self.evaluation else "loss")
        keys = filter(marker.fullmatch, {key for row in log.rows for key in row})
        steps = sorted({step for key in keys for step in log.column(key) if step > first_step(sources)})
        logged = LoggedSteps(steps, log.planned or log.step)
        if logged.spacing() is None:
            entries = counted(len(steps), "evaluation" if self.evaluation else "training loss")
            lack = "too few to show their" if len(steps) < 3 else "with no regular"
            raise Unobserved(f"the log has {entries}, {lack} spacing")
        return logged

    def judge(self, request: Any, evidence: LoggedSteps) -> Outcome:
        spacing = evidence.spacing() or 0
        agrees = interval_of(request, evidence.total) == spacing
        return Outcome(agrees, f"a log entry every {counted(spacing, 'step')}")

    def failures(self, request: Any, evidence: LoggedSteps) -> Iterable[Failure]:
        yield Failure("twice the interval", 2 * interval_of(request, evidence.total), evidence)
