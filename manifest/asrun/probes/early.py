"""Prints the faults that show in the first steps, once, and stops the run if the user asked for that."""

import os
from pathlib import Path

from asrun.probes.patching import guarded, log
from asrun.recorder.journal import warn
from asrun.recorder.spool import SpoolFolder, parts_for

STOP = "stop"
"""A file in a part. Every rank looks for it, and so does the launcher of every node."""
_WATCHED_STEPS = 1000
_part: SpoolFolder | None = None


def after_step(step: int, judge_now: bool) -> None:
    global _part
    with guarded("early"):
        _part = _part or SpoolFolder.inherited()
        if (
            judge_now
            and _part
            and log().stamp.rank == 0
            and _print_faults(_part)
            and _part.launcher.fail_fast
        ):
            directory = _part.launcher.directory or next(iter(_part.directories().values()), None)
            for part in parts_for(Path(directory), _part) if directory else [_part]:
                if part.launcher.exit_code is None and part.launcher.fail_fast:
                    (part.path / STOP).touch()
    if _part and _part.launcher.fail_fast and step < _WATCHED_STEPS and os.path.exists(_part.path / STOP):
        raise SystemExit("asrun: stopped by --fail-fast")


def _print_faults(part: SpoolFolder) -> bool:
    from asrun.recorder.launches import group
    from asrun.recorder.publishing import unpublished_launch
    from asrun_verify.judging import findings
    from asrun_verify.render import escape_controls
    from asrun_verify.verify import judge_launches

    fields = judge_launches([unpublished_launch(group([part])[-1])])
    faults = findings.of_fields([field for field in fields if field.verdict == "contradicted"], strict=False)
    errors = [finding for finding in faults if finding.severity == "error"]
    for finding in errors:
        warn(escape_controls(f"contradicted in the first steps: {finding.message} [{finding.code}]"))
    return bool(errors)
