"""Identifies a model by its weights and its shape, and never by its name."""

import hashlib
import math
import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from asrun_schema.manifest import Field
from asrun_schema.probe_evidence.merges import BaseChecksums, TensorChecksum
from asrun_schema.probe_evidence.weights import BaseModel
from asrun_schema.values import Content, unpack
from asrun_verify.artifacts import fingerprint
from asrun_verify.context.measurements import refs_of
from asrun_verify.errors import Unobserved
from asrun_verify.notes.lookup import identify
from asrun_verify.record.evidence import LaunchRecord, typed
from asrun_verify.record.launches import read_launches, read_manifest
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.base_checksums import Agreement, agreement, checksums_of
from asrun_verify.values.wording import counted, listed, shown

PREFIX = "probe.checkpoint."
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


class Checkpoint(msgspec.Struct, frozen=True, omit_defaults=True):
    """What identifies a model: samples and checksums of its weights, and its architecture, where known."""

    name: str
    tensors: fingerprint.Fingerprint = {}
    artifact_id: str | None = None
    architecture: str | None = None
    mixture: bool | None = None
    parameters: int | None = None
    layers_by_width: tuple[int, int] | None = None
    checksums: dict[str, TensorChecksum] = {}
    """Of all of each tensor in its files."""


class Sameness(NamedTuple):
    """Whether two models are the same in some respect, and what shows it."""

    same: bool | None
    """None if there is nothing to tell by."""
    why: str
    is_sampled: bool = False
    """Whether they are only known to be the same in some of their elements."""


def of_directory(files: Files, like: Checkpoint | None = None, whole: bool = False) -> Checkpoint:
    """Identify the model in a directory, in the same way as `like`, to compare it with that.

    With `whole`, or if `like` has checksums, all of it is read. Otherwise it is only sampled.
    """
    name = os.path.basename(files.tree.location.rstrip("/"))
    spread = like is not None and fingerprint.has_spread_samples(like.tensors)
    model = Checkpoint(name, (fingerprint.of_directory if spread else fingerprint.of_base)(files))
    if whole or (like and like.checksums):
        with suppress(Unobserved):
            model = msgspec.structs.replace(
                model, checksums=checksums_of(files, like.checksums if like else None)
            )
    return described(model, files)


def has_samples_of(files: Files, model: Checkpoint) -> bool:
    """Tell, from a short read of each tensor, whether a directory looks like this model."""
    return bool(same_weights(model, of_directory(files, _sampled(model))).same)


def described(model: Checkpoint, files: Files | None) -> Checkpoint:
    """Fill in a model's architecture and size, from its tensors and from a directory's config.json."""
    axes: dict[str, Any] = {}
    if model.tensors:
        axes["mixture"] = any(re.search(r"\bexperts\b", name) for name in model.tensors)
        axes["parameters"] = _parameters(model.tensors)
    with suppress(Unobserved):
        if files and isinstance(config := files.document("config.json"), dict):
            axes |= _axes(config)
    return msgspec.structs.replace(model, **axes)


def _parameters(tensors: fingerprint.Fingerprint) -> int | None:
    """Count a model's parameters, and a tied matrix only once.

    Return None for quantized weights, which are packed, so that their shapes do not tell.
    """
    if any(len(row[1]) > 1 and not fingerprint.is_sampled(row) for row in tensors.values()):
        return None
    distinct = {(tuple(row[1]), row[2] if len(row[1]) > 1 else name) for name, row in tensors.items()}
    return sum(math.prod(shape) for shape, _ in distinct)


def _axes(config: dict[str, Any]) -> dict[str, Any]:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    sizes = text.get("num_hidden_layers", text.get("n_layer")), text.get("hidden_size", text.get("n_embd"))
    if not isinstance(config.get("model_type"), str):
        return {}
    return {
        "architecture": config["model_type"],
        "mixture": any(isinstance(text.get(key), int) and text[key] > 1 for key in _EXPERT_COUNTS),
        "layers_by_width": sizes if all(isinstance(size, int) for size in sizes) else None,
    }


def of_field(field: Field, record: LaunchRecord) -> Checkpoint | None:
    """Return the model in the folder that a field names, as it was when the field was configured."""
    seen, value = record.seen.get(PREFIX + field.name), unpack(field.value)
    model = typed(seen[-1].value, Checkpoint) if seen else None
    if isinstance(value, Content) and value.name:
        return msgspec.structs.replace(model or Checkpoint(value.name), artifact_id=value.sha256)
    return model


def base_in(fields: list[Field], record: LaunchRecord) -> Checkpoint | None:
    """Identify the model that a launch began from, which for a merge is its target.

    The weights that were loaded outrank the folder that was configured.
    """
    bases = [field for field in fields if field.setting == "base_model" or refs_of(field, "base_of")]
    named = next(filter(None, (of_field(field, record) for field in bases)), None)
    if BaseModel.name not in record.seen:
        return named
    seen = typed(record.seen[BaseModel.name][0].value, BaseModel)
    loaded = described(Checkpoint(shown(seen.source, 200), seen.tensors), None)
    for one in record.seen.get(BaseChecksums.name, []):
        loaded = msgspec.structs.replace(loaded, checksums=typed(one.value, BaseChecksums).tensors)
    if named and named.tensors and same_weights(loaded, named).same:
        return msgspec.structs.replace(named, checksums=loaded.checksums or named.checksums)
    return loaded


def base_of(files: Files) -> Checkpoint:
    """Identify the model that a recorded run began from. Raises `Unobserved` if its record does not tell."""
    if found := read_manifest(files.tree):
        for launch, record in read_launches(found[0], files.tree).records:
            if base := base_in([field for field in found[0].fields if field.launch == launch.id], record):
                return base
    name = os.path.basename(files.tree.location.rstrip("/"))
    raise Unobserved(f"{name} has no record of its base's content, and a name does not identify weights")


def compare_weights(first: Checkpoint, second: Checkpoint) -> Agreement:
    """Sort the first model's tensors by how the second's compare. A sample can only show a difference."""
    alike, different = fingerprint.compare(first.tensors, second.tensors)
    if different or not (first.checksums and second.checksums):
        is_foreign = (
            first.tensors
            and second.tensors
            and not alike
            and not first.tensors.keys() & second.tensors.keys()
        )
        return Agreement([], different or (list(first.tensors) if is_foreign else []), alike)
    exact = agreement(first.checksums, second.checksums)
    return exact if exact.same or exact.different or alike else compare_weights(_sampled(first), second)


def _sampled(model: Checkpoint) -> Checkpoint:
    return msgspec.structs.replace(model, checksums={})


def same_weights(first: Checkpoint, second: Checkpoint) -> Sameness:
    """Compare two models' weights by their files' identity, their checksums, or else their samples."""
    if first.artifact_id and first.artifact_id == second.artifact_id:
        return Sameness(True, "the same files")
    same, different, unknown = compare_weights(first, second)
    compared = counted(len(same) + len(different) + len(unknown), "tensor")
    if different:
        return Sameness(False, f"{len(different):,} of {compared} differ: {listed(different, 2)}")
    if unknown:
        return Sameness(True, f"the same wherever {compared} were sampled", is_sampled=True)
    if same:
        return Sameness(True, f"the same in every element of {compared}")
    if first.artifact_id and second.artifact_id and not (first.tensors and second.tensors):
        return Sameness(False, f"artifact {first.artifact_id[:12]} against {second.artifact_id[:12]}")
    return Sameness(None, "their weights cannot be compared")


def weights_digest(files: Files) -> str:
    """Digest a model's weights in a way that sharding and renaming leave alone. Raises `Unobserved`."""
    parts = [row[2] for row in fingerprint.of_directory(files).values()]
    parts = parts or list(identify(files.scanner, None).marks.weights.values())
    if not parts:
        raise Unobserved(f"{os.path.basename(files.tree.location)} holds no weights")
    return hashlib.sha256(" ".join(sorted(set(parts))).encode()).hexdigest()
