"""Lists a model's tensors as a converter sees them: with experts stacked, and under llama.cpp's names."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import gguf
import numpy as np

from asrun_verify.artifacts import lora
from asrun_verify.tensors.gguf.layouts import Computed
from asrun_verify.tensors.names import indices_of
from asrun_verify.tensors.source import InMemory, TensorSource
from asrun_verify.tensors.views import stacked

_EXPERT = re.compile(r"(.*experts?)\.(\d+)(\..*)")
_WRAPPERS = re.compile(r"^(?:(?:base_model|model|language_model|text_model|thinker|llm)\.)+")
_NO_WEIGHTS = re.compile(r".*\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)")
"""Tables that older checkpoints store, and that every loader computes for itself."""
_MOST_LAYERS = 4096
"""A config that states more is taken to have no names in llama.cpp, which leaves matching to the content."""


class Original(NamedTuple):
    """The model that a GGUF file is compared with."""

    name: str
    tensors: Mapping[str, TensorSource]
    config: dict[str, Any]
    """As `model_config.acting_values` gives it."""
    tokens: int | None = None
    """The size of its tokenizer. The embedding's later rows are padding."""
    is_gguf: bool = False
    is_computed: bool = False
    """Whether it is a base plus an adapter, which the command merged in a precision that is not known."""

    @property
    def layers(self) -> int:
        stated = self.config.get("num_hidden_layers")
        if type(stated) is int:
            return stated
        return 1 + max((layer_in(name) or 0 for name in self.tensors), default=0)


def layer_in(name: str) -> int | None:
    """Return the first index in a tensor's name."""
    return next(iter(indices_of(name)), None)


def as_converted(original: Original) -> dict[str, TensorSource]:
    """Return the tensors that a conversion takes, and those that it computes from the config."""
    if original.is_gguf:
        return dict(original.tensors)
    found: dict[str, TensorSource] = {}
    experts: dict[str, dict[int, TensorSource]] = {}
    for name, tensor in original.tensors.items():
        if expert := _EXPERT.fullmatch(name):
            experts.setdefault(expert[1] + expert[3], {})[int(expert[2])] = tensor
        elif tensor.size and not _NO_WEIGHTS.fullmatch(name):
            found[name] = tensor
    for name, by_number in experts.items():
        parts = [by_number[number] for number in sorted(by_number)]
        is_even = len({part.shape for part in parts}) == 1
        found |= {name: stacked(name, parts)} if is_even else {part.name: part for part in parts}
    if not any(map(lora.part_of, found)):
        found |= {each.name: each for each in _rope_factors(original.config)}
    return found


def _rope_factors(config: dict[str, Any]) -> Iterator[TensorSource]:
    """Compute the tensors in which GGUF keeps a scaling of the rotary frequencies."""
    rope = {key.removeprefix("rope."): value for key, value in config.items() if key.startswith("rope.")}
    try:
        factors = {
            f"rope_factors_{k}": rope[f"{k}_factor"] for k in ("long", "short") if f"{k}_factor" in rope
        }
        if rope.get("type") == "llama3":
            size, low, high = config["head_dim"], rope["low_freq_factor"], rope["high_freq_factor"]
            lengths = 2 * math.pi * rope["theta"] ** (np.arange(0, size, 2) / size)
            unscaled = ((rope["original_max_position_embeddings"] / lengths - low) / (high - low)).clip(0, 1)
            factors["rope_freqs"] = 1 / ((1 - unscaled) / rope["factor"] + unscaled)
        tensors = [InMemory(f"{name}.weight", np.array(each, "f4")) for name, each in factors.items()]
    except (KeyError, TypeError, ValueError):
        return
    yield from map(Computed, tensors)


def names_in_gguf(names: Iterable[str], architecture: str, layers: int) -> dict[str, str]:
    """Translate the names that llama.cpp's package knows in this architecture."""
    known = _name_map(architecture, layers)
    found = {}
    for name in names if known else ():
        module, ending = _module_and_ending(name)
        bare = _WRAPPERS.sub("", module).replace(".base_layer", "")
        mixtral = bare.replace("block_sparse_moe.experts", "feed_forward.experts")
        if own := next(filter(None, map(known.get, (module, f"model.{bare}", bare, mixtral))), None):
            found[name] = own + ending
    return found


def _module_and_ending(name: str) -> tuple[str, str]:
    if (part := lora.part_of(name)) and part[1] in ("A", "B"):
        return part[0], f".weight.lora_{part[1].lower()}"
    module, _, last = name.rpartition(".")
    return (module, f".{last}") if last in ("weight", "bias") else (name, "")


@lru_cache(maxsize=4)
def _name_map(architecture: str, layers: int) -> dict[str, str]:
    """Return llama.cpp's name for each module. A projector's names vary too much to go by."""
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items() if each in gguf.MODEL_TENSORS}
    if architecture not in known or architecture == "clip" or layers > _MOST_LAYERS:
        return {}
    mapping = gguf.get_tensor_name_map(known[architecture], layers).mapping
    return {module: name for module, (_, name) in mapping.items()}
