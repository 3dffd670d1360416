"""A command line with one value changed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from asrun.ablate.messages import Key
from asrun.capture.command_line.words import literal
from asrun_verify.values.compare import same

Edit = tuple[list[str], list[str]]


def _plain(word: str) -> str:
    return word.lstrip("-+").replace("-", "_")


def _without_no(name: str) -> str:
    return re.sub(r"(^|\.)no_?(?=[^.]+$)", r"\1", name)


def spelt(value: Any, like: str = "[") -> str:
    """In the manner of the word that it replaces."""
    if isinstance(value, bool):
        return str(value) if like[:1].isupper() else str(int(value)) if like.isdigit() else str(value).lower()
    if isinstance(value, list) and not like.startswith(("[", "(")):
        return ",".join(map(spelt, value))
    return json.dumps(value, separators=(",", ":")) if isinstance(value, (list, dict)) else str(value)


def edits(key: Key, value: Any, words: list[str]) -> Iterator[Edit]:
    """The ways to give the other value. Only a bare flag has several, since parsers switch one off apart."""
    names = {_plain(key.name), *map(_plain, key.flags)}
    for at, word in reversed(list(enumerate(words))):
        head, equals, text = word.partition("=")
        name = _plain(head)
        is_short_for = head.startswith("--") and key.flags and _plain(key.name).startswith(name)
        if name in names or _without_no(name) in names or name.endswith(f".{key.name}") or is_short_for:
            if equals:
                yield [word], [f"{head}={spelt(value, text)}"]
            else:
                yield from _of_a_flag(key, value, word, words[at + 1 :])
            return
    alike = [word for word in words if same(literal(word), key.value)]
    yield from [(alike, [spelt(value, alike[0])])] if len(alike) == 1 else []


def _of_a_flag(key: Key, value: Any, flag: str, later: list[str]) -> Iterator[Edit]:
    typed = key.value
    if isinstance(typed, bool) and not (later and literal(later[0]) in (True, False)):
        if key.default == value:
            yield [flag], []
            return
        dashes, name = flag[: len(flag) - len(flag.lstrip("-"))], flag.lstrip("-")
        section, dot, leaf = name.rpartition(".")
        others = [f"no-{leaf}", f"no_{leaf}", f"no{leaf}"] if typed else [re.sub("^no[-_]?", "", leaf)]
        yield from (([flag], [f"{dashes}{section}{dot}{other}"]) for other in others)
        yield from (([flag], [f"{flag}={value}"]), ([flag], []))
    elif isinstance(typed, list) and same([*map(literal, later[: len(typed)])], typed):
        yield [flag, *later[: len(typed)]], [flag, *map(spelt, value)]
    elif isinstance(typed, dict) and (marks := _marks(typed, later)):
        items = (f"{name}{marks[name]}{spelt(item)}" for name, item in value.items() if name in marks)
        yield [flag, *later[: len(typed)]], [flag, *items]
    elif later:
        yield [flag, later[0]], [flag, spelt(value, later[0])]


def _marks(typed: dict[str, Any], later: list[str]) -> dict[str, str]:
    """For a mapping that is typed as a word an entry, such as `gamma:0.9`: what follows each name."""
    found = [re.match(r"([^:=]+)([:=])", word) for word in later[: len(typed)]]
    marks = {each[1]: each[2] for each in found if each}
    return marks if marks.keys() == typed.keys() else {}
