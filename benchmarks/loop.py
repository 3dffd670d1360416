"""Measures what the recorder costs on the shortest steps, in a plain loop and under transformers' Trainer.

    python benchmarks/loop.py plain      needs torch, on Linux: a two-layer network with a DataLoader
    python benchmarks/loop.py trainer    needs the `train` extra too: a two-layer Llama on padded chats

The times are CPU times on one thread. A shared machine's speed drifts by more than the cost to be measured,
so a plain and a recorded process take turns on one core, a few steps at a time.
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from installed import compile_sources

TEMPLATE = (
    "{% for m in messages %}<|im_start|> {{ m.role }} {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }} <|im_end|>{% endgeneration %} "
    "{% else %}{{ m.content }} <|im_end|> {% endif %}{% endfor %}"
)


class Turns:
    """Prints the time that each turn of a training took, and waits for the next."""

    def __init__(self, steps: int, length: int) -> None:
        self.steps, self.length, self._began = steps, length, 0.0

    def hand_over(self) -> None:
        print(time.process_time() - self._began, file=sys.__stdout__, flush=True)
        sys.stdin.readline()
        self._began = time.process_time()


def train_plain(turns: Turns) -> None:
    import torch

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(net.parameters())
    data = torch.utils.data.TensorDataset(torch.randn(6400, 32), torch.randint(10, (6400,)))
    loader = torch.utils.data.DataLoader(data, 16, shuffle=True)
    turns.hand_over()
    for _ in range(turns.steps // len(loader)):
        for step, (inputs, labels) in enumerate(loader, 1):
            torch.nn.functional.cross_entropy(net(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % turns.length == 0:
                turns.hand_over()
    Path("out").mkdir(exist_ok=True)
    torch.save(net.state_dict(), "out/model.pt")


def tokenizer_and_chats() -> tuple[Any, Any]:
    """Make a tokenizer of 128 words, and 1,600 encoded chats with the loss on the assistant's turn."""
    import datasets
    import tokenizers
    import transformers

    special, words = ["<unk>", "<pad>", "<|im_start|>", "<|im_end|>"], [f"w{n}" for n in range(122)]
    vocabulary = {word: n for n, word in enumerate([*special, "user", "assistant", *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    roles = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "<|im_end|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **roles
    )
    rng = random.Random(0)

    def chat() -> dict[str, list[int]]:
        texts = {role: " ".join(rng.choices(words, k=rng.randint(3, 12))) for role in ("user", "assistant")}
        messages = [{"role": role, "content": text} for role, text in texts.items()]
        made = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, return_dict=True)
        ids, kept = made["input_ids"], made["assistant_masks"]
        return {"input_ids": ids, "labels": [i if keep else -100 for i, keep in zip(ids, kept, strict=True)]}

    return tokenizer, datasets.Dataset.from_list([chat() for _ in range(1600)])


def train_with_trainer(turns: Turns) -> None:
    import transformers

    class TakesTurns(transformers.TrainerCallback):
        def on_epoch_begin(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:
            if not state.global_step:
                turns.hand_over()

        def on_step_end(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step % turns.length == 0:
                turns.hand_over()

    sys.stdout = sys.stderr  # Trainer prints its log.
    transformers.set_seed(0)
    tokenizer, chats = tokenizer_and_chats()
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, pad_token_id=1))
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    args = transformers.TrainingArguments(
        "out", max_steps=turns.steps, per_device_train_batch_size=4, learning_rate=1e-3, **quiet
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Trainer(
        model, args, collator, chats, processing_class=tokenizer, callbacks=[TakesTurns()]
    )
    trainer.train()
    trainer.save_model()


class Loop(NamedTuple):
    train: Callable[[Turns], None]
    steps: int
    turn: int
    """The number of steps in a turn."""
    rounds: int


LOOPS = {"plain": Loop(train_plain, 4000, 50, 15), "trainer": Loop(train_with_trainer, 1000, 5, 5)}


def start(name: str, folder: str, *recorder: str) -> subprocess.Popen[str]:
    command = [*recorder, sys.executable, os.path.abspath(__file__)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    variables = os.environ | {"OMP_NUM_THREADS": "1", "BENCHMARKED_LOOP": name}
    return subprocess.Popen(command, cwd=folder, env=variables, text=True, **pipes)


def turn(process: subprocess.Popen[str]) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def finish(process: subprocess.Popen[str]) -> float:
    """Let the command end, and return its whole CPU time."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    process.communicate("\n")
    if process.returncode:
        sys.exit(f"{' '.join(process.args)} exited with status {process.returncode}")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def one_round(name: str) -> tuple[float, float, float]:
    """Time the plain loop, the recorded loop, and what recording adds outside the loop."""
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        both = [start(name, one), start(name, other, sys.executable, "-m", "asrun", "run", "--")]
        for process in both:
            process.stdout.readline()
        turns = [[*map(turn, both)] for _ in range(LOOPS[name].steps // LOOPS[name].turn)]
        plain, recorded = map(sum, zip(*turns, strict=True))
        plain_command, recorded_command = map(finish, both)
    return plain, recorded, (recorded_command - recorded) - (plain_command - plain)


def main() -> None:
    compile_sources()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("loop", choices=LOOPS)
    parser.add_argument("--rounds", type=int, help="how many times to measure")
    given = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rounds = [one_round(given.loop) for _ in range(given.rounds or LOOPS[given.loop].rounds)]
    ratios = [recorded / plain for plain, recorded, _ in rounds]
    step = median(plain for plain, _, _ in rounds) / LOOPS[given.loop].steps * 1e6
    added = [outside for _, _, outside in rounds]
    print(f"the loop: {median(ratios):.3f} times its plain time, from {min(ratios):.3f} to {max(ratios):.3f}")
    print(f"a step: {step:.0f} µs plain, and {step * (median(ratios) - 1):.0f} µs more")
    print(f"start-up and the seal: {median(added):.2f} s more, from {min(added):.2f} to {max(added):.2f}")


if __name__ == "__main__":
    # A flag would be one of the recorded run's settings.
    if loop := LOOPS.get(os.environ.get("BENCHMARKED_LOOP", "")):
        loop.train(Turns(loop.steps, loop.turn))
    else:
        main()
