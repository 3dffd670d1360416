"""Checks that the configured kind of optimizer ran."""

from collections.abc import Iterable
from typing import Any

from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.topics.optimizer.described import (
    BUILT_BY_HAND,
    OptimizerFacts,
    family_named,
    live_optimizers,
    saved_optimizers,
)
from asrun_verify.values.wording import listed, shown


def _name_is_unknown(judged: Judged[list[OptimizerFacts]]) -> None:
    if family_named(name := judged.sources.request) is None:
        raise Unobserved(f"asrun does not know the optimizer {shown(name)}")


def _family_is_unclear(judged: Judged[list[OptimizerFacts]]) -> None:
    name = judged.sources.request
    for one in judged.evidence:
        if not one.families:
            raise Unobserved(judged.sources.gap or f"asrun does not know the optimizer that ran ({one.name})")
        # bitsandbytes keeps the state of all its optimizers under the same names.
        may_be_bnb = "bnb" in name and one.fused is None
        if family_named(name) in one.may_also_be or may_be_bnb:
            raise Unobserved(f"the run has {one.name}, which asrun cannot tell from {shown(name)}")


def _state_is_too_small_to_quantise(judged: Judged[list[OptimizerFacts]]) -> None:
    if "8bit" in judged.sources.request and all(one.eight_bit is None for one in judged.evidence):
        reason = judged.sources.gap or "no state that was seen is large enough to be kept in 8 bits"
        raise Unobserved(f"{judged.outcome.observed}, but {reason}")


def _goes_by(name: str, optimizer: OptimizerFacts) -> bool:
    """Tell whether the optimizer has the family or the class in this name, and lacks none of its traits."""
    is_class = name.rpartition(".")[2].replace("_", "") == optimizer.name.lower()
    return (
        (is_class or family_named(name) in optimizer.families)
        and not ("8bit" in name and optimizer.eight_bit is False)
        and not ("32bit" in name and optimizer.eight_bit)
        and not ("paged" in name and optimizer.paged is False)
        and not (name.endswith("torch_fused") and optimizer.fused is False)
    )


def _missing_traits(name: str, optimizer: OptimizerFacts) -> str:
    wider = ", with wider state" if "8bit" in name and optimizer.eight_bit is False else ""
    return wider + (", not paged" if "paged" in name and optimizer.paged is False else "")


class _FamilyCheck(Check[list[OptimizerFacts]], frozen=True):
    """Compares a configured name with the live or the saved optimizers."""

    rules_out = "Another optimizer than the configured one."
    next_step = BUILT_BY_HAND
    excuses = (_name_is_unknown, _family_is_unclear, default_was_replaced)
    doubts = (_state_is_too_small_to_quantise,)

    def optimizers(self, sources: Sources) -> list[OptimizerFacts]:
        raise NotImplementedError

    def gather(self, sources: Sources) -> list[OptimizerFacts]:
        if not isinstance(sources.request, str):
            raise Unobserved("no optimizer is named")
        return self.optimizers(sources)

    def judge(self, request: Any, evidence: list[OptimizerFacts]) -> Outcome:
        name, observed = request.lower(), listed(dict.fromkeys(one.name for one in evidence))
        if any(_goes_by(name, one) for one in evidence):
            return Outcome(True, observed)
        return Outcome(False, observed + _missing_traits(name, evidence[0]))

    def failures(self, request: Any, evidence: list[OptimizerFacts]) -> Iterable[Failure]:
        other = "sgd" if family_named(request) == "adadelta" else "adadelta"
        yield Failure(other, other, evidence)


class OptimizerKind(_FamilyCheck, frozen=True):
    """The saved optimizer's groups and state are those of the named family, fused or 8-bit if so named."""

    id = "optimizer_kind"
    cannot_see = (
        "The difference between implementations of one family, or between Adam and AdamW where there is "
        "no decay."
    )

    def optimizers(self, sources: Sources) -> list[OptimizerFacts]:
        return saved_optimizers(sources)


class StepOptimizer(_FamilyCheck, frozen=True):
    """An optimizer of the named family took the steps, fused, 8-bit or paged if so named."""

    id = "step_optimizer"
    cannot_see = (
        "An optimizer of a family that asrun does not know, unless its class has the configured name."
    )
    is_final = finality.if_no_later_phase

    def optimizers(self, sources: Sources) -> list[OptimizerFacts]:
        return live_optimizers(sources)
