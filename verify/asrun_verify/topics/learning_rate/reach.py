"""Whether the run came to the peak that its schedule was built on."""

import math

from asrun_schema.probe_evidence.optimizer import Rates
from asrun_verify.checks.requests import unless_continued
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of, first_step
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, Unobserved
from asrun_verify.topics.learning_rate.fit import fitted
from asrun_verify.topics.learning_rate.learning_rates import logged_curve
from asrun_verify.topics.learning_rate.rate_trace import rate_trace
from asrun_verify.values.numbers import finite
from asrun_verify.values.schedules import WITHOUT_WARMUP

_NEARLY = 0.98


def is_reached(peak: float, low: float, high: float) -> bool:
    """The steps of a schedule may fall on either side of its peak."""
    return math.isclose(high, peak, rel_tol=1e-5) or (low < high and _NEARLY * peak <= high <= peak)


def why_not_reached(sources: Sources, highest: float) -> Unobserved:
    """For a launch whose steps were seen."""
    unless_continued(sources)
    trace, seen = rate_trace(sources), f"no step ran at a learning rate above {highest:.6g}"
    if trace.is_rising or (len(trace.levels) == 1 and sources.setting("warmup_epochs")):
        return NeverReached(f"the run ended inside its warmup, and {seen}")
    if first_step(sources) and not trace.top:
        return NeverReached(f"the launch resumed after the peak, and {seen}")
    return Unobserved(f"the schedule may be built on this value, but {seen}")


def unless_peak_missed(sources: Sources, peak: float) -> None:
    """A curve or a saved optimizer shows what the schedule was built on, also where no step got there."""
    if probes.maybe(sources, Rates):
        spans = probes.latest(sources, Rates).groups
        went_past = first_step(sources) and not rate_trace(sources).is_rising
        if not (went_past or any(is_reached(peak, low, high) for _, low, high in spans)):
            raise why_not_reached(sources, max((high for _, _, high in spans), default=0.0))
    elif sources.subject.files and (log := directory_of(sources).log):
        _unless_missed_in_log(sources, peak, log.fact.step)


def _unless_missed_in_log(sources: Sources, peak: float, last: int) -> None:
    try:
        curve, _, ran, *_ = fitted(sources, logged_curve(Sources(sources.subject, sources.field)))
    except Unobserved:
        has_warmup = sources.setting("lr_scheduler_type") not in WITHOUT_WARMUP
        warmup = has_warmup * (finite(sources.setting("warmup_steps")) or 0)
    else:
        if ran is None and max(curve.rates) < _NEARLY * peak:
            raise Unobserved(f"the highest logged learning rate is {max(curve.rates):.6g}")
        warmup = ran.warmup if ran and max(curve.rates) < _NEARLY * peak else 0
    if last <= _NEARLY * warmup:
        raise NeverReached(f"the log ends at step {last:,}, inside a warmup of {warmup:,.0f} steps")
