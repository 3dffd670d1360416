"""Reads LoRA files that come without PEFT's adapter_config.json, as those of diffusers and kohya do."""

import json
import re
import struct
from typing import Any, BinaryIO

import msgspec

from asrun_verify.artifacts import lora
from asrun_verify.artifacts.weights import tensors_in
from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.safetensors import read_header
from asrun_verify.storage.parsed_files import Files
from asrun_verify.values.numbers import finite

_CANDIDATE = re.compile(r"(?is)[^/]*\.safetensors|[^/]*lora[^/]*\.(bin|pth?)")
_ALPHA_KEY = re.compile(r"(.*\.)?(lora_alpha|alpha|(ss_)?network_alpha)")
_FORMATS = {"F64": "<d", "F32": "<f", "F16": "<e", "I64": "<q", "I32": "<i", "I16": "<h", "U8": "<B"}


def bare_adapter(files: Files, folder: str) -> str | None:
    """Find the file that holds mostly LoRA tensors. The last save has the shortest name, or the highest
    number.
    """
    paths = [p for p in files.tree.sizes if p.startswith(folder) and _CANDIDATE.fullmatch(p[len(folder) :])]
    paths.sort(key=lambda p: (len(re.sub(r"\d", "", p)), [-int(n) for n in re.findall(r"\d{1,12}", p)]))
    for path in paths:
        try:
            names = tensors_in(files, [path])
        except Unobserved:
            continue
        is_empty = not names and "lora" in path.lower() and path.endswith(".safetensors")
        if is_empty or 2 * sum(lora.part_of(name) is not None for name in names) > len(names):
            return path
    return None


def stated_alphas(files: Files, path: str) -> set[float]:
    """Return what a safetensors file gives as LoRA's alpha: in its metadata, and in one tensor for each
    module.
    """
    return files.stream(path, _read_alphas) if path.endswith(".safetensors") else set()


class _Header(msgspec.Struct):
    metadata: Any = msgspec.field(name="__metadata__", default=None)


def _read_alphas(file: BinaryIO, size: int) -> set[float]:
    tensors = read_header(file, size)
    file.seek(0)
    header = msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")), type=_Header)
    found = _in_metadata(header.metadata)
    modules = {part[0] for tensor in tensors if (part := lora.part_of(tensor.name))}
    own = {f"{module}.{name}" for module in modules for name in ("alpha", "lora_alpha", "lora.alpha")}
    for tensor in [each for each in tensors if each.name.removeprefix(lora.PREFIX) in own]:
        file.seek(tensor.start)
        data, form = file.read(min(16, tensor.end - tensor.start)), _FORMATS.get(tensor.dtype)
        if tensor.dtype == "BF16":
            data, form = bytes(2) + data, "<f"
        if form and len(data) == struct.calcsize(form):
            found.append(struct.unpack(form, data)[0])
    return {alpha for alpha in map(finite, found) if alpha is not None}


def _in_metadata(metadata: Any, depth: int = 0) -> list[Any]:
    """Find the alphas in a file's metadata. A value may itself be a config in JSON."""
    found = []
    for key, value in metadata.items() if isinstance(metadata, dict) and depth < 4 else ():
        if _ALPHA_KEY.fullmatch(key):
            found.append(value)
        elif re.search("lora|peft|adapter|config", key):
            found += _in_metadata(_decoded(value), depth + 1)
    return found


def _decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
