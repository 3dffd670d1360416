"""Changes one value in a command line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from asrun.ablate.messages import ArgumentEdit, Key
from asrun.capture.command_line.words import literal
from asrun_verify.values.compare import same


def _plain(flag: str) -> str:
    return flag.lstrip("-+").replace("-", "_")


def _without_no(name: str) -> str:
    return re.sub(r"(^|\.)no_?(?=[^.]+$)", r"\1", name)


def spelt(value: Any, like: str = "[") -> str:
    """Spell a value as an argument, in the manner of the one that it replaces."""
    if isinstance(value, bool):
        return str(value) if like[:1].isupper() else str(int(value)) if like.isdigit() else str(value).lower()
    if isinstance(value, list) and not like.startswith(("[", "(")):
        return ",".join(map(spelt, value))
    return json.dumps(value, separators=(",", ":")) if isinstance(value, (list, dict)) else str(value)


def edits(key: Key, value: Any, arguments: list[str]) -> Iterator[ArgumentEdit]:
    """Yield the ways to give a key this value.

    Only a bare flag has several, since parsers differ in how they switch one off.
    """
    names = {_plain(key.name), *map(_plain, key.flags)}
    for at, argument in reversed(list(enumerate(arguments))):
        head, equals, text = argument.partition("=")
        name = _plain(head)
        is_short_for = head.startswith("--") and key.flags and _plain(key.name).startswith(name)
        if name in names or _without_no(name) in names or name.endswith(f".{key.name}") or is_short_for:
            if equals:
                yield ArgumentEdit([argument], [f"{head}={spelt(value, text)}"])
            else:
                yield from _of_a_flag(key, value, argument, arguments[at + 1 :])
            return
    alike = [argument for argument in arguments if same(literal(argument), key.value)]
    if len(alike) == 1:
        yield ArgumentEdit(alike, [spelt(value, alike[0])])


def _of_a_flag(key: Key, value: Any, flag: str, later: list[str]) -> Iterator[ArgumentEdit]:
    """Yield the edits of a flag whose value, if it has one, is in the `later` arguments."""
    given = key.value
    if isinstance(given, bool) and not (later and literal(later[0]) in (True, False)):
        if key.default != value:
            dashes, name = flag[: len(flag) - len(flag.lstrip("-"))], flag.lstrip("-")
            section, dot, leaf = name.rpartition(".")
            others = [f"no-{leaf}", f"no_{leaf}", f"no{leaf}"] if given else [re.sub("^no[-_]?", "", leaf)]
            yield from (ArgumentEdit([flag], [f"{dashes}{section}{dot}{other}"]) for other in others)
            yield ArgumentEdit([flag], [f"{flag}={value}"])
        yield ArgumentEdit([flag], [])
    elif isinstance(given, list) and same([*map(literal, later[: len(given)])], given):
        yield ArgumentEdit([flag, *later[: len(given)]], [flag, *map(spelt, value)])
    elif isinstance(given, dict) and (marks := _marks(given, later)):
        items = (f"{name}{marks[name]}{spelt(item)}" for name, item in value.items() if name in marks)
        yield ArgumentEdit([flag, *later[: len(given)]], [flag, *items])
    elif later:
        yield ArgumentEdit([flag, later[0]], [flag, spelt(value, later[0])])


def _marks(given: dict[str, Any], later: list[str]) -> dict[str, str]:
    """Find the mark after each name, for a mapping that is given as arguments such as `gamma:0.9`."""
    found = [re.match(r"([^:=]+)([:=])", argument) for argument in later[: len(given)]]
    marks = {each[1]: each[2] for each in found if each}
    return marks if marks.keys() == given.keys() else {}
