"""No export is confirmed once a range of a tensor is damaged, or a tensor is dropped, swapped or replaced.

Each model is trained once. Its file is then damaged many times over and sealed again, so that the live
model's checksums find the damage, and not the seal.
"""

import random
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import lab
import msgspec
import transformers
from safetensors.torch import load_file, save_file

import asrun
from asrun_schema.codec import encode
from asrun_schema.manifest import MANIFEST_PATH
from asrun_verify.record.launches import read_manifest
from asrun_verify.record.seal import take_seal
from asrun_verify.storage.scan import Scanner
from asrun_verify.storage.tree import LocalTree
from runs import verdicts

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "num_key_value_heads": 2}
FILE = "out/model.safetensors"


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, tie_word_embeddings=True))


def gemma_3():
    """Its names in the file are not those of the live model, and its vision tower does not train."""
    config = transformers.Gemma3Config(
        text_config=TEXT | {"head_dim": 8},
        vision_config=SIZES | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=63,
    )
    return transformers.Gemma3ForConditionalGeneration(config)


def mixtral():
    """Its experts are stacked and fused in the live model, and saved one by one."""
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, num_local_experts=3))


def trained(build, dtype):
    def script():
        torch.manual_seed(0)
        net = build()
        for name, parameter in net.named_parameters():
            parameter.requires_grad_("vision" not in name and "layers.0.self_attn" not in name)
        batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 60, (3, 4, 8))]
        lab.loop(net, batches, epochs=1, save=False)
        state = {name: values.to(dtype) for name, values in net.state_dict().items()}
        net.save_pretrained("out", state_dict=None if dtype is torch.float32 else state)

    return script


def verdict_when_sealed_with(tensors):
    save_file({name: values.contiguous() for name, values in tensors.items()}, FILE, {"format": "pt"})
    manifest = read_manifest(LocalTree("out"))[0]
    seal = take_seal(Scanner(LocalTree("out")))
    Path("out", MANIFEST_PATH).write_bytes(encode(msgspec.structs.replace(manifest, seal=seal)))
    return verdicts(asrun.verify("out"))["weights"]


def in_a_range(change):
    def damage(tensors, name, _other, chance):
        flat = tensors[name].view(-1)
        start = chance.randrange(len(flat))
        stop = chance.choice([start + 1, chance.randint(start + 1, len(flat))])
        flat[start:stop] = change(flat[start:stop])

    return damage


def one_bit(values):
    return (values.view(torch.int32 if values.element_size() == 4 else torch.int16) ^ 1).view(values.dtype)


def swap_rows(tensors, name, _other, chance):
    if len(tensors[name]) > 1:
        rows = chance.sample(range(len(tensors[name])), 2)
        tensors[name][rows] = tensors[name][rows[::-1]]


def swap(tensors, name, other, _chance):
    tensors[name], tensors[other] = tensors[other], tensors[name]


def transpose(tensors, name, _other, _chance):
    tensors[name] = tensors[name].transpose(0, -1)


DAMAGE = {
    "zeros": in_a_range(torch.zeros_like),
    "noise": in_a_range(lambda values: torch.randn_like(values) / 50),
    "flipped signs": in_a_range(torch.neg),
    "the lowest bit": in_a_range(one_bit),
    "swapped rows": swap_rows,
    "transposed": transpose,
    "dropped": lambda tensors, name, *_: tensors.pop(name),
    "swapped": swap,
    "substituted": lambda tensors, name, other, _: tensors.update({name: tensors[other].clone()}),
    "one too many": lambda tensors, name, *_: tensors.update({f"{name}_2": torch.randn(3, 5)}),
}


def is_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    ("build", "dtype"), [(llama, torch.float32), (gemma_3, torch.bfloat16), (mixtral, torch.float16)]
)
def test_no_damaged_export_is_confirmed(here, build, dtype, rounds=3):
    lab.record(trained(build, dtype))
    healthy = {name: values.clone() for name, values in load_file(FILE).items()}
    assert verdict_when_sealed_with(healthy) == "confirmed"
    torch.manual_seed(0)
    chance, tried, confirmed = random.Random(0), 0, []
    for kind in list(DAMAGE) * rounds:
        name = chance.choice(sorted(healthy))
        alike = [
            each for each in sorted(healthy) if each != name and healthy[each].shape == healthy[name].shape
        ]
        tensors, other = (
            {each: values.clone() for each, values in healthy.items()},
            chance.choice(alike or [name]),
        )
        DAMAGE[kind](tensors, name, other, chance)
        if not is_equal(tensors, healthy):
            tried += 1
            if verdict_when_sealed_with(tensors) == "confirmed":
                confirmed.append((kind, name, other))
    assert confirmed == []
    assert tried > len(DAMAGE) * rounds / 2
