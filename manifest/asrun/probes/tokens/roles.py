"""Finds what others than the assistant say in a text that was fed, by how the chat template sets it off.

Trial conversations show the text that a template puts before and after each role's words. The template's own
marks of what the assistant says are not used, since they may be the fault.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from asrun.probes.tokens.data_roles import Speakers
from asrun.probes.tokens.templates import Conversation

Render = Callable[[Conversation], str | None]
_SOUGHT, _BEFORE, _AFTER = "Qzsought", "Qzbefore", "Qzafter"
_TOOL, _CALL = "Qztool", "Qzcall001"
"""These stand for a tool's name and a call's id, which some templates put before the result."""
_ANY_NAME = ".{0,80}?"
_MOST_ROLES = 16
"""So many roles of the data's own are tried. Any more count as roles that cannot be told."""


def _turn(role: str, content: str, **more: Any) -> dict[str, Any]:
    named = {"name": _TOOL, "tool_call_id": _CALL} if role not in ("system", "user", "assistant") else {}
    return {"role": role, "content": content, **named, **more}


def _call(argument: Any) -> dict[str, Any]:
    function = {"name": _TOOL, "arguments": {_BEFORE: argument}}
    return _turn("assistant", "", tool_calls=[{"id": _CALL, "type": "function", "function": function}])


_ASKED = _turn("user", _BEFORE)
_HISTORIES: dict[str, list[list[Conversation]]] = {
    "system": [[[]]],
    "user": [[[]], [[_turn("system", _BEFORE)]], [[_ASKED, _turn("assistant", _BEFORE)]]],
    "tool": [
        [[_ASKED, _call("text")], [_ASKED, _call(1)], [_ASKED, _call([])]],
        [[_ASKED, _turn("assistant", _BEFORE)]],
        [[_ASKED, _call(1), _turn("tool", _BEFORE)]],
    ],
}
"""For each role, the places where its turn may stand. Each place has some histories that lead up to it."""


class _Bounds(NamedTuple):
    """Holds what stands before a role's words, as a regular expression, and the text that follows them."""

    role: str
    opening: str
    closing: str


class RoleFinder:
    """Finds the turns that are not the assistant's. `as_fed` gives a text the form in which it is sought.

    Roles that the template sets off alike are found as one, under their names joined by `|`.
    """

    def __init__(self, renderers: Iterable[Render], as_fed: Callable[[str], str], data: Speakers) -> None:
        further = sorted(data.others.keys() - _HISTORIES.keys())
        self.untold = set(further[_MOST_ROLES:])
        """The roles of the data whose turns are shown, and cannot be told from the assistant's."""
        places = _HISTORIES | {role: _places_after(data.others[role]) for role in further[:_MOST_ROLES]}
        found: set[_Bounds] = set()
        for render in renderers:
            for role, its_places in places.items():
                own = set(_bounds(render, as_fed, role, its_places))
                answers = (_bounds(render, as_fed, each, its_places) for each in data.assistants)
                alike = {"", *(each.opening for bounds in answers for each in bounds)}
                told = {each for each in own if each.opening not in alike}
                if role in data.others and own and not told:
                    self.untold.add(role)
                found |= told
        # One template's tool results begin like a user's turn, so the longer opening is tried first.
        self._bounds = sorted(_joined(found, data), key=lambda each: (-len(each.opening), each))
        self._openings = re.compile("|".join(f"({each.opening})" for each in self._bounds))

    def turns(self, text: str) -> Iterator[tuple[str, int, int]]:
        """Yield each turn's role, and where its words begin and end. One that is cut off gives its start."""
        position = 0
        while self._bounds and (match := self._openings.search(text, position)):
            role, _, closing = self._bounds[(match.lastindex or 1) - 1]
            position = match.end()
            end = text.find(closing, position) if closing else -1
            if position < len(text) and end != position:
                yield role, position, max(end, position + 1)


def _places_after(roles: set[str]) -> list[list[Conversation]]:
    """List the places for a role of the data's own: those of the usual roles, and after each of these."""
    after = [[[_ASKED] * (role != "user") + [_turn(role, _BEFORE)]] for role in sorted(roles)[:_MOST_ROLES]]
    return [*_HISTORIES["user"], *_HISTORIES["tool"], *after]


def _joined(found: set[_Bounds], data: Speakers) -> Iterator[_Bounds]:
    """Join the bounds that have one opening. They are named after those of their roles that the data has."""
    for opening in {each.opening for each in found}:
        alike = [each for each in found if each.opening == opening]
        alike = [each for each in alike if each.role in data.others] or alike
        roles = "|".join(sorted({published(each.role) for each in alike}))
        yield _Bounds(roles, opening, _common_start(each.closing for each in alike if each.closing))


def published(role: str) -> str:
    """Return a role's name for the record. One that may be a person's name or other text is left out."""
    return role if re.fullmatch("[a-z_]{1,20}", role) else "other"


def _bounds(
    render: Render, as_fed: Callable[[str], str], role: str, places: list[list[Conversation]]
) -> Iterator[_Bounds]:
    """Yield a role's bounds in each place where the template shows its words. The opening may be empty."""
    answered = [_turn("user", _AFTER)] * (role == "system") + [_turn("assistant", _AFTER)]
    endings = [[], answered, [*answered, _turn("user", _AFTER), _turn("assistant", _AFTER)]]
    for histories in places:
        texts = (render([*start, _turn(role, _SOUGHT), *end]) for start in histories for end in endings)
        if halves := [text.split(_SOUGHT, 1) for text in texts if text and _SOUGHT in text]:
            before = _common_start(first.rpartition(_BEFORE)[2][::-1] for first, _ in halves)[::-1]
            after = (as_fed(second.partition(_AFTER)[0]) for _, second in halves)
            pieces = [as_fed(piece) for piece in re.split(f"{_TOOL}|{_CALL}", before)]
            opening = _ANY_NAME.join(re.escape(piece) for piece in pieces if piece)
            yield _Bounds(role, opening, _common_start(filter(None, after)))


def _common_start(texts: Iterable[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071 - these are texts, not paths
