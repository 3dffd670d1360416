"""Audits the ledger that conftest.py keeps. .ci/run calls this after all the other tests."""

import os
from pathlib import Path

import pytest

from asrun_verify import checks


@pytest.mark.skipif("AUDIT_LEDGER" not in os.environ, reason="needs the ledger of a whole test run")
def test_every_check_has_failed_one_run_and_passed_another():
    seen = {tuple(line.split()) for line in Path(os.environ["AUDIT_LEDGER"]).read_text().splitlines()}
    ids = {check.id for check in checks.built_in()} - {"any_of", "means"}  # Reported as their parts.
    assert sorted({(name, verdict) for name in ids for verdict in ("confirmed", "contradicted")} - seen) == []
