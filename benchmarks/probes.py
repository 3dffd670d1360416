"""Measures what `manifest run` costs a training run: time in each step, and evidence on disk.

    python benchmarks/probes.py time    LoRA on SmolLM2-135M-Instruct, which it downloads
    python benchmarks/probes.py size    100,000 steps of a very small language model

Two whole runs differ by more than 1% on any shared machine, so `time` measures inside one run: it puts a
clock around every entry into a probe, and compares the sum with the time that the training took.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from installed import compile_sources

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, MANY_STEPS = 110, 100_000


class Clock:
    """Sums the time in the probes, which run inside `guarded` or are sent events by `Training`."""

    def __init__(self) -> None:
        self.seconds, self.depth = 0.0, 0

    def enter(self) -> None:
        """Start the clock, unless this entry is inside another."""
        self.depth += 1
        self.seconds -= time.perf_counter() * (self.depth == 1)

    def leave(self) -> None:
        self.seconds += time.perf_counter() * (self.depth == 1)
        self.depth -= 1

    def attach(self) -> None:
        from asrun.instrument.evidence import guarded
        from asrun.instrument.training import Training

        leave = guarded.__exit__

        def left(*arguments: Any) -> Any:
            try:
                return leave(*arguments)
            finally:
                self.leave()

        guarded.__enter__, guarded.__exit__ = lambda _: self.enter(), left  # type: ignore[method-assign, assignment]
        for name in ("send", "start", "feed", "end_step", "before_backward", "before_update", "after_update"):
            setattr(Training, name, self.timed(getattr(Training, name)))

    def timed(self, method: Any) -> Any:
        def timed_method(*arguments: Any, **options: Any) -> None:
            self.enter()
            try:
                method(*arguments, **options)
            finally:
                self.leave()

        return timed_method


def train_with_lora() -> None:
    import datasets
    import peft
    import transformers
    import trl

    clock, marks = Clock(), []

    class Marks(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append((time.perf_counter(), clock.seconds))

    def chat(n: int) -> dict[str, Any]:
        answer = " ".join(f"{n} times {k} is {n * k}." for k in range(1, 4 + n % 4))
        turns = {"user": f"Give the first multiples of {n}.", "assistant": answer}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

    options = {"max_steps": STEPS, "per_device_train_batch_size": 2, "bf16": False, "save_strategy": "no"}
    args = trl.SFTConfig(
        "out", assistant_only_loss=True, gradient_checkpointing=False, report_to="none", **options
    )
    rows, adapter = (
        datasets.Dataset.from_list([chat(n) for n in range(2 * STEPS)]),
        peft.LoraConfig(target_modules="all-linear"),
    )
    trainer = trl.SFTTrainer(MODEL, args, train_dataset=rows, peft_config=adapter, callbacks=[Marks()])
    clock.attach()
    began = time.perf_counter()
    trainer.train()
    whole = time.perf_counter() - began
    steps, probes = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    print(f"{len(marks) - 1} steps of {steps / (len(marks) - 1):.2f} s: the probes took {probes / steps:.2%}")
    print(
        f"once, before the first step and after the last: {clock.seconds - probes:.2f} s of "
        f"{whole:.0f} s in all"
    )
    trainer.save_model()


def train_for_long() -> None:
    import torch

    net = torch.nn.Sequential(torch.nn.Embedding(50, 4), torch.nn.Linear(4, 50))
    groups = [{"params": [p], "lr": 1e-3 * (1 + index)} for index, p in enumerate(net.parameters())]
    optimizer = torch.optim.SGD(groups)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, MANY_STEPS)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (4000, 8))]
    for _ in range(MANY_STEPS // 1000):
        for batch in torch.utils.data.DataLoader(rows, 4, shuffle=True):
            torch.nn.functional.cross_entropy(
                net(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten()
            ).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    Path("out").mkdir(exist_ok=True)
    torch.save(net.state_dict(), "out/model.pt")


def main(what: str) -> None:
    compile_sources()
    with tempfile.TemporaryDirectory() as work:
        command = ["run", "--dir", "out", sys.executable, str(Path(__file__).resolve()), f"inner-{what}"]
        subprocess.run([sys.executable, "-m", "asrun", *command], cwd=work, check=True)
        size = sum(path.stat().st_size for path in Path(work, "out/provenance").rglob("*.json*"))
        print(f"the record takes {size / 1e6:.2f} MB")


if __name__ == "__main__":
    jobs = {"inner-time": train_with_lora, "inner-size": train_for_long}
    if sys.argv[1:] in (["time"], ["size"]):
        main(sys.argv[1])
    elif sys.argv[1:] and sys.argv[1] in jobs:
        jobs[sys.argv[1]]()
    else:
        sys.exit(__doc__)
