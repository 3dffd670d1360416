"""Builds the series of learning rates from a launch's recorded steps, or from its directory's log."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from asrun_schema.probe_evidence.optimizer import LossScaler, Optimizer, Rates
from asrun_schema.probe_evidence.shards import Layout
from asrun_schema.probe_evidence.training import Ability, Ending
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.context import probes, resumes
from asrun_verify.context.directory import directory_of, first_step, log_of
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.readers.logs import Log
from asrun_verify.record.evidence import Steps
from asrun_verify.settings.table import learning_rate
from asrun_verify.topics.learning_rate.series import GroupRange, RateSeries, SchedulerFacts, same_rate
from asrun_verify.topics.optimizer.saved import is_detached, saved_optimizer, saved_scheduler
from asrun_verify.values.numbers import finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import counted

OTHER_GROUPS = "Groups other than the one whose learning rate is nearest to the configured value."
"""This is what a check cannot see in the recorded steps."""
_UNREAD = "the optimizer's learning rate could not be read at its steps"
_EVERY_STEP_UP_TO = 2000
_OF_THE_PLAN = ("max_steps", "num_train_epochs", *(row.name for row in learning_rate.ROWS))
_RATE_COLUMN = re.compile(
    r"lr[-_ ](?!.*(momentum|weight_decay)$).*|(.*/)?(lr|learning[_ ]rate)(_step)?", re.DOTALL
)
# With these arguments, axolotl and its like put a scheduler of their own behind a standard name.
_OTHER_SCHEDULERS = [
    *("alternate_lr_scheduler_type", "lr_quadratic_warmup", "cosine_min_lr_ratio"),
    *("cosine_constant_lr_ratio", "relora_steps", "jagged_restart_steps"),
]


def _recorded(context: LaunchContext) -> RateSeries:
    """Join the lowest rank's steps and its last report of the groups. Either may be missing."""
    sources, steps, groups = Sources(context, context.fields[0]), Steps(), []
    with suppress(Unobserved):
        steps = sources.steps()[0]
    with suppress(Unobserved):
        groups = _ranges(probes.latest(sources, Rates))
    columns = {name: rates for name, rates in steps.figures.items() if name.startswith("lr.")}
    numbers: Sequence[int] = steps.numbers
    if uncounted := resumes.uncounted_steps(context):
        numbers = [number + uncounted for number in numbers]
    return RateSeries(numbers, columns.pop("lr.0", ()), list(columns.values()), groups)


def _ranges(report: Rates) -> list[GroupRange]:
    return [GroupRange(*group) for group in report.groups]


def series_with_groups(sources: Sources) -> RateSeries:
    """Return the recorded series for a check that needs only the ranges of its groups."""
    probes.latest(sources, Rates)  # This cites the evidence, or raises why there is none.
    return sources.once(_recorded)


def series_with_steps(sources: Sources) -> RateSeries:
    """Return the recorded series if it has steps, even where their learning rates could not be read."""
    sources.steps()
    return sources.once(_recorded)


def recorded_series(sources: Sources) -> RateSeries:
    """Return the learning rate of every step, for the group that is nearest to the configured one."""
    if not (series := series_with_steps(sources)).levels:
        raise Unobserved(_UNREAD)
    return series


def whole_series(sources: Sources) -> RateSeries:
    """Return the recorded series for a check that needs the run from its first step to its last."""
    probes.ending(sources)
    own = recorded_series(sources)
    if not first_step(sources):
        return own
    if not resumes.is_recorded_whole(sources.context):
        raise Unobserved("the launch resumed, and the earlier part of the schedule has no record")
    if not has_one_plan(sources.context):
        raise NeverReached("an earlier launch had another schedule or length, so this one ran only in part")
    return sources.once(joined_series)


def joined_series(context: LaunchContext) -> RateSeries:
    """Join the steps of a launch and of those that it continues. Steps that were replayed count once."""
    parts = [Sources(each, context.fields[0]).once(_recorded) for each in resumes.launches(context)]
    steps, rates = (
        [step for part in parts for step in part.steps],
        [rate for part in parts for rate in part.rates],
    )
    return RateSeries(steps, rates, groups=[group for part in parts for group in part.groups])


def has_one_plan(context: LaunchContext) -> bool:
    """Tell whether every launch of a training configured the same schedule and the same length."""
    return all(resumes.has_same(context, each, *_OF_THE_PLAN) for each in resumes.launches(context))


def reported_ranges(sources: Sources) -> list[GroupRange]:
    """List the ranges of the groups as any rank reported them at any time. Without probes there are none."""
    return [group for report in probes.maybe(sources, Rates) for group in _ranges(report)]


def sampled_series(sources: Sources) -> RateSeries:
    """Return few enough of the recorded steps to fit a schedule to, with what is known of their scheduler."""
    if sources.request is None:
        raise NotApplicable("nothing is configured")
    whole, launches = series_with_steps(sources), [sources.context]
    if _is_fitted_as_one(sources):
        if sources.context.later:
            raise NotApplicable("the schedule is checked over all launches, with the last")
        whole, launches = sources.once(joined_series), resumes.launches(sources.context)
    stride = whole.length // _EVERY_STEP_UP_TO + 1
    chosen = sorted({*range(min(whole.length, _EVERY_STEP_UP_TO)), *range(0, whole.length, stride)})
    # The first step after a resume runs at the learning rate that the checkpoint restored.
    restored = {done + 1 for done in map(resumes.steps_before, launches) if done}
    found = ((whole.steps[index], whole.rates[index]) for index in chosen)
    points = {step: rate for step, rate in found if step not in restored and not math.isnan(rate)}
    if not points:
        raise Unobserved(_UNREAD)
    scheduler = _recorded_scheduler(sources, whole)
    if not scheduler.is_exact and len(set(points.values())) == 1 and _may_move_later(sources):
        raise Unobserved("a schedule that moves once an epoch would not have moved yet")
    return RateSeries(list(points), list(points.values()), scheduler=scheduler)


def _is_fitted_as_one(sources: Sources) -> bool:
    """Tell whether several launches ran one schedule of the script's own, of which each shows little."""
    last = sources.context
    while last.later:
        last = last.later
    is_trainers = probes.plan(sources).can(Ability.OWNS_SCHEDULE)
    return bool(last.earlier) and not is_trainers and resumes.is_recorded_whole(last) and has_one_plan(last)


def _recorded_scheduler(sources: Sources, series: RateSeries) -> SchedulerFacts:
    plan = probes.plan(sources)
    is_exact = plan.can(Ability.OWNS_SCHEDULE)
    configured = finite(sources.setting("learning_rate")) or series.highest
    bases = sorted((group.bases[0] for group in series.groups), key=lambda base: abs(base - configured))
    # Records of the first release have neither the loss scaler nor the layout.
    may_scale = sources.setting("fp16") or sources.setting("deepspeed")
    scaler_unseen = may_scale and not probes.maybe(sources, Layout)
    skipped_earlier = first_step(sources) and probes.maybe(sources, LossScaler)
    return SchedulerFacts(
        plan.total_steps,
        lag=1 if is_exact else None,
        may_skip=bool(scaler_unseen or skipped_earlier),
        skipped=_skipped(sources),
        bases=bases[:1] if is_exact else (),
        is_exact=is_exact,
    )


def _skipped(sources: Sources) -> int:
    return max((each.skipped for each in probes.maybe(sources, LossScaler)), default=0)


def _may_move_later(sources: Sources) -> bool:
    """Tell whether a flat learning rate may be that of a schedule by epochs, in a run of one epoch."""
    endings = probes.maybe(sources, Ending)
    if str(sources.setting("lr_scheduler_type")).lower() == "constant":
        return False
    by_epochs = has_scheduler(sources) or sources.setting("warmup_epochs")
    return not endings or (
        (all_epochs(sources) or 2) <= 1 and bool(endings[0].schedulers_stepped or by_epochs)
    )


def has_scheduler(sources: Sources) -> bool:
    """Tell whether a scheduler left `initial_lr` in a group, as even those that are not torch's do."""
    groups = (group for optimizer in probes.maybe(sources, Optimizer) for group in optimizer.groups)
    return any("initial_lr" in group.options for group in groups)


def all_epochs(sources: Sources) -> float | None:
    """Count the epochs of the whole training, or return None if they were not all seen."""
    own, before = probes.ending(sources).epochs, resumes.epochs_before(sources.context)
    return None if own is None or before is None else own + before


def steps_an_epoch(sources: Sources) -> float:
    epochs, steps = all_epochs(sources), first_step(sources) + len(sources.steps()[0])
    in_fractions = probes.plan(sources).can(Ability.COUNTS_STEPS)
    if not epochs or (probes.ending(sources).stopped_early and not in_fractions):
        raise Unobserved("the number of steps in an epoch was not seen")
    return steps / epochs


def logged_series(sources: Sources) -> RateSeries:
    """Return the learning rates that this launch wrote to the directory's log."""
    log, directory = log_of(sources), directory_of(sources)
    if (series := sources.once(_logged)) is None:
        several = log.format.named_by_script and len(_rate_columns(log)) > 1
        raise Unobserved(
            "the log has the learning rates of several optimizers or groups, and none is the configured one"
            if several
            else "the log has no learning rate"
        )
    if garbled := sources.once(_garbled_rows):
        sources.gap = f"the learning rate in {counted(garbled, 'logged step')} is not a finite number"
    if is_detached(directory):
        sources.gap = "the scheduler that logged them did not drive the optimizer"
    return series


def _logged(context: LaunchContext) -> RateSeries | None:
    sources = Sources(context, context.fields[0])
    log, directory, start = log_of(sources), directory_of(sources), first_step(sources)
    column = _rate_column(log, finite(sources.setting("learning_rate")))
    # The first step after a resume runs at the learning rate that the checkpoint restored.
    points = {s: rate for s, rate in column.items() if s > start + bool(start) and finite(rate) is not None}
    if not points:
        return None
    scheduler = SchedulerFacts(
        log.planned,
        may_skip=_may_skip(log, directory),
        skipped=_skipped(sources),
        bases=_saved_bases(directory),
        is_exact=log.can(Ability.OWNS_SCHEDULE) and directory.arguments is not None,
    )
    return RateSeries(list(points), list(points.values()), scheduler=scheduler)


def _garbled_rows(context: LaunchContext) -> int:
    rows = log_of(Sources(context, context.fields[0])).rows
    names = [name for name in {name for row in rows for name in row} if _RATE_COLUMN.fullmatch(name)]
    return sum(row.get(name) is not None and finite(row[name]) is None for name in names for row in rows)


def _may_skip(log: Log, directory: Directory) -> bool:
    """Tell whether a loss scaler may have been at work. `fp16=False` does not rule one out."""
    if not log.can(Ability.OWNS_SCHEDULE):
        return False
    if directory.argument("fp16") or (directory.arguments and directory.arguments.fact.sharded):
        return True
    return not (directory.argument("bf16") or directory.argument("use_cpu"))


def _rate_column(log: Log, configured: float | None) -> dict[int, float]:
    """Choose the log's only column of learning rates, or the one that peaks at the configured value."""
    if not log.format.named_by_script:
        return log.column("learning_rate")
    columns = _rate_columns(log)
    own = [column for column in columns if configured and same_rate(max(column.values()), configured)]
    return own[0] if own else columns[0] if len(columns) == 1 else {}


def _rate_columns(log: Log) -> list[dict[int, float]]:
    names = dict.fromkeys(name for row in log.rows for name in row)
    return [column for name in names if _RATE_COLUMN.fullmatch(name) and (column := log.column(name))]


def _saved_bases(directory: Directory) -> list[float]:
    """Read each group's base learning rate from the saved scheduler, or else from the saved optimizer."""
    scheduler = saved_scheduler(directory)
    bases = dig(scheduler.fact, "base_lrs") if scheduler else None
    if not isinstance(bases, list) and (optimizer := saved_optimizer(directory)) and not optimizer.bundled:
        bases = [group.get("initial_lr") for group in optimizer.all_groups]
    rates = [finite(base) for base in bases] if isinstance(bases, list) else []
    return [] if None in rates else [float(rate or 0) for rate in rates]


def other_scheduler(sources: Sources) -> str | None:
    """Name what schedules the learning rate in place of transformers, if the arguments ask for anything."""
    if sources.context.files is None:
        return _scheduler_named_by(sources.setting)
    directory = directory_of(sources)
    if directory.arguments is None:
        traces = ("latest", "zero_to_fp32.py")
        deepspeed = sources.setting("deepspeed") or any(name in directory.files for name in traces)
        return "a scheduler in DeepSpeed's config, possibly," if deepspeed else None
    if dig(directory.arguments.fact.deepspeed, "scheduler"):
        return "the scheduler in DeepSpeed's config"
    return _scheduler_named_by(directory.argument)


def _scheduler_named_by(value_of: Callable[[str], Any]) -> str | None:
    if "schedule_free" in str(value_of("optim")):
        return "the schedule-free optimizer"
    return next((name for name in _OTHER_SCHEDULERS if value_of(name)), None)
