"""Notes what a record's files showed, for the records that descend from it.

That is normally found by verifying an input. A command that saves where it loaded leaves nothing to verify,
so what was wrong at each seal is also kept in the user's state folder. It can only add errors and gaps.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from asrun.recorder.atomic import write_whole
from asrun_schema.probe_evidence.chain import Error, Input
from asrun_verify.judging.inherited import weights_gap, why_unjudged
from asrun_verify.values.plain_data import publishable
from asrun_verify.verdicts import GAPS, Finding, Results

_NOT_CARRIED = ("required-field", "gate-never-ran", "correction", "note-damaged")
"""The findings of the policy and the notes, which are applied again by whoever verifies."""


def add_verdict(source: Input, report: Results, files: Collection[str] = ()) -> None:
    """Give an input the errors and gaps that a directory's report has for its record, and for its `files`."""
    step = next((each for each in report.chain if each.id == source.record and each.place != "own"), None)
    if step:
        found = [f for f in report.findings if f.step == step.id or (f.step is None and f.path in files)]
        source.unjudged, gap = step.unjudged, step.weights_gap
    else:
        found = [f for f in report.findings if f.step is None]
        source.unjudged, gap = why_unjudged(report), weights_gap(report.fields)
        source.checks = sorted({p.check for f in report.fields for p in f.pairs if p.verdict == "confirmed"})
        source.launches = [launch.id for launch in report.launches]
    source.errors, source.weights_gap = [_as_error(f) for f in found if _is_inherited(f)], _said(gap)


def _is_inherited(finding: Finding) -> bool:
    """Tell whether a descendant inherits a finding: it does an error, and an acknowledged contradiction."""
    is_accepted_fault = bool(finding.acknowledged) and finding.verdict == "contradicted"
    return finding.code not in _NOT_CARRIED and (finding.severity == "error" or is_accepted_fault)


def _as_error(found: Finding) -> Error:
    message, path, asked, observed = map(_said, (found.message, found.path, found.asked, found.observed))
    return Error(
        found.code, message or "", found.verdict, found.field, path, asked, observed, found.next_step
    )


def _said(text: str | None) -> str | None:
    return text and publishable(text.partition(" (acknowledged: ")[0])


def remember(report: Results, is_strict: bool = False) -> None:
    """Keep the verdicts of a directory that has just been sealed, unless they are clean."""
    later = (step.id for step in report.chain if step.place == "later")
    for digest in filter(None, (report.manifest_digest, *later)):
        add_verdict(verdict := Input("", "folder", "", 0, record=digest), report)
        verdict.errors = [each for each in verdict.errors if not (is_strict and each.code in GAPS)]
        if verdict.errors or verdict.unjudged or verdict.weights_gap:
            with suppress(OSError):
                _place_of(digest).parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_whole(_place_of(digest), msgspec.json.encode(verdict))


def add_remembered(source: Input) -> None:
    """Give an input the errors and gaps that its record had when it was sealed on this machine."""
    with suppress(OSError, msgspec.DecodeError):
        kept = msgspec.json.decode(_place_of(source.record or "").read_bytes(), type=Input)
        source.errors, source.unjudged, source.weights_gap = kept.errors, kept.unjudged, kept.weights_gap
        source.checks, source.launches = kept.checks, kept.launches or source.launches


def _place_of(digest: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "asrun", "verdicts", f"{digest}.json")
