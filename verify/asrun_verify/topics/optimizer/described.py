"""Describes an optimizer in one form, whether a probe saw it or a checkpoint holds it."""

import re
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.optimizer import Optimizer
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.topics.optimizer.saved import optimizer_of
from asrun_verify.values.wording import counted, listed, shown

FLOAT32 = 1e-6
"""An option may be kept as a float32, so it is compared with this relative tolerance."""
BUILT_BY_HAND = (
    "Look for an optimizer that is built by hand, or restored from a checkpoint, with other values."
)
_MARKS = {
    "radam": "",
    "nadam": "momentum_decay",
    "adamax": "exp_inf",
    "adamw": "",
    "adam": "",
    "sgd": "dampening",
    "adafactor": "scale_parameter beta2_decay",
    "adagrad": "lr_decay",
    "adadelta": "rho",
    "rmsprop": "centered",
    "lion": "",
    "muon": "ns_steps use_muon",
    "lamb": "trust_clip",
    "lbfgs": "history_size",
}
"""Each family, with the keys that only its groups or its state have."""
_FAMILY = re.compile("|".join(_MARKS))
_MAY_KEEP_ADAMS_STATE = frozenset({"radam", "nadam", "adamax", "lamb", "muon"})
"""Other packages' versions of these may have no mark of their own."""


class GroupFacts(NamedTuple):
    """The options of one parameter group."""

    options: dict[str, Any]
    matrices: int | None
    """How many of its parameters are matrices; None where the evidence does not say."""


class OptimizerFacts(NamedTuple):
    """What kind an optimizer is, and its groups. A trait is None where the evidence does not show it."""

    name: str
    groups: list[GroupFacts]
    families: frozenset[str]
    """The names that it correctly goes by. Empty when its family is not known."""
    fused: bool | None
    eight_bit: bool | None
    may_also_be: frozenset[str] = frozenset()
    paged: bool | None = None


def in_groups(values: list[Any]) -> str:
    """Spell the values that the groups have for one option."""
    return f"{listed(dict.fromkeys(map(shown, values)))} in {counted(len(values), 'parameter group')}"


def family_named(name: str) -> str | None:
    found = _FAMILY.search(name.lower().rpartition(".")[2])
    return found[0] if found else None


def _with_synonyms(family: str | None, groups: list[GroupFacts]) -> frozenset[str]:
    """Add a family's other name. Adam without coupled decay is AdamW, and AdamW is commonly called Adam."""
    coupled = any(
        g.options.get("weight_decay") and not g.options.get("decoupled_weight_decay") for g in groups
    )
    if family == "adamw" or (family == "adam" and not coupled):
        return frozenset({"adam", "adamw"})
    return frozenset({family} if family else ())


def live_optimizers(sources: Sources) -> list[OptimizerFacts]:
    return [_live(optimizer) for optimizer in probes.every(sources, Optimizer)]


def _live(optimizer: Optimizer) -> OptimizerFacts:
    groups = [GroupFacts(group.options, group.matrices) for group in optimizer.groups]
    family = next(filter(None, map(family_named, optimizer.classes)), None)
    return OptimizerFacts(
        next(iter(optimizer.classes), "an optimizer"),
        groups,
        _with_synonyms(family, groups),
        fused=all(group.options.get("fused") for group in groups),
        eight_bit=_is_eight_bit(optimizer),
        paged=optimizer.paged,
    )


def _is_eight_bit(optimizer: Optimizer) -> bool | None:
    """Tell from the state whether it is kept in 8 bits.

    The classes cannot show it: every optimizer of bitsandbytes descends from one with 8bit in its name.
    """
    if optimizer.state_bits:
        return optimizer.state_bits == 8
    return None if "8bit" in "".join(optimizer.classes).lower() else False


def saved_optimizers(sources: Sources) -> list[OptimizerFacts]:
    """Describe the saved optimizers. A checkpoint names no class, so the groups' keys tell them apart."""
    saved = optimizer_of(sources)
    states = [state | _mapping(state.get("__bnb_optimizer_quant_state__")) for state in saved.states]
    alike: dict[str | None, list[GroupFacts]] = {}
    for options in saved.groups:
        alike.setdefault(_family_of(options, states), []).append(GroupFacts(options, None))
    return [_saved(family, groups, states) for family, groups in alike.items()]


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _family_of(options: dict[str, Any], states: list[dict[str, Any]]) -> str | None:
    kept = {key for state in states for key in state} if "betas" in options else set()
    for family, marks in _MARKS.items():
        if not {*options, *kept}.isdisjoint(marks.split()):
            return family
    if kept & {"exp_avg_sq", "state2"}:
        if "decoupled_weight_decay" not in options:
            return "adamw"
        return "adam" if "amsgrad" in options else "radam"
    return "lion" if kept & {"exp_avg", "state1"} else None


def _saved(family: str | None, groups: list[GroupFacts], states: list[dict[str, Any]]) -> OptimizerFacts:
    options, families = groups[0].options, _with_synonyms(family, groups)
    fused = bool(options["fused"]) if "fused" in options else None
    in_bytes = any(getattr(state.get("state1"), "dtype", "") == "U8" for state in states)
    traits = "fused " * bool(fused) + "8-bit " * in_bytes
    return OptimizerFacts(
        f"the state of {traits}{max(families)}" if families else "the saved one",
        groups,
        families,
        fused,
        eight_bit=in_bytes or (None if fused is None else False),  # Only torch's own have `fused`.
        may_also_be=_MAY_KEEP_ADAMS_STATE if "adam" in families and "amsgrad" not in options else frozenset(),
    )
