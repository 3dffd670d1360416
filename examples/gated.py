"""From a preflight, through training, to a gated measurement. The model learns to end its turn.

python examples/gated.py out
python examples/gated.py out --fault argument
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tiny
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import asrun
from asrun import checks

FAULTS = {
    "argument": "the config has a key that AdamW has no parameter for, and the preflight stops the launch",
    "instrument": "the scorer looks for an end token that this model does not have, so nothing can pass",
}
HELD_OUT = [chat["messages"][:1] for chat in tiny.chats(128, seed=1)]


def well_formed(reply: str, end: str = "<end>") -> bool:
    """Scores an output: it must have some words, and then end its turn."""
    words, ended, _ = reply.partition(end)
    return bool(ended and words.split()) and set(words.split()) <= set(tiny.WORDS)


def replies(model: torch.nn.Module, tokenizer: Any, seed: int) -> list[str]:
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
    prompts = tokenizer.apply_chat_template(HELD_OUT, **options, tokenizer_kwargs={"padding_side": "left"})
    torch.manual_seed(seed)
    tokens = model.eval().generate(**prompts, do_sample=True, max_new_tokens=32)
    return tokenizer.batch_decode(tokens[:, prompts["input_ids"].shape[1] :])


def train(run: asrun.Run, model: torch.nn.Module, tokenizer: Any, config: dict[str, Any], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), **config["optimizer"])
    for step in range(steps):
        chats = [chat["messages"] for chat in tiny.chats(config["batch_size"], seed=100 + step)]
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        with run.step(tokens=labels.numel()):
            model(**batch, labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            asrun.observe("steps", 1)
            asrun.observe("batch_size", len(labels))
            for name in config["optimizer"]:
                asrun.observe(f"optimizer.{name}", optimizer.param_groups[0][name])


def pilot(work: Path, tokenizer: Any, config: dict[str, Any]) -> None:
    """Two steps at the real batch size, for a measured peak of memory."""
    run = asrun.start(work / "pilot")
    run.configure("batch_size", config["batch_size"], checks.equal(where="step"))
    train(run, AutoModelForCausalLM.from_pretrained(work / "base"), tokenizer, config, steps=2)
    run.save()


def preflight(work: Path) -> int:
    """The work folder stands for your project, so it is made a checkout with everything committed."""
    git = ["git", "-c", "user.name=example", "-c", "user.email=example@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Ready to launch"]):
        subprocess.run([*git, *words], cwd=work, check=True, capture_output=True)
    command = ["preflight", "--config", "gated.yaml", "--policy", "gated.toml"]
    return subprocess.run([sys.executable, "-m", "asrun", *command], cwd=work).returncode


def launch(out: Path, work: Path, tokenizer: Any, config: dict[str, Any], instrument: Any) -> asrun.Report:
    run = asrun.start(out, config=work / "gated.yaml", policy=work / "gated.toml")
    model = AutoModelForCausalLM.from_pretrained(work / "base")
    method = {
        "corpus": ("held-out prompts", HELD_OUT),
        "instrument": instrument,
        "good": ["one plus two is three <end>"],
        "bad": ["one plus plus plus", "user <start> <end>"],
    }
    before = run.measure("well_formed.before", outputs=replies(model, tokenizer, 0), **method)

    train(run, model, tokenizer, config, config["steps"])
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)

    first, *again = (replies(model, tokenizer, seed) for seed in range(3))
    run.measure(
        "well_formed",
        outputs=first,
        repeats=again,
        baseline=before,
        gate=checks.gate(at_least=0.6),
        regimes={"prompt_words": [len(prompt[0]["content"].split()) for prompt in HELD_OUT]},
        production={"prompt_words": [(1, 6), (7, 12)]},
        **method,
    )
    return run.save()


def main(out: Path, fault: str | None, work: Path) -> int:
    for name in ("gated.yaml", "gated.toml"):
        shutil.copy(Path(__file__).with_name(name), work)
    tiny.make_model(work / "base")
    tokenizer = AutoTokenizer.from_pretrained(work / "base")
    config = yaml.safe_load((work / "gated.yaml").read_text())
    pilot(work, tokenizer, config)

    if fault == "argument":
        config["optimizer"]["epsilon"] = 1e-6
        (work / "gated.yaml").write_text(yaml.safe_dump(config))
    if status := preflight(work):
        return status

    instrument = (lambda reply: well_formed(reply, end="</s>")) if fault == "instrument" else well_formed
    report = launch(out, work, tokenizer, config, instrument)
    print(f"\n{report}")
    return 0 if report.ok else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fault", choices=FAULTS, help="\n".join(f"{k}: {v}" for k, v in FAULTS.items()))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(arguments.out, arguments.fault, Path(folder)))
