"""Reads a launch's evidence files as a stream, into what the checks ask for."""

import math
from array import array
from collections.abc import Iterator
from typing import Any, BinaryIO, TypeVar

import msgspec

from asrun_schema import evidence as rows
from asrun_schema.manifest import VERSION, Field
from asrun_schema.nesting import MOST_VALUES, has_too_many
from asrun_schema.probe_evidence.training import Ending
from asrun_schema.values import unpack
from asrun_verify.errors import CannotJudge, Unobserved, Unreadable

Kind = TypeVar("Kind")

LONGEST_ROW = 256 << 20
MOST_RANKS = 1 << 17
"""Absent ranks are looked for below this one."""
MOST_COLUMNS = 10_000
MOST_FIGURES = 200_000_000
"""Of one process: its steps times its columns."""
_BLOCK = 1 << 18
_DECODER = msgspec.json.Decoder(rows.AnyRow)
_BAD_ROW = (msgspec.DecodeError, RecursionError, ValueError)


class Steps:
    """Holds one process's optimizer steps, by column. A figure that was not taken is NaN."""

    def __init__(self) -> None:
        self.numbers = array("q")
        self.seconds = array("d")
        self.tokens = array("q")
        """0 where the size of the input is not known."""
        self.figures: dict[str, array[float]] = {}
        self.last_at = 0.0
        """When the last step ended, in seconds after the process's stamp was taken."""

    def __len__(self) -> int:
        return len(self.numbers)

    def extend(self, steps: list[rows.Step], names: list[str]) -> None:
        if not steps:
            return
        places = {name: at for at, name in reversed(list(enumerate(names)))}
        columns = len(self.figures.keys() | places.keys())
        if columns > MOST_COLUMNS or columns * (len(self) + len(steps)) > MOST_FIGURES:
            raise Unreadable(
                f"its steps are over the limit of {MOST_COLUMNS:,} columns or {MOST_FIGURES:,} figures"
            )
        for name in names:
            if name not in self.figures:
                self.figures[name] = array("d", [math.nan]) * len(self)
        self.last_at = steps[-1].at
        self.numbers.extend([step.number for step in steps])
        self.seconds.extend([step.seconds for step in steps])
        self.tokens.extend([step.tokens or 0 for step in steps])
        for name, column in self.figures.items():
            at = places.get(name, -1)
            values = [step.figures[at] if 0 <= at < len(step.figures) else None for step in steps]
            column.extend([math.nan if value is None else float(value) for value in values])


class Seen(msgspec.Struct, gc=False):
    """Holds one observation, with the stamps that say where it was taken."""

    value: Any
    site: rows.Site
    stamp: rows.Stamp
    step: int | None
    times: int


def typed(value: Any, kind: type[Kind]) -> Kind:
    """Convert an observation to its type. Raises `Unobserved` for one that its writer got wrong."""
    try:
        return msgspec.convert(value, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise Unobserved(f"the recorded evidence is malformed: {error}") from None


class Process:
    """Holds what one process wrote. If a later launch went on after the first `kept` of its steps, the rows
    of the others were replayed, and its own end is not that of the training.
    """

    def __init__(self, file: BinaryIO, kept: int | None = None) -> None:
        self.requests: dict[str, Field] = {}
        self.resolved: list[rows.Resolved] = []
        self.seen: dict[str, list[Seen]] = {}
        self.steps = Steps()
        self.troubles: dict[str, str] = {}
        self.failures: dict[str, str] = {}
        """The troubles in which the recorder itself failed."""
        self.resumed_from: int | None = None
        self.ended: float | None = None
        self.torn = False
        self._last_step = self._kept = math.inf if kept is None else kept
        self._sites: dict[int, rows.Site] = {}
        self._latest: dict[int, Seen] = {}
        self._columns: list[str] = []
        self._read(file)

    def _read(self, file: BinaryIO) -> None:
        header = None
        for block in self._blocks(file):
            if header is None:
                header = block.pop(0)
                self.stamp = _stamp(header)
            try:
                self._take(block)
            except (KeyError, ValueError, RecursionError) as error:
                raise Unreadable(f"a row has a malformed value, or refers to no site: {error}") from None
        if header is None:
            raise Unreadable("it has no header")
        for found in self.seen.values():  # A later header restates the stamp of the rows before it too.
            for seen in found:
                seen.stamp = self.stamp

    def _blocks(self, file: BinaryIO) -> Iterator[list[Any]]:
        lines = 0
        while data := file.read(_BLOCK):
            data += file.readline(LONGEST_ROW)
            if not data.endswith(b"\n"):
                if file.read(1):
                    raise Unreadable(f"a row after line {lines} is over the limit of {LONGEST_ROW:,} bytes")
                self.torn, data = True, data[: data.rfind(b"\n") + 1]
            if has_too_many(data):
                raise Unreadable(f"a row after line {lines} has more than {MOST_VALUES:,} values")
            if block := _decode(data, lines):
                yield block
            lines += data.count(b"\n")

    def _take(self, block: list[Any]) -> None:
        steps: list[rows.Step] = []
        for row in block:
            if type(row) is rows.Step:
                if row.number <= self._last_step:
                    steps.append(row)
            elif type(row) is rows.Columns:
                self.steps.extend(steps, self._columns)
                steps, self._columns = [], row.names
            else:
                self._take_row(row)
        self.steps.extend(steps, self._columns)

    def _take_row(self, row: Any) -> None:
        match row:
            case rows.Repeat():
                self._latest[row.site].times += 1
            case rows.Observation():
                site = self._sites[row.site]
                seen = self._latest[row.site] = Seen(unpack(row.value), site, self.stamp, row.step, row.times)
                ended_later = self._kept < math.inf and site.name == Ending.name
                if (row.step or 0) <= self._last_step and not ended_later:
                    self.seen.setdefault(site.name, []).append(seen)
            case rows.Site():
                self._sites[row.number] = row
            case rows.Request():
                unpack(row.field.value)
                earlier = self.requests.get(row.field.name)
                if earlier is None or earlier.origin != "declared" or row.field.origin == "declared":
                    self.requests[row.field.name] = row.field
            case rows.Resolved():
                self.resolved.append(rows.Resolved(row.name, unpack(row.value), row.where))
            case rows.Trouble():
                self.troubles.setdefault(row.name, row.reason)
                if row.failed:
                    self.failures.setdefault(row.name, row.reason)
            case rows.Resume():
                self.resumed_from, self._last_step = row.step, row.step + self._kept
            case rows.Header():
                self.stamp = _stamp(row)
            case rows.End():
                self.ended = row.time


def _stamp(row: Any) -> rows.Stamp:
    if not isinstance(row, rows.Header):
        raise Unreadable("it does not start with a header")
    if row.version > VERSION:
        raise CannotJudge(
            f"evidence of format version {row.version} is newer than this asrun reads; upgrade asrun"
        )
    return row.stamp


def _decode(data: bytes, lines_before: int) -> list[Any]:
    try:
        return _DECODER.decode_lines(data)
    except _BAD_ROW:
        lines = enumerate(data.split(b"\n"), lines_before + 1)
        return [row for index, line in lines if line.strip() and (row := _decode_line(line, index))]


def _decode_line(line: bytes, index: int) -> Any:
    """Decode one row. A row of a kind that this release does not know is skipped, as the format says."""
    try:
        return _DECODER.decode(line)
    except _BAD_ROW as error:
        if (
            isinstance(error, msgspec.ValidationError)
            and str(error).startswith("Invalid value '")
            and "$[0]`" in str(error)
        ):
            return None
        raise Unreadable(f"line {index}: {error}") from None


class LaunchRecord:
    """Holds the evidence of one launch."""

    def __init__(self, processes: list[Process], world_size: int = 1) -> None:
        self.processes = sorted(processes, key=lambda process: (process.stamp.rank, process.stamp.started))
        self.world_size = world_size
        self.seen: dict[str, list[Seen]] = {}
        self.configured_by: dict[str, set[str]] = {}
        self._missing: list[int] | None = None
        for process in self.processes:
            for name, seen in process.seen.items():
                self.seen.setdefault(name, []).extend(seen)
            for name in process.requests:
                self.configured_by.setdefault(name, set()).add(process.stamp.id)

    def missing_ranks(self) -> list[int]:
        if self._missing is None:
            present = {process.stamp.rank for process in self.processes}
            self._missing = [rank for rank in range(min(self.world_size, MOST_RANKS)) if rank not in present]
        return self._missing

    @property
    def failures(self) -> dict[str, str]:
        """Give the cause of each failure of the recorder, by the name of the evidence that it cost."""
        return {name: why for process in reversed(self.processes) for name, why in process.failures.items()}

    def trouble(self, name: str) -> str | None:
        """Explain why evidence under this name is missing or incomplete, if a process said so."""
        for process in self.processes:
            for prefix, reason in process.troubles.items():
                if prefix in ("", name) or name.startswith(prefix + "."):
                    return reason
        return None
