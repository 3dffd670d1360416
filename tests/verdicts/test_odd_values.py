"""A config may give any key any value, and no check may crash on it: that would make a healthy run exit 2."""

import math
from collections import defaultdict

import pytest

from asrun_schema.manifest import Field, Paired, Source
from asrun_schema.probe_evidence.names import BY_NAME
from asrun_schema.probe_evidence.training import Ending, Plan
from asrun_schema.values import Content, pack
from asrun_verify.context.sources import ExternalInputs, LaunchContext, Sources
from asrun_verify.fields.pairing import pairing_of
from asrun_verify.judging.judge import judge_field
from asrun_verify.judging.load import load_launches
from asrun_verify.record.launches import read_manifest
from asrun_verify.settings.table import SETTINGS
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from runs import ROOT

ODD = [
    *(
        None,
        True,
        False,
        0,
        -1,
        0.5,
        3,
        1e300,
        2**70,
        math.nan,
        math.inf,
        "",
        "auto",
        "word",
        "3",
        "0.5",
        "${x}",
    ),
    *([], [0.9, 0.99], ["a", 1], [[1]], {}, {"a": 1}, {"a": "b", "c": [1]}, Content("0" * 64, 1, "a.json")),
]
RUNS = [
    *(f"format-1-probes/{name}" for name in ("packed-lora", "wrong-rate", "plain-loop", "lightning-ranks")),
    *(f"finished/{name}" for name in ("best", "lora", "lightning")),
]


def loaded(name):
    files = Files(open_tree(ROOT / "fixtures" / name))
    return load_launches((read_manifest(files.tree) or [None])[0], files, None, ExternalInputs())[0][-1]


def field_of(setting, value, launch):
    pairing = pairing_of(setting, probed=bool(launch))
    return Field(setting, pack(value), "captured", Source("config"), pairing, setting, launch and launch.id)


def who_looks_up(run, monkeypatch):
    """By setting, the other fields whose checks read it."""
    readers, real = defaultdict(set), Sources.setting

    def setting(sources, name, default=None):
        readers[name].add(sources.field.name)
        return real(sources, name, default)

    with monkeypatch.context() as patch:
        patch.setattr(Sources, "setting", setting)
        for field in run.fields:
            judge_field(field, run)
    return readers


@pytest.mark.parametrize("name", RUNS)
def test_no_value_of_a_setting_crashes_a_check(name, monkeypatch):
    monkeypatch.delenv("ASRUN_RAISE")
    run = loaded(name)
    readers = who_looks_up(run, monkeypatch)
    crashes = {}
    for setting in SETTINGS:
        for value in ODD:
            field = field_of(setting, value, run.launch)
            fields = [field, *(other for other in run.fields if other.setting != setting)]
            changed = LaunchContext(
                fields, run.files, run.record, run.launch, resolved=run.resolved, facts=run.facts
            )
            reports = [
                judge_field(each, changed) for each in fields if each.name in {setting, *readers[setting]}
            ]
            pairs = [pair for report in reports if report for pair in report.pairs]
            crashes |= {pair.observed: (setting, value) for pair in pairs if pair.crashed}
    assert not crashes, "\n".join(f"{cause} for {given}" for cause, given in crashes.items())


@pytest.mark.parametrize("name", RUNS[:4])
def test_no_empty_or_malformed_evidence_crashes_a_check(name, monkeypatch):
    monkeypatch.delenv("ASRUN_RAISE")
    run, crashes = loaded(name), {}
    for evidence in BY_NAME.keys() & run.record.seen.keys():
        seen = run.record.seen[evidence]
        whole = [one.value for one in seen]
        for key in [None, *whole[0]]:
            for one, value in zip(seen, whole, strict=True):
                one.value = value | {key: type(value.get(key))()} if key else "malformed"
            reports = [judge_field(field, run) for field in run.fields if isinstance(field.pairing, Paired)]
            pairs = [pair for report in reports if report for pair in report.pairs]
            crashes |= {pair.observed: (evidence, key) for pair in pairs if pair.crashed}
        for one, value in zip(seen, whole, strict=True):
            one.value = value
    assert not crashes, "\n".join(f"{cause} for {given}" for cause, given in crashes.items())


@pytest.mark.parametrize("name", RUNS[:4])
def test_missing_evidence_is_never_named_by_where_it_is_stored(name):
    run = loaded(name)
    run.record.seen = {Plan.name: run.record.seen[Plan.name], Ending.name: run.record.seen[Ending.name]}
    reports = [
        judge_field(field_of(setting, value, run.launch), run) for setting in SETTINGS for value in (3, "a")
    ]
    said = {pair.observed for report in reports if report for pair in report.pairs}
    assert "the trained model had no LoRA layer" in said
    assert [text for text in said if "probe." in text] == []
