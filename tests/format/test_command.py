import json

import pytest

from asrun_verify import checks
from asrun_verify.judging.finding_codes import CODES
from runs import ROOT, manifest, python


@pytest.mark.parametrize(
    ("name", "blamed"),
    [
        ("healthy", set()),
        ("fault-template", {"chat_template"}),
        ("fault-mask", {"loss_mask"}),
        ("fault-attention", {"attention"}),
    ],
)
def test_the_recorded_fixtures(name, blamed):
    result = manifest("verify", ROOT / "fixtures" / name, "--format", "json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["status"], report["mode"]) == (
        *((1, "fail") if blamed else (0, "pass")),
        "recorded",
    )
    assert {f["field"] for f in report["findings"] if f["severity"] == "error"} == blamed
    assert {"chat_template", "loss_mask", "attention"} - blamed <= {
        f["name"] for f in report["fields"] if f["verdict"] == "confirmed"
    }


def test_a_problem_comes_first_with_configured_observed_source_and_next_step():
    lines = manifest("verify", ROOT / "fixtures/fault-template").output.splitlines()
    assert [line.split()[0] for line in lines[:5]] == [
        "contradicted",
        "configured",
        "observed",
        "source",
        "next",
    ]
    assert lines[-1].startswith("FAIL")
    assert len(lines) < 24


@pytest.mark.also_with_torch
def test_verifying_loads_no_training_library():
    script = "import asrun, sys; assert asrun.verify('fixtures/healthy').ok; print(sorted(sys.modules))"
    loaded = python(ROOT, "-c", script).stdout
    assert not any(
        f"'{name}'" in loaded for name in ("torch", "transformers", "pydantic", "rich", "asrun.run")
    )


def test_show_prints_the_fields_and_their_pairs():
    shown = manifest("show", ROOT / "fixtures/healthy").output
    assert "attention = sdpa  <- step_time(p50_below=0.06" in shown
    assert "waived: a label" in shown


@pytest.mark.parametrize("code", [*CODES, *(check.id for check in checks.built_in())])
def test_every_code_is_explained(code):
    result = manifest("explain", code)
    assert result.exit_code == 0
    assert code in result.output
    assert len(result.output) > 80


def test_an_unknown_code_suggests_the_nearest():
    result = manifest("explain", "step-time")
    assert result.exit_code == 2
    assert "step_time" in result.output


def test_the_reference_page_is_that_of_the_checks():
    assert (ROOT / "docs/reference/checks.md").read_text("utf-8") == manifest("explain").output, (
        "run manifest explain > docs/reference/checks.md"
    )


def test_ids_are_unique():
    versions = [(check.id, check.version) for check in checks.built_in()]
    assert len(versions) == len(set(versions))
    assert {check_id for check_id, _ in versions}.isdisjoint(CODES)
