"""What a release wrote must read the same in every later one. Never remake fixtures/format-1*."""

import json

import pytest

import asrun
from asrun.replay.target import Target
from asrun_schema import published
from asrun_schema.probe_evidence.names import BY_NAME
from runs import ROOT

FROZEN = ROOT / "fixtures/format-1"
PROBED = ROOT / "fixtures/format-1-probes"
CHAINS = ROOT / "fixtures/format-1-chains"
WEIGHTS = ROOT / "fixtures/format-1-weights"
REHEARSALS = ROOT / "fixtures/format-1-rehearsals"
STOPS = ROOT / "fixtures/format-1-stops"
PROBED_RUNS = json.loads((PROBED / "expected.json").read_text())


def essentials(report):
    """The report without its wording."""
    return {
        "status": report.status,
        "mode": report.mode,
        "artifact_id": report.artifact_id,
        "manifest_digest": report.manifest_digest,
        "launches": [launch.id for launch in report.launches],
        "notes": {entry.id: entry.state for entry in report.notes},
        "errors": [
            [finding.code, finding.field] for finding in report.findings if finding.severity == "error"
        ],
        "fields": {field.name: field.verdict for field in report.fields},
    }


@pytest.mark.parametrize(("name", "expected"), json.loads((FROZEN / "expected.json").read_text()).items())
def test_a_frozen_run_gives_its_expected_report(here, name, expected):
    found = essentials(asrun.verify(FROZEN / name, notes=FROZEN / "notes"))
    found["fields"] = {
        name: found["fields"].get(name) for name in expected["fields"]
    }  # A release may add fields.
    assert found == expected


@pytest.mark.parametrize(("name", "expected"), json.loads((CHAINS / "expected.json").read_text()).items())
def test_a_frozen_chain_or_experiment_gives_its_expected_report(here, name, expected):
    report = asrun.verify(CHAINS / name, notes=CHAINS / "notes")
    found = essentials(report) | {"chain": [[step.kind, step.id, step.errors] for step in report.chain]}
    found["fields"] = {name: found["fields"].get(name) for name in expected["fields"]}
    assert found == expected


# A new order in each epoch does not show which file was read. `file_read` confirms that field.
CORRECTED = {"plain-loop": {"train_file reshuffled": "unobserved"}}


@pytest.mark.parametrize("name", PROBED_RUNS)
def test_frozen_probe_evidence_gives_each_check_the_same_verdict(here, name):
    expected, report = PROBED_RUNS[name], asrun.verify(PROBED / name, all=True)
    assert (report.status, report.artifact_id) == (expected["status"], expected["artifact_id"])
    found = {f"{field.name} {pair.check}": pair.verdict for field in report.fields for pair in field.pairs}
    assert {pair: found.get(pair) for pair in expected["pairs"]} == expected["pairs"] | CORRECTED.get(
        name, {}
    )


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        pytest.param(folder / name, expected, id=name)
        for folder in (WEIGHTS, STOPS)
        for name, expected in json.loads((folder / "expected.json").read_text()).items()
    ],
)
def test_frozen_checksums_merges_resumes_replays_and_stops_keep_their_verdicts(here, run, expected):
    report = asrun.verify(run, all=True, notes=WEIGHTS / "notes" if run.parent == WEIGHTS else None)
    pairs = {f"{field.name} {pair.check}": pair.verdict for field in report.fields for pair in field.pairs}
    found = essentials(report) | {
        "chain": [[step.kind, step.id, step.errors] for step in report.chain],
        "pairs": {pair: pairs.get(pair) for pair in expected["pairs"]},
    }
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(("name", "expected"), json.loads((REHEARSALS / "expected.json").read_text()).items())
def test_a_frozen_rehearsal_keeps_its_verdicts_in_a_record_and_in_a_note(here, name, expected):
    """Both are of examples/packed.py: rehearsed before a run with `--keep_apart`, and after one without."""
    report = asrun.verify(REHEARSALS / name, all=True, notes=REHEARSALS / "notes")
    pairs = {f"{field.name} {pair.check}": pair.verdict for field in report.fields for pair in field.pairs}
    outcomes = {test.check: test.outcome for test in report.rehearsed}
    found = essentials(report) | {
        "rehearsed": {check: outcomes.get(check) for check in expected["rehearsed"]},
        "pairs": {pair: pairs.get(pair) for pair in expected["pairs"]},
    }
    assert {key: found[key] for key in expected} == expected


def test_a_frozen_reference_can_still_be_replayed_against():
    training = Target(str(WEIGHTS / "gguf")).training()
    assert training.inputs.inputs
    assert training.outputs.has_base


def probe_values(folder):
    for path in folder.glob("*/provenance/*/*.jsonl"):
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        names = {row[1]: row[2] for row in rows if row[0] == "site"}
        yield from ((names[row[1]], row[2]) for row in rows if row[0] == "o")


@pytest.mark.parametrize("folder", [PROBED, WEIGHTS, STOPS], ids=["probes", "weights", "stops"])
def test_frozen_probe_evidence_follows_the_published_schema(folder):
    values = {name: value for name, value in probe_values(folder) if not name.startswith("probe.in_force.")}
    assert values.keys() <= BY_NAME.keys()
    assert len(values) >= 33
    assert published.errors("probe", values) == []


def test_the_schema_refuses_what_the_verifier_cannot_read():
    assert published.errors("probe", {"probe.gradient": {"norm": {"$float": "nan"}, "largest": 1}}) == []
    (error,) = published.errors("probe", {"probe.gradient": {"norm": 1.0}})
    assert "'largest' is a required property" in error
