"""Collects the roles that the training's conversations have, and works out from their order who speaks."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

from asrun.instrument.session import Watcher

_KEYS = ("role", "from")
_EDGE = ""
"""This stands for the start and the end of a conversation."""


class Speakers(NamedTuple):
    """Sorts the roles of the data by who speaks in them."""

    others: dict[str, set[str]]
    """Each role that is not known to be the assistant's, with the roles whose turns come just before it."""
    assistants: set[str]
    unsure: set[str]
    """Those of the others that stand where the assistant's thought or its call of a tool would."""


class DataRoles(Watcher):
    """Knows which role follows which, in the datasets and the conversations that it was shown."""

    def __init__(self) -> None:
        self.pairs: set[tuple[str, str]] = set()
        self._read: set[str] = set()

    def note_conversations(self, conversations: Iterable[Any]) -> None:
        for turns in conversations:
            if isinstance(turns, list):
                self._note(map(_role_of, turns))

    def note_dataset(self, dataset: Any) -> None:
        """Read the roles of every row of a `datasets.Dataset`. A stream's are seen as it is rendered."""
        table, fingerprint = getattr(dataset, "_data", None), getattr(dataset, "_fingerprint", "")
        if not hasattr(table, "to_batches") or fingerprint in self._read:
            return
        self._read.add(fingerprint)
        for batch in table.to_batches(max_chunksize=1000):  # type: ignore[union-attr]
            for column in batch.columns:
                for roles in _roles_in(column):
                    self._note(roles)

    def _note(self, roles: Iterable[Any]) -> None:
        if named := [role for role in roles if role and isinstance(role, str)]:
            self.pairs.update(pairwise([_EDGE, *named, _EDGE]))

    def speakers(self) -> Speakers:
        """Sort the roles. Without a `user` or an `assistant`, they are who begins and who answers last."""
        pairs = set(self.pairs)
        roles = {role for _, role in pairs} - {_EDGE}
        opening = {role for before, role in pairs if before in (_EDGE, "system")} - {"system", "assistant"}
        users = roles & {"user"} or opening - {_EDGE}
        answering = {role for before, role in pairs if before in users} - users - {_EDGE}
        assistants = roles & {"assistant"} or {role for role in answering if (role, _EDGE) in pairs}
        further = roles - users - assistants - {"system"}
        calling = {role for role, after in pairs if after in further and after != role}
        others = {role: {a for a, b in pairs if b == role} - {_EDGE} for role in roles - assistants}
        return Speakers(others, assistants | {"assistant"}, (further - {"tool"}) & (answering | calling))


def _role_of(turn: Any) -> Any:
    return next((turn[key] for key in _KEYS if key in turn), None) if isinstance(turn, dict) else None


def _roles_in(column: Any) -> Iterator[list[Any]]:
    """Yield the roles of each row of an Arrow column, if it holds conversations."""
    kind = getattr(column.type, "value_type", None) if hasattr(column, "value_lengths") else None
    fields = [kind.field(index).name for index in range(kind.num_fields)] if kind else []
    if key := next((key for key in _KEYS if key in fields), None):
        roles = iter(column.flatten().field(key).to_pylist())
    elif getattr(kind, "extension_name", None) == "arrow.json":  # The turns differ in their keys or types.
        roles = (_role_of(json.loads(turn or "null")) for turn in column.flatten().to_pylist())
    else:
        return
    for length in column.value_lengths().to_pylist():
        yield list(islice(roles, length or 0))
