"""Which optimizer ran."""

from collections.abc import Iterable
from typing import Any

from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import unless_replaced
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.topics.optimizer.described import (
    OptimizerFacts,
    family_named,
    live_optimizers,
    saved_optimizers,
)
from asrun_verify.topics.optimizer.options import BUILT_BY_HAND
from asrun_verify.values.wording import listed, shown


class _Family(Check[list[OptimizerFacts]], frozen=True):
    rules_out = "Another optimizer than the configured one."
    next_step = BUILT_BY_HAND

    def optimizers(self, sources: Sources) -> list[OptimizerFacts]:
        raise NotImplementedError

    def gather(self, sources: Sources) -> list[OptimizerFacts]:
        name = sources.request
        if not isinstance(name, str):
            raise Unobserved("no optimizer is named")
        optimizers, family = self.optimizers(sources), family_named(name)
        if family is None and not self.judge(name, optimizers).agrees:
            raise Unobserved(f"asrun does not know the optimizer {shown(name)}")
        if not self.judge(name, optimizers).agrees:
            for one in optimizers:
                # bitsandbytes keeps the state of all its optimizers under the same names.
                from_bnb = "bnb" in name and one.fused is None
                if not one.families and sources.gap:
                    raise Unobserved(sources.gap)
                if not one.families:
                    raise Unobserved(f"asrun does not know the optimizer that ran ({one.name})")
                if family in one.may_also_be or from_bnb:
                    raise Unobserved(f"the run has {one.name}, which asrun cannot tell from {shown(name)}")
        if "8bit" in name and all(one.eight_bit is None for one in optimizers):
            sources.gap = sources.gap or "no state that was seen is large enough to be kept in 8 bits"
        return unless_replaced(self, sources, optimizers)

    def judge(self, request: Any, evidence: list[OptimizerFacts]) -> Outcome:
        name = request.lower()
        agrees = any(
            (
                family_named(name) in one.families
                or name.rpartition(".")[2].replace("_", "") == one.name.lower()
            )
            and not ("8bit" in name and one.eight_bit is False)
            and not ("32bit" in name and one.eight_bit)
            and not ("paged" in name and one.paged is False)
            and not (name.endswith("torch_fused") and one.fused is False)
            for one in evidence
        )
        lacks = {"8bit": ", with wider state", "paged": ", not paged"}
        traits = {"8bit": evidence[0].eight_bit, "paged": evidence[0].paged} if evidence else {}
        cause = "".join(lacks[word] for word, held in traits.items() if word in name and held is False)
        return Outcome(agrees, listed(dict.fromkeys(one.name for one in evidence)) + cause * (not agrees))

    def failures(self, request: Any, evidence: list[OptimizerFacts]) -> Iterable[Failure]:
        other = "sgd" if family_named(request) == "adadelta" else "adadelta"
        yield Failure(other, other, evidence)


class OptimizerKind(_Family, frozen=True):
    """The saved optimizer's groups and state are those of the named family, fused or 8-bit if so named."""

    id = "optimizer_kind"
    cannot_see = (
        "The difference between implementations of one family, or between Adam and AdamW where there is "
        "no decay."
    )

    def optimizers(self, sources: Sources) -> list[OptimizerFacts]:
        return saved_optimizers(sources)


class StepOptimizer(_Family, frozen=True):
    """An optimizer of the named family took the steps, fused, 8-bit or paged if so named."""

    id = "step_optimizer"
    cannot_see = (
        "An optimizer of a family that asrun does not know, unless its class has the configured name."
    )
    is_final = finality.if_no_later_phase

    def optimizers(self, sources: Sources) -> list[OptimizerFacts]:
        return live_optimizers(sources)
