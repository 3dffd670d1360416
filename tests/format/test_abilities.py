"""The verifier goes by what a framework can do, and never by its name."""

import json
import re
import shutil

import asrun
from asrun_schema.probe_evidence.training import Ability
from runs import ROOT, pairs


def with_plan(folder, **changes):
    """The frozen Trainer run, as another framework would have recorded it. Only its seal is broken."""
    shutil.copytree(ROOT / "fixtures/format-1-probes/packed-lora", folder)
    for path in folder.glob("provenance/*/*.jsonl"):
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        sites = {row[1] for row in rows if row[0] == "site" and row[2] == "probe.plan"}
        for row in rows:
            if row[0] == "o" and row[1] in sites:
                row[2] |= changes
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    report = asrun.verify(folder, all=True)
    return {field.name: pairs(report, field.name) for field in report.fields}


def test_another_name_with_the_same_abilities_gets_the_same_verdicts(here):
    abilities = [*(ability.value for ability in Ability), "one_from_a_later_release"]
    assert with_plan(here / "other", framework="acme", abilities=abilities) == with_plan(here / "same")


def test_the_same_name_without_an_ability_loses_the_checks_that_need_it(here):
    assert with_plan(here / "same")["eval_steps"]["cadence"] == "confirmed"
    assert with_plan(here / "less", abilities=[])["eval_steps"]["cadence"] == "unobserved"


def test_no_module_of_the_verifier_reads_the_name():
    sources = (ROOT / "verify").rglob("*.py")
    assert [path.name for path in sources if re.search(r"\w\)?\.framework\b", path.read_text())] == []
