"""Sorts the tensors of a PEFT adapter by what a merge does with each, and reads the options that matter."""

import math
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from asrun_verify.artifacts import lora
from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.elements import Values
from asrun_verify.tensors.source import TensorSource
from asrun_verify.tensors.updates import Factors, leading_part, principal_part
from asrun_verify.values.numbers import finite

Parts = dict[str, TensorSource]
"""One module's tensors in an adapter, by PEFT's word for each, such as `lora_A` or `lora_B.bias`."""
_PART = re.compile(
    r"(.*?)\.(?:token_adapter\.)?(lora_\w+|ia3_l|trainable_tokens_delta)\b.*?(\.bias)?", re.DOTALL
)
_METHODS = ("LORA", "IA3", "TRAINABLE_TOKENS")
_OTHER_ARITHMETIC = ("layer_replication", "kasa_config", "use_bdlora", "use_qalora", "arrow_config")
"""With any of these options, a merge is not the base plus the product of the adapter's two matrices."""
_UNREPEATABLE = re.compile(r"pissa_niter.*|corda|astra|lora_ga|loftq")
"""These initialisations change the base in a way that depends on data, on chance or on a quantiser."""


def part_of(name: str) -> tuple[str, str] | None:
    """Split a name into the adapted module and PEFT's word for the tensor, if it is an adapter's own."""
    match = _PART.fullmatch(name.removeprefix(lora.PREFIX))
    return (match[1], match[2] + (match[3] or "")) if match else None


class AdapterParts:
    """An adapter's tensors: the parts of each adapted module, and the model's own that it holds whole."""

    def __init__(self, tensors: Mapping[str, TensorSource], config: Mapping[str, Any]) -> None:
        self.config = config
        self.modules: dict[str, Parts] = {}
        self.whole: dict[str, TensorSource] = {}
        for name, tensor in tensors.items():
            if part := part_of(name):
                self.modules.setdefault(part[0], {})[part[1]] = tensor
            else:
                self.whole[name.removeprefix(lora.PREFIX).replace(".token_adapter.", ".")] = tensor
        self.values: Callable[[TensorSource], Values] = lru_cache(maxsize=4)(TensorSource.whole)
        """Reads one of the adapter's matrices. The last few are kept, since all experts share theirs."""

    def unsupported(self) -> str | None:
        """Say why no merge of this adapter can be worked out, if that is so."""
        if (method := str(self.config.get("peft_type", "LORA")).strip().upper()) not in _METHODS:
            return f"asrun cannot work out the merge of an adapter of the type {method[:40]}"
        if option := next(filter(self.config.get, _OTHER_ARITHMETIC), None):
            return f"asrun cannot work out the merge of an adapter with {option}"
        return None

    def scale(self, target: str, rank: int) -> float:
        """Return the number by which a module's or a parameter's product is multiplied."""
        default = self.config.get("lora_alpha", 8)
        if (alpha := finite(lora.for_module(self.config.get("alpha_pattern"), target, default))) is None:
            raise Unobserved("the adapter's lora_alpha is not a number")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def product(self, down: TensorSource, up: TensorSource, scale: float, is_transposed: bool) -> Factors:
        """Return the scaled product of a module's two matrices. A convolution's kernel counts as inputs."""
        left, right = (self.values(each).reshape(each.shape[0], -1) for each in (up, down))
        factors = Factors(left * np.float32(scale), right)
        return factors.transposed() if is_transposed else factors

    def initial(self, rank: int, scale: float, is_transposed: bool) -> Callable[[Values], Factors] | None:
        """Return what works out the product that loading the adapter takes out of a linear layer, if any."""
        method = str(self.config.get("init_lora_weights")).lower()
        if _UNREPEATABLE.fullmatch(method):
            raise Unobserved(
                f"init_lora_weights={method[:40]} changes the base in a way that asrun cannot repeat"
            )
        if method == "pissa":
            return partial(principal_part, rank=rank)
        if method == "olora" and is_transposed:
            return lambda matrix: leading_part(matrix.T, rank, scale).transposed()
        return partial(leading_part, rank=rank, scale=scale) if method == "olora" else None

    def token_indices(self, module: str) -> list[int]:
        """Return the tokens whose rows of this module were trained."""
        indices = self.config.get("trainable_token_indices") or self.config.get("token_indices")
        if isinstance(indices, dict):
            own = (each for name, each in indices.items() if module.endswith(name))
            indices = next(own, next(iter(indices.values())))  # A tied head follows the embedding.
        if not isinstance(indices, list) or not all(type(index) is int and index >= 0 for index in indices):
            raise Unobserved("the adapter's config does not list the trained tokens")
        return indices
