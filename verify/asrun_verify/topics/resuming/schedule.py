"""Checks that the learning rate of a resumed launch went on from where it was, whatever sets it."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes, resumes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.record.states import counted_from, starting_state
from asrun_verify.topics.learning_rate import reading
from asrun_verify.topics.learning_rate.series import NEARLY, same_rate


class RatesAroundResume(NamedTuple):
    """The learning rate of each step up to the checkpoint, and of each step after it."""

    before: Sequence[float]
    after: Sequence[float]
    scheduler_kept: bool | None
    """Whether torch's scheduler began with the count that it had. None if none had counted a step."""
    is_same_plan: bool
    """Whether the schedule and the length are configured as before, so the rate has no reason to jump."""
    was_finished: bool


def _is_flat(rates: Sequence[float]) -> bool:
    return same_rate(min(rates), max(rates))


def _agree(left: Sequence[float], right: Sequence[float]) -> bool:
    return all(map(same_rate, left, right))


def _factors(rates: Sequence[float]) -> list[float]:
    return [later / rate if rate else later for rate, later in pairwise(rates)]


def _is_a_cycle(series: Sequence[float], done: int) -> bool:
    """Tell whether a series is meant to begin again after `done` steps, as it does at other steps too."""
    divisors = {each for d in range(1, math.isqrt(done) + 1) if not done % d for each in (d, done // d)}
    return any(len(series) > 2 * period and _agree(series, series[period:]) for period in divisors)


def _how_it_began_again(rates: RatesAroundResume) -> str | None:
    before, after, scheduler_kept, is_same_plan, _ = rates
    joined, done = [*before, *after], len(before)
    if _is_flat(before) or scheduler_kept or _is_a_cycle(joined, done):
        return None
    # Until the new scheduler first steps, the optimizer may run at the learning rate that it was loaded with.
    loaded = next((index for index, rate in enumerate(after) if rate != after[0]), len(after))
    jumps = after[0] == before[0] != before[-1]
    compared = len(set(after[loaded:done]))  # One learning rate alone may come again by chance.
    if (jumps or compared > (scheduler_kept is None)) and _agree(after[loaded:], before[loaded:]):
        return "repeats its first steps"
    if scheduler_kept is False and not _is_flat(after) and _agree(_factors(after), _factors(before)):
        return None if _is_a_cycle(_factors(joined), done) else "changes as it did in its first steps"
    peak = max(before)
    has_only_fallen = all(a >= b for a, b in pairwise(before[before.index(peak) :]))
    if is_same_plan and has_only_fallen and before[-1] < NEARLY * peak <= after[0]:
        return "is back at its peak"
    return None


def _rate_shows_nothing(judged: Judged[RatesAroundResume]) -> None:
    rates = judged.evidence
    if judged.outcome.warning:
        judged.sources.gap = "the earlier launch had finished, so a new schedule may be meant"
    elif _is_flat(rates.before) and not (rates.scheduler_kept is False and not _is_flat(rates.after)):
        raise NotApplicable("the learning rate had not moved, so it has nothing to repeat")
    elif _is_flat(rates.before):
        raise Unobserved("the scheduler counts from 0 again, but the learning rate had not moved yet")


class RateContinues(Check[RatesAroundResume], frozen=True):
    """After a resume, the learning rate did not go through its first steps again, nor jump back to its peak.

    A schedule that restarts at intervals may do so there. After a run that had reached its configured length,
    a new schedule only warns.
    """

    id = "rate_continues"
    rules_out = (
        "A scheduler or a warmup whose state was not saved or loaded, or whose step begins at 0 again."
    )
    cannot_see = (
        "A restart while the learning rate had not moved yet, and a schedule that is off by a few steps."
    )
    next_step = "Save the scheduler's `state_dict()` or the step, and restore it with the optimizer's."
    doubts = (_rate_shows_nothing,)

    def gather(self, sources: Sources) -> RatesAroundResume:
        context = sources.context
        is_trainers = probes.plan(sources).can(Ability.OWNS_SCHEDULE) and counted_from(context.record)
        if context.earlier is None or is_trainers:
            raise NotApplicable("the launch did not resume, or Trainer's schedule is checked as a whole")
        after, before = reading.recorded_series(sources).rates, reading.joined_series(context.earlier).rates
        if not before or any(map(math.isnan, (*before, *after))):
            raise Unobserved("the learning rates before the resume were not all seen")
        saved, start = resumes.checkpoint_of(context), starting_state(context.record)
        was_counting = saved and saved.optimizers and saved.optimizers[0].scheduled
        kept = bool(start[0].scheduled) if was_counting and start else None
        return RatesAroundResume(
            before, after, kept, reading.has_one_plan(context), resumes.extends_a_finished_run(context)
        )

    def judge(self, request: Any, evidence: RatesAroundResume) -> Outcome:
        rates = f"from {evidence.before[-1]:.4g} to {evidence.after[0]:.4g}"
        if how := _how_it_began_again(evidence):
            observed = f"a learning rate that {how} after the resume, where it goes {rates}"
            return Outcome(evidence.was_finished, observed, observed if evidence.was_finished else None)
        return Outcome(True, f"a learning rate that goes on at the resume, {rates}")

    def failures(self, request: Any, evidence: RatesAroundResume) -> Iterable[Failure]:
        before, after, *_ = evidence
        again = [*before, *after][: len(after)]
        restarted = evidence._replace(after=again, scheduler_kept=False, was_finished=False)
        yield Failure("a schedule that began again", request, restarted)
