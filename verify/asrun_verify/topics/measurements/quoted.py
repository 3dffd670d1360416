"""A figure that is copied from an earlier measurement, and what has been said of that one since."""

from typing import Any, NamedTuple

from asrun_schema.note import Correction
from asrun_verify.checks.base import Outcome
from asrun_verify.checks.early import EarlyCheck
from asrun_verify.context.measurements import Cited, in_notes, is_rounding
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.notes.store import open_stores, read_notes
from asrun_verify.record.launches import read_manifest
from asrun_verify.storage.tree import Tree
from asrun_verify.verdicts import NoteReport


class SourceStatus(NamedTuple):
    """What later notes say of a measurement: how it was superseded, or that they were not read."""

    superseded: str | None = None
    warning: str | None = None


def status_of(source: Cited, context: LaunchContext) -> SourceStatus:
    if source.artifact_id is None:
        return SourceStatus()
    notes = _notes_on(source, context)
    if notes is not None:
        return SourceStatus(_superseded(source, notes))
    if context.files is None:
        return SourceStatus()
    return SourceStatus(
        warning=f"{source.name} is quoted from artifact {source.artifact_id[:12]}, whose notes were not "
        "read; name it with --baseline to learn whether the figure has been superseded"
    )


def _notes_on(source: Cited, context: LaunchContext) -> list[NoteReport] | None:
    """Read the notes on the source's artifact.

    Returns None when neither this artifact nor one that the user pointed to leads to them.
    """
    own = [entry for entry in context.facts.get("notes", []) if entry.note.artifact_id == source.artifact_id]
    if own:
        return own
    trees = [files.tree for files in (context.files, *vars(context.elsewhere).values()) if files]
    stores = [store for tree in trees for store in open_stores(tree, None)[0]]
    notes = read_notes([*context.facts.get("stores", []), *stores], str(source.artifact_id))[0]
    if source.note:
        return notes if any(entry.id == source.note for entry in notes) else None
    return notes if notes or source.artifact_id in map(_sealed_as, trees) else None


def _sealed_as(tree: Tree) -> str | None:
    found = read_manifest(tree)
    return found[0].seal.artifact_id if found and found[0].seal else None


def _superseded(source: Cited, notes: list[NoteReport]) -> str | None:
    """Describe the later note that supersedes the source, if there is one."""
    at = next((index for index, entry in enumerate(notes) if entry.id == source.note), -1)
    later = notes[at + 1 :]
    for again in reversed(list(in_notes(later))):
        old, new = source.reading, again.reading
        compares = new.baseline is not None and new.baseline.artifact_id == source.artifact_id
        same_claim = (again.name, new.model) == (source.name, old.model) and new.corpus.matches(old.corpus)
        if same_claim and not compares and not is_rounding(old.figure, new.figure):
            return f"which note {str(again.note)[:12]} has superseded with {new}"
    if at >= 0 and notes[at].state != "standing":
        return f"whose source, note {notes[at].id[:12]}, was {notes[at].state}"
    for entry in later:
        statement = entry.note.statement
        if (
            entry.state == "standing"
            and isinstance(statement, Correction)
            and source.name in statement.fields
        ):
            return f"which note {entry.id[:12]} calls wrong: {statement.wrong}"
    return None


class Quotation(NamedTuple):
    """The measurement that a figure is quoted from, and what has been said of it since."""

    source: Cited
    status: SourceStatus


class Quoted(EarlyCheck[Quotation], frozen=True):
    """The configured value is the figure of an earlier measurement, which has not been superseded since.

    A source is superseded when its note is replaced or retracted, when a correction names it, or when a
    later note measures it again on the same corpus and gets another figure.
    """

    id = "quoted"
    rules_out = "A figure that was copied wrongly, or that lives on after its source was withdrawn."
    cannot_see = (
        "Notes on another artifact, unless --baseline or a shared store leads to them: it then warns."
    )
    next_step = "Quote the current measurement."

    def gather(self, sources: Sources) -> Quotation:
        source = self.taken(sources, Cited)
        return Quotation(source, status_of(source, sources.context))

    def judge(self, request: Any, evidence: Quotation) -> Outcome:
        source, (superseded, warning) = evidence
        observed = f"{source.reading}, quoted from {source.name} of artifact {str(source.artifact_id)[:12]}"
        return Outcome(
            is_rounding(request, source.reading.figure) and not superseded,
            observed + (f", {superseded}" if superseded else ""),
            warning,
            {"measurement": source.reading.figure},
        )
