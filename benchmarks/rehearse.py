"""Times `manifest rehearse` on SmolLM2-135M-Instruct with LoRA, against a launch of five steps.

    python benchmarks/rehearse.py    needs the `train` extra and Linux, and downloads the model

The script is TRL's SFT with its defaults, in float32: padded chats, accumulation, checkpointing and an
evaluation set, so that the tests apply. It fails above 4 times the launch's time, or 1.5 times its memory.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from installed import compile_sources

SCRIPT = """
import sys, datasets, peft, trl

def chat(number):
    answer = f"It is {2 * number}." + " That is twice the number, as adding shows." * (2 + number % 4)
    turns = [("user", f"What is {number} plus {number}?"), ("assistant", answer)]
    return {"messages": [{"role": role, "content": text} for role, text in turns]}

rows = datasets.Dataset.from_list([chat(number) for number in range(200)])
arguments = trl.SFTConfig(
    "out", max_steps=int(sys.argv[2]), per_device_train_batch_size=2, gradient_accumulation_steps=2,
    use_cpu=True, bf16=False, report_to="none", save_strategy="no",
)
lora = peft.LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear")
held_out = rows.select(range(8))
trl.SFTTrainer(sys.argv[1], arguments, train_dataset=rows, eval_dataset=held_out, peft_config=lora).train()
"""
MOST_TIME, MOST_MEMORY = 4, 1.5


def measured(folder: str, *words: str) -> tuple[float, float, float, str]:
    """Return a command's seconds, its CPU seconds, the peak memory of all its processes in MB, and its
    output."""
    began, peak, used = time.perf_counter(), 0, dict[int, float]()
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen([sys.executable, *words], cwd=folder, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            memory = 0
            for each in [process, *process.children(recursive=True)]:
                try:
                    memory += each.memory_info().rss
                    used[each.pid] = sum(each.cpu_times()[:2])
                except psutil.NoSuchProcess:
                    continue
            peak = max(peak, memory)
            time.sleep(0.05)
        output.seek(0)
        return time.perf_counter() - began, sum(used.values()), peak / 1e6, output.read()


def main() -> None:
    compile_sources()
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        launch = measured(folder, "train.py", model, "5")
        command = ["rehearse", "--format=json", "--", sys.executable, "train.py", model, "1000"]
        rehearsal = measured(folder, "-m", "asrun", *command)
    for test in json.loads(rehearsal[3])["rehearsed"]:
        print(f"{test['outcome']:11} {test['check']}: {test['observed']}")
    ratios = [rehearsal[at] / launch[at] for at in range(3)]
    for at, unit in enumerate(("s", "s of CPU", "MB")):
        print(
            f"launch {launch[at]:,.0f} {unit}, rehearsal {rehearsal[at]:,.0f} {unit}: {ratios[at]:.2f} times"
        )
    sys.exit(ratios[0] > MOST_TIME or ratios[2] > MOST_MEMORY)


if __name__ == "__main__":
    main()
