"""Tiny models of several families, adapted and merged by PEFT, and the verdict on such a merge."""

import copy
import warnings

import msgspec
import peft
import torch
import transformers as hf

from asrun_schema.evidence import Site, Stamp
from asrun_schema.manifest import Field, Source, Waived
from asrun_verify.context.sources import LaunchContext
from asrun_verify.judging.judge import judge_pair
from asrun_verify.record.evidence import LaunchRecord, Seen
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from asrun_verify.tensors.model_comparison import adapter_in, compare_copy, compare_merge, model_in
from asrun_verify.topics.exports.casts import WeightsKept
from asrun_verify.topics.exports.merge import MergeEqual

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(**SIZES, attention_bias=True, tie_word_embeddings=False)
    ),
    "tied": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=2, n_positions=16)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, num_local_experts=3)),
    "gpt_oss": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**SIZES, head_dim=16, num_local_experts=4)),
    "gemma3": lambda: hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(
            text_config={**SIZES, "head_dim": 16},
            vision_config={**VISION, "image_size": 28, "patch_size": 14},
            mm_tokens_per_image=4,
        )
    ),
    "vit": lambda: hf.ViTModel(hf.ViTConfig(**VISION, image_size=8, patch_size=4)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**VISION, vocab_size=96, max_position_embeddings=16)),
}


def save_base(folder, family, dtype=torch.float32):
    """Saves a model in which no two tensors are equal, as after a pretraining, and returns its class."""
    torch.manual_seed(0)
    net = FAMILIES[family]()
    for parameter in net.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    net.to(dtype).save_pretrained(folder)
    return type(net)


def save_adapter(net, folder, config, size=0.02):
    adapted = peft.get_peft_model(net, copy.deepcopy(config))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


def make_merge(folder, family, config, stored=torch.float32, loaded=None, size=0.02, prepare=None, **saving):
    """Makes `base`, `adapter` and `merged` in a folder, each by a load of its own as three scripts would."""
    kind = save_base(folder / "base", family, stored)

    def load():
        net = kind.from_pretrained(folder / "base", dtype=loaded or stored)
        return prepare(net) if prepare else net

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        save_adapter(load(), folder / "adapter", config, size)
        merged = peft.PeftModel.from_pretrained(load(), folder / "adapter").merge_and_unload()
        merged.save_pretrained(folder / "merged", **saving)


def files(folder):
    return Files(LocalTree(folder))


def judged(check, evidence):
    asked = Field("weights", None, "default", Source("a test"), Waived("a test"))
    record = LaunchRecord([], world_size=0)  # No process wrote it, and so none is missing.
    site = Site(0, evidence.name, "probe", "a test")
    record.seen[evidence.name] = [Seen(msgspec.to_builtins(evidence), site, Stamp("step", 0, 0.0), None, 1)]
    return judge_pair(check, asked, LaunchContext([asked], None, record))


def judged_merge(folder, merged="merged"):
    found, base = (model_in(files(folder / name)) for name in (merged, "base"))
    return judged(MergeEqual(), compare_merge(found, base, adapter_in(files(folder / "adapter"))).evidence)


def judged_copy(found, source):
    return judged(WeightsKept(), compare_copy(model_in(files(found)), model_in(files(source))).evidence)
