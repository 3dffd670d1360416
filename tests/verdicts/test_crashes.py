"""A check that crashes may have been the one to find the fault, so the run must not pass."""

import json

import pytest

import asrun
from asrun import checks
from runs import ROOT, errors, manifest, verdicts

FAULTY = ROOT / "fixtures/fault-template"


@pytest.fixture
def bug(monkeypatch):
    monkeypatch.delenv("ASRUN_RAISE")
    monkeypatch.setattr(checks.equal, "judge", lambda self, request, evidence: {}["oops"])


@pytest.mark.parametrize("name", ["healthy", "fault-template"])
def test_a_bug_in_a_built_in_check_exits_2_with_the_cause(bug, name):
    result = manifest("verify", ROOT / "fixtures" / name, "--format", "json")
    report = json.loads(result.stdout)
    first = report["findings"][0]
    assert (result.exit_code, report["status"], first["code"]) == (2, "error", "cannot-judge")
    assert "chat_template: the check equal crashed: KeyError('oops'), at test_crashes.py" in first["message"]


def test_a_bug_in_a_guard_on_a_default_exits_2_too(monkeypatch):
    from asrun_verify.checks import find

    monkeypatch.delenv("ASRUN_RAISE")
    assert asrun.verify(ROOT / "fixtures/finished/full").ok
    monkeypatch.setattr(find("finite_weights"), "judge", lambda self, request, evidence: 1 / 0)
    assert asrun.verify(ROOT / "fixtures/finished/full").status == "error"


def test_the_other_findings_are_still_reported(bug):
    assert ("cache_stamp", "loss_mask") in errors(asrun.verify(ROOT / "fixtures/fault-mask"))


def test_the_tests_get_the_exception(bug, monkeypatch):
    monkeypatch.setenv("ASRUN_RAISE", "1")
    with pytest.raises(KeyError, match="oops"):
        manifest("verify", FAULTY)


def test_the_save_is_not_lost_to_it(bug, run):
    run.configure("template", "a", checks.equal(where="anywhere"))
    asrun.observe("template", "a")
    report = run.save()
    assert (report.status, bool(report.artifact_id)) == ("error", True)


def test_another_packages_check_costs_only_its_own_field(run, monkeypatch):
    class Broken(checks.Check[None], frozen=True):
        id = "acme.broken"
        rules_out = cannot_see = next_step = "See the manual."

        def gather(self, sources):
            raise RuntimeError("oops")

    monkeypatch.setattr("asrun_verify.checks._installed", lambda check_id: [Broken])
    run.configure("width", 8, Broken())
    report = run.save()
    assert (report.status, verdicts(report)["width"]) == ("fail", "unobserved")
    assert "crashed: RuntimeError('oops')" in report.findings[0].message
