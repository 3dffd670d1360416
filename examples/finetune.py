"""A real fine-tune that checks its chat template, loss mask and attention, with a flag for each fault.

python examples/finetune.py out
python examples/finetune.py out --fault template
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import asrun
from asrun import checks

TEMPLATE = Path(__file__).with_name("template.jinja")
MASK = Path(__file__).with_name("mask.json")
FAULTS = {
    "template": "the encode workers load their own tokenizer, and never get the template",
    "mask": "the cache's key omits the mask, and rows that were encoded without one are reused",
    "attention": "a third of the steps fall back; on a CPU the fallback's cost is an INJECTED DELAY of 20x",
}


def encode(batch: Any, base: str, template: str | None, hidden_words: list[str]) -> dict[str, Any]:
    """Runs in each worker. The mask keeps filler words out of the loss."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    if template:
        tokenizer.chat_template = template
    asrun.observe("chat_template", tokenizer.chat_template)
    texts = tokenizer.apply_chat_template(batch["messages"], tokenize=False)
    rows = tokenizer(texts, add_special_tokens=False)["input_ids"]
    labels = [[-100 if tokenizer.decode(t).strip() in hidden_words else t for t in row] for row in rows]
    kept = sum(label != -100 for row in labels for label in row[1:])
    asrun.observe("loss_mask", {"without": sum(len(row) - 1 for row in rows), "with": kept})
    return {"input_ids": rows, "labels": labels}


def encoded_rows(args: argparse.Namespace, tokenizer: Any, hidden_words: list[str]) -> datasets.Dataset:
    chats = datasets.Dataset.from_list(tiny.chats())
    parts = {"data": chats, "tokenizer": tokenizer, "chat_template": TEMPLATE, "encoder": encode}
    if args.fault != "mask":
        parts["loss_mask"] = MASK
    cache = args.cache / asrun.cache_key(args.cache / "{key}", **parts)
    if not cache.exists():
        template = None if args.fault == "template" else TEMPLATE.read_text()
        options = {"base": args.model, "template": template, "hidden_words": hidden_words}
        rows = chats.map(encode, fn_kwargs=options, batched=True, num_proc=2, remove_columns="messages")
        rows.save_to_disk(cache)
    return datasets.load_from_disk(cache)


def leave_a_stale_cache(args: argparse.Namespace, tokenizer: Any) -> None:
    """An earlier launch of this script, from before it had a mask."""
    with tempfile.TemporaryDirectory() as scratch:
        earlier = asrun.start(Path(scratch, "out"))
        earlier.configure("loss_mask", None, checks.loss_token_delta())
        encoded_rows(args, tokenizer, hidden_words=[])
        earlier.save()


def train(run: asrun.Run, args: argparse.Namespace, model: torch.nn.Module, loader: Any) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    batches = (batch for _ in range(args.steps) for batch in loader)
    for step, batch in zip(range(args.steps), batches, strict=False):
        with run.step(tokens=batch["input_ids"].numel()):
            began = time.perf_counter()
            model(**batch).loss.backward()
            asrun.observe("learning_rate", optimizer.param_groups[0]["lr"])
            optimizer.step()
            optimizer.zero_grad()
            if args.fault == "attention" and step % 3 == 2:
                time.sleep(19 * (time.perf_counter() - began))


def main(args: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.chat_template = TEMPLATE.read_text()
    if args.fault == "mask":
        leave_a_stale_cache(args, tokenizer)

    run = asrun.start(args.out)
    run.configure("chat_template", TEMPLATE, checks.equal(where="worker", processes=2))
    run.configure("loss_mask", MASK, checks.loss_token_delta())
    run.configure("attention", "sdpa", checks.step_time(p50_below=args.budget, slowdown=8))
    run.configure("learning_rate", args.lr, checks.close(where="step"))
    run.configure("run_name", args.out.name, asrun.waive("a label; the training never reads it"))

    rows = encoded_rows(args, tokenizer, json.loads(MASK.read_text()))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="sdpa", dtype=torch.float32)
    run.resolved("attention", model.config._attn_implementation)
    collate = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=16)
    train(run, args, model.train(), torch.utils.data.DataLoader(rows, 8, shuffle=True, collate_fn=collate))

    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    rows.to_json(args.out / "encoded.jsonl")  # Kept, so that the verifier can count the loss tokens again.
    print(run.save())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fault", choices=FAULTS, help="\n".join(f"{k}: {v}" for k, v in FAULTS.items()))
    parser.add_argument("--model", help="a folder or a name on the Hub (default: a tiny one, made here)")
    parser.add_argument(
        "--cache", type=Path, help="where encoded rows are kept (default: a temporary folder)"
    )
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--budget", type=float, default=0.06, help="seconds that the median step may take")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        arguments.cache = arguments.cache or Path(work, "cache")
        if arguments.model is None:
            arguments.model = str(Path(work, "base"))
            tiny.make_model(Path(arguments.model))
        main(arguments)
