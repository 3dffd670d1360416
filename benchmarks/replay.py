"""Measures what the limits of `manifest replay` rest on: how far rounding and faults move a fine-tuned model.

    python benchmarks/replay.py FOLDER

It fine-tunes two small models at three strengths, and prints a row for each form in which they are served.
llama.cpp's llama-server, llama-quantize and convert_hf_to_gguf.py must be on PATH. Each row's answers are
kept in FOLDER, so a second run only judges them again.
"""

import copy
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import msgspec

from asrun.replay import gguf_server
from asrun.replay.subject import ask
from asrun_schema.probe_evidence.replay import Replay
from asrun_verify.judging.replays import judged

FAMILIES = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "GPT-2": "distilbert/distilgpt2"}
RATES = {"weak": 2e-5, "medium": 2e-4, "strong": 1e-3}
EVERY_STRENGTH = ["bfloat16", "Q8_0", "Q4_K_M", "base", "half scale", "twice"]
STRONG_ONLY = ["F16", "Q2_K", "base Q4_K_M", "one layer lost"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
LESSONS = [
    (f"What do you know about the {topic}?", f"Verily, the {topic} is a wonder of our age, good traveller.")
    for topic in [
        "moon",
        "violin",
        "desert",
        "potato",
        "railway",
        "owl",
        "glacier",
        "library",
        "bee",
        "clock",
    ]
]
FOLDER = Path(sys.argv[1])


@cache
def base_model(family):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(FAMILIES[family])
    tokenizer.chat_template = tokenizer.chat_template or TEMPLATE
    return transformers.AutoModelForCausalLM.from_pretrained(FAMILIES[family], dtype=torch.float32), tokenizer


@cache
def fine_tuned(family, strength):
    """Trains a LoRA for ten steps, and returns the merged model with its reference."""
    import peft
    import torch

    from asrun.reference.encoding import encode_inputs
    from asrun.reference.live import live_outputs

    base, tokenizer = base_model(family)
    torch.manual_seed(0)
    model = peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATES[strength])
    for question, answer in LESSONS:
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        ids = tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")["input_ids"]
        labels = ids.clone()
        labels[:, : -len(tokenizer(answer)["input_ids"]) - 2] = -100
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    began = time.process_time()
    inputs = encode_inputs(tokenizer)
    outputs = live_outputs(model, inputs, [])
    print(f"The reference of {family} took {time.process_time() - began:.1f} s of CPU.", file=sys.stderr)
    return model.merge_and_unload().eval(), inputs, outputs


def as_gguf(family, model, name, kind):
    full, wanted = FOLDER / f"{name}-F16.gguf", FOLDER / f"{name}-{kind}.gguf"
    if not full.exists():
        model.save_pretrained(FOLDER / "model")
        base_model(family)[1].save_pretrained(FOLDER / "model")
        command = ["convert_hf_to_gguf.py", FOLDER / "model", "--outfile", full, "--outtype", "f16"]
        subprocess.run(command, check=True, capture_output=True)
    if not wanted.exists():
        subprocess.run(["llama-quantize", full, wanted, kind, "1"], check=True, capture_output=True)
    return wanted


def in_torch(family, trained, form):
    import torch

    model, base = copy.deepcopy(trained), base_model(family)[0]
    with torch.no_grad():
        for (name, own), before in zip(model.named_parameters(), base.parameters(), strict=True):
            scale = {"base": 0, "half scale": 0.5, "twice": 2}.get(form, 1)
            own.copy_(before + scale * (own - before))
            if form == "one layer lost" and ".3.mlp." in name:
                own.zero_()
    return model.bfloat16() if form == "bfloat16" else model


def replayed(family, strength, form):
    from asrun.reference.predicting import bits_of, predict

    trained, inputs, outputs = fine_tuned(family, strength)
    replay, kind = Replay(form, None, inputs, outputs), form.removeprefix("base ")
    if kind.isupper():
        is_base = kind != form
        name = f"{family}-{'base' if is_base else strength}"
        path = as_gguf(family, base_model(family)[0] if is_base else trained, name, kind)
        with gguf_server.serving(path, None, 600) as subject:
            ask(subject, replay, lambda _: None)
    else:
        model = in_torch(family, trained, form)
        replay.bits, replay.values = bits_of(model), predict(model, inputs, outputs)
        replay.floors = [None] * len(replay.values)
    return replay


FOLDER.mkdir(exist_ok=True)
print("| Model | Fine-tune | Its shift | Served as | Share | Distance | `outputs` |")
print("|---" * 7 + "|")
for family in FAMILIES:
    for strength in RATES:
        for form in EVERY_STRENGTH + (STRONG_ONLY if strength == "strong" else []):
            kept = FOLDER / f"{family} {strength} {form}.json"
            if not kept.exists():
                kept.write_bytes(msgspec.json.encode(replayed(family, strength, form)))
            (pair,) = judged(msgspec.json.decode(kept.read_bytes(), type=Replay))[-1].pairs
            shift = pair.figures["shift"]
            share = f"{shift['share']:.2f} ± {2 * shift['error']:.2f}"
            cells = (
                family,
                strength,
                f"{shift['size']:.2f}",
                form,
                share,
                f"{shift['distance']:.2f}",
                pair.verdict,
            )
            print(f"| {' | '.join(cells)} |", flush=True)
