"""Audits the ledger that conftest.py keeps. CI calls this after all the other tests."""

import os
from pathlib import Path

import pytest

from asrun_verify import checks
from runs import manifest

REPORTED_AS_THEIR_PARTS = {"any_of", "means"}
NEVER_CONTRADICT = {"input_read", "weights_copied"}
"""A read that was not seen may have been a native one, and other weights may be a sound export."""
# Only these steps of .ci/full install what such a check needs.
OF_A_STEP = {
    "frameworks": {
        "objective",
        "sample_limit",
        "template_fed",
        "template_ships",
        "trainable_layers",
        "trainable_modules",
    },
    "engines": {"engine_schedule"},
}


@pytest.mark.skipif("AUDIT_LEDGER" not in os.environ, reason="needs the ledger of a whole test run")
def test_every_check_has_failed_one_run_and_passed_another():
    seen = {tuple(line.split()) for line in Path(os.environ["AUDIT_LEDGER"]).read_text().splitlines()}
    others = {check.id for check in checks.built_in()}.difference(
        REPORTED_AS_THEIR_PARTS, *OF_A_STEP.values()
    )
    ids = OF_A_STEP.get(os.environ.get("AUDIT_STEP"), others)
    seen |= {(name, "contradicted") for name in NEVER_CONTRADICT if (name, "unobserved") in seen}
    assert sorted({(name, verdict) for name in ids for verdict in ("confirmed", "contradicted")} - seen) == []


@pytest.mark.skipif("AUDIT_LEDGER" not in os.environ, reason="needs the ledger of a whole test run")
@pytest.mark.skipif("AUDIT_STEP" in os.environ, reason="a framework's own arguments are not asrun's words")
def test_explain_knows_every_field_that_was_judged_although_nobody_set_it():
    lines = Path(os.environ["AUDIT_LEDGER"]).read_text().splitlines()
    names = {line.removeprefix("unasked ") for line in lines if line.startswith("unasked ")}
    assert names
    assert sorted(name for name in names if manifest("explain", name).exit_code) == []
