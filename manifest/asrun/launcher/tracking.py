"""Sends a command's verdict to its trackers, for `--track`. A tracker that fails only causes a warning."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from asrun.launcher.execute import environment_of
from asrun.recorder.journal import warn
from asrun.recorder.spool import SpoolFolder
from asrun.trackers import TRACKERS, tensorboard
from asrun.trackers.runs import TrackedRun, Verdict, noted
from asrun_verify.render import escape_controls, html, markdown
from asrun_verify.render.rows import Tally, needing_attention
from asrun_verify.values.secrets import redact
from asrun_verify.verdicts import Results

PATIENCE = 120.0
"""The seconds that a tracker gets for one run."""


class Tracking:
    """Holds the runs that a command logged to. Make it before the seal, since it reserves files."""

    def __init__(self, spool_folder: SpoolFolder) -> None:
        self._own_variables = environment_of(spool_folder).keys() - {"PYTHONPATH"}
        self._found: list[TrackedRun] = []
        with suppress(OSError, msgspec.DecodeError):
            self._found = noted(spool_folder)
        self._runs: list[TrackedRun] = []
        self._files: list[Path] = []
        for run in (run for run in self._found if not tensorboard.is_a_part(run, self._found)):
            try:
                self._files += tensorboard.reserve_files(run)
                self._runs.append(run)
            except OSError as error:
                _say_failed(run, f"{run.address['folder']}: {error.strerror}")

    def send(self, reports: Sequence[Results]) -> None:
        """Send the verdict of these folders to each run. With none, remove the reserved files."""
        if not self._found:
            warn(f"--track: the command was not seen to log to any of {', '.join(TRACKERS)}")
        elif not reports:
            warn("--track: nothing was sealed, so there is no verdict to send")
            for path in self._files:
                with suppress(OSError):
                    path.unlink()
        for run in self._runs if reports else ():
            try:
                self._send(run, _verdict_of(list(reports)))
            except subprocess.TimeoutExpired:
                _say_failed(run, f"it did not answer in {PATIENCE:.0f} s")
            except Exception as error:
                _say_failed(run, f"{type(error).__name__}: {error}")

    def _send(self, run: TrackedRun, verdict: Verdict) -> None:
        """Run the tracker's client in a process of its own, which can hang or crash without harm."""
        done = subprocess.run(
            [run.python, "-m", "asrun.trackers"],
            input=msgspec.json.encode((run, verdict)),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name not in self._own_variables},
            timeout=PATIENCE,
        )
        answer = done.stdout.decode(errors="replace")
        if done.returncode:
            _say_failed(run, answer or f"its client ended with status {done.returncode}")
        else:
            warn(escape_controls(f"the verdict is in {run.tracker}: {answer}"))


def _say_failed(run: TrackedRun, why: str) -> None:
    warn(escape_controls(redact(f"the verdict did not reach {run.tracker}: {why}")[:400]))


def _verdict_of(reports: list[Results]) -> Verdict:
    """Give the worst status of a command's folders, with the counts and digests of its main one, the last."""
    status, main = Tally(reports).status, reports[-1]
    texts = {"status": status, "artifact_id": main.artifact_id, "manifest_digest": main.manifest_digest}
    counts = msgspec.to_builtins(main.coverage) | {"need_attention": len(needing_attention(main))}
    return Verdict(
        {f"asrun/{name}": text for name, text in texts.items() if text},
        {"asrun/passed": int(status == "pass")} | {f"asrun/settings/{name}": n for name, n in counts.items()},
        html.document(reports),
        markdown.document(reports),
    )
