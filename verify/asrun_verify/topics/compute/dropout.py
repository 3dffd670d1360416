"""Whether dropout was on, with which probability, and whether it acted on the loss."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from asrun_schema.probe_evidence.compute import Dropout, DropoutApplied
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome, Reason
from asrun_verify.checks.requests import is_switched_on
from asrun_verify.context import probes
from asrun_verify.context.examples import never_reached
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import number
from asrun_verify.values.wording import counted, listed, shown

_PARTS = {"lora.lora_dropout": "lora", "drop_path": "path"}
_MOSTLY = 0.75
_USUAL_RATE = 0.1


class DropoutInUse(NamedTuple):
    """The dropout of the part of the model that a setting controls."""

    rates: list[float]
    active: int
    """The number of backward passes in which dropout was switched on."""
    passes: int
    applied: list[float] | None = None
    """The rates whose result reached the loss. The first version of the check does not look at them."""
    watched: Sequence[DropoutApplied] = ()
    """The steps in which dropout was followed."""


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
        "Call `model.train()` before the first step and after every validation: `from_pretrained` and "
        "`model.eval()` leave it in eval mode. To train without dropout, set its rate to 0."
    )
    excuses: ClassVar[Sequence[Reason]] = (_may_act_elsewhere,)
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> DropoutInUse:
        reports, part = probes.every(sources, Dropout), _PARTS.get(sources.field.setting or "", "model")
        rates, configured = self._rates(sources, reports[0], part), number(sources.request)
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

    def _rates(self, sources: Sources, report: Dropout, part: str) -> list[float]:
        return report.rates.get(part, [])

    def judge(self, request: Any, evidence: DropoutInUse) -> Outcome:
        rates, active, passes, *_ = evidence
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


def _applied(watched: Sequence[DropoutApplied], part: str) -> list[float]:
    return sorted({rate for step in watched for rate in (step.lora if part == "lora" else step.model)})


def _was_switched_on_as_configured(judged: Judged[DropoutInUse]) -> bool:
    return judged.would_agree(judged.evidence, DropoutActive())


def _may_have_acted_unseen(judged: Judged[DropoutInUse]) -> None:
    """Abstain on dropout that was switched on and not seen to act, unless nothing could have hidden it."""
    if not _was_switched_on_as_configured(judged):
        return
    sources, watched = judged.sources, judged.evidence.watched
    rate, observed = number(sources.request), judged.outcome.observed
    if not watched:
        trouble = sources.context.record.trouble(DropoutApplied.name)
        raise Unobserved(trouble or "the training ended before asrun could follow its dropout through a step")
    if rate is None or sources.field.origin == "default":
        raise Unobserved(f"{observed}; no dropout was configured")
    if any(step.hidden for step in watched):
        raise Unobserved(f"{observed}, but a compiled region or a custom autograd function may apply it")
    if any(_has(step.unsure, rate) for step in watched):
        raise Unobserved(f"dropout of {shown(rate)} may have run, but could not be followed to the loss")
    if all(_has(step.by_hand, rate) and not _has(step.discarded, rate) for step in watched):
        raise Unobserved(f"{observed}, but other code drew random numbers, and may drop in its own way")
    if sources.gap:
        raise Unobserved(f"{observed}, but {sources.gap}")


def _may_act_by_another_draw(judged: Judged[DropoutInUse]) -> None:
    """Abstain on a rate that no layer has, if random numbers were drawn by code that may have been given it.

    That is a module which keeps the rate. For a key that only ends like a dropout's, and that the model does
    not know, it is any code: the loop or the dataset may drop words or captions.
    """
    sources, watched, rate = judged.sources, judged.evidence.watched, number(judged.sources.request)
    if not rate or _has(judged.evidence.rates, rate):
        return
    key = sources.field.name.rpartition(".")[2].lower()
    is_known = any(name.startswith(key) for name in probes.every(sources, Dropout)[0].names)
    is_kept = bool(watched) and all(_has(step.by_hand, rate) for step in watched)
    if not sources.field.setting and not watched:
        raise Unobserved(f"no dropout layer has {shown(rate)}, and no step was watched for other uses of it")
    if is_kept or (not (sources.field.setting or is_known) and all(step.drew for step in watched)):
        raise Unobserved(
            f"no dropout layer has {shown(rate)}, but other code drew random numbers, and may drop in its "
            "own way"
        )


class DropoutActs(DropoutActive, frozen=True):
    """Dropout at the configured rate ran, its result reached the loss, and it was switched on at most
    backward passes.

    Some steps are watched. Layers, torch's functions, the dropout inside attention and recurrent layers, and
    a mask that is written by hand all count.
    """

    version = 2
    rules_out = (
        "A model that trains in eval mode, a rate that never reached it, and dropout that the forward pass "
        "goes around or whose result it throws away."
    )
    cannot_see = (
        "Dropout inside a compiled region or a custom autograd function, a rate that skips modules or layers "
        "by a random draw, and which of two places with the same rate applied it."
    )
    next_step = (
        "See that the rate reaches the model's layers when they are built, that the forward pass uses their "
        "result, and that no validation leaves the model in eval mode."
    )
    excuses = (_may_act_elsewhere, _may_act_by_another_draw, _may_have_acted_unseen)

    def gather(self, sources: Sources) -> DropoutInUse:
        seen, part = super().gather(sources), _PARTS.get(sources.field.setting or "", "model")
        watched = probes.maybe(sources, DropoutApplied)
        if not any(rate for rates in probes.latest(sources, Dropout).rates.values() for rate in rates):
            # No module keeps the rate, so there was no mode to read: the watched steps stand for the passes.
            active = sum(bool(_applied([step], part)) for step in watched)
            seen = seen._replace(active=active, passes=len(watched) if active else seen.passes)
        return seen._replace(applied=_applied(watched, part), watched=watched)

    def _rates(self, sources: Sources, report: Dropout, part: str) -> list[float]:
        """Add the configured rate if it acted, or if a module keeps it beside layers that have another."""
        rates, configured = report.rates.get(part, []), number(sources.request)
        if part != "model" or not configured or _has(rates, configured):
            return rates
        others = _applied(probes.maybe(sources, DropoutApplied), part) + report.rates.get("stated", [])
        return sorted([*rates, configured]) if _has(others, configured) else rates

    def judge(self, request: Any, evidence: DropoutInUse) -> Outcome:
        outcome, rate = super().judge(request, evidence), number(request)
        if not outcome.agrees or _is_off_as_configured(request, evidence.rates):
            return outcome
        applied, watched = evidence.applied or [], evidence.watched
        if any(_has(applied, each) for each in ([rate] if rate else evidence.rates)):
            return Outcome(True, f"{outcome.observed}, and its result reached the loss")
        ran = any(_has(step.discarded, rate) for step in watched)
        fate = "ran, but whose result never reached the loss" if ran else "never ran"
        named = listed(map(shown, [rate] if rate else evidence.rates))
        return Outcome(False, f"dropout of {named} that {fate} in {counted(len(watched), 'watched step')}")

    def failures(self, request: Any, evidence: DropoutInUse) -> Iterable[Failure]:
        yield from super().failures(request, evidence)
        if not _is_off_as_configured(request, evidence.rates):
            yield Failure("dropout that never ran", request, evidence._replace(applied=[]))

    def advice(self, evidence: DropoutInUse) -> str | None:
        """Advise training mode only if the model was seen in eval mode."""
        was_off = any(evidence.rates) and evidence.active <= _MOSTLY * evidence.passes
        if was_off or any(step.in_eval_mode for step in evidence.watched):
            return DropoutActive.next_step
        return (
            "See that the rate reaches the model's layers when they are built, and that the forward pass "
            "uses their result."
        )

    def is_final(self, sources: Sources) -> bool:
        """Call only a wrong mode or rate final: a later step may still come by the dropout."""
        is_set_wrongly = not super().judge(sources.request, self.gather(sources)).agrees
        return is_set_wrongly and finality.if_no_later_phase(self, sources)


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
