"""Finds the stores of notes, reads what they hold on one artifact, and decides which of those notes are
active.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from asrun_schema.codec import Malformed, TooNew, decode_note
from asrun_schema.note import Note, Retraction
from asrun_verify.errors import CannotJudge, Unreadable
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.tree import Absent, Denied, Tree, is_url
from asrun_verify.values.secrets import redact
from asrun_verify.verdicts import Finding, NoteReport

Location = str | os.PathLike[str]
Keys = Location | Sequence[Location]
STORE_VARIABLE = "ASRUN_NOTES"
SHORTEST_ID = 8
NOTE_PATH = re.compile(r"([0-9a-f]{64})/([^/]+)\.json")


def named_store(given: Location | None) -> str | None:
    return os.fspath(given) if given is not None else os.environ.get(STORE_VARIABLE) or None


def store_beside(artifact: Location) -> str | None:
    """Name the store beside an artifact. Return None where that would be another bucket or repository, which
    a stranger may own.
    """
    if not is_url(artifact):
        return f"{Path(os.path.abspath(artifact))}.notes"
    scheme, _, path = os.fspath(artifact).rstrip("/").partition("://")
    return f"{scheme}://{path}.notes" if "/" in path and scheme != "hf" and "?" not in path else None


def store_of(artifact: Location, given: Location | None) -> str:
    """Name the store to write to.

    It holds a folder for each artifact id, and in that a file for each note.
    """
    store = named_store(given) or store_beside(artifact)
    if store is None:
        raise CannotJudge(f"{artifact}: there is no place beside it for notes; name one with --notes")
    return store


def existing_store(location: str | None) -> Tree | None:
    try:
        store = open_tree(location) if location else None
        if store:
            store.sizes  # noqa: B018 (a bucket tells only by a listing whether the folder is there)
    except Absent:
        return None
    if store and store.only:
        raise CannotJudge(f"{store.name}: a notes store is a folder, and this is a file")
    return store


def open_stores(artifact: Tree, given: Location | None) -> tuple[list[Tree], list[Finding]]:
    """Open the named store and the one beside the artifact: naming one hides nothing in the other."""
    named, gaps = named_store(given), []
    stores = [existing_store(named)]
    if named and not stores[0]:
        if given is not None and not is_url(named):
            raise CannotJudge(f"{named}: no such notes store")
        gaps.append(f"there is no notes store at {redact(named)}")
    try:
        stores.append(existing_store(store_beside(artifact.location)))
    except Denied as error:  # Credentials are often good for one prefix only.
        gaps.append(f"any notes beside the artifact went unread: {error}")
    found = list({store.location: store for store in stores if store}.values())
    return found, [Finding("notes-absent", "warning", gap, path=artifact.name) for gap in gaps]


def read_notes(
    store: Tree | Sequence[Tree], artifact_id: str, keys: Keys = ()
) -> tuple[list[NoteReport], list[Finding]]:
    """Return the notes on one artifact id, oldest first, and what is wrong with the files."""
    notes: dict[str, NoteReport] = {}
    damage: dict[str, str] = {}
    for tree in [store] if isinstance(store, Tree) else store:
        for path in [*tree.sizes, *tree.refused]:
            if path.startswith(artifact_id) and (match := NOTE_PATH.fullmatch(path)):
                try:
                    note = read_note(tree, path)
                    notes[match[2]] = NoteReport(match[2], "standing", note, _is_signed(tree, path, keys))
                except (Malformed, Unreadable) as error:
                    damage[match[2]] = f"cannot be trusted: {error}"
    for entry in notes.values():
        for earlier in sorted(set(entry.note.previous) - notes.keys()):
            damage.setdefault(earlier, "was removed: a later note lists it")
    findings = [
        Finding("note-damaged", "error", f"note {name[:12]} {problem}", path=f"{artifact_id}/{name}.json")
        for name, problem in damage.items()
    ]
    return _with_states(notes), [*findings, *_unsigned(notes)]


def read_note(store: Tree, path: str) -> Note:
    # Git on Windows may rewrite the line ends, and a note has no carriage return of its own.
    data = store.read(path).replace(b"\r\n", b"\n")
    folder, _, name = path.partition("/")
    if name != f"{hashlib.sha256(data).hexdigest()}.json":
        raise Unreadable("its content is not what its name says")
    try:
        note = decode_note(data)
    except TooNew as error:
        raise CannotJudge(f"{store.name}/{path}: {error}") from None
    if note.artifact_id != folder:
        raise Unreadable("it is about another artifact")
    return note


def _is_signed(store: Tree, path: str, keys: Keys) -> bool | None:
    if not keys:
        return None
    from asrun_verify.signing.verify import signs_note

    bundle = path.removesuffix(".json") + ".sig"
    keys = [keys] if isinstance(keys, (str, os.PathLike)) else keys
    return signs_note(store.read(bundle) if bundle in store.sizes else None, Path(path).stem, keys)


def _unsigned(notes: dict[str, NoteReport]) -> Iterator[Finding]:
    for entry in notes.values():
        if entry.signed is False:
            message = f"note {entry.id[:12]} by {entry.note.author} is not signed by a key that was given"
            yield Finding(
                "note-unsigned", "warning", message, path=f"{entry.note.artifact_id}/{entry.id}.json"
            )


def _with_states(notes: dict[str, NoteReport]) -> list[NoteReport]:
    """Mark the notes that are withdrawn.

    From the newest on, each active note withdraws those that it names.
    """
    reports = sorted(notes.values(), key=lambda entry: (len(entry.note.previous), entry.note.time, entry.id))
    for report in reversed(reports):
        statement = report.note.statement
        if report.signed is False:
            continue
        if report.state != "retracted":
            for note_id in notes.keys() & report.note.supersedes:
                notes[note_id].state = "superseded"
        if report.state == "standing" and isinstance(statement, Retraction) and statement.note in notes:
            notes[statement.note].state = "retracted"
    return reports


def named(notes: Sequence[NoteReport], prefix: str) -> list[NoteReport]:
    if not re.fullmatch(f"[0-9a-f]{{{SHORTEST_ID},64}}", prefix):
        raise CannotJudge(f"{prefix!r} is not a note's id, or its first {SHORTEST_ID} or more characters")
    return [entry for entry in notes if entry.id.startswith(prefix)]


def expected_notes(notes: Sequence[NoteReport], expected: str | Sequence[str]) -> Iterator[Finding]:
    """Report each expected note that is absent.

    No note lists the newest one, so only an id kept elsewhere shows that it was cut off.
    """
    for prefix in [expected] if isinstance(expected, str) else expected:
        if not named(notes, prefix):
            message = f"note {prefix[:12]} was expected, and is not among this artifact's notes"
            yield Finding("note-damaged", "error", message, path=f"{prefix}.json")
