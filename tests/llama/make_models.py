"""Saves tiny models of several families, and converts each with llama.cpp's converter, in one process.

It runs in the environment that has the converter: `python make_models.py FOLDER`.
"""

import json
import random
import re
import runpy
import sys
from pathlib import Path

import peft
import sentencepiece
import tokenizers
import torch
import transformers
from conversion.base import TextModel
from safetensors.torch import load, save_file

TOKENS = 320
SIZES = {
    "vocab_size": TOKENS,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
FAMILIES = {
    "llama": {
        "rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 64},
        "tie_word_embeddings": True,
    },
    "mixtral": {"num_local_experts": 3},
    "qwen2": {},
    "qwen3_moe": EXPERTS | {"num_experts": 3},
    "gemma2": {"head_dim": 64},
    "gemma3_text": {"head_dim": 64},
    "phi3": {},
    "olmo2": {},
    "gpt2": {"n_ctx": 256},
    "bloom": {"num_key_value_heads": 4},
    "mamba": {"intermediate_size": 512},
    "deepseek_v3": EXPERTS
    | LATENT
    | {
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
    },
}
WITH_SENTENCEPIECE = ("llama", "mixtral", "gemma2", "gemma3_text", "phi3", "vision")


def save_tokenizer(folder):
    choose = random.Random(0)
    lines = (" ".join("".join(choose.choices("abcdefgh", k=4)) for _ in range(8)) for _ in range(100))
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    if folder.name in WITH_SENTENCEPIECE:
        with open(folder / "tokenizer.model", "wb") as file:
            options = {"model_type": "bpe", "vocab_size": TOKENS, "byte_fallback": True, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **options)
        (folder / "tokenizer_config.json").write_text(
            json.dumps(special | {"tokenizer_class": "LlamaTokenizer"})
        )
    else:
        own = tokenizers.ByteLevelBPETokenizer()
        own.train_from_iterator(lines, TOKENS - 16, show_progress=False, special_tokens=[*special.values()])
        transformers.PreTrainedTokenizerFast(tokenizer_object=own._tokenizer, **special).save_pretrained(
            folder
        )
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")


def moved(net, size):
    for parameter in net.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    return net


def convert(script, *words):
    sys.argv = [script, *map(str, words)]
    runpy.run_path(str(Path(sys.executable).with_name(script)), run_name="__main__")


def save_and_convert(net, folder):
    moved(net, 0.01).bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    convert("convert_hf_to_gguf.py", folder, "--outfile", f"{folder}.gguf", "--outtype", "f16")


def main(root):
    torch.manual_seed(0)
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # It refuses a BPE tokenizer that it has not seen.
    for family, options in FAMILIES.items():
        config = transformers.AutoConfig.for_model(family, **SIZES | options)
        save_and_convert(transformers.AutoModelForCausalLM.from_config(config), root / family)

    tower = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 56, "patch_size": 14, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"head_dim": 64}, vision_config=tower, mm_tokens_per_image=4
    )
    save_and_convert(transformers.Gemma3ForConditionalGeneration(config), root / "vision")
    images = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_seq_length": 4}
    # The converter knows the tower by the names in published checkpoints.
    weights = root / "vision/model.safetensors"
    renamed = {
        re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): v
        for k, v in load(weights.read_bytes()).items()
    }
    save_file(renamed, weights)
    (root / "vision/preprocessor_config.json").write_text(json.dumps(images))
    convert("convert_hf_to_gguf.py", root / "vision", "--mmproj", "--outfile", root / "mmproj-vision.gguf")

    for name, options in {"adapter": {}, "rslora": {"use_rslora": True}}.items():
        base = transformers.AutoModelForCausalLM.from_pretrained(root / "llama")
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", **options))
        moved(adapted, 0.01).save_pretrained(root / name)
        convert(
            "convert_lora_to_gguf.py",
            root / name,
            "--base",
            root / "llama",
            "--outfile",
            root / f"{name}.gguf",
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
