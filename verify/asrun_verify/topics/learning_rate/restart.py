"""A schedule that began again in the middle of a run."""

import math
from bisect import bisect_right
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.context.directory import directory_of, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable
from asrun_verify.readers.logs import Log
from asrun_verify.topics.learning_rate.fit import configured_schedule
from asrun_verify.topics.learning_rate.learning_rates import logged_curve, replaced_by
from asrun_verify.topics.optimizer.saved import saved_scheduler
from asrun_verify.values.numbers import count, finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.schedules import SCHEDULES, Curve, Schedule, most_skips

_FEWEST_RATES = 2
_RATES_COMPARED = 8
_MOST_TRIED = 2000


class Restart(NamedTuple):
    after: int | None
    """The step of the checkpoint that was resumed from. None if the schedule went on."""
    seen_in: str


class ScheduleContinues(Check[Restart], frozen=True):
    """Trainer's schedule did not begin again at a step where a checkpoint was saved.

    The logged learning rates repeat from there, or the last scheduler has counted only the steps since.
    """

    id = "schedule_continues"
    guard = True
    rules_out = "A resume that found no optimizer or scheduler to restore, and silently built new ones."
    cannot_see = "A resume under a constant learning rate, in a run that saved no scheduler."
    next_step = "Resume from a checkpoint with optimizer.pt and scheduler.pt; `save_only_model` omits them."

    def gather(self, sources: Sources) -> Restart:
        directory, log = directory_of(sources), log_of(sources)
        if not log.can(Ability.OWNS_SCHEDULE) or replaced_by(sources):
            raise NotApplicable("the schedule is not Trainer's")
        saves = _save_steps(directory, log)
        if behind := _scheduler_behind(sources, saves):
            return behind
        whole = logged_curve(sources)
        asked = configured_schedule(sources, whole)
        if asked.name not in SCHEDULES or whole.fit(asked):
            return Restart(None, "")
        after = next((step for step in saves if _begins_again(whole, asked, step)), None)
        return Restart(after, "the logged learning rates repeat from there")

    def judge(self, request: Any, evidence: Restart) -> Outcome:
        if evidence.after is None:
            return Outcome(True, "a schedule that does not begin again")
        return Outcome(
            False, f"a schedule that begins again after step {evidence.after:,}: {evidence.seen_in}"
        )


def _save_steps(directory: Directory, log: Log) -> list[int]:
    """The checkpoint itself may have been rotated away."""
    steps = {step for step in directory.all_checkpoints.values() if step}
    every = finite(directory.argument("save_steps")) or 0
    if directory.argument("save_strategy") == "epoch":
        every = round(log.step / log.epoch) if log.epoch else 0
    elif 0 < every < 1:
        every = math.ceil(every * (log.planned or 0))
    if every >= 1:
        steps.update(range(int(every), log.step, int(every))[:_MOST_TRIED])
    return sorted(step for step in steps if step < log.step)


def _scheduler_behind(sources: Sources, saves: list[int]) -> Restart | None:
    directory = directory_of(sources)
    if (scheduler := saved_scheduler(directory)) is None or not dig(scheduler.fact, "lr_lambdas"):
        return None
    step = directory.all_checkpoints.get(scheduler.path.removesuffix("scheduler.pt")) or 0
    counted = count(dig(scheduler.fact, "last_epoch"))
    exact = directory.argument("bf16") or directory.argument("use_cpu")
    if not counted or step - counted not in saves or (not exact and step - counted <= most_skips(step)):
        return None
    sources.cite(f"file {scheduler.path}")
    return Restart(step - counted, f"at step {step:,} the scheduler has counted {counted:,}")


def _begins_again(curve: Curve, plan: Schedule, step: int) -> bool:
    """Whether the schedule follows from its start. What came before may have had another length."""
    cut = bisect_right(curve.steps, step)
    steps, rates = curve.steps[cut : cut + _RATES_COMPARED], curve.rates[cut : cut + _RATES_COMPARED]
    if not cut or len(set(rates)) < _FEWEST_RATES + curve.skips:
        return False
    again = Curve([later - step for later in steps], rates, skips=curve.skips)
    return bool(again.fit(plan)) and not Curve(steps, rates, skips=curve.skips).fit(plan)
