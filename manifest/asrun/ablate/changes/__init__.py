"""Finds other values for a key, and edits the command line or file that holds it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from asrun.ablate.changes import files, words
from asrun.ablate.changes.values import Others, others_of
from asrun.ablate.messages import ArgumentEdit, Key, Order, Start
from asrun_schema.values import Content
from asrun_verify.values.plain_data import plain_data
from asrun_verify.values.wording import shown


class ValueChange(NamedTuple):
    """One other value for a key, and one way to give it to the program."""

    key: Key
    value: Any
    title: str
    edit: ArgumentEdit | None = None
    content: bytes | None = None
    """The content of the file that the value names, which the trial is to find."""
    needs_proof: bool = False
    """Whether the program may take it for the user-set value, as it may a flag that is only left out."""
    is_early: bool = False
    """Whether it only tries to make a key act now that would act late."""


def changes_of(key: Key, start: Start, given: list[Any]) -> tuple[list[list[ValueChange]], Others]:
    """List the ways to give each other value of a key, and return those with the values."""
    others = Others(given) if given else others_of(key)
    wanted = [ValueChange(key, each, _title(key, each)) for each in others.values]
    wanted += [ValueChange(key, each, shown(each), is_early=True) for each in others.early]
    if not given and isinstance(key.value, str) and os.path.isfile(key.value):
        others, wanted = Others([]), list(_of_a_file(key, Path(key.value)))
    return [ways for change in wanted if (ways := _ways(change, start))], others


def _title(key: Key, value: Any) -> str:
    """Name a value for the record. A part of a text that is recorded only as a digest is not published."""
    is_digested = isinstance(value, str) and isinstance(plain_data(key.value, key.name), Content)
    return "another text" if is_digested else shown(plain_data(value, key.name))


def _of_a_file(key: Key, path: Path) -> Iterator[ValueChange]:
    """Yield other contents for the file that a key names.

    Each gets a name of its own, since a cache may rightly go by the path.
    """
    other = os.path.join(os.path.dirname(key.value), f"other-{path.name}")
    for title, content in files.other_contents(path):
        yield ValueChange(key, other, f"{title} {path.name}", content=content)


def _ways(change: ValueChange, start: Start) -> list[ValueChange]:
    key = change.key
    if key.override is not None:
        text = words.spelt(change.value)
        quoted = repr(text) if isinstance(change.value, str) and not text.isalnum() else text
        return [change._replace(edit=ArgumentEdit([], [f"{key.override}{key.name}={quoted}"]))]
    if key.file:
        return [change]
    found = list(words.edits(key, change.value, start.arguments))
    return [change._replace(edit=edit, needs_proof=len(found) > 1) for edit in found]


def can_be_made(change: ValueChange) -> bool:
    """Tell whether the value's place in its config can be found. That is slow, so ask just before a trial."""
    file = change.key.file
    return bool(change.edit or not file or _edited(change, Path(file[0]).read_bytes()))


def _edited(change: ValueChange, data: bytes) -> bytes | None:
    path, name = change.key.file or ("", "")
    return files.with_value(os.path.basename(path), data, name, change.value)


def with_changes(order: Order, changes: list[ValueChange]) -> Order:
    """Return the order for a trial with all of these changes."""
    contents: dict[str, bytes] = {}
    for change in changes:
        if change.content is not None:
            contents[os.path.abspath(change.value)] = change.content
        if change.edit is None and change.key.file:
            path = change.key.file[0]
            data = contents.get(path) or Path(path).read_bytes()
            contents[path] = _edited(change, data) or data
    edits = [change.edit for change in changes if change.edit]
    key = changes[0].key.name if len(changes) == 1 else None
    return msgspec.structs.replace(order, edits=edits, files=contents, key=key)
