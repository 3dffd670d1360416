"""LoRA's settings, against the adapted layers of the live model at its first step."""

import math
from collections.abc import Callable
from typing import Any

from asrun_schema import probe_evidence as seen
from asrun_verify import lora
from asrun_verify import sightings as probes
from asrun_verify.checks.probes.share import FewFlawed, Share
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.subject import Sources

Layer = dict[str, Any]
Rule = Callable[[Sources, str, Layer], bool | None]
"""Whether a layer is as the launch asked; None where the setting has no bearing on it."""


def _rank(sources: Sources, name: str, layer: Layer) -> bool | None:
    own = lora.for_module(sources.setting("lora.rank_pattern"), name, None)
    if (own is None) == (sources.field.setting == "lora.rank_pattern"):
        return None
    return bool(layer["r"] == int(own or sources.request))


def _scaling(sources: Sources, name: str, layer: Layer) -> bool | None:
    """A scaling that is right with `use_rslora` the other way round blames that, and any other the alpha."""
    own = lora.for_module(sources.setting("lora.alpha_pattern"), name, None)
    alpha, stabilised = own or sources.setting("lora.lora_alpha"), bool(sources.setting("lora.use_rslora"))
    if alpha is None:
        return None
    fits = [math.isclose(layer["scaling"], float(alpha) / layer["r"] ** power) for power in (1, 0.5)]
    if sources.field.setting == "lora.use_rslora":
        return fits[stabilised] if any(fits) else None
    return any(fits) if (own is None) == (sources.field.setting == "lora.lora_alpha") else None


def _initial(sources: Sources, _name: str, layer: Layer) -> bool | None:
    resumed = sources.subject.launch and sources.subject.launch.first_step
    if resumed or "b_zero" not in layer or sources.field.origin == "default":
        return None
    if sources.request == "gaussian":
        return bool(layer["b_zero"] and not layer["a_uniform"])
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


class AdapterLayers(FewFlawed, frozen=True):
    """Each adapted layer of the live model has the requested rank, scaling, initialisation and place."""

    id = "adapter_layers"
    tolerated = 0.0
    rules_out = "A LoRA setting that never reached the layers, or a pattern that matches none."
    cannot_see = "Kinds of initialisation apart, beyond zero, uniform and Gaussian."
    next_step = "Check the LoraConfig that reached `get_peft_model`, and set nothing on it afterwards."

    def gather(self, sources: Sources) -> Share:
        setting = sources.field.setting or ""
        if sources.request in (None, {}, []) or setting not in _RULES:
            raise NotApplicable("nothing is asked")
        layers = probes.latest(sources, seen.Adapter).modules
        judged = {
            name: fits
            for name, layer in layers.items()
            if (fits := _RULES[setting](sources, name, layer)) is not None
        }
        if not judged and setting.endswith("_pattern"):
            return Share(len(layers), len(layers), "adapted layers lie outside the pattern")
        if not judged:
            raise Unobserved("it bears on no adapted layer")
        wrong = [name for name, fits in judged.items() if not fits]
        return Share(len(wrong), len(judged), "adapted layers differ from it", examples=wrong)


class AdapterTargets(FewFlawed, frozen=True):
    """Each requested target, module to save or parameter is adapted in the live model, and switched on."""

    id = "adapter_targets"
    tolerated = 0.0
    rules_out = "A name that matches nothing in this architecture, and an adapter that is merged or disabled."
    cannot_see = "Whether the adapter is saved whole."
    next_step = "Take the names from `model.named_modules()`."

    def gather(self, sources: Sources) -> Share:
        setting, request = sources.field.setting, sources.request
        if not request and setting != "lora.target_modules":
            raise NotApplicable("nothing is asked")
        adapter = probes.latest(sources, seen.Adapter)
        if off := [name for name, layer in adapter.modules.items() if not layer["enabled"]]:
            return Share(len(off), len(adapter.modules), "adapted layers are merged or disabled")
        if lora.is_every_linear(request) and not sources.setting("lora.layers_to_transform"):
            left = [
                m
                for m in adapter.candidates
                if lora.layer_of(m) is not None
                and not lora.matches(sources.setting("lora.exclude_modules"), m)
            ]
            # PEFT leaves some out on purpose, such as the routers of experts.
            return Share(
                len(left), len(left) + len(adapter.modules), "linear layers are not adapted", bool(left)
            )
        if (names := lora.names_of(request)) is None or lora.is_every_linear(request):
            raise Unobserved("the request is no list of names")
        present = [
            *adapter.saved_modules,
            *(
                f"{m}.{layer['parameter']}" if layer.get("parameter") else m
                for m, layer in adapter.modules.items()
            ),
        ]
        present = [name.replace(".base_layer", "") for name in present]
        idle = [name for name in names if not any(lora.is_named(name, module) for module in present)]
        if setting == "lora.modules_to_save" and {"classifier", "score"} <= set(names):
            idle = [
                name for name in idle if name not in ("classifier", "score")
            ]  # PEFT's own guesses at the head.
        if (
            idle
            and setting == "lora.target_modules"
            and any(layer.get("parameter") for layer in adapter.modules.values())
        ):
            raise Unobserved("PEFT turned some targets into parameters of fused experts")
        return Share(len(idle), len(names), "names match no adapted module", examples=idle)
