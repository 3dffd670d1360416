"""Fits a schedule to the observed learning rates."""

import math
import re
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.shards import EngineSchedule
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved, Unreadable
from asrun_verify.readers.documents import read_json
from asrun_verify.topics.learning_rate.learning_rates import logged_curve
from asrun_verify.values.numbers import count, finite, number
from asrun_verify.values.schedules import SCHEDULES, Curve, Schedule, warmup_length
from asrun_verify.values.wording import counted

MOST_DRAWN = 400
OTHER_GROUPS = "Groups other than the one whose learning rate is nearest to the configured value."


class CurveFit(NamedTuple):
    """A curve, the configured schedule, and the nearest one that fits, if any does."""

    curve: Curve
    asked: Schedule
    ran: Schedule | None
    warning: str | None = None
    is_ratio: bool = False

    def fits_with(self, **changes: Any) -> bool:
        return self.ran is not None and bool(self.curve.fit(self.ran._replace(**changes)))

    def outcome(self, agrees: bool, observed: str) -> Outcome:
        curve = self.curve
        lags = (self.ran and curve.fit(self.ran)) or [1] * len(curve.steps)
        last = len(lags) - 1
        drawn = sorted({last * i // (MOST_DRAWN - 1) for i in range(MOST_DRAWN)})
        figure = {"steps": [curve.steps[i] for i in drawn], "observed": [curve.rates[i] for i in drawn]}
        figure["asked"] = [self.asked.rate(curve.steps[i] - lags[i]) for i in drawn]
        figures = {"curve": figure} if self.asked.name in SCHEDULES else {}
        return Outcome(agrees, f"{observed}, in {counted(last + 1, 'learning rate')}", self.warning, figures)


def name_of(request: Any) -> str:
    return str(request).lower().removeprefix("schedulertype.")


def scheduler_kwargs(given: Any) -> tuple[tuple[str, Any], ...]:
    if isinstance(given, str) and re.match(r"\s*\{", given):
        try:
            given = read_json(given.encode())
        except Unreadable as error:
            raise Unobserved(f"lr_scheduler_kwargs is {error}") from None
    items = given.items() if isinstance(given, dict) else ()
    scalars = ((key, value) for key, value in items if isinstance(value, (str, int, float)))
    return tuple((key, value if number(value) is None else number(value)) for key, value in scalars)


def configured_schedule(sources: Sources, curve: Curve) -> Schedule:
    """The other settings of the launch, with this field's own value among them."""

    def setting(name: str) -> Any:
        return sources.request if sources.field.setting == name else sources.setting(name)

    total = curve.total or count(setting("max_steps")) or curve.steps[-1]
    steps, ratio = finite(setting("warmup_steps")), finite(setting("warmup_ratio"))
    warmup = warmup_length(steps or ratio or 0, total, not steps)
    peak = finite(setting("learning_rate")) or max(curve.rates)
    for engine in probes.maybe(sources, EngineSchedule)[:1]:
        return Schedule(name_of(engine.kind), peak, max(warmup, 0), total, scheduler_kwargs(engine.options))
    name = name_of(setting("lr_scheduler_type"))
    return Schedule(name, peak, max(warmup, 0), total, scheduler_kwargs(setting("lr_scheduler_kwargs")))


class CurveCheck(Check[CurveFit], frozen=True):
    """Compares one setting with a curve, with the others as they ran. A subclass may override `curve`."""

    cannot_see = "Steps between the logged ones, and a scheduler that drives no optimizer."

    def curve(self, sources: Sources) -> Curve:
        return logged_curve(sources)

    def reading(self, sources: Sources) -> CurveFit:
        return fitted(sources, self.curve(sources))


def fitted(sources: Sources, curve: Curve) -> CurveFit:
    asked = configured_schedule(sources, curve)
    if curve.bases and curve.bases[0] and any(same_rate(base, asked.peak) for base in curve.bases):
        # The learning rates are those of the first group, which may correctly run at a multiple of the
        # configured value.
        scale = asked.peak / curve.bases[0]
        if not same_rate(scale, 1):
            rates = [rate * scale for rate in curve.rates]
            curve = Curve(
                curve.steps, rates, curve.total, curve.lag, curve.skips, [], curve.exact, curve.skipped
            )
    ran = curve.nearest(asked)
    if ran is None and (part := curve.last_part(asked)):
        warning = (
            f"the learning rates before step {part.steps[0]:,} follow another schedule, as after a resume "
            "with other arguments; only those from there on were judged"
        )
        return CurveFit(part, asked, asked, warning)
    if ran != asked and len(curve.steps) < 3 and not (curve.exact and asked.name in SCHEDULES):
        ran = None  # One or two points always fit some schedule.
    return CurveFit(curve, asked, ran)


def same_rate(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=1e-6)
