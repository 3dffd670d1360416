"""Which optimizer ran."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema import probe_evidence as seen
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.optimizer.options import BUILT_BY_HAND
from asrun_verify.checks.requests import unless_replaced
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.facts import probes
from asrun_verify.facts.context import Sources
from asrun_verify.facts.optimizer import SavedOptimizer, optimizer_of
from asrun_verify.values.wording import listed, shown

# Each family, by a key that only its groups have.
_FAMILIES = {
    "scale_parameter": "adafactor",
    "beta2_decay": "adafactor",
    "lr_decay": "adagrad",
    "rho": "adadelta",
    "dampening": "sgd",
    "centered": "rmsprop",
}
_FAMILY = re.compile(
    r"(radam|nadam|adamax|adamw|adam|sgd|adafactor|adagrad|adadelta|rmsprop|lion|muon|lamb|lbfgs)"
)


class Kind(NamedTuple):
    family: str
    fused: bool | None
    """None where the optimizer has no such option."""
    eight_bit: bool


def _family_named(request: Any) -> str | None:
    name = str(request).lower().rpartition(".")[2]
    found = re.fullmatch(
        r"(?:paged_|fused_?)?(adamw?|sgd|adafactor|adagrad|adadelta|rmsprop|lion)(_.*)?", name
    )
    return found[1] if found else None


def _kind(optimizer: SavedOptimizer) -> Kind | None:
    group = optimizer.groups[0]
    states = [one | (one.get("__bnb_optimizer_quant_state__") or {}) for one in optimizer.states]
    state = states[0] if states else {}
    family = next((name for key, name in _FAMILIES.items() if key in group), None)
    if family is None and {"exp_avg_sq", "state2"} & state.keys():
        coupled = any(
            g.get("decoupled_weight_decay") is False and g.get("weight_decay") for g in optimizer.groups
        )
        family = "adam" if coupled else "adamw"
    elif family is None and "betas" in group and {"exp_avg", "state1"} & state.keys():
        family = "lion"
    eight_bit = any(getattr(one.get("state1"), "dtype", "") == "U8" for one in states)
    return Kind(family, bool(group["fused"]) if "fused" in group else None, eight_bit) if family else None


class OptimizerKind(Check[Kind], frozen=True):
    """The saved optimizer's groups and state are those of the named family, fused or 8-bit if so named."""

    id = "optimizer_kind"
    rules_out = "Another optimizer than the one that was named."
    cannot_see = "Implementations of one family apart, and Adam from AdamW where there is no decay."
    next_step = BUILT_BY_HAND

    def gather(self, sources: Sources) -> Kind:
        family = _family_named(sources.request)
        if family is None:
            raise Unobserved(f"the state of {shown(sources.request)} is not known here")
        kind = _kind(optimizer_of(sources))
        if kind is None or (kind.fused is None and kind.family != family and "bnb" in str(sources.request)):
            raise Unobserved("the saved optimizer is of no known family")
        return unless_replaced(self, sources, kind)

    def judge(self, request: Any, evidence: Kind) -> Outcome:
        name, family = str(request).lower(), _family_named(request)
        agrees = family == evidence.family or (family, evidence.family) == ("adam", "adamw")
        if evidence.fused is not None and (
            "8bit" in name or (name.endswith("torch_fused") and not evidence.fused)
        ):
            agrees = False
        traits = "fused " * bool(evidence.fused) + "8-bit " * evidence.eight_bit
        return Outcome(agrees, f"the state of {traits}{evidence.family}")

    def failures(self, request: Any, evidence: Kind) -> Iterable[Failure]:
        other = "adamw" if evidence.family == "sgd" else "sgd"
        yield Failure(other, other, evidence)


class StepOptimizer(Check[list[seen.Optimizer]], frozen=True):
    """An optimizer of the named family took the steps, fused or in 8 bits if it was so named."""

    id = "step_optimizer"
    rules_out = "Another optimizer than the one that was named."
    cannot_see = "An optimizer of a family that is not known here."
    next_step = BUILT_BY_HAND

    def gather(self, sources: Sources) -> list[seen.Optimizer]:
        if not isinstance(sources.request, str):
            raise NotApplicable("no optimizer is named")
        optimizers = probes.every(sources, seen.Optimizer)
        if not _FAMILY.search(sources.request.lower()) or not all(map(_families, optimizers)):
            raise Unobserved(
                f"{listed(o.classes[0] for o in optimizers)} ran, and the family of one is not known here"
            )
        return unless_replaced(self, sources, optimizers)

    def judge(self, request: Any, evidence: list[seen.Optimizer]) -> Outcome:
        name = request.lower()
        family = _FAMILY.findall(name)[0]
        agrees = any(
            family in _families(one)
            and ("8bit" not in name or "8bit" in "".join(one.classes).lower())
            and (not name.endswith("torch_fused") or all(group.options.get("fused") for group in one.groups))
            for one in evidence
        )
        return Outcome(agrees, listed(dict.fromkeys(one.classes[0] for one in evidence)))

    def failures(self, request: Any, evidence: list[seen.Optimizer]) -> Iterable[Failure]:
        other = "adadelta" if "adadelta" not in request.lower() else "sgd"
        yield Failure(other, other, evidence)


def _families(optimizer: seen.Optimizer) -> set[str]:
    """Adam with no decay, or with decoupled decay, is AdamW; and AdamW is commonly called Adam."""
    found = next(
        (set(names[:1]) for name in optimizer.classes if (names := _FAMILY.findall(name.lower()))), set()
    )
    coupled = any(
        g.options.get("weight_decay") and not g.options.get("decoupled_weight_decay")
        for g in optimizer.groups
    )
    return {"adam", "adamw"} if found == {"adamw"} or (found == {"adam"} and not coupled) else found
