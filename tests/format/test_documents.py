import json
import shutil

import jsonschema
import pytest

from asrun_schema import published
from runs import ROOT, edit_manifest, manifest

HEALTHY = ROOT / "fixtures/healthy"


@pytest.fixture
def out(here):
    return shutil.copytree(HEALTHY, here / "out")


@pytest.mark.parametrize("kind", published.TYPES)
def test_the_committed_schemas_are_those_of_the_types(kind):
    printed = manifest("schema", kind).output
    assert printed == published.generate(kind), "run python -m asrun_schema.published"
    jsonschema.Draft202012Validator.check_schema(json.loads(printed))


def test_a_real_record_follows_the_schemas():
    assert published.errors("manifest", json.loads((HEALTHY / "provenance/manifest.json").read_text())) == []
    rows = [json.loads(line) for path in HEALTHY.glob("provenance/*/*.jsonl") for line in path.open()]
    assert len(rows) > 100
    assert [error for row in rows[:40] + rows[-10:] for error in published.errors("evidence", row)] == []


def refusal(out):
    text, document = manifest("verify", out), manifest("verify", out, "--format", "json")
    assert (text.exit_code, document.exit_code) == (2, 2)
    report = json.loads(document.stdout)
    assert (report["status"], report["fields"]) == ("error", [])
    return report["findings"][0]["message"]


@pytest.mark.parametrize(
    ("change", "causes"),
    [
        (lambda m: m.update(version=2), ["newer", "upgrade"]),
        (lambda m: m.update(format="other"), ["not an asrun manifest"]),
        (lambda m: m["fields"][0].pop("pairing"), ["pairing", "$.fields[0]"]),
        (
            lambda m: m["fields"][0].update(pairing={"kind": "paired", "checks": []}),
            ["$.fields[0].pairing.checks"],
        ),
        (
            lambda m: m["fields"][0].update(pairing={"kind": "waived", "reason": " "}),
            ["$.fields[0].pairing.reason"],
        ),
        (lambda m: m["fields"][0].update(pairing={"kind": "trusted"}), ["$.fields[0].pairing"]),
        (
            lambda m: [m["fields"][i].update(origin=i) for i in (0, 2)],
            ["$.fields[0].origin", "$.fields[2].origin"],
        ),
        (lambda m: m["fields"][0].update(value={"$what": 1}), ["$.fields[0].value"]),
        (lambda m: m["fields"][0].update(value=float("nan")), ["bare NaN"]),
        (lambda m: m["fields"][0].update(launch="other"), ["names no launch"]),
        (lambda m: m["fields"].append(m["fields"][0]), ["listed twice"]),
        (lambda m: m["launches"][0].update(continues=m["launches"][0]["id"]), ["no earlier launch"]),
        (lambda m: m["seal"]["files"][0].update(path="../x"), ["leaves the directory", "$.seal.files[0]"]),
        (lambda m: m["launches"][0].update(evidence=["/etc/x"]), ["leaves the directory"]),
    ],
)
def test_a_malformed_manifest_names_the_cause_and_the_place(out, change, causes):
    edit_manifest(out, change)
    message = refusal(out)
    assert all(cause in message for cause in [*causes, "provenance/manifest.json"]), message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:500], "truncated JSON at line"),
        (lambda data: b"", "truncated JSON"),
        (
            lambda data: data.replace(b'"version": 1,', b'"version": 1, "version": 1,', 1),
            "duplicate key 'version'",
        ),
        (lambda data: b"\xff" + data, "not UTF-8"),
        (lambda data: b"[" * 100_000, "nested too deeply"),
    ],
)
def test_a_damaged_manifest_names_the_cause(out, change, cause):
    path = out / "provenance/manifest.json"
    path.write_bytes(change(path.read_bytes()))
    assert cause in refusal(out)


def test_a_missing_directory(here):
    assert refusal("absent") == "absent: no such directory"


def test_bad_usage_still_prints_a_document():
    result = manifest("verify", "--format", "json", "--no-such-option")
    assert (result.exit_code, json.loads(result.stdout)["status"]) == (2, "error")


def test_unknown_keys_are_ignored_and_an_unknown_check_is_unobserved(out):
    edit_manifest(out, lambda m: (m.update(later=1), m["fields"][0].update(later=1)))
    assert manifest("verify", out).exit_code == 0
    edit_manifest(out, lambda m: m["fields"][0]["pairing"]["checks"].append({"id": "equal", "version": 9}))
    result = manifest("verify", out)
    assert result.exit_code == 1
    assert "version 9 of the check 'equal' is not one" in result.output
