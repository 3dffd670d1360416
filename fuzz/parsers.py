"""Fuzzes one parser with atheris: `python fuzz/parsers.py TARGET [libFuzzer's options]`.

A parser may return, or refuse in its own words. Any other exception, and any hang, is a finding.
"""

import io
import struct
import sys
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests"))
with atheris.instrument_imports(include=["asrun_verify", "asrun_schema"]):
    from hardening.parsers import PARSERS, REFUSALS

SEEDS = {
    "manifest": ["healthy/provenance/manifest.json"],
    "evidence": ["healthy/provenance/*/*.jsonl"],
    "json": ["healthy/*config.json"],
    "yaml": ["finished/**/*.yaml", "../examples/*.yaml"],
    "toml": ["../examples/*.toml"],
    "metrics": ["finished/**/*.csv"],
    "trainer_state": ["finished/*/trainer_state.json"],
    "trainer_log": [],
    "card": [],
    "gguf": [],
    "encoded": [],
    "safetensors": ["finished/lora/adapter_model.safetensors"],
    "arguments": ["finished/*/training_args.bin"],
    "state": ["finished/**/scheduler.pt"],
    "zipped_pickle": ["finished/*/training_args.bin", "finished/lora/**/optimizer.pt"],
}
WRITTEN = {
    "gguf": b"GGUF" + struct.pack("<I3QcIBQcIQIQ", 3, 1, 1, 1, b"k", 0, 7, 1, b"t", 1, 2, 0, 0) + bytes(40),
    "yaml": b"a: &a [1, 0x1f, 1:30, .nan, !!set {b}, 2001-01-01]\n? [k]\n: *a\n<<: {c: !x y}\n",
    "trainer_log": b'{"current_steps": 1, "total_steps": 2, "loss": 0.5, "lr": 1e-4, "epoch": 0.5}\n',
    "encoded": b'{"labels": [-100, 1, 2], "attention_mask": [0, 1, 1]}\n{"loss_mask": [0, 1]}\n',
    "card": b"hyperparameters were used during training:\n- seed: 4\n"
    b"- optimizer: Use adamw with betas=(0.9,0.99) and epsilon=1e-08\n\n### Training results\n"
    b"| Training Loss | Step |\n|-|-|\n| 1.5 | 2 |\nSee axolotl config\n```yaml\nlr: 1\n```",
}


def seeds(target: str) -> list[bytes]:
    found = [path.read_bytes() for pattern in SEEDS[target] for path in (ROOT / "fixtures").glob(pattern)]
    if target == "zipped_pickle":  # The pickle alone, since a zip's checksum would stop every mutation.
        archives = [zipfile.ZipFile(io.BytesIO(data)) for data in found]
        found = [each.read(name) for each in archives for name in each.namelist() if name.endswith(".pkl")]
    return [*found, WRITTEN.get(target, b"")]


def main(target: str, *options: str) -> None:
    def parse(data: bytes) -> None:
        with suppress(*REFUSALS):
            PARSERS[target](data)

    warnings.simplefilter("ignore")
    corpus = Path(tempfile.gettempdir(), f"asrun-fuzz-{target}")
    corpus.mkdir(exist_ok=True)
    for index, data in enumerate(seeds(target)):
        (corpus / f"seed-{index}").write_bytes(data)
    defaults = ["-max_total_time=60", "-timeout=5", f"-artifact_prefix={corpus}-"]
    atheris.Setup([sys.argv[0], str(corpus), *defaults, *options], parse)
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PARSERS:
        sys.exit(f"name a target: {' '.join(PARSERS)}")
    main(*sys.argv[1:])
