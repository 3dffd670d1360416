"""Finds the weights in a folder, as a loader would find them: one file or shards, a model or an adapter."""

import hashlib
from typing import BinaryIO, Literal, NamedTuple

import msgspec

from asrun_verify.errors import Unobserved, Unreadable
from asrun_verify.readers.tensors.safetensors import Tensor, read_header
from asrun_verify.readers.tensors.torch_files import read_state
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.scan import (
    BLOCK,
    CHUNK,
    FileScan,
    TensorScan,
    inspect_block,
    shares_the_pass,
    tensor_digest,
)

Kind = Literal["model", "adapter"]
NAMES: dict[Kind, list[str]] = {
    "model": [
        *("model.safetensors", "model.safetensors.index.json"),
        *("pytorch_model.bin", "pytorch_model.bin.index.json"),
        *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json"),
    ],
    "adapter": ["adapter_model.safetensors", "adapter_model.bin"],
}
"""In the order in which loaders look for them."""


class Stored(NamedTuple):
    """Holds a tensor, and the file that holds it."""

    path: str
    tensor: Tensor


def entry_of(files: Files, folder: str, kind: Kind) -> str | None:
    """Return the file or index that a loader opens first."""
    return next((folder + name for name in NAMES[kind] if folder + name in files), None)


def has_weights(files: Files, folder: str) -> bool:
    return any(entry_of(files, folder, kind) for kind in NAMES)


def weight_map(files: Files, index: str) -> dict[str, str]:
    """Return the path of each tensor's shard."""
    document = files.document(index)
    shards = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(shards, dict):
        raise Unobserved(f"{index} has no weight_map")
    return {name: index[: index.rfind("/") + 1] + str(shard) for name, shard in shards.items()}


def paths_of(files: Files, folder: str, kind: Kind) -> list[str]:
    entry = entry_of(files, folder, kind)
    if entry is None or not entry.endswith(".json"):
        return [entry] if entry else []
    return sorted(set(weight_map(files, entry).values()))


def tensors_in(files: Files, paths: list[str]) -> dict[str, Stored]:
    """List the tensors of these files, from the headers alone. Raises `Unobserved` if a file is absent or
    unreadable.
    """
    return {tensor.name: Stored(path, tensor) for path in paths for tensor in _header(files, path)}


def stored(files: Files, folder: str, kind: Kind) -> dict[str, Stored]:
    return tensors_in(files, paths_of(files, folder, kind))


def _header(files: Files, path: str) -> list[Tensor]:
    return files.stream(path, read_header if path.endswith(".safetensors") else read_state)


def scanned(files: Files, paths: list[str]) -> dict[str, TensorScan]:
    """Return what each tensor holds, and its digest, from the seal's pass over the bytes
    where that can be.
    """
    tensors_in(files, paths)
    passed = files.scanner.scan(filter(shares_the_pass, paths))
    return {scan.tensor.name: scan for path in paths for scan in _scans(files, path, passed.get(path))}


def _scans(files: Files, path: str, passed: FileScan | None) -> list[TensorScan]:
    if passed and passed.problem:
        raise Unobserved(f"{path} cannot be read: {passed.problem}")
    if passed and (path.endswith(".safetensors") or any(scan.digest for scan in passed.tensors)):
        return passed.tensors
    if files.tree.skips(path):
        raise Unobserved(f"--quick left the content of {path} unread")
    return [msgspec.structs.replace(scan, path=path) for scan in files.stream(path, _scan_pickled)]


def _scan_pickled(file: BinaryIO, size: int) -> list[TensorScan]:
    scans = [TensorScan(tensor, "") for tensor in read_state(file, size)]
    if (
        sum({(s.tensor.start, s.tensor.end): s.tensor.end - s.tensor.start for s in scans}.values())
        > 4 * size
    ):
        raise Unreadable("its tensors overlap many times over")
    done: dict[tuple[int, int], TensorScan] = {}
    for scan in scans:
        first = done.setdefault((scan.tensor.start, scan.tensor.end), scan)
        if first is scan:
            _scan_tensor(file, scan)
        scan.finite, scan.zero, scan.digest = first.finite, first.zero, first.digest
    return scans


def _scan_tensor(file: BinaryIO, scan: TensorScan) -> None:
    digests, end = [], scan.tensor.end
    for chunk in range(file.seek(scan.tensor.start), end, CHUNK):
        digest = hashlib.sha256()
        for position in range(chunk, min(chunk + CHUNK, end), BLOCK):
            block = file.read(min(BLOCK, end - position))
            digest.update(block)
            inspect_block(scan, memoryview(block))
        digests.append(digest.hexdigest())
    scan.digest = tensor_digest(digests)


def shipped_paths(files: Files, folder: str = "") -> list[str]:
    return [path for kind in NAMES for path in paths_of(files, folder, kind)]


def saved_weights(files: Files, folder: str = "") -> dict[str, TensorScan]:
    """Return every tensor of the model and the adapter, by name. `Directory.home` names the folder of the
    saved model.
    """
    return scanned(files, shipped_paths(files, folder))
