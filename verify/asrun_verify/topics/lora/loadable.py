"""Checks that the saved adapter would load, and would then change the model."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from asrun_verify.artifacts import lora
from asrun_verify.artifacts.weights import Stored, scanned
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.directory import base_tensors
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.topics.lora.adapter import SavedAdapter, counterpart, shipped_adapter
from asrun_verify.values.wording import counted, listed, shown

_WRAPPER = re.compile(r"(?:^|\.)(_orig_mod|_\w+_wrapped_module)\.|^(module|base_model\.model)\.")
_ADAPTER_NAME = re.compile(r"\.lora_[AB]\.([^.]+)\.weight$")
# Parts of a model that a healthy run's batches may never reach.
_MAY_IDLE = re.compile(r"vis(ion|ual)|image|audio|expert|text_model|cross_attn|pooler|mtp")


class AdapterAndBase(NamedTuple):
    """A saved adapter, and the tensors of its base model if `--base` was given."""

    adapter: SavedAdapter
    base: dict[str, Stored] | None


class AdapterLoadable(Check[AdapterAndBase], frozen=True):
    """The adapter has tensors, in pairs that fit each other, under names that PEFT will look for.

    With `--base`, each must belong to a module of the base model, and have its shape. A file in the
    layout of diffusers or kohya needs no adapter_config.json.
    """

    id = "adapter_loadable"
    guard = True
    rules_out = "An adapter that loads as a no-op: empty, half saved, or named after a wrapper."
    cannot_see = "Without the base model, names that it lacks."
    next_step = "Wrap with PEFT once, before torch.compile or DDP, and save before `merge_and_unload()`."

    def gather(self, sources: Sources) -> AdapterAndBase:
        return AdapterAndBase(shipped_adapter(sources, bare=True), base_tensors(sources))

    def judge(self, request: Any, evidence: AdapterAndBase) -> Outcome:
        adapter, base = evidence
        if not adapter.modules:
            return Outcome(False, f"{adapter.path} has no LoRA tensor")
        if not adapter.has_config and not adapter.is_bare:
            return Outcome(False, "an adapter without the adapter_config.json that PEFT needs to load it")
        faults = (
            _bare_faults(adapter)
            if adapter.is_bare
            else [fault for module in adapter.modules for fault in _faults(module, adapter, base)]
        )
        if faults:
            return Outcome(False, f"an adapter that will not load as trained: {listed(faults, 1)}")
        return Outcome(True, f"{counted(len(adapter.modules), 'module')} with both matrices")


def _bare_faults(adapter: SavedAdapter) -> list[str]:
    """List what would keep a file that is not in PEFT's layout from loading.

    Little does: a script that loads its own file may expect any names, and rebuild a frozen A from its seed.
    """
    kinds = {part for parts in adapter.modules.values() for part in parts} & {"A", "B"}
    faults = [
        f"{m} has no lora_{min(absent)}"
        for m, parts in adapter.modules.items()
        if (absent := kinds - parts.keys())
    ]
    if adapter.path.startswith("pytorch_lora_weights."):
        wrapped = (re.search(r"(?:^|\.)(_orig_mod|_\w+_wrapped_module|module)\.", m) for m in adapter.modules)
        faults += [f"{found.string} carries the wrapper's name {found[1]}" for found in wrapped if found]
    return faults


def _faults(module: str, adapter: SavedAdapter, base: dict[str, Stored] | None) -> Iterator[str]:
    """Yield the first thing that would keep PEFT from loading this module as it was trained."""
    parts = adapter.modules[module]
    if wrapper := _WRAPPER.search(module):
        yield f"{module} carries the wrapper's name {wrapper[1] or wrapper[2]}"
    elif absent := {"A", "B"} - parts.keys():
        yield f"{module} has no lora_{min(absent)}"
    elif named := _ADAPTER_NAME.search(parts["A"].tensor.name):
        yield f"{module} still carries the adapter's name, {named[1]}"
    else:
        down, up = parts["A"].tensor.shape, parts["B"].tensor.shape
        plain = not (adapter.config.get("target_parameters") or adapter.config.get("use_bdlora"))
        if min(len(down), len(up)) < 2 or 0 in down + up or (plain and len(up) == 2 and down[0] != up[1]):
            yield f"{module} has matrices of shapes {list(down)} and {list(up)}"
        elif plain and _is_unselected(module, adapter):
            yield f"{module} is not among the config's targets"
        elif plain and base and (misfit := _misfit(module, (up[0], down[1]), base)):
            yield misfit


def _is_unselected(module: str, adapter: SavedAdapter) -> bool:
    """Tell whether the config's targets leave the module out, so that PEFT would ignore its tensors."""
    targets = adapter.config.get("target_modules")
    tied = adapter.config.get("ensure_weight_tying")
    return (
        bool(targets) and not lora.is_every_linear(targets) and not tied and not lora.matches(targets, module)
    )


def _misfit(module: str, shape: tuple[int, int], base: dict[str, Stored]) -> str | None:
    """Say how an adapted module does not fit the base model, if it does not."""
    theirs = counterpart(f"{module}.weight", base)
    if theirs is None:
        # A tied head is not stored, and a quantized or renamed model keeps its matrices under other names.
        ending = ".".join(f"{module}.weight".split(".")[-4:])
        excused = module.endswith("lm_head") or any(n.endswith((ending, ".qweight")) for n in base)
        return None if excused else f"the base model has no {module}"
    found = theirs.tensor
    resized = module.endswith(("lm_head", "embed_tokens"))
    if (
        "F" in found.dtype
        and len(found.shape) == 2
        and found.shape not in (shape, shape[::-1])
        and not resized
    ):
        return f"{module} is {list(shape)}, and {list(found.shape)} in the base model"
    return None


class AdapterTrained(Check[dict[str, bool]], frozen=True):
    """The matrices that LoRA starts at zero are zero no longer."""

    id = "adapter_trained"
    rules_out = "An adapter that changes nothing: never in the optimizer, or created anew before the save."
    cannot_see = "How far it moved, and initialisations such as PiSSA that start away from zero."
    next_step = "Build the optimizer after the adapter, and save the model that was trained."

    def gather(self, sources: Sources) -> dict[str, bool]:
        """Tell of each adapted module whether one of its two matrices is all zeros."""
        adapter = shipped_adapter(sources, bare=True)
        scans = scanned(adapter.files, [adapter.path])
        pairs = {module: parts for module, parts in adapter.modules.items() if {"A", "B"} <= parts.keys()}
        if not pairs:
            raise Unobserved(f"{adapter.path} has no pair of LoRA matrices")
        start = adapter.config.get("init_lora_weights", sources.setting("lora.init_lora_weights", True))
        if start not in (True, "gaussian", "eva", "nora"):
            sources.gap = f"init_lora_weights = {shown(start)} does not start them at zero"
        return {
            m: scans[parts["A"].tensor.name].zero or scans[parts["B"].tensor.name].zero
            for m, parts in pairs.items()
        }

    def judge(self, request: Any, evidence: dict[str, bool]) -> Outcome:
        idle = [module for module, zero in evidence.items() if zero]
        modules = counted(len(evidence), "module")
        if len(idle) == len(evidence):
            return Outcome(False, f"an adapter that changes nothing: lora_B is zero in all {modules}")
        trained = {lora.without_layer(module) for module, zero in evidence.items() if not zero}
        odd = [
            module
            for module in idle
            if lora.without_layer(module) in trained and not _MAY_IDLE.search(module)
        ]
        partly = f"lora_B is still zero in {len(idle):,} of {modules}: {listed(idle, 2)}"
        if 4 * len(odd) >= len(evidence):
            return Outcome(False, partly)
        return Outcome(
            True,
            f"a lora_B that is not zero in {len(evidence) - len(idle):,} of {modules}",
            partly if idle else None,
        )

    def failures(self, request: Any, evidence: dict[str, bool]) -> Iterable[Failure]:
        yield Failure("an untrained adapter", request, dict.fromkeys(evidence, True))
