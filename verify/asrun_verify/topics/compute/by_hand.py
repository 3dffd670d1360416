"""The learning rate of an update that is written by hand."""

import math
from typing import Any

from asrun_schema.probe_evidence.compute import LossScale
from asrun_schema.probe_evidence.data import Loader, ModelInput
from asrun_schema.probe_evidence.updates import AppliedRates
from asrun_verify.checks.base import Check, Judged, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.learning_rate.rate_scaling import is_scaled
from asrun_verify.topics.length.progress import backward_passes_a_step
from asrun_verify.values.wording import listed

_TOLERANCE = 0.01


def _is_not_plain_descent(judged: Judged[AppliedRates]) -> None:
    if not judged.evidence.plain or not judged.evidence.rates:
        raise Unobserved("the update by hand is not plain gradient descent, so its rate cannot be read")


def _may_be_scaled_or_clipped(judged: Judged[AppliedRates]) -> None:
    seen, sources = judged.evidence, judged.sources
    is_one_rate = seen.held and len(seen.rates) == 1
    if not is_one_rate or _may_be_scaled(sources, amount_of(sources.request), seen.rates[0]):
        raise Unobserved(f"{judged.outcome.observed}, which may be the configured value, scaled or clipped")


class AppliedRate(Check[AppliedRates], frozen=True):
    """With no optimizer, parameters moved by the configured learning rate times their gradient.

    The rate is fitted to the changes of a few parameters, with or without weight decay. Another rate
    contradicts only if it held over steps of plain gradient descent, and is not the configured one scaled by
    the batch size, the accumulation, the ranks or the loss's weight.
    """

    id = "applied_rate"
    rules_out = "An update by hand that uses another learning rate than the configured one."
    cannot_see = "Momentum or Adam after their first step, and changes as small as the weights' rounding."
    next_step = "Check which variable the line that updates the parameters uses."
    excuses = (_is_not_plain_descent, _may_be_scaled_or_clipped)

    def gather(self, sources: Sources) -> AppliedRates:
        if AppliedRates.name not in sources.context.record.seen:
            raise NotApplicable("no update was made by hand")
        amount_of(sources.request)
        return probes.latest(sources, AppliedRates)

    def judge(self, request: Any, evidence: AppliedRates) -> Outcome:
        rates = evidence.rates + evidence.unedited
        agreeing = [rate for rate in rates if math.isclose(rate, float(request), rel_tol=_TOLERANCE)]
        shown = listed(f"{rate:.3g}" for rate in agreeing[:1] or evidence.rates)
        return Outcome(bool(agreeing), f"parameters that moved by up to {shown} times their gradient")


def _may_be_scaled(sources: Sources, request: float, rate: float) -> bool:
    """Tell whether the rate may be the configured one, scaled by the size of a batch or a step.

    A summed loss is often divided in the update: `p -= lr * p.grad / batch_size`.
    """
    if request <= 0:
        return False
    if is_scaled(sources):
        return True
    sizes: list[float] = [1, *(total for one in probes.maybe(sources, LossScale) for total in one.totals)]
    for loader in probes.maybe(sources, Loader)[-1:]:
        sizes += [*loader.fed_sizes, loader.rows or 1]
    for one in probes.maybe(sources, ModelInput):
        sizes += [one.rows, one.length or 1, one.rows * (one.length or 1)]
    ratio = max(request / rate, rate / request)
    if len(sizes) == 1:
        return rate < request and math.isclose(ratio, round(ratio), rel_tol=_TOLERANCE)
    passes, ranks = backward_passes_a_step(sources), sources.context.record.world_size
    return any(
        math.isclose(ratio, size * factor, rel_tol=_TOLERANCE)
        for size in sizes
        for factor in (1, passes, ranks, passes * ranks)
    )
