"""Tiny models of several families, and a converter that treats each as llama.cpp's does."""

import json
from pathlib import Path

import gguf
import msgspec
import numpy as np
from safetensors.numpy import save_file

from asrun_schema.evidence import Site, Stamp
from asrun_schema.manifest import Field, Source, Unpaired
from asrun_verify.artifacts.gguf_files import models_in
from asrun_verify.artifacts.model_config import acting_values
from asrun_verify.context.sources import LaunchContext
from asrun_verify.judging import judge
from asrun_verify.record.evidence import LaunchRecord, Seen
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from asrun_verify.tensors.gguf.comparing import compared
from asrun_verify.tensors.gguf.originals import Original
from asrun_verify.tensors.source import InMemory
from asrun_verify.topics.exports.gguf_tensors import GgufTensors

FAMILIES = ("llama", "gemma3", "qwen3moe", "phi3", "gpt2")
WIDTH, HEADS, LAYERS, TOKENS, EXPERTS = 64, 4, 2, 96, 3
CONFIG = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "head_dim": 16, "num_hidden_layers": LAYERS}
SQUARE, NARROW, VECTOR = (WIDTH, WIDTH), (WIDTH // 2, WIDTH), (WIDTH,)
ATTENTION = {
    "input_layernorm": ("attn_norm", VECTOR),
    "post_attention_layernorm": ("ffn_norm", VECTOR),
    "self_attn.q_proj": ("attn_q", SQUARE),
    "self_attn.k_proj": ("attn_k", NARROW),
    "self_attn.v_proj": ("attn_v", NARROW),
    "self_attn.o_proj": ("attn_output", SQUARE),
}
MLP = {f"mlp.{part}_proj": (f"ffn_{part}", SQUARE) for part in ("gate", "up", "down")}
OF_A_LAYER = {
    "llama": ATTENTION | MLP,
    "gemma3": ATTENTION
    | MLP
    | {
        "post_attention_layernorm": ("post_attention_norm", VECTOR),
        "pre_feedforward_layernorm": ("ffn_norm", VECTOR),
        "self_attn.q_norm": ("attn_q_norm", (16,)),
    },
    "qwen3moe": ATTENTION
    | {"mlp.gate": ("ffn_gate_inp", (EXPERTS, WIDTH))}
    | {
        f"mlp.experts.{number}.{part}_proj": (f"ffn_{part}_exps", SQUARE)
        for number in range(EXPERTS)
        for part in ("gate", "up", "down")
    },
    "phi3": {
        "input_layernorm": ("attn_norm", VECTOR),
        "self_attn.qkv_proj": ("attn_qkv", (2 * WIDTH, WIDTH)),
        "mlp.gate_up_proj": ("ffn_up", (2 * WIDTH, WIDTH)),
        "mlp.down_proj": ("ffn_down", SQUARE),
    },
    "gpt2": {
        "ln_1": ("attn_norm", VECTOR),
        "attn.c_attn": ("attn_qkv", (WIDTH, 3 * WIDTH)),
        "attn.c_proj": ("attn_output", SQUARE),
        "mlp.c_fc": ("ffn_up", SQUARE),
    },
}


def table(family):
    """Each tensor's name in transformers, with its name in GGUF and its shape."""
    top, layers = (
        ("transformer.wte", "transformer.h") if family == "gpt2" else ("model.embed_tokens", "model.layers")
    )
    rows = {top: ("token_embd", (TOKENS, WIDTH))}
    rows |= {} if family in ("gemma3", "gpt2") else {"lm_head": ("output", (TOKENS, WIDTH))}
    for layer in range(LAYERS):
        for own, (name, shape) in OF_A_LAYER[family].items():
            rows[f"{layers}.{layer}.{own}"] = (f"blk.{layer}.{name}", shape)
    return {f"{own}.weight": (f"{name}.weight", shape) for own, (name, shape) in rows.items()}


def model(family, seed=0):
    random = np.random.default_rng(seed)
    return {name: random.normal(0, 0.05, shape).astype("f4") for name, (_, shape) in table(family).items()}


def trained(base, size, seed=1):
    random = np.random.default_rng(seed)
    return {
        name: each + random.normal(0, size, each.shape).astype("f4") * (each.ndim > 1)
        for name, each in base.items()
    }


def paired(matrix):
    return matrix.reshape(-1, 2, 8, matrix.shape[-1]).swapaxes(1, 2).reshape(matrix.shape)


def converted(family, tensors):
    parts = {}
    for own, (name, _) in table(family).items():
        values = tensors[own].copy()
        if family == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            values = paired(values)
        elif family == "gemma3" and values.ndim == 1:
            values += 1
        elif family == "gpt2" and name.startswith("blk."):
            values = values.T.copy()
        parts.setdefault(name, []).append(values)
    return {name: np.stack(each) if "_exps" in name else each[0] for name, each in parts.items()}


def write(path, family, tensors, kind, more=lambda writer: None):
    Path(path).parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, family)
    writer.add_head_count(HEADS)
    more(writer)
    for name, values in tensors.items():
        own = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        with np.errstate(all="ignore"):
            writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save(folder, tensors, config=CONFIG):
    Path(folder).mkdir()
    save_file(tensors, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(json.dumps(config))


def original(name, tensors, config=CONFIG):
    values = {own: InMemory(own, each) for own, each in tensors.items()}
    return Original(name, values, acting_values(config), TOKENS - 8)


def verdict_on(*evidence):
    """Judge the measurements as the verifier does, after they have been stored."""
    record, stamp = LaunchRecord([], world_size=0), Stamp("step", 0, 0.0)
    for each in evidence:
        seen = Seen(msgspec.to_builtins(each), Site(0, each.name, "probe", "the step"), stamp, None, 1)
        record.seen.setdefault(each.name, []).append(seen)
    field = Field("weights", None, "default", Source("checked by default"), Unpaired())
    return judge.judge_pair(GgufTensors(), field, LaunchContext([field], None, record))


def judged(path, source, base=None, config=CONFIG):
    (found,) = models_in(Files(LocalTree(path)))
    base = None if base is None else original("base", base, config)
    return verdict_on(compared(found, [original("source", source, config)], base))
