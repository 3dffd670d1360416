"""The LoRA adapter in a folder: its config, and its tensors by module."""

from typing import Any, NamedTuple

from asrun_verify.artifacts import lora
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import Stored, entry_of, stored
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.facts.context import LaunchContext, Sources
from asrun_verify.facts.directory import directory_of
from asrun_verify.storage.parsed_files import Files


class SavedAdapter(NamedTuple):
    files: Files
    path: str
    config: dict[str, Any]
    modules: dict[str, dict[str, Stored]]
    """The parts of each adapted module: `A`, `B` and perhaps `magnitude_vector`."""
    others: list[str]
    """The names of tensors that were saved whole."""
    has_config: bool


def adapter_in(directory: Directory, folder: str) -> SavedAdapter:
    """Raises `Unobserved` when there is none, and `NotApplicable` for another method than LoRA."""
    files, name = directory.files, folder + "adapter_config.json"
    config, path = directory.mapping(name), entry_of(files, folder, "adapter")
    if path is None:
        raise directory.absence("adapter_model.safetensors")
    if str(config.get("peft_type", "LORA")).strip().upper() != "LORA":
        raise NotApplicable("the adapter is not LoRA")
    adapter = SavedAdapter(files, path, config, {}, [], name in files or name in files.tree.refused)
    for name, tensor in stored(files, folder, "adapter").items():
        if part := lora.part_of(name):
            adapter.modules.setdefault(part[0], {})[part[1]] = tensor
        else:
            adapter.others.append(name.removeprefix(lora.PREFIX))
    return adapter


def _of_run(subject: LaunchContext) -> SavedAdapter:
    directory = directory_of(Sources(subject, subject.fields[0]))
    having = (
        f for f in (directory.home, *directory.checkpoints()) if entry_of(directory.files, f, "adapter")
    )
    return adapter_in(directory, next(having, directory.home))


def adapter_of(sources: Sources, filled: bool = True) -> SavedAdapter:
    """The one that ships; or the last checkpoint's, where a merged model ships."""
    directory_of(sources)
    adapter = sources.once(_of_run)
    sources.cite(f"artifact {adapter.path}")
    if filled and not adapter.modules:
        raise Unobserved(f"{adapter.path} has no LoRA tensor")
    return adapter


def shipped_adapter(sources: Sources) -> SavedAdapter:
    directory = directory_of(sources)
    if entry_of(directory.files, directory.home, "adapter") is None:
        raise NotApplicable("no adapter ships")
    return adapter_of(sources, filled=False)


def base_tensors(sources: Sources) -> dict[str, Stored] | None:
    """None without --base."""
    base = sources.subject.elsewhere.base
    if base is None:
        return None
    tensors = stored(base, Directory(base).home, "model")
    if not tensors:
        raise Unobserved(f"{base.tree.name} has no model weights")
    sources.cite("the base model")
    return tensors


def counterpart(name: str, tensors: dict[str, Stored]) -> Stored | None:
    """A model with a head puts one more name before those of a model without, or the other way round."""
    prefixes = ("model", "transformer", "bert", "roberta")
    names = (name, name.partition(".")[2], *(f"{prefix}.{name}" for prefix in prefixes))
    return next((tensors[one] for one in names if one in tensors), None)
