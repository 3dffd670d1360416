"""Finds what a folder's GGUF files hold: models, adapters and image projectors, whole or split into parts."""

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from asrun_verify.errors import Unobserved, Unreadable
from asrun_verify.readers.tensors.gguf import GgufArray, GgufTensor, read_array, read_header
from asrun_verify.storage.parsed_files import Files

GgufKind = Literal["model", "adapter", "projector", "other"]
_PART = re.compile(r"-\d+-of-\d+\.gguf$")


class GgufEntry(NamedTuple):
    """A tensor's header, and the file that holds it."""

    path: str
    tensor: GgufTensor


class GgufModel(NamedTuple):
    """What one GGUF file holds, or all the parts of one that was split."""

    files: Files
    path: str
    """The first part, which has the metadata."""
    values: dict[str, Any]
    tensors: dict[str, GgufEntry]

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture"))

    @property
    def kind(self) -> GgufKind:
        """Tell what it is. `other` is an importance matrix, a control vector, or a vocabulary alone."""
        stated = self.values.get("general.type", "model")
        if self.architecture == "clip":
            return "projector"
        if stated == "adapter":
            return "adapter"
        is_a_model = stated == "model" and self.architecture != "controlvector"
        return "model" if is_a_model and (self.tensors or "split.count" in self.values) else "other"

    def setting(self, key: str) -> Any:
        """Return a value that is kept under the architecture's name, such as `block_count`."""
        return self.values.get(f"{self.architecture}.{key}")

    def array(self, key: str) -> list[Any]:
        """Read an array of the metadata. It is empty if there is none. Raises `Unobserved`."""
        if not isinstance(array := self.values.get(key), GgufArray):
            return []
        try:
            with self.files.tree.open(self.path) as file:
                return read_array(file, array)
        except (Unreadable, OSError) as error:
            raise Unobserved(f"{self.path} cannot be read: {error}") from None


def whole_name(path: str) -> str:
    """Return what the paths of all the parts of a split file have in common."""
    return _PART.sub("", path)


def parts_by_model(paths: Iterable[str]) -> list[list[str]]:
    """Pick the GGUF files among these paths, and put the parts of each split one together."""
    parts: dict[str, list[str]] = {}
    for path in sorted(path for path in paths if path.endswith(".gguf")):
        parts.setdefault(whole_name(path), []).append(path)
    return list(parts.values())


def read_model(files: Files, parts: list[str]) -> GgufModel:
    """Read the headers of one model's parts. Raises `Unobserved`."""
    model = GgufModel(files, parts[0], files.stream(parts[0], read_header).values, {})
    for path in parts:
        tensors = files.stream(path, read_header).tensors
        model.tensors.update({name: GgufEntry(path, tensor) for name, tensor in tensors.items()})
    return model


def models_in(files: Files, leaving_out: Iterable[str] = ()) -> list[GgufModel]:
    """Read everything that a folder's GGUF files hold. Raises `Unobserved` if one cannot be read."""
    paths = files.tree.sizes.keys() - set(leaving_out)
    return [read_model(files, parts) for parts in parts_by_model(paths)]
