"""Writes what a probe saw, or why it could not see it.

The session itself writes through this module, so the two variables here cannot be on the session.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from asrun.recorder import imports, journal
from asrun_schema.probe_evidence.base import IN_FORCE, EvidenceKind, ProbeEvidence
from asrun_verify.values.plain_data import plain_data


class _Missing(NamedTuple):
    name: str
    reason: str
    failed: bool


_missing_before_journal: list[_Missing] = []
"""Evidence that was lost before a journal was open. Every journal of the process is told of it."""
_MOST_VALUES = 2000
_effective_values: set[tuple[str, str, str]] = set()
"""The journal's id, the setting and the value of all that `record_effective` has written."""


def log() -> journal.Journal:
    """Return this process's journal. It opens on first use, as launchers load probes and record nothing."""
    current = journal.current() or journal.begin(None)
    if not current.has_earlier_rows:
        current.has_earlier_rows = True
        if (sources := imports.sources()) and not current.stamp.worker:
            sources.report(current)
        for trouble in _missing_before_journal:
            current.trouble(*trouble)
    return current


def write_failures() -> None:
    """Open the journal of a process that has observed nothing, if it has a failure to record."""
    if any(missing.failed for missing in _missing_before_journal):
        log()


def emit(evidence: ProbeEvidence, where: str = "") -> None:
    log().probe(evidence.name, msgspec.to_builtins(evidence, str_keys=True), where)


def record_effective(setting: str, value: Any, where: str) -> None:
    """Record, once for each value, a setting as the object that does the work has it."""
    current = log()
    if type(value) in (str, bool, int) and (current.stamp.id, setting, repr(value)) in _effective_values:
        return  # Reports and sampled steps repeat their values, which need not be made fit to publish again.
    value = plain_data(value, setting)
    key = current.stamp.id, setting, repr(value)
    if key in _effective_values:
        return
    if len(_effective_values) < _MOST_VALUES:
        _effective_values.add(key)
        current.probe(IN_FORCE + setting, value, where)
    else:
        current.trouble(IN_FORCE + setting, "the run's settings took more values than asrun records")


def has_effective(setting: str) -> bool:
    return any(recorded == setting for _, recorded, _ in _effective_values)


def evidence_missing(kinds: Iterable[EvidenceKind], reason: str, failed: bool = False) -> None:
    """Record why these kinds of evidence are missing or incomplete. Users read the reason."""
    for kind in kinds:
        if journal.opened():
            log().trouble(kind.name, reason, failed)
        elif (trouble := _Missing(kind.name, reason, failed)) not in _missing_before_journal:
            _missing_before_journal.append(trouble)


def record_failure(kinds: Iterable[EvidenceKind], error: Exception) -> None:
    """Record that the recorder failed, which every report of the run will say.

    Only the error's type is recorded: its message could quote the training data.
    """
    reason = f"asrun does not know this library version or object ({type(error).__name__})"
    evidence_missing(kinds, reason, failed=True)


class guarded:
    """Catches an exception in its block, which then costs the named evidence and never reaches the training.

    What runs in every step writes `try` and `record_failure` out instead, which costs nothing.
    """

    def __init__(self, *kinds: EvidenceKind) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if error is None or not isinstance(error, Exception):
            return False
        record_failure(self._kinds, error)
        return True
