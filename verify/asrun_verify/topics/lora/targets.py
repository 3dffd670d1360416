"""Checks which modules and layers a saved adapter covers."""

import re
from collections.abc import Iterable
from itertools import combinations
from typing import Any, NamedTuple

from asrun_schema.values import Content
from asrun_verify.artifacts import lora
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.directory import base_tensors, directory_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.lora.adapter import (
    AdapterFacts,
    adapter_of,
    added_heads,
    counterpart,
)
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import count
from asrun_verify.values.wording import counted, listed, shown

_SAME_LAYERS = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi", "phi3", "gpt2", "gpt_neox")
"""The model types in which every layer has the same modules."""
_MOST_LAYERS, _MOST_KINDS = 1000, 100


def _leaf(module: str) -> str:
    return module.rpartition(".")[2]


class Targets(NamedTuple):
    """The modules that a saved adapter covers, and what is known of the model that it is for."""

    facts: AdapterFacts
    config: dict[str, Any]
    in_base: list[str]
    """The base model's modules with a matrix, when it is available."""
    layers: int | None
    """The model's number of layers, if they all have the same modules."""
    widened: bool
    """Whether another setting adds every linear layer to the configured value."""


def _file_may_name_modules_otherwise(judged: Judged[Targets]) -> None:
    """Abstain on a bare file, unless it uses PEFT's names and has no tensor at all for some target.

    Such a file may join several models' adapters, and kohya's layout renames the modules.
    """
    adapter, request = adapter_of(judged.sources, filled=False, bare=True), judged.sources.request
    if not (adapter.is_bare and adapter.modules):
        return
    has_pefts_names = all(
        ".lora_A." in parts["A"].tensor.name for parts in adapter.modules.values() if "A" in parts
    )
    idle = not lora.is_every_linear(request) and adapter.facts.untargeted(lora.names_of(request) or [])
    if not (has_pefts_names and idle):
        raise Unobserved(f"{judged.outcome.observed}, but {adapter.path} may name the modules in its own way")


class LoraTargets(Check[Targets], frozen=True):
    """Every configured target has LoRA tensors, in every layer, and no other module has.

    With `--base`, the adapted modules are compared one by one with those that the configured value selects.
    """

    id = "lora_targets"
    rules_out = "A target that matches nothing in this architecture, and an empty or partial adapter."
    cannot_see = "Without the base model or its config.json, whole layers that are missing."
    next_step = "Take the names from `model.named_modules()`, and save before `merge_and_unload()`."
    excuses = (_file_may_name_modules_otherwise,)

    def gather(self, sources: Sources) -> Targets:
        adapter, directory = adapter_of(sources, filled=False, bare=True), directory_of(sources)
        if adapter.config.get("target_parameters") and adapter.modules:
            raise Unobserved("the adapter also targets bare parameters, whose tensors are not told apart")
        if isinstance(sources.request, str) and "${" in sources.request:
            raise NotApplicable("the configured value has an unresolved interpolation")
        is_digest = isinstance(sources.request, Content)
        if is_digest and adapter.modules and not same(sources.request, adapter.config.get("target_modules")):
            raise Unobserved("the configured pattern is recorded as a digest, and the saved one is another")
        base = base_tensors(sources) or {}
        if not all(counterpart(f"{module}.weight", base) for module in adapter.modules):
            base = {}  # adapter_loadable reports that.
        matrices = [
            name[:-7] for name, one in base.items() if name.endswith(".weight") and len(one.tensor.shape) == 2
        ]
        model = directory.mapping(directory.home + "config.json")
        layers = count(model.get("num_hidden_layers")) if model.get("model_type") in _SAME_LAYERS else None
        if not matrices and ((layers or 0) > _MOST_LAYERS or len(_layers_of(adapter.facts)) > _MOST_KINDS):
            sources.gap = "the model is too large to infer its missing modules; pass --base"
        every = sources.context.by_name.get("lora_target_linear")
        return Targets(adapter.facts, adapter.config, matrices, layers, bool(every and every.value))

    def judge(self, request: Any, evidence: Targets) -> Outcome:
        modules, config = list(evidence.facts.ranks), evidence.config
        if not modules:
            return Outcome(False, "an adapter with no LoRA tensor")
        if not request or lora.is_every_linear(request) or isinstance(request, Content):
            request = config.get("target_modules")
        names = lora.names_of(request)
        if request is None or lora.is_every_linear(request):
            request = names = sorted(set(map(_leaf, modules)))
        kinds = listed(sorted(set(map(_leaf, modules))), 8)
        kept = lora.names_of(config.get("modules_to_save")) or []
        if idle := evidence.facts.untargeted([name for name in names or () if name not in kept]):
            return Outcome(False, f"no tensor for {listed(idle)}; the adapter covers {kinds}")
        if not evidence.widened and (extra := [m for m in modules if not lora.matches(request, m)]):
            return Outcome(
                False,
                f"tensors for {counted(len(extra), 'module')} outside the configured targets: "
                f"{listed(extra, 2)}",
            )
        if missing := _missing(request, evidence):
            return Outcome(False, f"no tensor for {counted(len(missing), 'module')}: {listed(missing, 3)}")
        return Outcome(True, f"{counted(len(modules), 'module')}: {kinds}")

    def failures(self, request: Any, evidence: Targets) -> Iterable[Failure]:
        yield Failure("an empty adapter", request, evidence._replace(facts=AdapterFacts({}, [])))
        yield Failure("a target that matches nothing", [*(lora.names_of(request) or []), "nothing"], evidence)


def _missing(request: Any, evidence: Targets) -> list[str]:
    """List the modules that the configured value selects and the adapter lacks.

    Without the base model, they are inferred from its number of layers and from the neighbouring modules.
    """
    config, names = evidence.config, lora.names_of(request)
    settings = config | {"target_modules": request}
    if evidence.in_base:
        adapted = {name for module in evidence.facts.ranks for name in (module, module.partition(".")[2])}
        # A pattern's rewriting by the framework, which keeps towers out, is in the adapter's config.
        wanted = lora.selected(lora.selected(evidence.in_base, settings), config or settings)
        return [module for module in wanted if module not in adapted]
    narrowed = isinstance(config.get("target_modules"), str) or config.get("layer_replication")
    if names is None or narrowed:
        return []
    layers = _layers_of(evidence.facts)
    expected = {place: set(range(min(evidence.layers or 0, _MOST_LAYERS))) for place in layers}
    # Later layers of some Gemma models share the keys and values of earlier ones.
    if "gemma" not in str(config.get("base_model_name_or_path")).lower():
        for one, other in combinations(list(layers)[:_MOST_KINDS], 2):
            if one.rpartition(".")[0] == other.rpartition(".")[0] and layers[one] & layers[other]:
                expected[one] |= layers[other]
                expected[other] |= layers[one]
    absent = [place.replace("*", str(n)) for place in layers for n in sorted(expected[place] - layers[place])]
    return lora.selected(lora.selected(absent, settings), config or settings)


class LoraLayers(Check[set[int]], frozen=True):
    """The layers that have LoRA tensors are exactly the configured ones."""

    id = "lora_layers"
    rules_out = "A list of layers that was ignored, or that names layers which the model lacks."
    cannot_see = "Which stack of layers was meant, in a model that has several."
    next_step = "Give target_modules as a list of short names, and check layers_pattern."

    def gather(self, sources: Sources) -> set[int]:
        if not lora.layers_of(sources.request) or isinstance(sources.request, str):
            raise NotApplicable("all layers")
        return {
            layer for module in adapter_of(sources).modules if (layer := lora.layer_of(module)) is not None
        }

    def judge(self, request: Any, evidence: set[int]) -> Outcome:
        return Outcome(set(lora.layers_of(request)) == evidence, f"layers {shown(sorted(evidence))}")

    def failures(self, request: Any, evidence: set[int]) -> Iterable[Failure]:
        yield Failure("one more layer", request, {*evidence, max(evidence, default=0) + 1})


def _head_may_have_another_name(judged: Judged[AdapterFacts]) -> None:
    """Withhold the confirmation if no head was saved. It sets a gap, so that the warning stays."""
    if judged.outcome.warning:
        judged.sources.gap = "the model's head may go by another name"


class LoraSavedModules(Check[AdapterFacts], frozen=True):
    """Each of `modules_to_save` has tensors in the adapter."""

    id = "lora_saved_modules"
    rules_out = "A head or an embedding that was to be trained whole, and is lost on reload."
    cannot_see = "Whether those tensors moved."
    next_step = "Take the names from `model.named_modules()`."
    doubts = (_head_may_have_another_name,)

    def gather(self, sources: Sources) -> AdapterFacts:
        if not lora.names_of(sources.request):
            raise NotApplicable("no module is to be saved")
        return adapter_of(sources, filled=False).facts

    def judge(self, request: Any, evidence: AdapterFacts) -> Outcome:
        names = lora.names_of(request) or []
        if missing := evidence.missing_modules_to_save(names):
            return Outcome(False, f"no tensor for {listed(sorted(set(missing)))}")
        saved, heads = set(names) - set(evidence.unsaved(names)), added_heads(names)
        headless = "the adapter holds no classifier or score: a head that was trained is lost on reload"
        observed = f"tensors for {listed(sorted(saved)) or 'none of them'}"
        return Outcome(True, observed, headless if heads and not saved & heads else None)

    def failures(self, request: Any, evidence: AdapterFacts) -> Iterable[Failure]:
        yield Failure("a module that was not saved", [*(lora.names_of(request) or []), "nothing"], evidence)


def _layers_of(facts: AdapterFacts) -> dict[str, set[int]]:
    """Give, for each kind of adapted module, the layers that have it. Experts are left out."""
    layers: dict[str, set[int]] = {}
    for module in facts.ranks:
        if (layer := lora.layer_of(module)) is not None and not re.search(r"\.\d+\..*\.\d+\.", module):
            layers.setdefault(lora.without_layer(module), set()).add(layer)
    return layers
