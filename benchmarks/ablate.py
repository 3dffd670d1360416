"""Times `manifest ablate` on ten keys of a transformers script, against ten short launches of it.

    python benchmarks/ablate.py    needs the `train` extra

Seven of the keys act at once and take one trial each. Three do nothing, and take three.
It then times the planning of 500 keys of a YAML config, up to the line that says what the trials will cost.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from installed import compile_sources

KEYS = [f"--weight_{number}=2.0" for number in range(7)] + [f"--idle_{number}=2.0" for number in range(3)]
SCRIPT = """
import sys, torch, transformers
given = {name[2:]: float(value) for name, value in (word.split("=") for word in sys.argv[1:])}
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
weights = torch.tensor([value for name, value in given.items() if name.startswith("weight")])

def loss(outputs, labels, **_):
    logits = outputs.logits[:, :-1].transpose(1, 2)
    return (torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none") * weights).mean()

rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (400, 8))]
arguments = transformers.TrainingArguments("out", max_steps=STEPS, report_to="none", save_strategy="no")
transformers.Trainer(model, arguments, train_dataset=rows, compute_loss_func=loss).train()
"""
PLAIN = """
import sys, torch, yaml
config, model = yaml.safe_load(open(sys.argv[2])), torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(12):
    model(torch.ones(4)).backward()
    optimizer.step()
"""


def planning(folder: str, keys: int) -> float:
    """Return the seconds until the trials of so many keys are planned, the unchanged runs included."""
    lines = (f"part_{at // 10}:\n" * (at % 10 == 0) + f"  amount_{at}: {at + 5}\n" for at in range(keys))
    Path(folder, "keys.yaml").write_text("".join(lines))
    Path(folder, "plain.py").write_text(PLAIN)
    command = [
        sys.executable,
        "-m",
        "asrun",
        "ablate",
        "--",
        sys.executable,
        "plain.py",
        "--config",
        "keys.yaml",
    ]
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr or () if f"{keys} keys to try" in line)
        seconds = time.perf_counter() - began
        process.terminate()
    return seconds


def timed(folder: str, *words: str) -> tuple[float, bytes]:
    began = time.perf_counter()
    output = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True).stdout
    return time.perf_counter() - began, output


def main() -> None:
    compile_sources()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "short.py").write_text(SCRIPT.replace("STEPS", "5"))
        Path(folder, "train.py").write_text(SCRIPT.replace("STEPS", "50"))
        timed(folder, "short.py", *KEYS)
        launches = sum(timed(folder, "short.py", *KEYS)[0] for _ in KEYS)
        ablate = ["-m", "asrun", "ablate", "--format=json", "--", sys.executable, "train.py", *KEYS]
        seconds, report = timed(folder, *ablate)
        few, many = planning(folder, 10), planning(folder, 500)
    print({name: count for name, count in json.loads(report)["coverage"].items() if count})
    print(
        f"manifest ablate {seconds:.1f} s, ten launches {launches:.1f} s: a ratio of {seconds / launches:.2f}"
    )
    print(f"trials planned after {few:.1f} s for 10 keys, and after {many:.1f} s for 500")


if __name__ == "__main__":
    main()
