"""Chooses other values for a key."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from asrun.ablate.messages import Key
from asrun_verify.settings.naming.purposes import is_plumbing
from asrun_verify.values.numbers import number

_MOST_CHOICES = 3
_NUMBERS = re.compile(r"[\d.e-]+(,[\d.e-]+)+")


class Others(NamedTuple):
    """The other values to try for a key."""

    values: list[Any]
    """These must all change nothing before the key is blamed."""
    early: list[Any] = []
    """These only try to make a key act now that would act late."""
    is_choice: bool = False
    """Whether they are among the choices that the program lists."""
    is_made_up: bool = False
    """Whether they are words that the program may not know."""


def others_of(key: Key) -> Others:
    value = key.value
    if isinstance(value, str) and (amount := number(value)) is not None:
        value = amount
    known = [each for each in (*key.choices, key.default) if each not in (None, "", value)]
    if key.choices and known and not isinstance(value, (list, bool)):
        return Others(_distinct(known, value)[:_MOST_CHOICES], is_choice=True)
    if isinstance(value, str):
        return _of_text(value, known)
    values = _distinct(varied(value, key.choices), value)
    early = [0] if type(value) is int and value > 0 else []
    return Others(values[:1]) if is_plumbing(key.name) else Others(values, early)


def _distinct(values: Any, configured: Any) -> list[Any]:
    return [each for each in {repr(each): each for each in values}.values() if each != configured]


def _of_text(text: str, known: list[Any]) -> Others:
    if _NUMBERS.fullmatch(text):
        return Others([",".join(map(str, each)) for each in varied([*map(number, text.split(","))])])
    if os.path.exists(text) or "${" in text:
        return Others([])
    if len(words := text.split(" ")) > 2:
        return Others([" ".join(words[len(words) // 2 :])])
    stem, suffix = os.path.splitext(text)
    return Others([*known[:1], f"{stem}x{suffix}"], is_made_up=True)


def varied(value: Any, choices: list[Any] | None = None) -> Iterator[Any]:
    """Yield a near value, and then far ones in both directions, since the value may be a threshold."""
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (value // 2, 1, 16 * value) if value > 1 else (2, 0, 16) if value else (1, 16)
    elif isinstance(value, float) and value:
        yield from (float(f"{each:.6g}") for each in (value / 2, value / 100))
        yield max(0.9, (1 + value) / 2) if 0 < value < 1 else 16 * value
    elif isinstance(value, float):
        yield from (0.1, 10.0)
    elif isinstance(value, list) and value:
        yield from _of_a_list(value, choices or [])
    elif isinstance(value, dict) and value:
        yield {name: next(varied(item), item) for name, item in value.items()}
        yield from [dict(list(value.items())[len(value) // 2 :])] * (len(value) > 1)


def _of_a_list(items: list[Any], choices: list[Any]) -> Iterator[list[Any]]:
    """Vary one item at a time, since weights that are all halved may be normalised to the same."""
    if all(isinstance(item, str) for item in items):
        yield from [items[:-1], items[1:]] if len(items) > 1 else []
        yield from [[other, *items[1:]] for other in choices if other not in items][:1]
        return
    yield from ([other, *items[1:]] for other in varied(items[0]))
    if len(items) > 1:
        yield [items[0], *(next(varied(item), item) for item in items[1:])]
