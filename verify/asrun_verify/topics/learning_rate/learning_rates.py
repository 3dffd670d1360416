"""The learning rates that a directory's log holds, and what is known of the scheduler behind them."""

import math
import re

from asrun_schema.probe_evidence.optimizer import LossScaler, Rates
from asrun_schema.probe_evidence.shards import Layout
from asrun_schema.probe_evidence.training import Ability, Ending
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of, first_step, log_of
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.readers.logs import Log
from asrun_verify.topics.learning_rate.rate_trace import has_scheduler
from asrun_verify.topics.optimizer.saved import detachment, saved_optimizer, saved_scheduler
from asrun_verify.values.numbers import count, finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.schedules import Curve
from asrun_verify.values.wording import counted

# Arguments with which axolotl and its like put a scheduler of their own behind a standard name.
_OTHER_SCHEDULERS = [
    *("alternate_lr_scheduler_type", "lr_quadratic_warmup", "cosine_min_lr_ratio"),
    *("cosine_constant_lr_ratio", "relora_steps", "jagged_restart_steps"),
]
_RATE_COLUMN = re.compile(
    r"lr[-_ ](?!.*(momentum|weight_decay)$).*|(.*/)?(lr|learning[_ ]rate)(_step)?", re.DOTALL
)
_EVERY_POINT_UP_TO = 2000


def logged_curve(sources: Sources) -> Curve:
    log, directory = log_of(sources), directory_of(sources)
    if (curve := sources.once(_curve)) is None:
        several = log.format.named_by_script and len(_rate_columns(log)) > 1
        raise Unobserved(
            "the log has the learning rates of several optimizers or groups, and none is the configured one"
            if several
            else "the log has no learning rate"
        )
    if odd := sources.once(_garbled_rows):
        sources.gap = f"the learning rate in {counted(odd, 'logged step')} is not a finite number"
    if detachment(directory):
        sources.gap = "the scheduler that logged them did not drive the optimizer"
    return curve


def _garbled_rows(subject: LaunchContext) -> int:
    rows = log_of(Sources(subject, subject.fields[0])).rows
    names = [name for name in {name for row in rows for name in row} if _RATE_COLUMN.fullmatch(name)]
    return sum(row.get(name) is not None and finite(row[name]) is None for name in names for row in rows)


def _curve(subject: LaunchContext) -> Curve | None:
    sources = Sources(subject, subject.fields[0])
    log, directory, start = log_of(sources), directory_of(sources), first_step(sources)
    # The first step after a resume runs at the learning rate that the checkpoint restored.
    column = _rates(log, finite(sources.setting("learning_rate")))
    points = {s: r for s, r in column.items() if s > start + bool(start) and finite(r) is not None}
    if not points:
        return None
    exact = log.can(Ability.OWNS_SCHEDULE) and directory.arguments is not None
    skips = _may_skip(log, directory)
    return Curve(
        list(points),
        list(points.values()),
        log.planned,
        None,
        skips,
        _bases(directory),
        exact,
        _skipped(sources),
    )


def _may_skip(log: Log, directory: Directory) -> bool:
    """Whether a loss scaler may have been at work. `fp16=False` does not rule one out."""
    if not log.can(Ability.OWNS_SCHEDULE):
        return False
    if directory.argument("fp16") or (directory.arguments and directory.arguments.fact.sharded):
        return True
    return not (directory.argument("bf16") or directory.argument("use_cpu"))


def _rates(log: Log, asked: float | None) -> dict[int, float]:
    if not log.format.named_by_script:
        return log.column("learning_rate")
    columns = _rate_columns(log)
    own = [column for column in columns if asked and math.isclose(max(column.values()), asked, rel_tol=1e-6)]
    return own[0] if own else columns[0] if len(columns) == 1 else {}


def _rate_columns(log: Log) -> list[dict[int, float]]:
    names = dict.fromkeys(name for row in log.rows for name in row)
    return [column for name in names if _RATE_COLUMN.fullmatch(name) and (column := log.column(name))]


def _bases(directory: Directory) -> list[float]:
    scheduler = saved_scheduler(directory)
    bases = dig(scheduler.fact, "base_lrs") if scheduler else None
    if not isinstance(bases, list) and (optimizer := saved_optimizer(directory)) and not optimizer.bundled:
        bases = [group.get("initial_lr") for group in optimizer.all_groups]
    rates = [finite(base) for base in bases] if isinstance(bases, list) else []
    return [] if None in rates else [float(rate or 0) for rate in rates]


def replaced_by(sources: Sources) -> str | None:
    """What the arguments name that schedules the learning rate instead of transformers."""
    if sources.subject.files is None:
        return None
    directory = directory_of(sources)
    if directory.arguments is None:
        traces = ("latest", "zero_to_fp32.py")
        deepspeed = sources.setting("deepspeed") or any(name in directory.files for name in traces)
        return "a scheduler in DeepSpeed's config, possibly," if deepspeed else None
    if dig(directory.arguments.fact.deepspeed, "scheduler"):
        return "the scheduler in DeepSpeed's config"
    if "schedule_free" in str(directory.argument("optim")):
        return "the schedule-free optimizer"
    return next((name for name in _OTHER_SCHEDULERS if directory.argument(name)), None)


def has_known_schedules(sources: Sources) -> bool:
    directory = directory_of(sources)
    from_card = directory.card and directory.card.fact.hyperparameters
    return bool(
        directory.arguments or from_card or (directory.log and directory.log.fact.can(Ability.OWNS_SCHEDULE))
    )


def planned_steps(sources: Sources) -> int | None:
    log = log_of(sources) if directory_of(sources).log else None
    if planned := (log and log.planned) or count(sources.setting("max_steps")):
        return planned
    epochs = finite(sources.setting("num_train_epochs"))
    if log and log.format.may_end_early and epochs and (log.epoch or 0) > 0.1:
        # The table's epochs have two decimals, so this is the most that the run can have had.
        return max(log.step, int(epochs * log.step / ((log.epoch or 0) - 0.005)))
    return None


def step_curve(sources: Sources) -> Curve:
    if sources.request is None:
        raise NotApplicable("nothing is configured")
    steps, plan, launch = sources.steps()[0], probes.plan(sources), sources.subject.launch
    start = launch.first_step if launch else 0
    rates, stride = steps.figures.get("lr.0", ()), len(steps) // _EVERY_POINT_UP_TO + 1
    chosen = sorted({*range(min(len(rates), _EVERY_POINT_UP_TO)), *range(0, len(rates), stride)})
    # The first step after a resume runs at the learning rate that the checkpoint restored.
    points = {steps.numbers[i]: rates[i] for i in chosen if not math.isnan(rates[i]) and (i or not start)}
    if not points:
        raise Unobserved("the optimizer's learning rate could not be read at its steps")
    exact = plan.can(Ability.OWNS_SCHEDULE)
    if not exact and len(set(points.values())) == 1 and _may_move_later(sources):
        raise Unobserved("a schedule that moves once an epoch would not have moved yet")
    wanted = finite(sources.setting("learning_rate")) or max(points.values())
    bases = [group[0][0] for rates_seen in probes.maybe(sources, Rates)[-1:] for group in rates_seen.groups]
    nearest = [min(bases, key=lambda base: abs(base - wanted))] if bases and exact else []
    # The first release saw no scaler, and no layout either.
    may_scale = sources.setting("fp16") or sources.setting("deepspeed")
    skips = bool(may_scale and not probes.maybe(sources, Layout)) or bool(
        start and probes.maybe(sources, LossScaler)
    )
    lag = 1 if exact else None
    return Curve(
        list(points), list(points.values()), plan.total_steps, lag, skips, nearest, exact, _skipped(sources)
    )


def _skipped(sources: Sources) -> int:
    return max((each.skipped for each in probes.maybe(sources, LossScaler)), default=0)


def _may_move_later(sources: Sources) -> bool:
    """Whether a flat learning rate may be that of a schedule by epochs, in a run of one."""
    endings = probes.maybe(sources, Ending)
    if str(sources.setting("lr_scheduler_type")).lower() == "constant":
        return False
    by_epochs = has_scheduler(sources) or sources.setting("warmup_epochs")
    return not endings or ((endings[0].epochs or 2) <= 1 and bool(endings[0].schedulers_stepped or by_epochs))
