"""Input past a stated limit is refused in words, and input just inside it is read."""

import json
import os
import pickle
import socket
import sys

import pytest

import asrun
from asrun_schema.nesting import DEEPEST
from asrun_verify.readers import yaml_loader
from asrun_verify.readers.tensors import safetensors, torch_files
from asrun_verify.storage import tree
from hardening.parsers import PARSERS, REFUSALS, zipped
from runs import MANIFEST, call, edit_manifest, errors, manifest, warnings

HEADER = b'["header",1,{"id":"a","pid":1,"started":0}]\n["site",0,"lr","reported","here"]\n'
MANIFEST_HEAD = b'{"format":"asrun-manifest","version":1,"launches":[],"fields":[],"producer":'


def nested(depth):
    return b"[" * depth + b"]" * depth


def laughs(levels, leaf):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, levels)]
    return "\n".join([f"a0: &a0 {leaf}", *lines]).encode()


def stacked_aliases():
    return "\n".join(f"a{n}: &a{n} {'[' * 50}{f'*a{n - 1}' if n else 0}{']' * 50}" for n in range(3)).encode()


def tensors(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def empty(shape):
    return {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}


def columns(count):
    return HEADER + json.dumps(["columns", list(map(str, range(count)))]).encode() + b'\n["s",1,0,0]\n'


PAST = {
    "deep JSON": ("json", nested(DEEPEST + 1), "nested more than 100"),
    "very deep JSON": ("json", nested(10**6), "nested more than 100"),
    "JSON that only opens": ("json", b'{"a":' * 10**5, "nested more than 100"),
    "deep JSON in UTF-16": ("json", nested(500).decode().encode("utf-16"), "nested more than 100"),
    "a long integer": ("json", b"9" * 10**5, "invalid JSON"),
    "a deep line": ("trainer_log", nested(500), "nested more than 100"),
    "a deep manifest": ("manifest", MANIFEST_HEAD + nested(DEEPEST) + b"}", "limit is 100"),
    "half a surrogate pair": ("manifest", MANIFEST_HEAD + b'"\\ud800"}', "surrogate"),
    "a number that overflows": ("manifest", MANIFEST_HEAD + b'"", "x": 1e999}', "too large"),
    "a deep observation": ("evidence", HEADER + b'["o",0,' + nested(300) + b"]\n", "nested more than 100"),
    "many columns": ("evidence", columns(10_001), "10,000 columns"),
    "deep YAML": ("yaml", nested(DEEPEST + 1), "nested more than 100"),
    "YAML made deep by aliases": ("yaml", stacked_aliases(), "nested more than 100"),
    "aliases that multiply": ("yaml", laughs(12, "lol"), "expands to more than"),
    "aliases that multiply a long text": ("yaml", laughs(5, "x" * 20_000), "expands to more than"),
    "an alias inside itself": ("yaml", b"&a [*a]", "contains itself"),
    "large YAML": ("yaml", b"#" * (4 << 20) + b"\n", "over the limit"),
    "large TOML": ("toml", b"#" * (4 << 20) + b"\n", "over the limit"),
    "a long dotted key": ("toml", b"a." * 10**5 + b"a = 1", "nested more than 100"),
    "a long table name": ("toml", b"[" + b'"a" . ' * 10**5 + b"a]", "nested more than 100"),
    "deep TOML": ("toml", b"a = " + nested(DEEPEST), "nested more than 100"),
    "a long TOML integer": ("toml", b"a = 0x" + b"f" * 10**4, "invalid TOML"),
    "a header longer than its file": ("safetensors", b"\xff" * 16, "truncated"),
    "many axes": ("safetensors", tensors({"w": empty([0] * 65)}), "length <= 64"),
    "a deep header": (
        "safetensors",
        (200_006).to_bytes(8, "little") + b'{"a":' + nested(10**5) + b"}",
        "malformed",
    ),
    "a pickle that repeats a long text": ("state", pickle.dumps(["x" * 10**6] * 100), "expands to more than"),
}
INSIDE = {
    "deep JSON": ("json", nested(DEEPEST)),
    "brackets in a string": ("json", json.dumps(["\\", '"' + "[" * 500, "\\", "{" * 500]).encode()),
    "deep YAML": ("yaml", nested(DEEPEST)),
    "aliases": ("yaml", laughs(5, "lol")),
    "dots in a TOML text": ("toml", b'a = "' + b"a." * 500 + b'"'),
    "many columns": ("evidence", columns(10_000)),
    "many axes": ("safetensors", tensors({"w": empty([0] * 64)})),
}


@pytest.mark.parametrize("name", PAST)
def test_past_a_limit(name):
    parser, data, cause = PAST[name]
    with pytest.raises(REFUSALS, match=cause):
        PARSERS[parser](data)


@pytest.mark.parametrize("name", INSIDE)
def test_inside_a_limit(name):
    parser, data = INSIDE[name]
    assert PARSERS[parser](data)


@pytest.mark.parametrize(
    ("module", "limit", "parser", "data"),
    [
        (yaml_loader, "MOST_NODES", "yaml", b"[1, 2, 3]"),
        (safetensors, "MOST_TENSORS", "safetensors", tensors({name: empty([0]) for name in "abc"})),
        (safetensors, "LARGEST_HEADER", "safetensors", tensors({"w": empty([0])})),
        (torch_files, "LARGEST_DIRECTORY", "state", zipped(pickle.dumps({}))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_that_is_slow_to_reach(monkeypatch, module, limit, parser, data):
    PARSERS[parser](data)
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(REFUSALS, match=r"(limit of|more than) 2\b"):
        PARSERS[parser](data)


@pytest.mark.parametrize("parser", ["json", "trainer_log", "metrics", "manifest", "evidence"])
def test_too_many_values(parser):
    with pytest.raises(REFUSALS, match="more than 50,000,000 values"):
        PARSERS[parser](b"," * 50_000_001 + b"\n")


def test_a_long_number_in_yaml_stays_a_text():
    long = "1" + ":1" * 10_000
    assert PARSERS["yaml"](f"[1:30, {long}]".encode()) == [90, long]


def test_a_huge_manifest_is_not_read(out):
    os.truncate(out / "provenance/manifest.json", tree.LARGEST_DOCUMENT + 1)
    report = asrun.verify(out)
    assert report.status == "error"
    assert "over the limit" in report.findings[0].message


def test_too_many_files(out, monkeypatch):
    monkeypatch.setattr(tree, "MOST_FILES", 3)
    assert "more than 3 files" in asrun.verify(out).findings[0].message


def test_an_evidence_file_cannot_be_counted_twice(out):
    edit_manifest(out, lambda m: m["launches"][0]["evidence"].extend(m["launches"][0]["evidence"][:]))
    assert "listed twice" in asrun.verify(out).findings[0].message


def test_a_world_of_any_size_is_only_missing_ranks(out):
    edit_manifest(out, lambda m: m["launches"][0].update(world_size=2**52))
    assert ("rank-missing", "provenance/manifest.json") in errors(asrun.verify(out))


def test_a_template_that_never_ends_is_never_rendered(run, here):
    endless = "{% for a in range(99999) %}" * 4 + "{{ 9 ** 9 ** 9 }}" + "{% endfor %}" * 4
    (here / "out/chat_template.jinja").write_text(endless)
    (here / "out/tokenizer_config.json").write_text(json.dumps({"chat_template": endless}))
    run.configure("chat_template", endless, asrun.checks.equal(where="anywhere"))
    asrun.observe("chat_template", (here / "out/chat_template.jinja").read_text())
    run.configure("note", endless[-80:], asrun.waive(endless))
    assert run.save().ok
    assert manifest("verify", "out", "--format", "html", "--all").exit_code == 0


def bound_socket(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(os.path.relpath(path))


SPECIAL = {
    "not a regular file": os.mkfifo,
    "not a regular": bound_socket,
    "a broken link": lambda path: path.symlink_to(path),
    "leaves the directory": lambda path: path.symlink_to("/dev/zero"),
    "that leaves": lambda path: path.symlink_to(sys.executable),
}


@pytest.mark.parametrize("cause", SPECIAL)
def test_a_special_file_in_a_sealed_files_place(out, cause):
    (out / "model.safetensors").unlink()
    SPECIAL[cause](out / "model.safetensors")
    report = asrun.verify(out)
    assert errors(report) == [("file-missing", "model.safetensors")]
    assert cause in report.findings[0].message


@pytest.mark.parametrize("cause", SPECIAL)
def test_a_special_file_in_the_manifests_place(out, cause):
    (out / "provenance/manifest.json").unlink()
    SPECIAL[cause](out / "provenance/manifest.json")
    report = asrun.verify(out)
    assert report.status == "error"
    assert cause in report.findings[0].message


def test_no_name_that_a_reader_looks_for_hangs_as_a_fifo(out, here):
    names = ["trainer_state.json", "training_args.bin", "config.json", "config.yaml", "pyproject.toml"]
    for path in [*(out / name for name in names), here / "pyproject.toml", here / "pipe"]:
        os.mkfifo(path)
    (out / "loop").symlink_to(out)
    assert {path for finding in warnings(asrun.verify(out)) for path in finding.paths} >= set(names)
    os.mkfifo(here / "out.notes")
    assert "a notes store is a folder" in asrun.verify(out).findings[0].message
    call(here, *MANIFEST, "verify", "pipe", status=2)


@pytest.mark.parametrize(
    "path", ["../secret", "/etc/hostname", "a/../../secret", "./vocab.txt", "a//b", "a\0"]
)
@pytest.mark.parametrize("where", ["seal", "evidence"])
def test_a_manifest_path_that_leaves_the_directory(out, path, where):
    if where == "seal":
        edit_manifest(out, lambda m: m["seal"]["files"][0].update(path=path))
    else:
        edit_manifest(out, lambda m: m["launches"][0]["evidence"].append(path))
    report = asrun.verify(out)
    assert report.status == "error"
    assert "leaves the directory" in report.findings[0].message


def test_a_file_behind_a_link_to_another_folder_is_not_read(out, here):
    (out / "checkpoint-5").rename(here / "elsewhere")
    (out / "checkpoint-5").symlink_to(here / "elsewhere")
    (here / "elsewhere/state").write_text("changed, which a reader would report")
    report = asrun.verify(out)
    assert [(finding.code, finding.path) for finding in report.findings] == [
        ("file-unreadable", "checkpoint-5")
    ]
