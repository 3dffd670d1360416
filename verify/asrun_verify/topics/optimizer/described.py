"""An optimizer as the checks see it, whether a probe described it or a checkpoint holds it."""

import re
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.optimizer import Optimizer
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.topics.optimizer.saved import optimizer_of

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


class Group(NamedTuple):
    options: dict[str, Any]
    matrices: int | None
    """How many of its parameters are matrices; None where the evidence does not say."""


class OptimizerFacts(NamedTuple):
    """A trait is None where the evidence does not show it."""

    name: str
    groups: list[Group]
    families: frozenset[str]
    """The names that it correctly goes by. Empty when its family is not known."""
    fused: bool | None
    eight_bit: bool | None
    may_also_be: frozenset[str] = frozenset()
    paged: bool | None = None


def family_named(name: str) -> str | None:
    found = _FAMILY.search(name.lower().rpartition(".")[2])
    return found[0] if found else None


def _with_synonyms(family: str | None, groups: list[Group]) -> frozenset[str]:
    """Adam with no decay, or with decoupled decay, is AdamW; and AdamW is commonly called Adam."""
    coupled = any(
        g.options.get("weight_decay") and not g.options.get("decoupled_weight_decay") for g in groups
    )
    if family == "adamw" or (family == "adam" and not coupled):
        return frozenset({"adam", "adamw"})
    return frozenset({family} if family else ())


def live_optimizers(sources: Sources) -> list[OptimizerFacts]:
    return [_live(optimizer) for optimizer in probes.every(sources, Optimizer)]


def _live(optimizer: Optimizer) -> OptimizerFacts:
    groups = [Group(group.options, group.matrices) for group in optimizer.groups]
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
    """Every optimizer of bitsandbytes descends from a class with 8bit in its name, so only the state
    tells."""
    if optimizer.state_bits:
        return optimizer.state_bits == 8
    return None if "8bit" in "".join(optimizer.classes).lower() else False


def saved_optimizers(sources: Sources) -> list[OptimizerFacts]:
    """A checkpoint names no class, so groups that have other keys count as another optimizer."""
    saved = optimizer_of(sources)
    states = [state | _mapping(state.get("__bnb_optimizer_quant_state__")) for state in saved.states]
    alike: dict[str | None, list[Group]] = {}
    for options in saved.groups:
        alike.setdefault(_family_of(options, states), []).append(Group(options, None))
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


def _saved(family: str | None, groups: list[Group], states: list[dict[str, Any]]) -> OptimizerFacts:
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
