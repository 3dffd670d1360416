"""Reduces a model's config to the values that act on its outputs, spelled alike for every release."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from asrun_verify.artifacts.gguf_files import GgufModel

_HARMLESS = r"""(?x)
      _.* | .*(dropout|pdrop|layerdrop|drop_path|jitter|loss|checkpointing|_version|implementation).*
    | (bos|eos|pad|sep|unk|forced_bos|forced_eos)_token_id | init(ializer)?_.* | return_dict.* | use_cache
    | output_(attentions|hidden_states|router_logits|scores|past) | (torch_)?dtype | use_bfloat16
    | torchscript | (quantization|compression)_config | pretraining_tp | chunk_size_feed_forward | unsloth.*
    | label2id | problem_type | task_specific_params | pruned_heads | reference_compile | is_training
    | (max|min)_length | max_seq_length | do_sample | temperature | top_p | typical_p | num_beam.*
    | .*_penalty | .*_ngram_size | early_stopping | num_return_sequences | .*suppress_tokens | bad_words_ids
    | remove_invalid_values | (num_)?logits_to_keep | mask_(time|feature)_.* | apply_spec_augment"""
_NAMES_A_CHOICE = r".*(_types?|_act|activation.*|_func|_method)"
"""Other texts are left out. They are paths and labels, and may be private."""
_SAME_KEY = {
    **dict.fromkeys(("num_local_experts", "n_routed_experts"), "num_experts"),
    **dict.fromkeys(("hidden_activation", "activation_function"), "hidden_act"),
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
}
_SAME_CHOICE = {
    **dict.fromkeys(("gelu_new", "gelu_fast"), "gelu_pytorch_tanh"),
    "swish": "silu",
    "su": "longrope",
    "mrope": "default",
}
_ROPE_KEYS = {
    **dict.fromkeys(("rope_theta", "rotary_emb_base", "global_rope_theta"), "theta"),
    **dict.fromkeys(("rope_local_base_freq", "local_rope_theta"), "sliding.theta"),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct"), "partial_rotary_factor"),
    "original_max_position_embeddings": "original_max_position_embeddings",
}
_IN_GGUF = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.theta": "rope.freq_base",
    "rope.sliding.theta": "rope.freq_base_swa",
    "rope.factor": "rope.scaling.factor",
    "rope.original_max_position_embeddings": "rope.scaling.original_context_length",
}


def acting_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a transformers config. A language model's values come to the top, and `rope.` has its own."""
    own = dict(config)
    if isinstance(text := own.pop("text_config", None), Mapping):
        own |= {
            k: v for k, v in text.items() if k not in own or k not in ("model_type", "tie_word_embeddings")
        }
    values = _rope(own)
    if labels := _labels(own.pop("id2label", None)):
        values["id2label"] = labels
    for key in sorted(own, key=lambda key: key in _SAME_KEY):
        name, value = _SAME_KEY.get(key, str(key)), own[key]
        if re.fullmatch(_HARMLESS, name) or (value is None and name in values):
            continue
        if isinstance(value, Mapping):
            values |= {f"{name}.{inner}": each for inner, each in acting_values(value).items()}
        elif _is_plain(name, value):
            values[name] = _SAME_CHOICE.get(value, value) if isinstance(value, str) else value
    return _with_derived(values)


def _is_plain(name: str, value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(_is_plain(name, each) for each in value)
    if isinstance(value, str):
        return bool(re.fullmatch(_NAMES_A_CHOICE, name) and re.fullmatch(r"[\w.-]{1,40}", value))
    return value is None or isinstance(value, (int, float))


def _labels(names: Any) -> str | None:
    """Digest a classifier's labels, unless they are the library's placeholders."""
    labels = sorted((str(k), str(v)) for k, v in names.items()) if isinstance(names, Mapping) else []
    if all(label == f"LABEL_{number}" for number, label in labels):
        return None
    return hashlib.sha256(repr(labels).encode()).hexdigest()[:12]


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Take the rotary settings out of a config. transformers 4 and 5 keep them under different keys."""
    rope = {name: config.pop(key) for key, name in _ROPE_KEYS.items() if key in config}
    for given in (config.pop("rope_parameters", None), config.pop("rope_scaling", None)):
        given = given if isinstance(given, Mapping) else {}
        for prefix, part in (
            ("", given),
            ("", given.get("full_attention")),
            ("sliding.", given.get("sliding_attention")),
        ):
            for key, value in sorted(part.items(), reverse=True) if isinstance(part, Mapping) else ():
                if _is_plain(f"_{key}", value):
                    rope[prefix + key.removeprefix("rope_")] = value
    rope = {key: value for key, value in rope.items() if value is not None}
    if rope:
        kind = str(rope.get("type", "default"))
        rope["type"] = _SAME_CHOICE.get(kind, kind)
    return {f"rope.{key}": value for key, value in rope.items()}


def _with_derived(values: dict[str, Any]) -> dict[str, Any]:
    """Fill in what one release states, and another leaves to be worked out."""
    heads, width = values.get("num_attention_heads"), values.get("hidden_size")
    if type(heads) is int and type(width) is int and heads > 0:
        for key, derived in (("head_dim", width // heads), ("num_key_value_heads", heads)):
            if key in values and values[key] is None:
                values[key] = derived
    if values.get("use_sliding_window") is False:
        values["sliding_window"] = None
        values.pop("max_window_layers", None)
    return values


def values_in_gguf(model: GgufModel) -> dict[str, Any]:
    """Return the values that a GGUF file states, under the names that `acting_values` gives them."""
    stated = {name: model.setting(key) for name, key in _IN_GGUF.items()}
    values = {name: value for name, value in stated.items() if type(value) in (int, float)}
    if type(extra := model.setting("nextn_predict_layers")) is int and "num_hidden_layers" in values:
        values["num_hidden_layers"] -= extra
    if model.setting("attention.kv_lora_rank"):  # Latent attention is stored as one wide head.
        values = {
            name: each for name, each in values.items() if name not in ("head_dim", "num_key_value_heads")
        }
    if "num_attention_heads" in values:
        scaling = model.setting("rope.scaling.type")
        values["rope.type"] = scaling if scaling in ("linear", "yarn", "longrope") else "default"
    return {name: value for name, value in values.items() if value or name == "rope.type"}
