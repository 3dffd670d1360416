"""Writes this process's evidence file. Nothing here raises.

Each row is one `os.write` on an append-only file. Buffered lines would be lost when a forked worker exits,
and these survive even SIGKILL. Only the rows of very short steps are held back, and written together.
"""

import atexit
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import floor
from pathlib import Path
from types import CodeType
from typing import Any

import msgspec

from asrun.recorder import exits
from asrun.recorder.spool import PART_VARIABLE
from asrun.recorder.stamps import rank_and_world_size, take_stamp
from asrun.recorder.streams import forgiving
from asrun_schema import evidence as rows
from asrun_schema.manifest import VERSION
from asrun_schema.values import pack

LOST = ".lost.jsonl"
"""The end of the name of a file that could not be written to the end. Renaming needs no free space."""
_ENCODER = msgspec.json.Encoder()
_WITH_TEXTS = (rows.Request, rows.Resolved, rows.Site, rows.Trouble)
_HeldStep = tuple[int, float, float, int | None, list[rows.Figure]]
"""A step's number, seconds, time of ending, tokens and figures. A tuple costs a step less than a row."""


def _scrubbed(data: bytes) -> bytes:
    from asrun.recorder.scrubbing import scrubbed

    return scrubbed(data)


def warn(message: str) -> None:
    """Print to stderr. A script may have turned `warnings.warn` into an exception."""
    with suppress(Exception):
        print(f"asrun: {message}", file=forgiving(sys.stderr), flush=True)


class Journal:
    """Writes rows, and goes quiet at the first failure so that only the last line can be torn."""

    def __init__(self, spool_folder: Path | None) -> None:
        self.stamp = take_stamp()
        self.spool_folder = spool_folder
        self.step: int | None = None
        """The number of the step that is under way."""
        self.steps_done = 0
        self.handling: tuple[int, type] | None = None
        """Identifies the exception, if any, that was being handled all through the last step."""
        self.lines_at_step: dict[CodeType, int] = {}
        """Where each function on the stack was at the first step."""
        self.muted = False
        self.has_earlier_rows = False
        """Whether it has been given the imports and failures from before it was opened."""
        self.sites: dict[object, Any] = {}
        self._numbers = itertools.count()
        self._said: set[tuple[str, str]] = set()
        self._file: int | None = None
        self._is_lost = self.is_open = False
        self._held: list[_HeldStep] = []
        """The steps whose rows are still to be written, which happens before any other row."""
        self.may_hold = False
        """Whether this process will write what is left as it ends. A pool's worker is simply killed."""
        self._writing_steps = threading.RLock()
        if spool_folder is not None:
            self.path = spool_folder / f"{self.stamp.id}.jsonl"
            self._open()
        self.write(rows.Header(VERSION, self.stamp))

    def _open(self) -> None:
        try:
            self._file = os.open(
                self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666
            )
            self.is_open = True
        except OSError as error:
            warn(f"this process is not recorded: {self.path}: {error.strerror}")

    def write(self, row: rows.Row) -> None:
        if self._held:
            self.write_held()
        if self._file is not None:
            data = _ENCODER.encode(row)
            if type(row) in _WITH_TEXTS or b'"/' in data or b"://" in data:
                data = _scrubbed(data)
            self._append(self._file, data + b"\n")

    def write_held(self) -> None:
        """Write the rows of the steps that were held back, in their order. They have no text to scrub."""
        with self._writing_steps:
            held, self._held, began = self._held, [], self.stamp.started
            steps = [
                rows.Step(
                    number, floor(seconds * 1e7) / 1e7, floor((at - began) * 100) / 100, tokens, figures
                )
                for number, seconds, at, tokens, figures in held
            ]
            if steps and self._file is not None:
                self._append(self._file, _ENCODER.encode_lines(steps))

    def _append(self, file: int, data: bytes) -> None:
        try:
            if os.write(file, data) < len(data):
                raise OSError(0, "no space left on the device")
        except OSError as error:
            self.close()
            warn(f"recording stopped, and the training goes on: {self.path}: {error.strerror}")
            self._is_lost = True
            atexit.register(self.mark_loss)
            self.mark_loss()

    def mark_loss(self) -> None:
        """Rename the file to say that it is incomplete, if a write has failed.

        Publishing tries this again, since what stopped the write may have stopped the rename too.
        """
        if self._is_lost:
            with suppress(OSError):
                self.path = self.path.rename(self.path.with_name(self.stamp.id + LOST))

    @contextmanager
    def muting(self) -> Iterator[None]:
        """Leave out the user's own observations, while asrun calls the user's code again."""
        self.muted = True
        try:
            yield
        finally:
            self.muted = False

    def site(self, name: str, label: rows.Label, where: str, **details: Any) -> int:
        """Record a place that makes observations, and return the number by which they refer to it."""
        number = next(self._numbers)
        self.write(rows.Site(number, name, label, where, **details))
        return number

    def probe(self, name: str, value: Any, where: str = "") -> None:
        """Record what one of asrun's own probes saw. `value` is plain data that is fit to publish."""
        key = name, where
        if key not in self.sites:
            self.sites[key] = self.site(name, "probe", where or name.removeprefix("probe."))
        self.write(rows.Observation(self.sites[key], pack(value), self.step))

    def trouble(self, name: str, reason: str, failed: bool = False) -> None:
        """Record why evidence is missing. `failed` says that the recorder itself is the cause."""
        from asrun_verify.values.plain_data import publishable

        if (name, reason) in self._said:
            return
        # After very many reasons, only the first one for each kind of evidence is still recorded.
        if len(self._said) < 1000 or all(name != said for said, _ in self._said):
            self._said.add((name, reason))
            self.write(rows.Trouble(name, publishable(reason)[:300], failed))

    def end_step(
        self, seconds: float, tokens: int | None, figures: list[rows.Figure] | None = None, hold: bool = False
    ) -> None:
        """Count a step and write its row. With `hold`, the row waits for the next one if it safely can."""
        if self.handling or sys.exc_info()[1] is not None:
            self.note_progress()
        if not self.lines_at_step:
            self.lines_at_step = {frame.f_code: frame.f_lineno for frame in exits.stack()}
            if self.spool_folder:
                self.may_hold = exits.note_training(self.spool_folder)
        self.steps_done += 1
        step = self.steps_done, seconds, time.time(), tokens, figures or []
        self._held.append(step)
        if not (hold and self.may_hold):
            self.write_held()

    def note_progress(self) -> None:
        """Remember the exception that is being handled, if any: the training goes on in spite of it."""
        error = sys.exc_info()[1]
        self.handling = None if error is None else (id(error), type(error))

    def resume(self, step: int) -> None:
        self.steps_done = step
        self.write(rows.Resume(step))

    def restamp(self) -> None:
        """Write a new header if the process has learnt its rank since it began to record."""
        rank, world_size = rank_and_world_size()
        if world_size > self.stamp.world_size:
            now = take_stamp()
            changes = {"rank": rank, "world_size": world_size, "rendezvous": now.rendezvous, "worker": False}
            self.stamp = msgspec.structs.replace(self.stamp, **changes)
            self.write(rows.Header(VERSION, self.stamp))

    def end(self) -> None:
        self.write(rows.End(time.time()))

    def restore(self) -> None:
        """Write the file again if the script has deleted the spool. Its descriptor still has the rows."""
        with suppress(OSError):
            if self._file is not None and not self.path.exists():
                with open(self._file, "rb", closefd=False) as deleted:
                    deleted.seek(0)
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    self.path.write_bytes(deleted.read())
                self.close()
                self._open()
                lost = "the spool was deleted during the run, with the other processes' evidence"
                self.trouble("", lost, failed=True)

    def close(self) -> None:
        file, self._file, self.is_open = self._file, None, False
        if file is not None:
            with suppress(OSError):
                os.close(file)


_current: Journal | None = None
"""It is not on the session, because a worker that only calls `observe` has a journal and no session."""


def current() -> Journal | None:
    """Return the journal of the run that the environment names. Each process opens its own on first use."""
    if _current is None and (spool_folder := os.environ.get(PART_VARIABLE)):
        return begin(Path(spool_folder))
    return _current


def opened() -> Journal | None:
    """Return this process's journal, without opening one."""
    return _current


def begin(spool_folder: Path | None) -> Journal:
    global _current
    _current = Journal(spool_folder)
    return _current


def write_held() -> None:
    if _current is not None:
        _current.write_held()


def forget() -> None:
    """Close the journal, so that the next row begins another."""
    write_held()
    _drop()


def _drop() -> None:
    """Close the journal without writing the held rows. In a forked child they are the parent's to write."""
    global _current
    if _current is not None:
        _current.close()
    _current = None


exits.before_exit_at_once(write_held)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop)
