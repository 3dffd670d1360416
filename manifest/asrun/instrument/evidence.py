"""How probes write what they saw, or why they could not see it."""

from collections.abc import Iterable
from typing import Any

import msgspec

from asrun.recorder import imports, journal
from asrun_schema.probe_evidence.base import IN_FORCE, EvidenceKind, ProbeEvidence
from asrun_verify.values.plain_data import plain_data

_missing_before_journal: list[tuple[str, str, bool]] = []
_caught_up: journal.Journal | None = None
_effective_values: set[tuple[str, str, str]] = set()


def log() -> journal.Journal:
    """Opens this process's journal on first use: launchers load the probes too, and record nothing."""
    global _caught_up
    current = journal.current() or journal.begin(None)
    if current is not _caught_up:
        _caught_up = current
        if (sources := imports.sources()) and not current.stamp.worker:
            sources.report(current)
        for trouble in _missing_before_journal:
            current.trouble(*trouble)
    return current


def write_failures() -> None:
    """Open the journal of a process that has observed nothing, if it has a failure to record."""
    if any(failed for *_, failed in _missing_before_journal):
        log()


def emit(evidence: ProbeEvidence, where: str = "") -> None:
    log().probe(evidence.name, msgspec.to_builtins(evidence, str_keys=True), where)


def record_effective(setting: str, value: Any, where: str) -> None:
    """Record, once for each value, a setting as the object that does the work has it."""
    value, current = plain_data(value, setting), log()
    key = current.stamp.id, setting, repr(value)
    if key not in _effective_values and len(_effective_values) < 2000:
        _effective_values.add(key)
        current.probe(IN_FORCE + setting, value, where)


def has_effective(setting: str) -> bool:
    return any(recorded == setting for _, recorded, _ in _effective_values)


def evidence_missing(kinds: Iterable[EvidenceKind], reason: str, failed: bool = False) -> None:
    """Record why these kinds of evidence are missing or incomplete. Users read the reason."""
    for kind in kinds:
        if journal.opened():
            log().trouble(kind.name, reason, failed)
        elif (trouble := (kind.name, reason, failed)) not in _missing_before_journal:
            _missing_before_journal.append(trouble)


def record_failure(kinds: Iterable[EvidenceKind], error: Exception) -> None:
    """Record that the recorder failed, which every report of the run will say.

    Only the error's type is recorded: its message could quote the training data.
    """
    reason = f"asrun does not know this library version or object ({type(error).__name__})"
    evidence_missing(kinds, reason, failed=True)


class guarded:
    """An exception inside costs the named evidence, and never reaches the training.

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
