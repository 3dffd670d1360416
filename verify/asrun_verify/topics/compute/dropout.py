"""Whether dropout was on, and with which probability."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.compute import Dropout
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import is_switched_on
from asrun_verify.context import probes
from asrun_verify.context.examples import never_reached
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import number
from asrun_verify.values.wording import listed, shown

_PARTS = {"lora.lora_dropout": "lora", "drop_path": "path"}
_MOSTLY = 0.75
_USUAL_RATE = 0.1


class DropoutInUse(NamedTuple):
    """The dropout of the part of the model that a setting controls."""

    rates: list[float]
    active: int
    """The number of backward passes in which dropout was switched on."""
    passes: int


def _has(rates: list[float], configured: Any) -> bool:
    return any(same(configured, rate, 1e-6) for rate in rates)


def _is_off_as_configured(request: Any, rates: list[float]) -> bool:
    return number(request) == 0 and not any(rates)


def _may_act_elsewhere(judged: Judged[DropoutInUse]) -> None:
    """Abstain if the configured rate may be in use somewhere other than in these layers.

    Stochastic depth may rise towards its rate and stop short of it, and `drop` may be of anything.
    """
    sources, rates = judged.sources, judged.evidence.rates
    configured, setting = number(sources.request), sources.field.setting
    if not configured or _has(rates, configured):
        return
    if setting == "drop_path":
        is_possible = 0 < max(rates) < configured
    else:
        stated = probes.every(sources, Dropout)[0].rates.get("stated", [])
        is_possible = (setting == "drop_rate" and any(rates)) or _has(stated, configured)
    if is_possible:
        raise Unobserved(f"the layers have dropout of {listed(map(shown, rates))}; it may act elsewhere")


class DropoutActive(Check[DropoutInUse], frozen=True):
    """The trained modules have dropout at the configured rate, and were in training mode at most backward
    passes."""

    id = "dropout_active"
    rules_out = "A model that trains in eval mode, as after an evaluation, or a rate that never reached it."
    cannot_see = "A mode that is switched back between the forward and the backward pass."
    next_step = (
        "Call `model.train()` before each epoch: `from_pretrained` and evaluation leave it in eval mode."
    )
    excuses = (_may_act_elsewhere,)
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> DropoutInUse:
        reports, part = probes.every(sources, Dropout), _PARTS.get(sources.field.setting or "", "model")
        rates, configured = reports[0].rates.get(part, []), number(sources.request)
        seen = DropoutInUse(rates, sum(one.active for one in reports), sum(one.passes for one in reports))
        if sources.request is not None and (configured is None or not 0 <= configured < 1):
            raise Unobserved("the configured value is not one probability")
        if not any(rates) and (not configured or sources.setting("disable_dropout")):
            if configured == 0 and rates:
                return seen
            raise NotApplicable("there is no dropout, or the trainer removes it")
        if configured is not None and (not rates or (not configured and part == "model")):
            raise Unobserved("asrun cannot tell which dropout layers this setting controls")
        return seen

    def judge(self, request: Any, evidence: DropoutInUse) -> Outcome:
        rates, active, passes = evidence
        observed = f"dropout of {listed(map(shown, rates))}"
        if _is_off_as_configured(request, rates):
            return Outcome(True, observed)
        has_rate = number(request) is None or _has(rates, request)
        return Outcome(
            has_rate and active > _MOSTLY * passes,
            f"{observed}, active in {active:,} of {passes:,} backward passes",
        )

    def failures(self, request: Any, evidence: DropoutInUse) -> Iterable[Failure]:
        if not _is_off_as_configured(request, evidence.rates):
            yield Failure("eval mode", request, evidence._replace(active=0))
        if (configured := number(request)) is not None:
            other = DropoutInUse([configured / 2 or _USUAL_RATE], evidence.passes, evidence.passes)
            yield Failure("layers with another rate", request, other)


def _may_not_be_a_module(judged: Judged[list[float]]) -> None:
    """Abstain unless the user turned dropout off: a model need not have any to keep."""
    if not judged.sources.request or judged.sources.field.origin == "default":
        raise Unobserved("the model has no dropout to keep, or has some that is not a module")


class DropoutOff(Check[list[float]], frozen=True):
    """The trained modules have no dropout left if, and only if, it was to be disabled."""

    id = "dropout_off"
    rules_out = "Dropout that makes a policy differ from its reference before any training."
    cannot_see = "A model that never had dropout, and dropout that is not a module."
    next_step = "Set the model's dropout rates to 0."
    excuses = (_may_not_be_a_module,)
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> list[float]:
        is_switched_on(sources)
        seen = probes.latest(sources, Dropout).rates
        if not (rates := seen.get("lora", []) + seen.get("model", [])):
            raise never_reached(sources, "the model has no dropout")
        return rates

    def judge(self, request: Any, evidence: list[float]) -> Outcome:
        return Outcome(any(evidence) != bool(request), f"dropout of {shown(max(evidence, default=0.0))}")
