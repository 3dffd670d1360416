"""Small shipped runs, written straight in the format, and the command as a user calls it."""

import json
import struct
from pathlib import Path

import msgspec
from click.testing import CliRunner

from asrun import checks
from asrun.commands import main
from asrun_schema import evidence as rows
from asrun_schema.codec import encode
from asrun_schema.manifest import MANIFEST_PATH, Code, Field, Identity, Launch, Manifest, Paired, Source
from asrun_schema.values import pack
from asrun_verify.record.seal import take_seal
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.scan import Scanner


def manifest(*args, **options):
    return CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False, **options)


def codes(report, severity="error"):
    return sorted(finding.code for finding in report.findings if finding.severity == severity)


def verdicts(report):
    return {field.name: field.verdict for field in report.fields}


def snapshot(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def weights(seed, count=64):
    data = struct.pack("<f", seed + 0.5) * count
    header = json.dumps({"w": {"dtype": "F32", "shape": [count], "data_offsets": [0, len(data)]}}).encode()
    return struct.pack("<Q", len(header)) + header + data


def unrecorded(folder: Path, seed=0, count=64):
    """Runs with different seeds share their config and tokenizer, as runs from one base do."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(weights(seed, count))
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer.json").write_text("{}")
    (folder / "train_results.json").write_text(json.dumps({"train_runtime": 10 + seed}))
    return folder


def field(name, value, check, launch=None):
    return Field(name, pack(value), "declared", Source("train.py:1"), Paired([check.ref()]), launch=launch)


def sealed(folder, fields=(), launches=()):
    seal = take_seal(Scanner(open_tree(folder)))
    return Manifest("asrun-manifest", 1, "tests", list(launches), list(fields), seal)


def recorded(folder: Path, seed=0, mask="a", kept=487, seconds=0.1, attention="flex", rows_seen=8, **more):
    unrecorded(folder, seed, more.pop("count", 64))
    fields = [
        field("loss_mask", mask, checks.loss_token_delta(), "one"),
        field("attention", attention, checks.step_time(p50_below=seconds * 10), "one"),
        field("rows", 8, checks.count(), "one"),
        *(field(name, value, checks.equal(where="anywhere"), "one") for name, value in more.items()),
    ]
    seen = {"loss_mask": {"without": 1494, "with": kept}, "rows": rows_seen, **more}
    lines = [rows.Header(1, rows.Stamp("p", 1, 0.0)), *map(rows.Request, fields)]
    for number, (name, value) in enumerate(seen.items()):
        lines += [rows.Site(number, name, "reported", "train.py:9"), rows.Observation(number, pack(value))]
    lines += [rows.Step(step, seconds * (1 + step % 5 / 20), step * seconds, 512) for step in range(1, 41)]
    evidence = folder / "provenance/one/p.jsonl"
    evidence.parent.mkdir(parents=True, exist_ok=True)
    evidence.write_bytes(msgspec.json.Encoder().encode_lines(lines))
    launch = Launch("one", Identity(1.8e9, Code("clean", "c" * 40), ["train.py"]), ["provenance/one/p.jsonl"])
    (folder / MANIFEST_PATH).write_bytes(encode(sealed(folder, fields, [launch])))
    return folder
