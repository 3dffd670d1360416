"""Whether dropout was on, and with which probability."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.compute import Dropout
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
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


def _has(rates: list[float], asked: Any) -> bool:
    return any(same(asked, rate, 1e-6) for rate in rates)


def _may_act_elsewhere(sources: Sources, seen: Dropout, asked: float) -> bool:
    """Stochastic depth may rise towards its rate and stop short of it, and `drop` may be of anything."""
    if sources.field.setting == "drop_path":
        return 0 < max(seen.rates["path"]) < asked
    vague = sources.field.setting == "drop_rate" and any(seen.rates["model"])
    return vague or _has(seen.rates.get("stated", []), asked)


class DropoutActive(Check[tuple[list[float], int, int]], frozen=True):
    """The trained modules have dropout at the configured rate, and were in training mode at most backward
    passes."""

    id = "dropout_active"
    rules_out = "A model that trains in eval mode, as after an evaluation, or a rate that never reached it."
    cannot_see = "A mode that is switched back between the forward and the backward pass."
    next_step = (
        "Call `model.train()` before each epoch: `from_pretrained` and evaluation leave it in eval mode."
    )
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> tuple[list[float], int, int]:
        reports, part = probes.every(sources, Dropout), _PARTS.get(sources.field.setting or "", "model")
        rates, asked = reports[0].rates.get(part, []), number(sources.request)
        if sources.request is not None and (asked is None or not 0 <= asked < 1):
            raise Unobserved("the configured value is not one probability")
        if not any(rates) and (not asked or sources.setting("disable_dropout")):
            if asked == 0 and rates:
                return rates, 1, 1
            raise NotApplicable("there is no dropout, or the trainer removes it")
        if asked is not None and (not rates or (not asked and part == "model")):
            raise Unobserved("asrun cannot tell which dropout layers this setting controls")
        if asked and not _has(rates, asked) and _may_act_elsewhere(sources, reports[0], asked):
            raise Unobserved(f"the layers have dropout of {listed(map(shown, rates))}; it may act elsewhere")
        return rates, sum(one.active for one in reports), sum(one.passes for one in reports)

    def judge(self, request: Any, evidence: tuple[list[float], int, int]) -> Outcome:
        rates, active, passes = evidence
        has_rate = number(request) is None or _has(rates, request)
        return Outcome(
            has_rate and active > _MOSTLY * passes,
            f"dropout of {listed(map(shown, rates))}, active in {active:,} of {passes:,} backward passes",
        )

    def failures(self, request: Any, evidence: tuple[list[float], int, int]) -> Iterable[Failure]:
        yield Failure("eval mode", request, (evidence[0], 0, evidence[2]))


class DropoutOff(Check[list[float]], frozen=True):
    """The trained modules have no dropout left if, and only if, it was to be disabled."""

    id = "dropout_off"
    rules_out = "Dropout that makes a policy differ from its reference before any training."
    cannot_see = "A model that never had dropout, and dropout that is not a module."
    next_step = "Set the model's dropout rates to 0."
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> list[float]:
        is_switched_on(sources)
        seen = probes.latest(sources, Dropout).rates
        if not (rates := seen.get("lora", []) + seen.get("model", [])):
            raise never_reached(sources, "the model has no dropout")
        if not self.judge(sources.request, rates).agrees and (
            not sources.request or sources.field.origin == "default"
        ):
            raise Unobserved("the model has no dropout to keep, or has some that is not a module")
        return rates

    def judge(self, request: Any, evidence: list[float]) -> Outcome:
        return Outcome(any(evidence) != bool(request), f"dropout of {shown(max(evidence, default=0.0))}")
