"""Checks the configured warmup against the schedule that fits the learning rates."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.checks.requests import amount_of, is_typed
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.learning_rate import reading
from asrun_verify.topics.learning_rate.fit import BETWEEN_LOGGED_STEPS, ScheduleFit, fitted, name_of
from asrun_verify.topics.learning_rate.series import RateSeries
from asrun_verify.values.numbers import count, finite
from asrun_verify.values.schedules import WITHOUT_WARMUP, Schedule, warmup_length
from asrun_verify.values.wording import counted, shown

_NO_SCHEDULE = "the learning rates follow no known schedule, so the warmup cannot be measured"
_ESTIMATED_LENGTH = 0.05
"""Some scripts only estimate the run's length, so a warmup that is a share of it may be off by this much."""


class FittedWarmup(NamedTuple):
    """A fit that found the schedule that ran, and the unit of the configured warmup."""

    fit: ScheduleFit
    ran: Schedule
    is_ratio: bool


def _another_scheduler_ran(judged: Judged[FittedWarmup]) -> None:
    if judged.evidence.ran != judged.evidence.fit.configured and reading.other_scheduler(judged.sources):
        raise Unobserved(_NO_SCHEDULE)


def _schedule_has_no_warmup(judged: Judged[FittedWarmup]) -> None:
    """Leave a warmup that Trainer's schedule ignores to `warmup_possible`."""
    sources, name = judged.sources, judged.evidence.fit.configured.name
    is_ignored = name in WITHOUT_WARMUP and judged.evidence.ran.name == name
    if float(sources.request) and is_ignored and _has_known_schedules(sources):
        raise Unobserved(f"the {name} schedule has no warmup")


def _steps_override_the_ratio(judged: Judged[FittedWarmup]) -> None:
    steps = finite(judged.sources.setting("warmup_steps"))
    if judged.evidence.is_ratio and steps and is_typed(judged.sources, "warmup_steps"):
        raise NeverReached(f"warmup_steps = {shown(steps)} overrides it")


def _too_short_to_measure(judged: Judged[FittedWarmup]) -> None:
    """Excuse a share that rounds down to no step, and one step, a step at 0, for which some take two."""
    (fit, ran, is_ratio), amount = judged.evidence, float(judged.sources.request)
    steps = amount * (fit.configured.total if is_ratio or amount < 1 else 1)
    if (0 < steps < 1 and not ran.warmup) or (1 <= steps < 2 and ran.warmup == 2):
        raise NeverReached("the warmup is too short to be measured")


class WarmupCurve(Check[FittedWarmup], frozen=True):
    """The logged learning rates rise for the configured number of steps, or share of the run."""

    id = "warmup_curve"
    rules_out = "A warmup that was dropped, or that ran for another length."
    cannot_see = BETWEEN_LOGGED_STEPS
    next_step = "Look for a scheduler built by hand. From version 5, transformers reads only warmup_steps."
    doubts = (_another_scheduler_ran, _schedule_has_no_warmup)
    excuses = (*doubts, _steps_override_the_ratio, _too_short_to_measure, default_was_replaced)

    def series(self, sources: Sources) -> RateSeries:
        return reading.logged_series(sources)

    def gather(self, sources: Sources) -> FittedWarmup:
        is_ratio = sources.field.setting == "warmup_ratio"
        other = finite(sources.setting("warmup_steps" if is_ratio else "warmup_ratio"))
        if not amount_of(sources.request) and other:
            raise NotApplicable("the other setting gives the warmup")
        fit = fitted(sources, self.series(sources))
        if fit.ran is None:
            raise Unobserved(_NO_SCHEDULE)
        return FittedWarmup(fit, fit.ran, is_ratio)

    def judge(self, request: Any, evidence: FittedWarmup) -> Outcome:
        fit, ran, _ = evidence
        name = "constant_with_warmup" if ran.name == "constant" else ran.name
        agrees = any(fit.fits_with(name=name, warmup=steps) for steps in _lengths(float(request), evidence))
        steps = 0 if ran.name in WITHOUT_WARMUP else ran.warmup
        return fit.outcome(agrees, f"a warmup of {counted(steps, 'step')}" if steps else "no warmup")

    def failures(self, request: Any, evidence: FittedWarmup) -> Iterable[Failure]:
        in_steps, total = evidence._replace(is_ratio=False), evidence.fit.configured.total
        length = warmup_length(float(request), total, evidence.is_ratio)
        if length:
            yield Failure("no warmup", 0, in_steps)
        yield Failure("a longer warmup", 2 * length or max(2, total // 20), in_steps)


def _lengths(amount: float, evidence: FittedWarmup) -> set[int]:
    """Find the numbers of steps that a configured warmup may correctly become."""
    fit, ran, is_ratio = evidence
    lengths = {warmup_length(amount, fit.configured.total, is_ratio)}
    if is_ratio:
        exact = amount * fit.configured.total
        lengths |= {int(exact)} - {0}  # Scripts that turn a ratio into steps themselves mostly round it down.
        if abs(ran.warmup - exact) <= _ESTIMATED_LENGTH * exact:
            lengths.add(ran.warmup)
    if amount and not fit.series.scheduler.is_exact:
        lengths |= {length + 1 for length in lengths}  # A loop may begin and end one step into the ramp.
    return lengths


class StepWarmup(WarmupCurve, frozen=True):
    """The learning rates that the optimizer's steps used rise for the configured number of steps, or share of
    the run.
    """

    id = "step_warmup"
    cannot_see = reading.OTHER_GROUPS
    is_final = finality.if_trainer_schedules

    def series(self, sources: Sources) -> RateSeries:
        return reading.sampled_series(sources)


class RoomForWarmup(NamedTuple):
    """The schedule and the length of the run that a configured warmup has to fit into."""

    schedule: str
    total: int | None
    is_ratio: bool


class WarmupPossible(Check[RoomForWarmup], frozen=True):
    """The configured warmup can happen: the schedule has one, and the run is longer than it."""

    id = "warmup_possible"
    guard = True
    rules_out = "A warmup under the constant schedule, or one that outlasts the run."
    cannot_see = "Whether the warmup ran."
    next_step = (
        "Use constant_with_warmup for a flat learning rate, and give a short run its warmup as a share."
    )
    is_final = finality.if_trainer_schedules

    def gather(self, sources: Sources) -> RoomForWarmup:
        is_ratio = sources.field.setting == "warmup_ratio"
        overridden = is_ratio and finite(sources.setting("warmup_steps"))
        if amount_of(sources.request) <= 0 or overridden or reading.other_scheduler(sources):
            raise NotApplicable("no warmup is configured for the Trainer's own scheduler")
        if not _has_known_schedules(sources):
            raise NotApplicable("outside the Trainer, a schedule's name and unit may mean anything")
        return RoomForWarmup(name_of(sources.setting("lr_scheduler_type")), _planned_steps(sources), is_ratio)

    def judge(self, request: Any, evidence: RoomForWarmup) -> Outcome:
        schedule, total, is_ratio = evidence
        if schedule in WITHOUT_WARMUP:
            return Outcome(False, f"the {schedule} schedule, which ignores a warmup")
        if total is None:
            return Outcome(True, "a schedule that has a warmup")
        length, run = warmup_length(float(request), total, is_ratio), f"a run of {counted(total, 'step')}"
        if length > total:
            return Outcome(
                False, f"{run}, whose learning rate never passed {(total - 1) / length:.1%} of the peak"
            )
        long = f"the warmup takes {length / total:.0%} of the run" if 2 * length > total else None
        return Outcome(True, run, long)


def _has_known_schedules(sources: Sources) -> bool:
    """Tell whether the run is Trainer's, where a schedule's name means that of transformers."""
    if sources.context.files is None:
        plan = probes.plan(sources)
        return plan.can(Ability.OWNS_SCHEDULE) and not plan.own_scheduler
    directory = directory_of(sources)
    from_card = directory.card and directory.card.fact.hyperparameters
    return bool(
        directory.arguments or from_card or (directory.log and directory.log.fact.can(Ability.OWNS_SCHEDULE))
    )


def _planned_steps(sources: Sources) -> int | None:
    if sources.context.files is None:
        return None
    log = log_of(sources) if directory_of(sources).log else None
    if planned := (log and log.planned) or count(sources.setting("max_steps")):
        return planned
    epochs = finite(sources.setting("num_train_epochs"))
    if log and log.format.may_end_early and epochs and (log.epoch or 0) > 0.1:
        # The table's epochs have two decimals, so this is the most that the run can have had.
        return max(log.step, int(epochs * log.step / ((log.epoch or 0) - 0.005)))
    return None
