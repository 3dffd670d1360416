"""Finds an artifact's notes, those written before a change gave it another id included.

Runs from one base share their config, their tokenizer and their frozen tensors, so none of those is used to
match notes. Whole weight files, the files that only one run wrote, and the location are.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from asrun_schema.codec import Malformed
from asrun_schema.manifest import Seal, SealedFile
from asrun_schema.note import Adoption, Correction, Marks, Retraction
from asrun_verify.errors import Unreadable
from asrun_verify.notes.store import NOTE_PATH, Keys, read_note, read_notes, store_beside
from asrun_verify.record.file_roles import is_weights
from asrun_verify.record.seal import take_seal
from asrun_verify.storage.scan import Scanner
from asrun_verify.storage.tree import Tree, is_url
from asrun_verify.values.wording import counted, listed
from asrun_verify.verdicts import Finding, NoteReport

_RECORDS = re.compile(r"(.*/)?(trainer_state|train_results)\.json", re.DOTALL)
_marks_by_note: dict[str, Marks | None] = {}
"""A note never changes, so a batch worker reads each artifact's marks once."""


class Artifact(NamedTuple):
    id: str | None
    """None when `--quick` left some of the saved model unread."""
    marks: Marks
    tree: Tree
    files: list[SealedFile]
    recorded: bool


class Match(NamedTuple):
    by: Literal["content", "place"]
    """With "place" alone, another run may have been written over the one that the notes are about."""
    same_place: bool


class History(NamedTuple):
    notes: list[NoteReport]
    """Those that apply to the artifact."""
    others: list[NoteReport]
    """Those on other content that lay in its place."""
    adoption: NoteReport | None
    findings: list[Finding]


def identify(scanner: Scanner, seal: Seal | None) -> Artifact:
    """Identify an artifact from the run's own seal if it has one, and otherwise by reading
    the saved model.
    """
    tree, taken = scanner.tree, seal or take_seal(scanner, shipped_only=True)
    whole = seal is not None or not any(scan.skipped for scan in scanner.done.values())
    return Artifact(
        taken.artifact_id if whole else None, marks_of(taken, tree), tree, taken.files, bool(seal)
    )


def marks_of(seal: Seal, tree: Tree) -> Marks:
    files = [file for file in seal.files if file.size and file.role != "evidence"]
    shipped = [file for file in files if file.role == "shipped"]
    weights = [file for file in files if is_weights(file.path)]
    weights = [file for file in weights if file.role == "shipped"] or weights
    records = [file for file in shipped if _RECORDS.fullmatch(file.path)]
    if tree.only:  # Its name is part of its id, and a rename must not lose its notes.
        records = files
    return Marks({f.path: f.sha256 for f in weights}, [f.sha256 for f in records], _place(tree))


def _place(tree: Tree) -> str:
    if is_url(tree.location):
        return hashlib.sha256(tree.name.rstrip("/").encode()).hexdigest()
    host = os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")
    return hashlib.sha256(os.fsencode(f"{host}:{os.path.realpath(tree.location)}")).hexdigest()


def history_of(artifact: Artifact, stores: Sequence[Tree], keys: Keys = ()) -> History:
    notes, findings = read_notes(stores, artifact.id, keys) if artifact.id else ([], [])
    others: list[NoteReport] = []
    own, inherited = _adoptions(notes), []
    for artifact_id, tie in _matching_ids(artifact, stores).items():
        found, damage = read_notes(stores, artifact_id, keys)
        inherited += [entry for entry in _adoptions(found) if tie.same_place or _is_copy(entry, artifact)]
        (notes if tie.by == "content" else others).extend(found)
        findings += damage
    candidates = [] if artifact.recorded else own or sorted(inherited, key=lambda entry: entry.note.time)
    adoption = candidates[-1] if candidates else None
    if adoption in others:
        others.remove(adoption)
        notes.append(adoption)
    notes.sort(key=lambda entry: entry.note.artifact_id == artifact.id)
    return History(notes, others, adoption, [*findings, *_not_applied(artifact, notes, others, adoption)])


def _adoptions(notes: list[NoteReport]) -> list[NoteReport]:
    return [e for e in notes if e.state == "standing" and isinstance(e.note.statement, Adoption)]


def _matching_ids(artifact: Artifact, stores: Sequence[Tree]) -> dict[str, Match]:
    ties: dict[str, Match] = {}
    beside = store_beside(artifact.tree.location)
    for store in stores:
        for artifact_id, marks in _every_mark(store, artifact.id):
            same_place = store.location == beside or marks.place == artifact.marks.place
            if _same_content(artifact.marks, marks) or (same_place and _nothing_to_tell_by(artifact, marks)):
                ties[artifact_id] = Match("content", same_place)
            elif same_place:
                ties.setdefault(artifact_id, Match("place", True))
    return ties


def _every_mark(store: Tree, own_id: str | None) -> Iterator[tuple[str, Marks]]:
    """Yield the marks of each other artifact in a store.

    One note represents each artifact id. Damage to another artifact's notes does not matter here.
    """
    done = {own_id}
    for path in store.sizes:
        if (match := NOTE_PATH.fullmatch(path)) and match[1] not in done:
            if path not in _marks_by_note:
                with suppress(Malformed, Unreadable):
                    _marks_by_note[path] = read_note(store, path).marks
            if marks := _marks_by_note.get(path):
                done.add(match[1])
            yield match[1], marks or Marks()


def _same_content(now: Marks, then: Marks) -> bool:
    if set(now.records) & set(then.records):
        return True
    here, there = now.weights.items(), then.weights.items()
    renamed = set(now.weights.values()) == set(then.weights.values())
    return bool(here and there) and (renamed or here <= there or there <= here)


def _nothing_to_tell_by(artifact: Artifact, then: Marks) -> bool:
    """Tell whether nothing could show that this artifact is another than the one with those marks.

    Only other weights or another run's records show that what lies here is something new.
    """
    now = artifact.marks
    return not (now.weights and then.weights) and not (now.records and then.records)


def _is_copy(adoption: NoteReport, artifact: Artifact) -> bool:
    """Tell whether this artifact is a copy of the one that was adopted.

    A run, its last checkpoint and its weights file alone share weights, and are no copies.
    """
    statement = adoption.note.statement
    seal = statement.manifest.seal if isinstance(statement, Adoption) else None
    sealed = {file.path: file.size for file in seal.files} if seal else {}
    sizes = artifact.tree.sizes
    if seal is None or _is_rerun(seal, artifact):
        return False
    if artifact.tree.only or _holds(sealed, sizes) or _holds(sizes, sealed):
        return False
    tops = [{path for path in paths if "/" not in path} or set(paths) for paths in (sealed, sizes)]
    return 2 * len(tops[0] & tops[1]) >= max(map(len, tops))


def _is_rerun(seal: Seal, artifact: Artifact) -> bool:
    """Tell whether this artifact comes from running the sealed one's training again.

    A repeatable run gives the same weights again, with other arguments and records of its own.
    """
    then = {file.path: file.sha256 for file in seal.files}
    same = {file.path: then[file.path] == file.sha256 for file in artifact.files if file.path in then}
    records = [equal for path, equal in same.items() if _RECORDS.fullmatch(path)]
    return bool(records) and not any(records) and same.get("training_args.bin") is False


def _holds(outer: dict[str, int], inner: dict[str, int]) -> bool:
    """Tell whether `inner` is, by names and sizes, one of the folders of `outer`."""
    first = "/" + next(iter(inner), "")
    folders = [path.removesuffix(first) for path in outer if path.endswith(first)]
    return any(all(outer.get(f"{folder}/{p}") == size for p, size in inner.items()) for folder in folders)


def _not_applied(
    artifact: Artifact, notes: list[NoteReport], others: list[NoteReport], adoption: NoteReport | None
) -> Iterator[Finding]:
    earlier = [entry for entry in notes if entry.note.artifact_id != artifact.id]
    left = [*others, *(entry for entry in earlier if not isinstance(entry.note.statement, Correction))]
    moot = (Retraction, Adoption) if adoption else (Retraction,)
    ids = [e.id[:12] for e in left if e.state == "standing" and not isinstance(e.note.statement, moot)]
    if ids:
        message = (
            f"not applied, because they are about other content: {counted(len(ids), 'note')} ({listed(ids)})"
        )
        yield Finding("notes-on-other-content", "warning", message, path=artifact.tree.name)
