"""Checks that the configured modules are adapted in the live model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.adapter import Adapter, OtherAdapter
from asrun_verify.artifacts import lora
from asrun_verify.checks import finality
from asrun_verify.checks.base import Failure, Judged
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.lora.adapter import live_adapter, live_facts
from asrun_verify.topics.weights.configured_freezes import modules_left_frozen


def adapter_of_any_method(sources: Sources) -> Adapter:
    """Return the live model's adapted layers, be they LoRA's or those of another of PEFT's methods."""
    if not probes.maybe(sources, Adapter) and probes.maybe(sources, OtherAdapter):
        return probes.latest(sources, OtherAdapter)
    return live_adapter(sources)


class LiveTargets(NamedTuple):
    """The live model's adapter, and the other options that narrow its targets."""

    setting: str | None
    """The setting that is being judged."""
    adapter: Adapter
    exclude_modules: Any = None
    layers_to_transform: Any = None
    frozen: frozenset[str] = frozenset()
    """The modules of the parts that are configured to be frozen, such as a vision tower."""

    def switched_off(self) -> list[str]:
        return [name for name, layer in self.adapter.modules.items() if not layer["enabled"]]

    def wants_every_linear(self, request: Any) -> bool:
        return lora.is_every_linear(request) and not self.layers_to_transform

    def is_compared_by_module(self, request: Any) -> bool:
        """Tell whether each module is held against the targets here. LoRA's are, in its saved file."""
        is_targets = self.setting == "lora.target_modules" and isinstance(request, (str, list))
        return is_targets and isinstance(self.adapter, OtherAdapter) and not lora.is_every_linear(request)

    def misplaced(self, request: Any) -> list[str]:
        """List the adapted modules that the targets do not select, and the selected ones with no adapter."""
        narrowing = {"exclude_modules": self.exclude_modules, "layers_to_transform": self.layers_to_transform}
        missing = lora.selected(self.adapter.candidates, narrowing | {"target_modules": request})
        return [module for module in self.adapter.modules if not lora.matches(request, module)] + missing

    def unadapted_linears(self) -> list[str]:
        """List the linear modules of numbered layers that are not adapted, excluded or to be frozen."""
        in_layers = (module for module in self.adapter.candidates if lora.layer_of(module) is not None)
        wanted = (module for module in in_layers if module not in self.frozen)
        return [module for module in wanted if not lora.matches(self.exclude_modules, module)]


def _names(request: Any) -> list[str] | None:
    """Return the configured names, or None for a regular expression and for `all-linear`."""
    return None if lora.is_every_linear(request) else lora.names_of(request)


def _targets_became_parameters(judged: Judged[LiveTargets]) -> None:
    live = judged.evidence
    has_parameters = any(layer.get("parameter") for layer in live.adapter.modules.values())
    if live.setting == "lora.target_modules" and has_parameters and not live.switched_off():
        raise Unobserved("PEFT turned some targets into parameters of fused experts")


def _value_names_no_modules(judged: Judged[LiveTargets]) -> None:
    request, live = judged.sources.request, judged.evidence
    if _names(request) is None and not (
        live.wants_every_linear(request) or live.is_compared_by_module(request)
    ):
        raise Unobserved("the configured value is not a list of names")


def _linear_layers_were_left_out(judged: Judged[LiveTargets]) -> None:
    """Withhold the confirmation of `all-linear`. It sets a gap, so that the warning stays."""
    live = judged.evidence
    if live.wants_every_linear(judged.sources.request) and live.unadapted_linears():
        judged.sources.gap = "PEFT leaves some out on purpose, such as the routers of experts"


class AdapterTargets(CountsFlaws[LiveTargets], frozen=True):
    """Each configured target, module to save or parameter is adapted in the live model, and switched on.

    It serves every method of PEFT that puts layers around the model's own, such as IA3, LoHa, OFT and VeRA.
    """

    id = "adapter_targets"
    tolerated = 0.0
    rules_out = "A name that matches nothing in this architecture, and an adapter that is merged or disabled."
    cannot_see = "Whether the adapter is saved whole."
    next_step = "Take the names from `model.named_modules()`."
    is_final = finality.if_built_once
    excuses = (_targets_became_parameters,)
    doubts = (_value_names_no_modules, _linear_layers_were_left_out)

    def gather(self, sources: Sources) -> LiveTargets:
        setting = sources.field.setting
        if not sources.request and setting != "lora.target_modules":
            raise NotApplicable("nothing is configured")
        narrowing = sources.setting("lora.exclude_modules"), sources.setting("lora.layers_to_transform")
        adapter = adapter_of_any_method(sources)
        frozen = frozenset(modules_left_frozen(sources, [*adapter.modules, *adapter.candidates]))
        return LiveTargets(setting, adapter, *narrowing, frozen)

    def count(self, request: Any, evidence: LiveTargets) -> Fraction:
        adapted = len(evidence.adapter.modules)
        if off := evidence.switched_off():
            return Fraction(len(off), adapted, "adapted layers are merged or disabled")
        if evidence.wants_every_linear(request):
            left = len(evidence.unadapted_linears())
            return Fraction(left, left + adapted, "linear layers are not adapted", excused=True)
        names, facts = _names(request) or [], live_facts(evidence.adapter)
        saves_whole = evidence.setting == "lora.modules_to_save"
        idle = facts.missing_modules_to_save(names) if saves_whole else facts.untargeted(names)
        if not idle and evidence.is_compared_by_module(request):
            wrong = evidence.misplaced(request)
            total = len({*evidence.adapter.modules, *wrong})
            return Fraction(
                len(wrong), total, "modules are adapted otherwise than configured", examples=wrong
            )
        return Fraction(len(idle), len(names), "names match no adapted module", examples=idle)

    def failures(self, request: Any, evidence: LiveTargets) -> Iterable[Failure]:
        layers = {name: layer | {"enabled": False} for name, layer in evidence.adapter.modules.items()}
        disabled = evidence._replace(adapter=replace(evidence.adapter, modules=layers))
        yield Failure("an adapter that is disabled", request, disabled)
        if (names := _names(request)) is not None:
            yield Failure("a name that matches nothing", [*names, "nothing"], evidence)
        elif evidence.is_compared_by_module(request):
            yield Failure("a pattern that matches nothing", "nothing[.]here", evidence)
