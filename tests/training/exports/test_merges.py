"""Each kind of merge that PEFT makes is base plus adapter, and no damaged one is."""

import pytest

pytest.importorskip("peft")

import json
import random
import shutil

import peft
import torch
import transformers
from merged_models import judged_copy, judged_merge, make_merge, save_adapter, save_base
from safetensors.torch import load_file, save_file

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
ATTENTION = ["q_proj", "v_proj"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def lora(targets=ATTENTION, **options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": targets, **options})


def resized(net):
    net.resize_token_embeddings(100, mean_resizing=False)
    return net


def as_a_classifier(net):
    return transformers.AutoModelForSequenceClassification.from_pretrained(net.name_or_path, dtype=net.dtype)


MERGES = {
    "patterns": (
        "llama",
        lora("all-linear", use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"up_proj": 3}),
    ),
    "biases": ("llama", lora(lora_bias=True, bias="all")),
    "whole modules": ("llama", lora(modules_to_save=["lm_head", "embed_tokens", "input_layernorm"])),
    "embedding and head": ("llama", lora(["embed_tokens", "lm_head"])),
    "tokens": ("llama", lora(trainable_token_indices=[3, 95, 7])),
    "only tokens": (
        "llama",
        peft.TrainableTokensConfig(target_modules=["embed_tokens"], token_indices=[1, 5]),
    ),
    "resized": ("llama", lora([*ATTENTION, "embed_tokens", "lm_head"]), {"prepare": resized}),
    "new tokens": ("tied", lora(trainable_token_indices=[96, 97, 98, 99]), {"prepare": resized}),
    "dora": ("llama", lora([*ATTENTION, "embed_tokens"], use_dora=True)),
    "pissa": ("llama", lora(init_lora_weights="pissa")),
    "olora": ("llama", lora(init_lora_weights="olora")),
    "ia3": (
        "llama",
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ),
    "tied head": ("tied", lora([*ATTENTION, "lm_head"])),
    "tied embedding": ("tied", lora([*ATTENTION, "embed_tokens"])),
    "tied, both": ("tied", lora(["embed_tokens", "lm_head"])),
    "tied, saved whole": ("tied", lora(modules_to_save=["embed_tokens", "lm_head"])),
    "tied, head saved": ("tied", lora(modules_to_save=["lm_head"])),
    "tied, embedding saved": ("tied", lora(modules_to_save=["embed_tokens"])),
    "inputs first": ("gpt2", lora(["c_attn", "c_proj"], fan_in_fan_out=True)),
    "inputs first, dora": ("gpt2", lora(["c_attn", "c_proj"], use_dora=True)),
    "inputs first, olora": ("gpt2", lora(["c_attn", "c_proj"], init_lora_weights="olora")),
    "inputs first, ia3": ("gpt2", peft.IA3Config()),
    "convolution": ("vit", lora(["projection"])),
    "convolution, dora": ("vit", lora(["projection"], use_dora=True)),
    "renamed layers": ("vit", lora("all-linear")),
    "two towers": (
        "gemma3",
        lora([*ATTENTION, "up_proj"], modules_to_save=["input_layernorm", "multi_modal_projector"]),
    ),
    "new head": ("llama", lora(task_type="SEQ_CLS"), {"prepare": as_a_classifier}),
    "experts": ("mixtral", lora(**EXPERTS, rank_pattern={"down_proj": 2})),
    "experts, saved stacked": ("mixtral", lora(**EXPERTS), {"save_original_format": False}),
    "experts, by their old names": ("mixtral", lora(["w1", "w2", "w3", "gate"])),
    "experts, stored stacked": ("gpt_oss", lora(**EXPERTS)),
}


def merge_of(kind, folder, **options):
    family, config, *more = MERGES[kind]
    if kind.startswith("experts") and transformers.__version__ < "5":
        pytest.skip("transformers 4 has a module for each expert")
    if kind == "inputs first, olora" and peft.__version__ < "0.19":
        pytest.skip("this PEFT fails to merge it")
    make_merge(folder, family, config, **{**(more[0] if more else {}), **options})
    return folder


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("kind", MERGES)
def test_pefts_merge_is_confirmed_and_the_base_is_not(tmp_path, kind):
    stored = [F32, BF16][list(MERGES).index(kind) % 2]
    found = judged_merge(merge_of(kind, tmp_path, stored=stored))
    assert found.verdict == "confirmed", found.observed
    assert found.figures["update_kept"] > 0.95
    assert judged_merge(tmp_path, "base").verdict == "contradicted"


@pytest.mark.parametrize(
    ("stored", "loaded"), [(F32, BF16), (F32, F16), (BF16, F16), (F16, BF16), (BF16, F32)]
)
@pytest.mark.parametrize("kind", ["whole modules", "dora", "pissa"])
def test_a_cast_at_loading_and_another_at_saving_are_rounding(tmp_path, kind, stored, loaded):
    merge_of(kind, tmp_path, stored=stored, loaded=loaded)
    assert (found := judged_merge(tmp_path)).verdict == "confirmed", found.observed
    edit(tmp_path / "merged", lambda tensors: tensors.update({n: t.to(stored) for n, t in tensors.items()}))
    assert (found := judged_merge(tmp_path)).verdict == "confirmed", found.observed


def test_pissa_that_was_converted_is_plain_lora(tmp_path):
    kind = save_base(tmp_path / "base", "llama")
    adapted = save_adapter(kind.from_pretrained(tmp_path / "base"), tmp_path / "start", MERGES["pissa"][1], 0)
    adapted.peft_config["default"].init_lora_weights = True
    adapted.save_pretrained(tmp_path / "start")
    for parameter in (each for each in adapted.parameters() if each.requires_grad):
        parameter.data += 0.02 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "adapter", path_initial_model_for_weight_conversion=tmp_path / "start")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert judged_merge(tmp_path).verdict == "confirmed"


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (peft.LoHaConfig(r=2, target_modules=ATTENTION), "of the type LOHA"),
        (lora(init_lora_weights="pissa_niter_2"), "pissa_niter_2 changes the base"),
    ],
)
def test_a_merge_that_cannot_be_worked_out_is_unobserved_with_the_reason(tmp_path, config, reason):
    make_merge(tmp_path, "llama", config)
    found = judged_merge(tmp_path)
    assert (found.verdict, reason in found.observed) == ("unobserved", True)


def test_a_merge_says_how_much_of_the_update_it_kept(tmp_path):
    make_merge(tmp_path, "llama", lora(), BF16, size=1e-5)
    lost = judged_merge(tmp_path)
    assert (lost.verdict, lost.figures["update_kept"] < 0.5) == ("confirmed", True)
    assert "rounding to bfloat16 kept only" in lost.warning
    assert judged_merge(tmp_path, "base").verdict == "contradicted"

    make_merge(tmp_path, "llama", lora(), BF16, F32, size=1e-5)
    kept = judged_merge(tmp_path)
    assert (kept.warning, kept.observed.endswith("float32 kept 100% of the update")) == (None, True)


def test_a_merge_into_a_matrix_that_the_embedding_and_the_head_share_is_warned_of(tmp_path):
    merge_of("tied embedding", tmp_path)
    edit(tmp_path / "merged", lambda tensors: tensors.pop("lm_head.weight", None))
    config = tmp_path / "merged/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    assert "share one matrix" in judged_merge(tmp_path).warning


@pytest.mark.skipif(not hasattr(peft.LoraConfig, "ensure_weight_tying"), reason="an option of later PEFT")
@pytest.mark.skipif(peft.__version__ < "0.19", reason="this PEFT ties only modules_to_save")
def test_one_adapter_for_a_tied_embedding_and_head_counts_once(tmp_path):
    """Some releases of PEFT add it twice, and the merged model then answers differently."""
    kind, ids = save_base(tmp_path / "base", "tied"), torch.arange(8)[None]
    config = lora(["embed_tokens"], ensure_weight_tying=True)
    adapted = save_adapter(kind.from_pretrained(tmp_path / "base"), tmp_path / "adapter", config)
    before, merged = adapted(ids).logits, adapted.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    is_right = torch.allclose(merged(ids).logits, before, atol=1e-4)
    assert judged_merge(tmp_path).verdict == ("confirmed" if is_right else "contradicted")


def test_tables_that_a_model_computes_may_be_dropped_and_nothing_else(tmp_path):
    save_base(tmp_path / "new", "llama")
    tables = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": 1e4 ** -(torch.arange(8) / 8),
        "model.position_ids": torch.arange(16)[None],
        "model.layers.0.attn.bias": torch.ones(1, 1, 8, 8).tril(),
        "model.layers.0.attn.masked_bias": torch.tensor(-1e4),
    }
    edit(shutil.copytree(tmp_path / "new", tmp_path / "old"), lambda tensors: tensors.update(tables))
    assert judged_copy(tmp_path / "new", tmp_path / "old").verdict == "confirmed"
    edit(
        tmp_path / "old",
        lambda tensors: tensors.update({"model.layers.0.attn.bias": torch.randn(1, 1, 8, 8)}),
    )
    assert judged_copy(tmp_path / "new", tmp_path / "old").verdict == "contradicted"


def test_a_merge_into_a_base_that_went_through_four_bits_is_unobserved(tmp_path):
    def quantise(net):
        levels = torch.tensor([0, 0.0625, 2, 3, 4, 6, 8, 12]) / 12
        for name, parameter in net.named_parameters():
            if name.endswith("proj.weight"):
                blocks = parameter.data.view(-1, 64)
                scales = blocks.abs().amax(1, keepdim=True)
                nearest = ((blocks / scales).abs()[..., None] - levels).abs().argmin(-1)
                blocks.copy_(levels[nearest] * scales * blocks.sign())
        return net

    make_merge(tmp_path, "llama", lora(), prepare=quantise)
    found = judged_merge(tmp_path)
    assert (found.verdict, found.observed.startswith("the base was loaded in four bits")) == (
        "unobserved",
        True,
    )


def damage_a_range(tensors, name, chance):
    values = tensors[name].view(-1)
    start = chance.randrange(len(values))
    part = values[start : start + chance.choice([1, 1, 7, len(values)])]
    part.copy_(chance.choice([part + 0.05 * (1 + part.abs()), part * torch.nan, part * 0 + 3]))


def swap(tensors, name, chance):
    alike = [other for other in tensors if tensors[other].shape == tensors[name].shape]
    other = chance.choice([each for each in alike if not torch.equal(tensors[each], tensors[name])] or [None])
    if other is None:
        damage_a_range(tensors, name, chance)
    else:
        tensors[name], tensors[other] = tensors[other], tensors[name]


DAMAGE = {
    "a range": damage_a_range,
    "swapped": swap,
    "dropped": lambda tensors, name, _: tensors.pop(name),
    "substituted": lambda tensors, name, _: tensors.update({name: 0.02 * torch.randn_like(tensors[name])}),
    "cut": lambda tensors, name, _: tensors.update({name: tensors[name][:-1]}),
    "added": lambda tensors, name, _: tensors.update({f"{name}_2": torch.randn_like(tensors[name])}),
}


@pytest.mark.parametrize(
    "kind",
    [
        "patterns",
        "dora",
        "tied, saved whole",
        "inputs first",
        "two towers",
        "experts",
        "experts, saved stacked",
    ],
)
def test_no_damage_to_any_tensor_is_confirmed(tmp_path, kind):
    chance = random.Random(kind)
    merge_of(kind, tmp_path, stored=chance.choice([F32, BF16, F16]))
    names = sorted(load_file(tmp_path / "merged/model.safetensors"))
    for how in [*DAMAGE] * 4:
        name = chance.choice(names)
        damaged = shutil.copytree(tmp_path / "merged", tmp_path / "damaged", dirs_exist_ok=True)
        edit(damaged, lambda tensors: DAMAGE[how](tensors, name, chance))  # noqa: B023
        for found in (judged_merge(tmp_path, "damaged"), judged_copy(damaged, tmp_path / "merged")):
            is_renamed = "stacked" in kind and found.check == "merge_equal"
            allowed = {"contradicted", "unobserved"} if how == "added" or is_renamed else {"contradicted"}
            assert found.verdict in allowed, (how, name, found.observed)
