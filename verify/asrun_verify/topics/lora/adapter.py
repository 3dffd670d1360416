"""Reads the facts of a LoRA adapter, from the live model or from a folder."""

import re
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.adapter import Adapter, NoPeftLora
from asrun_verify.artifacts import lora
from asrun_verify.artifacts.lora_files import bare_adapter
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import Stored, entry_of, has_weights, stored, tensors_in
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.saved_weights import is_another_runs_adapter

HEADS_THAT_PEFT_ADDS = frozenset({"classifier", "score", "pre_classifier"})
"""PEFT's guesses at a classifier's head. It adds them to `modules_to_save` even if the model lacks them."""


class AdapterFacts(NamedTuple):
    """The modules that an adapter covers, whether it is live or saved."""

    ranks: dict[str, int | None]
    """The rank of each adapted module, or None for one that has no matrix to tell by."""
    saved_whole: list[str]
    """The modules, or their tensors, that are trained and saved whole."""

    def untargeted(self, names: list[str]) -> list[str]:
        """List the names that match no adapted module. PEFT does not adapt a module that it saves whole."""
        adapted = [module.replace(".base_layer", "") for module in self.ranks]
        return self.unsaved([name for name in names if not any(lora.is_named(name, m) for m in adapted)])

    def unsaved(self, names: list[str]) -> list[str]:
        return [name for name in names if not any(f"{name}." in f"{path}." for path in self.saved_whole)]

    def missing_modules_to_save(self, names: list[str]) -> list[str]:
        return [name for name in self.unsaved(names) if name not in added_heads(names)]

    def configured_ranks(self, request: Any, pattern: Any) -> dict[str, Any]:
        """Return the rank that `request`, a rank or a rank pattern, gives each module that it decides."""
        is_pattern = isinstance(request, dict)
        own = {
            module: lora.for_module(request if is_pattern else pattern, module, None) for module in self.ranks
        }
        if is_pattern:
            return {module: rank for module, rank in own.items() if rank is not None}
        return {module: request for module, rank in own.items() if rank is None}


def added_heads(names: list[str]) -> frozenset[str]:
    """Return the heads that PEFT may have added, if this list of modules to save shows that it did."""
    return HEADS_THAT_PEFT_ADDS if {"classifier", "score"} <= set(names) else frozenset()


def layers_by_target(adapter: Adapter) -> dict[str, dict[str, Any]]:
    """Name each live layer as PEFT's patterns do. An adapted parameter counts as a module."""
    return {
        f"{module.replace('.base_layer', '')}.{layer['parameter']}"
        if layer.get("parameter")
        else module: layer
        for module, layer in adapter.modules.items()
    }


def live_facts(adapter: Adapter) -> AdapterFacts:
    ranks = {name: layer.get("r") for name, layer in layers_by_target(adapter).items()}
    return AdapterFacts(ranks, adapter.saved_modules)


class SavedAdapter(NamedTuple):
    """An adapter's file, with its config and the headers of its tensors."""

    files: Files
    path: str
    config: dict[str, Any]
    modules: dict[str, dict[str, Stored]]
    """The parts of each adapted module: `A`, `B` and perhaps `magnitude_vector`."""
    others: list[str]
    """The names of tensors that were saved whole."""
    has_config: bool
    is_bare: bool = False
    """Whether it is a file in another layout than PEFT's, whose names only its own loader must know."""

    @property
    def facts(self) -> AdapterFacts:
        return AdapterFacts({name: self._rank(parts) for name, parts in self.modules.items()}, self.others)

    def _rank(self, parts: dict[str, Stored]) -> int | None:
        """Read a module's rank from its shapes. Hand-written layers may transpose both matrices."""
        down, up = (parts[part].tensor.shape if part in parts else () for part in "AB")
        if len(down) < 2 or not self.is_bare:
            return down[0] if len(down) > 1 else None
        return min(
            (down[side] for side in (0, 1) if len(up) > 1 and down[side] == up[1 - side]), default=None
        )


def adapter_in(directory: Directory, folder: str) -> SavedAdapter:
    """Read the adapter in a folder.

    Raises `Unobserved` when there is none, and `NotApplicable` for another method than LoRA.
    """
    files, name = directory.files, folder + "adapter_config.json"
    config, path = directory.mapping(name), entry_of(files, folder, "adapter")
    if path is None:
        raise directory.absence("adapter_model.safetensors")
    if str(config.get("peft_type", "LORA")).strip().upper() != "LORA":
        raise NotApplicable("the adapter is not LoRA")
    adapter = SavedAdapter(files, path, config, {}, [], name in files or name in files.tree.refused)
    return _filled(adapter, stored(files, folder, "adapter"))


def _filled(adapter: SavedAdapter, tensors: dict[str, Stored]) -> SavedAdapter:
    for name, tensor in tensors.items():
        if part := lora.part_of(name):
            adapter.modules.setdefault(part[0], {})[part[1]] = tensor
        else:
            adapter.others.append(name.removeprefix(lora.PREFIX))
    return adapter


def _of_run(context: LaunchContext) -> SavedAdapter:
    directory = directory_of(Sources(context, context.fields[0]))
    having = (
        f for f in (directory.home, *directory.checkpoints()) if entry_of(directory.files, f, "adapter")
    )
    return adapter_in(directory, next(having, directory.home))


def _bare_of_run(context: LaunchContext) -> SavedAdapter | None:
    directory = directory_of(Sources(context, context.fields[0]))
    files, home = directory.files, directory.home
    path = None if has_weights(files, "") or entry_of(files, home, "adapter") else bare_adapter(files, "")
    if path is None:
        return None
    return _filled(SavedAdapter(files, path, {}, {}, [], False, True), tensors_in(files, [path]))


def adapter_of(sources: Sources, filled: bool = True, bare: bool = False) -> SavedAdapter:
    """Return the run's saved adapter, or the last checkpoint's where a merged model was saved.

    With `filled`, it must have LoRA tensors. With `bare`, it may be a file that is not in PEFT's layout.
    """
    directory_of(sources)
    adapter = (sources.once(_bare_of_run) if bare else None) or sources.once(_of_run)
    sources.cite(f"file {adapter.path}")
    if is_another_runs_adapter(sources.context, adapter.path):
        raise Unobserved(f"{adapter.path} is another run's adapter")
    if filled and not adapter.modules:
        raise Unobserved(f"{adapter.path} has no LoRA tensor")
    return adapter


def shipped_adapter(sources: Sources, bare: bool = False) -> SavedAdapter:
    """Return the exported adapter, and never a checkpoint's. Raises `NotApplicable` if there is none."""
    directory = directory_of(sources)
    if not entry_of(directory.files, directory.home, "adapter") and not (bare and sources.once(_bare_of_run)):
        raise NotApplicable("no adapter was saved")
    return adapter_of(sources, filled=False, bare=bare)


def may_be_converted(sources: Sources) -> bool:
    """Tell whether the save may have converted the adapter to a plain one, twice as large.

    PEFT offers that for an adapter that started from the base model's own matrices.
    """
    return bool(re.match("pissa|olora|corda|lora_ga", str(sources.setting("lora.init_lora_weights"))))


def live_adapter(sources: Sources) -> Adapter:
    """Return the live model's PEFT adapter. Raises `Unobserved` with what the model had instead."""
    if not probes.maybe(sources, Adapter):
        for other in probes.maybe(sources, NoPeftLora):
            if other.pairs or other.doubt:
                raise Unobserved(
                    other.doubt or "the LoRA layers are not PEFT's, so their options are not seen"
                )
    return probes.latest(sources, Adapter)


def counterpart(name: str, tensors: dict[str, Stored]) -> Stored | None:
    """Find a tensor by its name, with or without one more prefix.

    A model with a head puts one more name before those of the same model without one.
    """
    prefixes = ("model", "transformer", "bert", "roberta")
    names = (name, name.partition(".")[2], *(f"{prefix}.{name}" for prefix in prefixes))
    return next((tensors[one] for one in names if one in tensors), None)
