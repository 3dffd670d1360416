"""Checks that a schedule did not begin again in the middle of a run."""

import math
from bisect import bisect_right
from contextlib import suppress
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Judged, Outcome
from asrun_verify.context.directory import directory_of, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.readers.logs import Log
from asrun_verify.topics.learning_rate import reading
from asrun_verify.topics.learning_rate.fit import configured_schedule, fits
from asrun_verify.topics.learning_rate.series import RateSeries, SchedulerFacts
from asrun_verify.topics.optimizer.saved import saved_scheduler
from asrun_verify.values.numbers import count, finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.schedules import SCHEDULES, Schedule, most_skips

_FEWEST_RATES = 2
_RATES_COMPARED = 8
_MOST_TRIED = 2000


class SchedulerCount(NamedTuple):
    """The step of the last checkpoint, and how many steps its scheduler has counted."""

    step: int
    counted: int
    most_skipped: int
    """How many of the steps a loss scaler may have skipped, which the scheduler does not count."""


class LoggedSchedule(NamedTuple):
    """The logged learning rates, and the schedule that was configured for them."""

    series: RateSeries
    configured: Schedule


class ScheduleHistory(NamedTuple):
    """The steps that a run could have resumed from, and the two places where a restart leaves a trace."""

    saves: list[int]
    scheduler: SchedulerCount | None
    logged: LoggedSchedule | None


def _log_has_no_rates(judged: Judged[ScheduleHistory]) -> None:
    if judged.evidence.logged is None:
        _logged_schedule(judged.sources)  # This raises the reason.


class ScheduleContinues(Check[ScheduleHistory], frozen=True):
    """Trainer's schedule did not begin again at a step where a checkpoint was saved.

    The logged learning rates repeat from there, or the last scheduler has counted only the steps since.
    """

    id = "schedule_continues"
    guard = True
    rules_out = "A resume that found no optimizer or scheduler to restore, and silently built new ones."
    cannot_see = "A resume under a constant learning rate, in a run that saved no scheduler."
    next_step = "Resume from a checkpoint with optimizer.pt and scheduler.pt; `save_only_model` omits them."
    doubts = (_log_has_no_rates,)

    def gather(self, sources: Sources) -> ScheduleHistory:
        log, logged = log_of(sources), None
        if not log.can(Ability.OWNS_SCHEDULE) or reading.other_scheduler(sources):
            raise NotApplicable("the schedule is not Trainer's")
        with suppress(Unobserved):
            logged = _logged_schedule(sources)
        return ScheduleHistory(_save_steps(sources, log), _lagging_scheduler(sources), logged)

    def judge(self, request: Any, evidence: ScheduleHistory) -> Outcome:
        if restart := _restart_in_count(evidence) or _restart_in_log(evidence):
            return Outcome(False, f"a schedule that begins again {restart}")
        return Outcome(True, "a schedule that does not begin again")


def _logged_schedule(sources: Sources) -> LoggedSchedule:
    series = reading.logged_series(sources)
    return LoggedSchedule(series, configured_schedule(sources, series))


def _save_steps(sources: Sources, log: Log) -> list[int]:
    """List the steps at which a checkpoint was saved, even if it has since been rotated away."""
    directory = directory_of(sources)
    steps = {step for step in directory.all_checkpoints.values() if step}
    every = finite(directory.argument("save_steps")) or 0
    if directory.argument("save_strategy") == "epoch":
        every = round(log.step / log.epoch) if log.epoch else 0
    elif 0 < every < 1:
        every = math.ceil(every * (log.planned or 0))
    if every >= 1:
        due = range(int(every), log.step, int(every))
        steps.update(due[:_MOST_TRIED])
        if due[_MOST_TRIED:]:
            sources.gap = f"only the first {_MOST_TRIED:,} saves were tried"
    return sorted(step for step in steps if step < log.step)


def _lagging_scheduler(sources: Sources) -> SchedulerCount | None:
    """Read the count of the last saved scheduler, if it is behind its checkpoint."""
    directory = directory_of(sources)
    if (scheduler := saved_scheduler(directory)) is None or not dig(scheduler.fact, "lr_lambdas"):
        return None
    step = directory.all_checkpoints.get(scheduler.path.removesuffix("scheduler.pt")) or 0
    counted = count(dig(scheduler.fact, "last_epoch"))
    if not counted or counted >= step:
        return None
    sources.cite(f"file {scheduler.path}")
    has_no_scaler = directory.argument("bf16") or directory.argument("use_cpu")
    return SchedulerCount(step, counted, 0 if has_no_scaler else most_skips(step))


def _restart_in_count(history: ScheduleHistory) -> str | None:
    if history.scheduler is None:
        return None
    step, counted, most_skipped = history.scheduler
    if (behind := step - counted) <= most_skipped or behind not in history.saves:
        return None
    return f"after step {behind:,}: at step {step:,} the scheduler has counted {counted:,}"


def _restart_in_log(history: ScheduleHistory) -> str | None:
    if history.logged is None:
        return None
    series, configured = history.logged
    if configured.name not in SCHEDULES or fits(series, configured):
        return None
    after = next((step for step in history.saves if _begins_again(series, configured, step)), None)
    return None if after is None else f"after step {after:,}: the logged learning rates repeat from there"


def _begins_again(series: RateSeries, schedule: Schedule, step: int) -> bool:
    """Tell whether the schedule runs from its start after this step, whatever length it had before."""
    cut, scheduler = bisect_right(series.steps, step), SchedulerFacts(may_skip=series.scheduler.may_skip)
    steps, rates = series.steps[cut : cut + _RATES_COMPARED], series.rates[cut : cut + _RATES_COMPARED]
    if not cut or len(set(rates)) < _FEWEST_RATES + scheduler.may_skip:
        return False
    from_start = RateSeries([later - step for later in steps], rates, scheduler=scheduler)
    return fits(from_start, schedule) and not fits(RateSeries(steps, rates, scheduler=scheduler), schedule)
