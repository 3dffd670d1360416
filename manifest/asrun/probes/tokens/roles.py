"""Finds what the user, the system and tools say in a text that was fed, by how the chat template sets it off.

Trial conversations show the text that a template puts before and after each role's words. The template's own
marks of what the assistant says are not used, since they may be the fault.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from asrun.probes.tokens.templates import Conversation

Render = Callable[[Conversation], str | None]
_SOUGHT, _BEFORE, _AFTER = "Qzsought", "Qzbefore", "Qzafter"
_TOOL, _CALL = "Qztool", "Qzcall001"
"""These stand for a tool's name and a call's id, which some templates put before the result."""
_ANY_NAME = ".{0,80}?"


def _turn(role: str, content: str, **more: Any) -> dict[str, Any]:
    named = {"name": _TOOL, "tool_call_id": _CALL} if role == "tool" else {}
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
    """Finds the turns that are not the assistant's. `as_fed` gives a text the form in which it is sought."""

    def __init__(self, renderers: Iterable[Render], as_fed: Callable[[str], str]) -> None:
        found = {each for render in renderers for each in _bounds(render, as_fed)}
        # One template's tool results begin like a user's turn, so the longer opening is tried first.
        self._bounds = sorted(found, key=lambda each: (-len(each.opening), each))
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


def _bounds(render: Render, as_fed: Callable[[str], str]) -> Iterator[_Bounds]:
    for role, places in _HISTORIES.items():
        answered = [_turn("user", _AFTER)] * (role == "system") + [_turn("assistant", _AFTER)]
        endings = [[], answered, [*answered, _turn("user", _AFTER), _turn("assistant", _AFTER)]]
        for histories in places:
            texts = (render([*start, _turn(role, _SOUGHT), *end]) for start in histories for end in endings)
            halves = [text.split(_SOUGHT, 1) for text in texts if text and _SOUGHT in text]
            before = _common_start(first.rpartition(_BEFORE)[2][::-1] for first, _ in halves)[::-1]
            after = (as_fed(second.partition(_AFTER)[0]) for _, second in halves)
            pieces = [as_fed(piece) for piece in re.split(f"{_TOOL}|{_CALL}", before)]
            if any(pieces):
                opening = _ANY_NAME.join(re.escape(piece) for piece in pieces if piece)
                yield _Bounds(role, opening, _common_start(filter(None, after)))


def _common_start(texts: Iterable[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071 - these are texts, not paths
