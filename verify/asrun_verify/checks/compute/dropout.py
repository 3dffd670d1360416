"""Whether dropout was on, and with which probability."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.compute import Dropout
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import is_switched_on
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.facts import probes
from asrun_verify.facts.context import Sources
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import number
from asrun_verify.values.wording import listed, shown


class DropoutActive(Check[tuple[list[float], int, int]], frozen=True):
    """The trained modules have dropout at the configured rate, and were in training mode at most backward
    passes."""

    id = "dropout_active"
    rules_out = "A model that trains in eval mode, as after an evaluation, or a rate that never reached it."
    cannot_see = "A mode that is switched back between the forward and the backward pass."
    next_step = (
        "Call `model.train()` before each epoch: `from_pretrained` and evaluation leave it in eval mode."
    )

    def gather(self, sources: Sources) -> tuple[list[float], int, int]:
        reports, part = (
            probes.every(sources, Dropout),
            "lora" if sources.field.setting == "lora.lora_dropout" else "model",
        )
        rates, asked = reports[0].rates.get(part, []), number(sources.request)
        if not any(rates) and (not asked or sources.setting("disable_dropout")):
            if asked == 0 and rates:
                return rates, 1, 1
            raise NotApplicable("there is no dropout, or the trainer removes it")
        if asked is not None and (not rates or (not asked and part == "model")):
            raise Unobserved("asrun cannot tell which dropout layers this setting controls")
        return rates, sum(one.active for one in reports), sum(one.passes for one in reports)

    def judge(self, request: Any, evidence: tuple[list[float], int, int]) -> Outcome:
        rates, active, passes = evidence
        has_rate = number(request) is None or any(same(request, rate, 1e-6) for rate in rates)
        return Outcome(
            has_rate and active > 0.75 * passes,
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

    def gather(self, sources: Sources) -> list[float]:
        is_switched_on(sources)
        rates = [rate for part in probes.latest(sources, Dropout).rates.values() for rate in part]
        if not self.judge(sources.request, rates).agrees and (
            not sources.request or sources.field.origin == "default"
        ):
            raise Unobserved("the model has no dropout to keep, or has some that is not a module")
        return rates

    def judge(self, request: Any, evidence: list[float]) -> Outcome:
        return Outcome(any(evidence) != bool(request), f"dropout of {shown(max(evidence, default=0.0))}")
