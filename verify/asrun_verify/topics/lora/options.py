"""LoRA's rank, scaling and initialisation."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from asrun_verify.artifacts import lora
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.checks.requests import amount_of, unless_replaced
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.lora.adapter import (
    AdapterFacts,
    SavedAdapter,
    adapter_of,
    live_adapter,
    may_be_converted,
)
from asrun_verify.values.numbers import count, finite
from asrun_verify.values.wording import counted, listed

Layer = dict[str, Any]


class Ranks(NamedTuple):
    facts: AdapterFacts
    pattern: Any


class LoraRank(Check[Ranks], frozen=True):
    """Each module's LoRA matrices have the rank `r`, or the one that `rank_pattern` gives it."""

    id = "lora_rank"
    rules_out = "An adapter that was built with another rank, or a config that belongs to other tensors."
    cannot_see = "The scaling by lora_alpha."
    next_step = "Check the LoraConfig that reached `get_peft_model`."

    def gather(self, sources: Sources) -> Ranks:
        if sources.field.setting == "lora.rank_pattern" and not sources.request:
            raise NotApplicable("no pattern")
        adapter = adapter_of(sources, bare=True)
        config, ranks = (
            adapter.config,
            {m: rank for m, rank in adapter.facts.ranks.items() if rank is not None},
        )
        if may_be_converted(sources) and config.get("init_lora_weights", adapter.is_bare) is True:
            raise NotApplicable("the save may have converted it to a plain adapter, of twice the rank")
        if config.get("target_parameters"):  # Their matrices stack the ranks of all experts.
            ranks = {name: ranks[name] for name in lora.selected(ranks, config)}
        if not ranks:
            raise Unobserved("the adapter has no matrix to take a rank from")
        if not isinstance(sources.request, dict):
            amount_of(sources.request)
        if adapter.is_bare and len(set(ranks.values())) > 1:
            # Nothing says which modules were given a rank of their own, as convolutions often are.
            ranks = {name: rank for name, rank in ranks.items() if rank == count(sources.request)} or ranks
        if adapter.is_bare and isinstance(sources.request, dict):
            raise Unobserved(f"{adapter.path} may name the modules in its own way")
        return Ranks(AdapterFacts(dict(ranks), []), config.get("rank_pattern"))

    def judge(self, request: Any, evidence: Ranks) -> Outcome:
        ranks, asked = evidence.facts.ranks, evidence.facts.configured_ranks(request, evidence.pattern)
        if isinstance(request, dict) and not asked:
            return Outcome(False, "no adapted module that the pattern matches")
        if wrong := [module for module, rank in asked.items() if count(rank) != ranks[module]]:
            return Outcome(False, f"rank {ranks[wrong[0]]} in {listed(wrong, 2)}")
        found = listed(map(str, sorted({ranks[module] or 0 for module in asked})))
        return Outcome(
            True, f"rank {found} in {counted(len(asked), 'module')}" if asked else "no module at this rank"
        )

    def failures(self, request: Any, evidence: Ranks) -> Iterable[Failure]:
        doubled = {module: 2 * (rank or 0) for module, rank in evidence.facts.ranks.items()}
        yield Failure("twice the rank", request, evidence._replace(facts=AdapterFacts(dict(doubled), [])))


class LoraMagnitudes(Check[SavedAdapter], frozen=True):
    """The adapter has DoRA's magnitude vectors if, and only if, `use_dora` is set."""

    id = "lora_magnitudes"
    rules_out = "DoRA that ran as plain LoRA, or the reverse."
    cannot_see = "Whether the magnitudes moved."
    next_step = "Check the LoraConfig that reached `get_peft_model`."

    def gather(self, sources: Sources) -> SavedAdapter:
        if not isinstance(sources.request, bool):
            raise NotApplicable("neither on nor off")
        return adapter_of(sources)

    def judge(self, request: Any, evidence: SavedAdapter) -> Outcome:
        having = sum("magnitude_vector" in parts for parts in evidence.modules.values())
        return Outcome(
            bool(having) == request, f"magnitudes in {having:,} of {counted(len(evidence.modules), 'module')}"
        )


Rule = Callable[[Sources, str, Layer], bool | None]
"""Whether a layer is as configured; None where the setting does not apply to it."""


def _rank(sources: Sources, name: str, layer: Layer) -> bool | None:
    ranks = AdapterFacts({name: layer["r"]}, []).configured_ranks(
        sources.request, sources.setting("lora.rank_pattern")
    )
    return bool(count(ranks[name]) == layer["r"]) if ranks else None


def _scaling(sources: Sources, name: str, layer: Layer) -> bool | None:
    """A scaling that is right with `use_rslora` the other way round blames that, and any other the alpha."""
    own = lora.for_module(sources.setting("lora.alpha_pattern"), name, None)
    alpha, stabilised = own or sources.setting("lora.lora_alpha"), bool(sources.setting("lora.use_rslora"))
    alpha, scaling, rank = finite(alpha), finite(layer.get("scaling")), count(layer.get("r"))
    if alpha is None or scaling is None or not rank:
        return None
    fits = [math.isclose(scaling, alpha / rank**power) for power in (1, 0.5)]
    if sources.field.setting == "lora.use_rslora":
        return fits[stabilised] if any(fits) else None
    return any(fits) if (own is None) == (sources.field.setting == "lora.lora_alpha") else None


def _initial(sources: Sources, _name: str, layer: Layer) -> bool | None:
    resumed = sources.subject.launch and sources.subject.launch.first_step
    if resumed or "b_zero" not in layer or sources.field.origin == "default":
        return None
    if sources.request == "gaussian":
        return bool(layer["b_zero"] and not layer.get("a_uniform"))
    return bool(layer["b_zero"] == (sources.request in (True, "eva")))


def _flag(key: str) -> Rule:
    return lambda sources, _, layer: layer[key] == bool(sources.request) if key in layer else None


def _transposed(sources: Sources, name: str, layer: Layer) -> bool | None:
    """PEFT corrects this by the layer's type, so a difference is no fault."""
    return _flag("transposed")(sources, name, layer) or None


_RULES: dict[str, Rule] = {
    "lora.r": _rank,
    "lora.rank_pattern": _rank,
    "lora.lora_alpha": _scaling,
    "lora.alpha_pattern": _scaling,
    "lora.use_rslora": _scaling,
    "lora.init_lora_weights": _initial,
    "lora.use_dora": _flag("dora"),
    "lora.lora_bias": _flag("bias"),
    "lora.fan_in_fan_out": _transposed,
    "lora.exclude_modules": lambda sources, name, _: not lora.matches(sources.request, name),
    "lora.layers_to_transform": lambda sources, name, _: (
        lora.layer_of(name) in lora.layers_of(sources.request)
    ),
    "lora.layers_pattern": lambda sources, name, _: any(
        f"{part}." in name for part in lora.names_of(sources.request) or [""]
    ),
}


class AdapterLayers(FractionCheck, frozen=True):
    """Each adapted layer of the live model has the configured rank, scaling, initialisation and place."""

    id = "adapter_layers"
    tolerated = 0.0
    rules_out = "A LoRA setting that never reached the layers, or a pattern that matches none."
    cannot_see = "The difference between initialisations other than zero, uniform and Gaussian."
    next_step = "Check the LoraConfig that reached `get_peft_model`, and set nothing on it afterwards."
    is_final = finality.if_built_once

    def gather(self, sources: Sources) -> Fraction:
        setting = sources.field.setting or ""
        if sources.request in (None, {}, []) or setting not in _RULES:
            raise NotApplicable("nothing is configured")
        layers = live_adapter(sources).modules
        judged = {
            name: fits
            for name, layer in layers.items()
            if (fits := _RULES[setting](sources, name, layer)) is not None
        }
        if not judged and setting.endswith("_pattern"):
            return Fraction(len(layers), len(layers), "LoRA layers lie outside the pattern")
        if not judged:
            raise Unobserved("it applies to no LoRA layer")
        wrong = [name for name, fits in judged.items() if not fits]
        what = "LoRA layers differ from the configured value"
        return unless_replaced(self, sources, Fraction(len(wrong), len(judged), what, examples=wrong))
