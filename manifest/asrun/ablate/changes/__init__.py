"""Other values for a key, and the command line or file that holds one."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from asrun.ablate.changes import files, words
from asrun.ablate.changes.values import Others, others_of
from asrun.ablate.messages import Key, Order, Start
from asrun_schema.values import Content
from asrun_verify.values.plain_data import plain_data
from asrun_verify.values.wording import shown


class Change(NamedTuple):
    key: Key
    value: Any
    title: str
    edit: words.Edit | None = None
    content: bytes | None = None
    """For a value that names a file, which the trial is to find."""
    needs_proof: bool = False
    """Whether the program may take it for the typed value, as it may a flag that is only left out."""
    is_early: bool = False


def changes_of(key: Key, start: Start, given: list[Any]) -> tuple[list[list[Change]], Others]:
    """For each other value, the ways to give it."""
    others = Others(given) if given else others_of(key)
    wanted = [Change(key, each, _title(key, each)) for each in others.values]
    wanted += [Change(key, each, shown(each), is_early=True) for each in others.early]
    if not given and isinstance(key.value, str) and os.path.isfile(key.value):
        others, wanted = Others([]), list(_of_a_file(key, Path(key.value)))
    return [ways for change in wanted if (ways := _ways(change, start))], others


def _title(key: Key, value: Any) -> str:
    """A part of a text that is recorded only as a digest is not to be published either."""
    is_digested = isinstance(value, str) and isinstance(plain_data(key.value, key.name), Content)
    return "another text" if is_digested else shown(plain_data(value, key.name))


def _of_a_file(key: Key, path: Path) -> Iterator[Change]:
    """The other content gets a name of its own, since a cache may rightly go by the path."""
    other = os.path.join(os.path.dirname(key.value), f"other-{path.name}")
    for title, content in files.other_contents(path):
        yield Change(key, other, f"{title} {path.name}", content=content)


def _ways(change: Change, start: Start) -> list[Change]:
    key = change.key
    if key.override is not None:
        text = words.spelt(change.value)
        quoted = repr(text) if isinstance(change.value, str) and not text.isalnum() else text
        return [change._replace(edit=([], [f"{key.override}{key.name}={quoted}"]))]
    if key.file:
        return [change] if _edited(change, Path(key.file[0]).read_bytes()) else []
    found = list(words.edits(key, change.value, start.words))
    return [change._replace(edit=edit, needs_proof=len(found) > 1) for edit in found]


def _edited(change: Change, data: bytes) -> bytes | None:
    path, name = change.key.file or ("", "")
    return files.with_value(os.path.basename(path), data, name, change.value)


def with_changes(order: Order, changes: list[Change]) -> Order:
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
    return msgspec.structs.replace(order, words=edits, files=contents, key=key)
