"""Lists and samples the tensors of every file that holds weights, whatever it is called."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from asrun_verify.artifacts import fingerprint
from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.safetensors import Tensor, read_header
from asrun_verify.readers.tensors.torch_files import read_saved
from asrun_verify.storage.parsed_files import Files

_NO_WEIGHTS = re.compile(
    r"""(?xis) .*\.(jsonl? | ya?ml | toml | [ct]sv | txt | md | jinja | py | sh | log | html? | svg | png
                   | jpe?g | gif | pdf | mp4 | wav | arrow | parquet | sig | tiktoken | lock)
      | (.*/)? (training_args | optimizer | scheduler | scaler | rng_state | random_states | tokenizer
               | spiece | sentencepiece | events\.out\.tfevents | \.git) [^/]*"""
)
_OF_TORCH = re.compile(r"(?s).*\.(pt|pth|ckpt|pth\.tar)|(.*/)?(pytorch|adapter)_model[^/]*\.bin")
_SHARD = re.compile(r"-\d+-of-\d+")
_WRAPPERS = frozenset(
    {
        "module",
        "_orig_mod",
        "base_model",
        "base_layer",
        "modules_to_save",
        "ln_tuning_layers",
        "default",
        "_modules",
        "_parameters",
    }
    | {"_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)


_Listed = tuple[str, str, Tensor | float | None]
"""An `Entry` without its path."""


class SavedTensor(NamedTuple):
    name: str
    """Without the names of wrappers."""
    dtype: str
    shape: tuple[int, ...]
    samples: frozenset[str]
    values: list[float]
    """Those at `fingerprint.few_positions`."""


class Entry(NamedTuple):
    """Says where one tensor of any dtype lies."""

    path: str
    state_dict: str
    """The keys that lead to its state dict, in a file that may hold several."""
    name: str
    """Within that state dict."""
    value: Tensor | float | None
    """One with no axes may have been read as its number. One that cannot be read is None."""


class SavedModel(NamedTuple):
    """Holds the sampled tensors of one file, or the shards of one model."""

    paths: list[str]
    tensors: list[SavedTensor]
    unread: str | None = None
    """Why some or all of its tensors could not be read."""
    damaged: bool = False
    entries: Sequence[Entry] = ()

    @property
    def path(self) -> str:
        return self.paths[0]

    @property
    def samples(self) -> set[str]:
        return {sample for tensor in self.tensors for sample in tensor.samples}


def plain_name(name: str) -> str:
    """Remove the names that DDP, torch.compile and PEFT put into a parameter's path."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def may_hold_weights(path: str) -> bool:
    return not _NO_WEIGHTS.fullmatch(path)


def saved_models(files: Files, paths: list[str]) -> list[SavedModel]:
    """Read the models in these files, and join the shards of each.

    A file that is readable and holds no weights, such as a list of losses, is left out.
    """
    shards: dict[str, list[SavedModel]] = {}
    for path in paths:
        shards.setdefault(_SHARD.sub("", path), []).append(_read(files, path))
    models = [
        SavedModel(
            [part.path for part in parts],
            [tensor for part in parts for tensor in part.tensors],
            next((part.unread for part in parts if part.unread), None),
            any(part.damaged for part in parts),
            [entry for part in parts for entry in part.entries],
        )
        for parts in shards.values()
    ]
    return [model for model in models if model.tensors or model.unread]


def _read(files: Files, path: str) -> SavedModel:
    is_safetensors = path.endswith(".safetensors")
    try:
        if not (is_safetensors or _OF_TORCH.fullmatch(path) or files.stream(path, _is_torch_archive)):
            return SavedModel([path], [], f"asrun cannot read the format of {path}")
        tensors, skipped, listed = files.stream(path, _from_safetensors if is_safetensors else _from_torch)
    except Unobserved as reason:
        return SavedModel([path], [], str(reason), path in files.damaged)
    unread = f"{path} has tensors that are quantised, or stored in a form that asrun cannot read"
    entries = [Entry(path, *each) for each in listed]
    return SavedModel([path], tensors, unread if skipped else None, entries=entries)


def _is_torch_archive(file: BinaryIO, _size: int) -> bool:
    head = file.read(512)
    return head.startswith(b"PK") and b"/data.pkl" in head


def _from_safetensors(file: BinaryIO, size: int) -> tuple[list[SavedTensor], int, list[_Listed]]:
    named: list[tuple[str, Tensor | None]] = [(tensor.name, tensor) for tensor in read_header(file, size)]
    return *_sampled(file, named), [("", name, tensor) for name, tensor in named]


def _from_torch(file: BinaryIO, size: int) -> tuple[list[SavedTensor], int, list[_Listed]]:
    listed = list(_tensors_in(read_saved(file, size, strided=True).value, "", ""))
    found = [(f"{state_dict}.{name}".strip("."), each) for state_dict, name, each in listed]
    tensors, skipped = _sampled(file, [(n, each) for n, each in found if not isinstance(each, (int, float))])
    scalars = [
        SavedTensor(plain_name(name), "F32", (), frozenset([fingerprint.sample([each])]), [each])
        for name, each in found
        if isinstance(each, float)
    ]
    return (tensors + scalars if tensors else []), skipped, listed


def _tensors_in(value: Any, state_dict: str, name: str) -> Iterator[_Listed]:
    """Yield the tensors of every state dict or module inside a value, but not an optimizer's."""
    if isinstance(value, Tensor) or (isinstance(value, str) and value == "<tensor>"):
        yield state_dict, name, value if isinstance(value, Tensor) else None
    elif isinstance(value, list) or (isinstance(value, dict) and "param_groups" not in value):
        inner = f"{state_dict}.{name}".strip(".")
        items = enumerate(value) if isinstance(value, list) else _of_a_module(value, "") or value.items()
        for key, item in items:
            if type(item) in (int, float) and isinstance(key, str):
                yield inner, key, item
            yield from _tensors_in(item, inner, str(key))


def _of_a_module(module: Any, prefix: str) -> list[tuple[str, Any]]:
    """List the parameters and buffers of a module that was saved whole, as its state dict would name them."""
    tables = "_parameters", "_buffers", "_modules"
    if not isinstance(module, dict) or not all(isinstance(module.get(table), dict) for table in tables):
        return []
    parameters, buffers, modules = (module[table] for table in tables)
    unsaved = module.get("_non_persistent_buffers_set")
    own = [
        (key, each)
        for key, each in (parameters | buffers).items()
        if not (isinstance(unsaved, list) and key in unsaved)
    ]
    inner = [pair for key, each in modules.items() for pair in _of_a_module(each, f"{prefix}{key}.")]
    return [(f"{prefix}{key}", each) for key, each in own] + inner


def _sampled(file: BinaryIO, named: list[tuple[str, Tensor | None]]) -> tuple[list[SavedTensor], int]:
    """Sample the floating-point tensors, and count the matrices that were skipped."""
    tensors, skipped = [], 0
    for name, tensor in named:
        if tensor and fingerprint.is_float(tensor) and (numel := math.prod(tensor.shape)):
            values = fingerprint.values_of(file, tensor)
            stride = fingerprint.few_positions(numel).step // fingerprint.positions(numel).step
            samples = frozenset(fingerprint.samples_of(values))
            tensors.append(
                SavedTensor(plain_name(name), tensor.dtype, tensor.shape, samples, values[::stride].tolist())
            )
        else:
            skipped += tensor is None or (len(tensor.shape) > 1 and tensor.dtype not in ("I64", "BOOL"))
    return tensors, skipped
