"""Checks that the files which hold the saved weights are all there, and can be opened."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.saved_models import may_hold_weights
from asrun_verify.artifacts.weights import NAMES, entry_of, has_weights, paths_of
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.context.directory import directory_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Damaged, NotApplicable, Unobserved, Unreadable
from asrun_verify.readers.documents import read_json
from asrun_verify.readers.tensors.safetensors import read_header
from asrun_verify.readers.tensors.torch_files import read_saved, read_state
from asrun_verify.readers.text import refuse_pointer
from asrun_verify.record.file_roles import role_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.scan import shares_the_pass
from asrun_verify.values.wording import counted, listed

_SUFFIXES = (".safetensors", ".pt", ".pth", ".pth.tar", ".ckpt", ".bin")
_SHARD = r"(?s)(.*)-(\d{1,5})-of-(\d{1,5})(\.\w+)"


class ShardCount(NamedTuple):
    """How many shards of one model are there, and how many their names say that it has."""

    model: str
    found: int
    total: int


class WeightFiles(NamedTuple):
    """What came of opening the files of the saved weights."""

    paths: list[str]
    load_errors: dict[str, str]
    """The reader's error for each file or index that is cut short or malformed."""
    shards: list[ShardCount]


class WeightsIntact(Check[WeightFiles], frozen=True):
    """No file of the saved weights is truncated or malformed, and no shard is missing.

    The last checkpoint counts where nothing else was saved. A Git LFS pointer is no fault.
    """

    id = "weights_intact"
    guard = True
    rules_out = "A save, copy or download that was cut short, as by a full disk or a killed job."
    cannot_see = "Changed bytes inside a tensor, formats such as GGUF and ONNX, and older checkpoints."
    next_step = "Copy the file again from where it was saved, or export the model again from a checkpoint."

    def gather(self, sources: Sources) -> WeightFiles:
        directory = directory_of(sources)
        files, load_errors = directory.files, _errors_of_index(directory)
        paths = _weight_files(directory)
        if not (paths or load_errors):
            raise NotApplicable("no weights were saved")
        sources.cite(f"file {listed(paths, 2)}")
        for path in paths:
            with suppress(Unobserved):
                files.stream(path, _reader_of(path))
            if path in files.damaged:
                load_errors[path] = files.unreadable[path]
            elif path in files.unreadable:
                sources.gap = f"{path} was not read"
        return WeightFiles(paths, load_errors, list(_shard_counts(directory, paths)))

    def judge(self, request: Any, evidence: WeightFiles) -> Outcome:
        faults = [f"{path} cannot be loaded: {error}" for path, error in evidence.load_errors.items()]
        faults += [
            f"only {shards.found:,} of the {shards.total:,} shards of {shards.model} are there"
            for shards in evidence.shards
            if shards.found < shards.total
        ]
        whole = f"no damage in {counted(len(evidence.paths), 'weights file')}"
        return Outcome(not faults, listed(faults, 2) or whole)


def _reader_of(path: str) -> Callable[[BinaryIO, int], object]:
    """Return the reader that other checks use on this file, so that it is parsed only once."""
    if path.endswith(".safetensors"):
        return read_header
    return read_state if shares_the_pass(path) else read_saved


def _errors_of_index(directory: Directory) -> dict[str, str]:
    files, index = directory.files, entry_of(directory.files, directory.home, "model")
    if index and index.endswith(".json"):
        with suppress(Unobserved):
            files.read(index, _read_index)
        if index in files.damaged:
            return {index: files.unreadable[index]}
    return {}


def _read_index(data: bytes) -> None:
    refuse_pointer(data)
    try:
        read_json(data)
    except Unreadable as error:
        raise Damaged(str(error)) from None


def _weight_files(directory: Directory) -> list[str]:
    """List the files that a loader takes and those that the script exported, or else its last checkpoint."""
    files, loaded = directory.files, list[str]()
    for kind in NAMES:
        with suppress(Unobserved):
            loaded += filter(files.__contains__, paths_of(files, directory.home, kind))
    others = [path for path in files.tree.sizes if _holds_weights(path) and path not in loaded]
    exported = [path for path in others if role_of(path) == "shipped" and not _is_stray(directory, path)]
    exported.sort(key=lambda path: (path.count("/"), not re.fullmatch(_SHARD, path)))
    if loaded or exported:
        return loaded + exported
    return [max(others, key=_recency)] if others else []


def _holds_weights(path: str) -> bool:
    """Tell from its path whether a file holds weights.

    The suffix is not enough: token ids are kept in .bin files too, and Python's own paths in .pth files.
    """
    if not (path.endswith(_SUFFIXES) and may_hold_weights(path)) or "site-packages/" in path:
        return False
    return "pytorch_" in path or "adapter_model" in path if path.endswith(".bin") else True


def _is_stray(directory: Directory, path: str) -> bool:
    """Tell whether a file is a shard beside the main model. Unless that names it, it is another save's."""
    is_beside = path[: path.rfind("/") + 1] == directory.home and has_weights(directory.files, directory.home)
    return is_beside and bool(re.fullmatch(_SHARD, path))


def _recency(path: str) -> tuple[bool, list[int]]:
    return "last" in path, [int(number) for number in re.findall(r"\d{1,12}", path)]


def _shard_counts(directory: Directory, paths: list[str]) -> Iterator[ShardCount]:
    """Count each model's shards by their file names. `one_model` counts those of the main model's index."""
    files = directory.files
    shards = filter(None, (re.fullmatch(_SHARD, path) for path in paths if not _is_stray(directory, path)))
    for stem, total, suffix in dict.fromkeys((shard[1], shard[3], shard[4]) for shard in shards):
        yield ShardCount(stem + suffix, _shards_found(files, stem, f"-of-{total}{suffix}"), int(total))


def _shards_found(files: Files, stem: str, ending: str) -> int:
    names = (*files.tree.sizes, *files.tree.refused)
    return sum(name.startswith(f"{stem}-") and name.endswith(ending) for name in names)
