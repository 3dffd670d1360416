"""Writes notes beside an artifact, and never a byte or a time inside it."""

import getpass
import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from asrun.api.beside_artifact import refuse_inside, write_file
from asrun_schema.codec import Malformed, encode
from asrun_schema.note import Adoption, Correction, Marks, Measured, Note, Retraction, Statement
from asrun_schema.values import pack
from asrun_verify.errors import CannotJudge
from asrun_verify.notes.lookup import Artifact, History, history_of, identify, marks_of
from asrun_verify.notes.store import Keys, Location, existing_store, named, open_stores, read_notes, store_of
from asrun_verify.record.launches import read_manifest
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.scan import Scanner
from asrun_verify.values.plain_data import plain_data
from asrun_verify.values.secrets import redact
from asrun_verify.verdicts import NoteReport


def annotate(
    path: Location,
    *,
    field: str | Sequence[str],
    wrong: str,
    not_wrong: str,
    right: Mapping[str, Any] | None = None,
    evidence: str | None = None,
    supersedes: str | Sequence[str] = (),
    notes: Location | None = None,
    author: str | None = None,
    key: Location | None = None,
) -> str:
    """Say what is wrong with a field of a saved artifact, and what is not. Returns the note's id.

    `right` gives the right values by field, `supersedes` the ids of the notes that this one replaces,
    and `key` a private key to sign it with.
    """
    fields = list(dict.fromkeys([field] if isinstance(field, str) else field))
    if not (fields and all(fields) and wrong.strip() and not_wrong.strip()):
        raise CannotJudge("a note must name a field, and say both what is wrong and what is not")
    if stray := sorted(set(right or ()) - set(fields)):
        raise CannotJudge(f"a right value is given for {stray[0]}, which the note does not call wrong")
    values = {name: pack(plain_data(value, name)) for name, value in (right or {}).items()}
    correction = Correction(fields, redact(wrong), redact(not_wrong), values, evidence and redact(evidence))
    replaced = [supersedes] if isinstance(supersedes, str) else supersedes
    if replaced:
        return _answer(path, correction, replaced, notes, author, key)
    return write_note(path, correction, notes, author, key=key)


def retract(
    path: Location,
    note: str,
    reason: str,
    notes: Location | None = None,
    author: str | None = None,
    key: Location | None = None,
) -> str:
    if not reason.strip():
        raise CannotJudge("a retraction must give its reason")
    return _answer(path, redact(reason), [note], notes, author, key)


def write_note(
    path: Location,
    statement: Statement,
    notes: Location | None = None,
    author: str | None = None,
    supersedes: Sequence[str] = (),
    artifact_id: str | None = None,
    *,
    key: Location | None = None,
) -> str:
    """Bind a statement to the artifact's id, which is worked out unless it is given."""
    store = _store(path, notes)
    seal = statement.manifest.seal if isinstance(statement, (Adoption, Measured)) else None
    if seal and seal.files and artifact_id in (None, seal.artifact_id):
        bound, marks = seal.artifact_id, marks_of(seal, open_tree(path))
    else:
        artifact = _identify(path)
        bound, marks = artifact_id or str(artifact.id), artifact.marks
    return _write(store, bound, marks, statement, author, supersedes, key)


def read_history(path: Location, notes: Location | None, keys: Keys = ()) -> tuple[Artifact, History]:
    artifact = _identify(path)
    stores, gaps = open_stores(artifact.tree, notes)
    history = history_of(artifact, stores, keys)
    history.findings.extend(gaps)
    return artifact, history


def _identify(path: Location) -> Artifact:
    tree = open_tree(path)
    if not tree.sizes:
        raise CannotJudge(f"{tree.name} holds no file, so there is no content to attach a note to")
    found = read_manifest(tree)
    return identify(Scanner(tree), found[0].seal if found else None)


def _store(path: Location, notes: Location | None) -> str:
    store = store_of(path, notes)
    refuse_inside(store, path, "notes are")
    return store.rstrip("/")


def _answer(
    path: Location,
    answer: Correction | str,
    prefixes: Sequence[str],
    notes: Location | None,
    author: str | None,
    key: Location | None,
) -> str:
    """Write a note that replaces or retracts others. It joins their chain, even if the artifact has changed
    since.
    """
    store, history = _store(path, notes), read_history(path, notes)[1]
    targets = [_one([*history.notes, *history.others], prefix) for prefix in prefixes]
    if len({target.note.artifact_id for target in targets}) > 1:
        raise CannotJudge("those notes are about different states of the artifact; replace them one by one")
    first, ids = targets[0].note, [target.id for target in targets]
    if existing := existing_store(store):
        held = {entry.id for entry in read_notes(existing, first.artifact_id)[0]}
    if not existing or not held.issuperset(ids):
        raise CannotJudge(f"note {ids[0][:12]} is not in {store}; name the store that holds it with --notes")
    if isinstance(answer, str):
        return _write(store, first.artifact_id, first.marks, Retraction(ids[0], answer), author, (), key)
    return _write(store, first.artifact_id, first.marks, answer, author, ids, key)


def _one(notes: list[NoteReport], prefix: str) -> NoteReport:
    found = named(notes, prefix)
    if len(found) != 1:
        raise CannotJudge(f"{len(found) or 'no'} notes on this artifact have an id that starts {prefix}")
    return found[0]


def _write(
    store: str,
    artifact_id: str,
    marks: Marks | None,
    statement: Statement,
    author: str | None,
    supersedes: Sequence[str],
    key: Location | None,
) -> str:
    existing = existing_store(store)
    earlier = read_notes(existing, artifact_id)[0] if existing else []
    # What an earlier note lists is listed again, so that a removal stays visible.
    previous = sorted({name for entry in earlier for name in (entry.id, *entry.note.previous)})
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    try:
        data = encode(
            Note(
                "asrun-note",
                1,
                artifact_id,
                author or _user(),
                now,
                previous,
                statement,
                [*supersedes],
                marks,
            )
        )
    except (Malformed, UnicodeEncodeError) as error:
        raise CannotJudge(f"the note cannot be written: {error}") from None
    note_id = hashlib.sha256(data).hexdigest()
    # The signature goes first, so that no reader meets the note without it.
    files = {"sig": _signature(note_id, key), "json": data} if key is not None else {"json": data}
    try:
        for suffix, content in files.items():
            write_file(f"{store}/{artifact_id}/{note_id}.{suffix}", content)
    except CannotJudge as error:
        cause = str(error).rpartition(f".{suffix}: ")[2]
        raise CannotJudge(f"{redact(store)}: {cause}; name another store with --notes") from None
    return note_id


def _signature(note_id: str, key: Location) -> bytes:
    from asrun_verify.signing import bundle

    return bundle.make_bundle(
        f"{note_id}.json", {bundle.ONLY_FILE: note_id}, [], False, bundle.private_key(key)
    )


def _user() -> str:
    try:
        return os.environ.get("ASRUN_AUTHOR") or getpass.getuser()
    except (KeyError, OSError):
        return "unknown"
