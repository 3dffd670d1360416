"""Checks each LoRA option against the adapted layers of the live model."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from asrun_verify.artifacts import lora
from asrun_verify.checks import finality
from asrun_verify.checks.base import Failure, Judged
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context.meaning import meant_by
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.lora.adapter import AdapterFacts, layers_by_target, live_adapter
from asrun_verify.topics.lora.live_targets import adapter_of_any_method
from asrun_verify.values.numbers import count, finite

Layer = dict[str, Any]
"""What the probe recorded of one adapted layer, such as its `r` and its `scaling`."""
Layers = dict[str, Layer]


class LiveLayers(NamedTuple):
    """The adapted layers of the live model, and the other options that decide what they should be."""

    setting: str
    """The setting that is being judged."""
    layers: Layers
    unadapted: list[str]
    """The other modules that could have been adapted."""
    rank_pattern: Any = None
    alpha: Any = None
    alpha_pattern: Any = None
    use_rslora: bool = False


class _Rule(NamedTuple):
    """How one setting shows in the layers."""

    fits: Callable[[Any, LiveLayers, str], bool | None]
    """Tells whether the named layer is as configured. It gives None if the setting does not apply to it."""
    fault: str
    faulty_layers: Callable[[Any, LiveLayers], Layers]
    """Gives the layers that a run with that fault would have had."""


def _has_rank(request: Any, live: LiveLayers, name: str) -> bool | None:
    rank = live.layers[name]["r"]
    configured = AdapterFacts({name: rank}, []).configured_ranks(request, live.rank_pattern)
    return bool(count(configured[name]) == rank) if configured else None


def _has_scaling(layer: Layer, alpha: Any, use_rslora: bool) -> bool | None:
    """Tell whether a layer is scaled by alpha over its rank, or with rsLoRA over the root of its rank."""
    alpha, scaling, rank = finite(alpha), finite(layer.get("scaling")), count(layer.get("r"))
    if alpha is None or scaling is None or not rank:
        return None
    return math.isclose(scaling, alpha / (math.sqrt(rank) if use_rslora else rank))


def _has_alpha(request: Any, live: LiveLayers, name: str) -> bool | None:
    if lora.for_module(live.alpha_pattern, name, None) is not None:
        return None
    return _has_scaling(live.layers[name], request, live.use_rslora)


def _has_own_alpha(request: Any, live: LiveLayers, name: str) -> bool | None:
    own = lora.for_module(request, name, None)
    return None if own is None else _has_scaling(live.layers[name], own or live.alpha, live.use_rslora)


def _has_rslora(request: Any, live: LiveLayers, name: str) -> bool | None:
    """Judge a scaling that fits the alpha with or without rsLoRA. Any other is the alpha's fault."""
    alpha = lora.for_module(live.alpha_pattern, name, None) or live.alpha
    fits = {use: _has_scaling(live.layers[name], alpha, use) for use in (False, True)}
    return fits[bool(request)] if any(fits.values()) else None


def _has_initialisation(request: Any, live: LiveLayers, name: str) -> bool | None:
    layer = live.layers[name]
    if "b_zero" not in layer:
        return None
    if request in ("gaussian", "nora"):
        return bool(layer["b_zero"] and not layer.get("a_uniform"))
    return bool(layer["b_zero"] == (request in (True, "eva")))


def _is_in_named_stack(request: Any, _: LiveLayers, name: str) -> bool:
    """Tell whether a layer's path has one of the configured names. A regular expression fits every layer."""
    is_path = isinstance(request, str) and re.fullmatch(r"[\w.]+", request)
    names = lora.names_of(request) or [request if is_path else ""]
    return any(f"{part}." in name for part in names)


def _each(change: Callable[[Layer], Layer]) -> Callable[[Any, LiveLayers], Layers]:
    """Make a fault that overwrites some of the facts of every layer."""
    return lambda _, live: {name: layer | change(layer) for name, layer in live.layers.items()}


def _with_other_scaling(request: Any, live: LiveLayers) -> Layers:
    """Scale the layers without rsLoRA if it is configured, and with it if it is not."""
    power = -0.5 if request else 0.5
    return _each(
        lambda layer: {"scaling": (finite(layer.get("scaling")) or 0) * (count(layer.get("r")) or 1) ** power}
    )(request, live)


def _with_other_initialisation(request: Any, live: LiveLayers) -> Layers:
    """Give the layers PEFT's default initialisation, or a random B where that default would fit."""
    return _each(lambda _: {"b_zero": request not in (True, "eva"), "a_uniform": True})(request, live)


def _with_excluded_modules(request: Any, live: LiveLayers) -> Layers:
    return live.layers | {name: {} for name in live.unadapted if lora.matches(request, name)}


def _with_another_layer(request: Any, live: LiveLayers) -> Layers:
    return live.layers | {f"layers.{max(lora.layers_of(request), default=0) + 1}.adapted": {}}


def _with_another_stack(_: Any, live: LiveLayers) -> Layers:
    return live.layers | {"elsewhere.0.adapted": {}}


def _flag(key: str) -> _Rule:
    """Make the rule of a switch that each layer records under this key."""
    return _Rule(
        lambda request, live, name: (
            layer[key] == bool(request) if key in (layer := live.layers[name]) else None
        ),
        "layers that were built the other way",
        _each(lambda layer: {key: not layer[key]} if key in layer else {}),
    )


def _is_transposed_as_configured(request: Any, live: LiveLayers, name: str) -> bool | None:
    """Count only the layers that fit: PEFT corrects `fan_in_fan_out` by the layer's type."""
    return _flag("transposed").fits(request, live, name) or None


def _is_feedforward_as_configured(request: Any, live: LiveLayers, name: str) -> bool | None:
    """Tell whether IA3 scales a layer's input, and not its output, just where the configured names say so."""
    ends = tuple(map(str, request)) if isinstance(request, list) else None
    is_named = lora.matches(request, name) if ends is None else name.endswith(ends)
    return _flag("feedforward").fits(is_named, live, name)


_RANK = _Rule(_has_rank, "twice the rank", _each(lambda layer: {"r": 2 * layer["r"]}))
_ALPHA = _Rule(
    _has_alpha, "twice the alpha", _each(lambda layer: {"scaling": 2 * (finite(layer.get("scaling")) or 0.5)})
)
_RULES = {
    "lora.r": _RANK,
    "lora.rank_pattern": _RANK,
    "lora.lora_alpha": _ALPHA,
    "lora.alpha_pattern": _ALPHA._replace(fits=_has_own_alpha),
    "lora.use_rslora": _Rule(_has_rslora, "the other kind of scaling", _with_other_scaling),
    "lora.init_lora_weights": _Rule(
        _has_initialisation, "another initialisation", _with_other_initialisation
    ),
    "lora.use_dora": _flag("dora"),
    "lora.lora_bias": _flag("bias"),
    "lora.fan_in_fan_out": _flag("transposed")._replace(fits=_is_transposed_as_configured),
    "lora.exclude_modules": _Rule(
        lambda request, _, name: not lora.matches(request, name),
        "a run that adapted every module which this names",
        _with_excluded_modules,
    ),
    "lora.layers_to_transform": _Rule(
        lambda request, _, name: lora.layer_of(name) in lora.layers_of(request),
        "one more layer",
        _with_another_layer,
    ),
    "lora.layers_pattern": _Rule(_is_in_named_stack, "a layer of another stack", _with_another_stack),
    "feedforward_modules": _flag("feedforward")._replace(fits=_is_feedforward_as_configured),
}
_OF_ANY_METHOD = (
    "lora.exclude_modules",
    "lora.layers_to_transform",
    "lora.layers_pattern",
    "feedforward_modules",
)
_NO_LAYER = "it applies to no LoRA layer"


def _fits_by_layer(request: Any, live: LiveLayers) -> dict[str, bool]:
    """Tell of each layer to which the setting applies whether it is as configured."""
    rule = _RULES[live.setting]
    return {name: fits for name in live.layers if (fits := rule.fits(request, live, name)) is not None}


def _applies_to_no_layer(judged: Judged[LiveLayers]) -> None:
    """Abstain if no layer shows the setting. A pattern that matches no layer is a fault, though."""
    live = judged.evidence
    if not live.setting.endswith("_pattern") and not _fits_by_layer(judged.sources.request, live):
        raise Unobserved(_NO_LAYER)


def _alpha_fits_the_other_scaling(judged: Judged[LiveLayers]) -> None:
    """Abstain on an alpha that is right with `use_rslora` the other way round, which may be to blame."""
    live = judged.evidence
    if live.setting in ("lora.lora_alpha", "lora.alpha_pattern"):
        fits = _fits_by_layer(judged.sources.request, live._replace(use_rslora=not live.use_rslora))
        if fits and all(fits.values()):
            raise Unobserved("the layers' scaling fits this alpha only with use_rslora the other way round")


class AdapterLayers(CountsFlaws[LiveLayers], frozen=True):
    """Each adapted layer of the live model has the configured rank, scaling, initialisation and place."""

    id = "adapter_layers"
    tolerated = 0.0
    rules_out = "A LoRA setting that never reached the layers, or a pattern that matches none."
    cannot_see = "The difference between initialisations other than zero, uniform and Gaussian."
    next_step = "Check the LoraConfig that reached `get_peft_model`, and set nothing on it afterwards."
    is_final = finality.if_built_once
    excuses = (_applies_to_no_layer, _alpha_fits_the_other_scaling, default_was_replaced)
    doubts = (_applies_to_no_layer,)

    def gather(self, sources: Sources) -> LiveLayers:
        setting, context = sources.field.setting or "", sources.context
        if sources.request in (None, {}, []) or setting not in _RULES:
            raise NotApplicable("nothing is configured")
        adapter = adapter_of_any_method(sources) if setting in _OF_ANY_METHOD else live_adapter(sources)
        resumed = context.launch and context.launch.first_step
        if setting == "lora.init_lora_weights" and (resumed or sources.field.origin == "default"):
            raise Unobserved(_NO_LAYER)  # The layers may have been loaded, and not initialised.
        return LiveLayers(
            setting,
            layers_by_target(adapter),
            adapter.candidates,
            sources.setting("lora.rank_pattern"),
            sources.setting("lora.lora_alpha"),
            sources.setting("lora.alpha_pattern"),
            any(meant_by(field) for field in context.fields if field.setting == "lora.use_rslora"),
        )

    def count(self, request: Any, evidence: LiveLayers) -> Fraction:
        fits = _fits_by_layer(request, evidence)
        if not fits:
            return Fraction(
                len(evidence.layers), len(evidence.layers), "adapted layers lie outside the pattern"
            )
        wrong = [name for name in fits if not fits[name]]
        return Fraction(
            len(wrong), len(fits), "adapted layers differ from the configured value", examples=wrong
        )

    def failures(self, request: Any, evidence: LiveLayers) -> Iterable[Failure]:
        rule = _RULES[evidence.setting]
        yield Failure(rule.fault, request, evidence._replace(layers=rule.faulty_layers(request, evidence)))
