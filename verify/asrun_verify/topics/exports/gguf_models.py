"""Reads the models in a directory's GGUF files, and gives llama.cpp's names for a source's tensors."""

import re
from typing import Any, NamedTuple

from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.gguf import GgufTensor, head_of, read_header
from asrun_verify.storage.parsed_files import Files

QUANTIZATION = re.compile(r"b?f16|f32|[it]?q\d(_[a-z0-9]+){1,2}", re.IGNORECASE)
_OF_THE_MODEL = {"embed_tokens": "token_embd", "lm_head": "output", "norm": "output_norm"}
_OF_A_LAYER = {
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}


class GgufEntry(NamedTuple):
    """A tensor's header, and the file that holds it."""

    path: str
    tensor: GgufTensor


class GgufModel(NamedTuple):
    """A model in one GGUF file, or in the parts of one that was split."""

    path: str
    values: dict[str, Any]
    tensors: dict[str, GgufEntry]

    def head(self, files: Files, name: str) -> list[float]:
        """Read a tensor's first values. The list is empty if its type cannot be decoded."""
        path, tensor = self.tensors[name]
        with files.tree.open(path) as file:
            return head_of(file, tensor)


def models_in(files: Files) -> list[GgufModel]:
    """Read the models, but not image projectors or adapters. Raises `Unobserved` if there is none."""
    models: dict[str, GgufModel] = {}
    for path in (path for path in files.tree.sizes if path.endswith(".gguf")):
        header = files.stream(path, read_header)
        model = models.setdefault(re.sub(r"-\d+-of-\d+\.gguf$", "", path), GgufModel(path, header.values, {}))
        model.tensors.update({name: GgufEntry(path, tensor) for name, tensor in header.tensors.items()})
    kept = [
        model
        for model in models.values()
        if model.values.get("general.architecture") != "clip"
        and model.values.get("general.type") != "adapter"
    ]
    if not kept:
        raise Unobserved("no GGUF file holds a whole model")
    return kept


def cited_models(sources: Sources) -> list[GgufModel]:
    """Read the models of the launch's directory, and cite their files."""
    models = models_in(sources.files)
    for model in models:
        sources.cite(f"file {model.path}")
    return models


def name_in_gguf(name: str) -> str | None:
    """Translate a tensor's name, for the decoders that are laid out as Llama is, which most are."""
    module, _, part = re.sub(r"^((language_)?model\.)+", "", name).rpartition(".")
    if layer := re.fullmatch(r"layers\.(\d+)\.(.*)", module):
        return f"blk.{layer[1]}.{_OF_A_LAYER[layer[2]]}.{part}" if layer[2] in _OF_A_LAYER else None
    return f"{_OF_THE_MODEL[module]}.{part}" if module in _OF_THE_MODEL else None
