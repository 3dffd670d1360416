"""Reads a command line into named values, with no knowledge of the program that it was meant for."""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from asrun_verify.errors import Unreadable
from asrun_verify.readers.documents import read_yaml
from asrun_verify.settings.naming.config_flags import HOLDS_OVERRIDES
from asrun_verify.values.numbers import number

_NAME = r"[^\W\d][\w./@-]{0,199}"
_FLAG = re.compile(rf"--?\+?({_NAME}|(?<=--)\d[\w.-]*)\+?(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(rf"\+{{0,2}}({_NAME})=(.*)", re.DOTALL)
_KEY = re.compile(r"[^\W\d]\w*(\.\w+)*")
_SECTION_AND_KEY = re.compile(r"[A-Z][A-Z\d_]*(\.[A-Z\d_]+)+")
_KEY_OF_HYDRAS = re.compile(r"((?:^\{|(?<=[^$])\{|(?<=,))\s*[\w.-]+:)(?=[^\s/])(?=[^[\]]*(?:\}|\[))")
"""Hydra writes `{user:gus}`, where YAML wants a space after the colon."""
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_LONGEST_LITERAL = 10_000


class CommandArgument(NamedTuple):
    """Holds a value of the command line and the position where it begins. A bare argument has no name."""

    name: str | None
    value: Any
    place: int


def read(arguments: Sequence[str]) -> Iterator[CommandArgument]:
    """Read arguments into named values.

    It knows `--a=1`, `--a 1`, `--a 1 2`, `--a`, `--no-a`, `a=1`, `+a.b=1`, `--opts a 1`, and yacs's `A.B 1`.
    """
    place = 0
    while place < len(arguments):
        argument, later = arguments[place], arguments[place + 1 :]
        taken = 0
        if flag := _FLAG.fullmatch(argument):
            name = flag[1].replace("-", "_")
            if flag[2] is None and holds_overrides(name) and (pairs := overrides(_up_to_a_flag(later))):
                yield from (each._replace(place=place) for each in pairs)
                taken = len(_up_to_a_flag(later))
            else:
                texts = _values(later) if flag[2] is None else [flag[2]]
                yield _flag(flag[1], texts, place)
                taken = len(texts) if flag[2] is None else 0
        elif assignment := _ASSIGNMENT.fullmatch(argument):
            yield CommandArgument(assignment[1].replace("-", "_"), literal(assignment[2]), place)
        elif _SECTION_AND_KEY.fullmatch(argument) and later:
            yield CommandArgument(argument, literal(later[0]), place)
            taken = 1
        elif argument not in ("--", "-", ""):
            yield CommandArgument(None, literal(argument), place)
        place += 1 + taken


def holds_overrides(name: str) -> bool:
    """Tell whether an option of this name collects `key=value` or `key value` for the config."""
    return bool(HOLDS_OVERRIDES.fullmatch(name))


def are_assignments(arguments: Sequence[str]) -> bool:
    return all(map(_ASSIGNMENT.fullmatch, arguments))


def overrides(arguments: Sequence[str]) -> list[CommandArgument]:
    """Read the arguments as `key=value …` or as `key value …`. Return nothing if they are neither."""
    if are_assignments(arguments):
        return list(read(arguments))
    keys, values = arguments[::2], arguments[1::2]
    if len(keys) != len(values) or not all(map(_KEY.fullmatch, keys)):
        return []
    return [CommandArgument(key, literal(values[index]), 2 * index) for index, key in enumerate(keys)]


def _up_to_a_flag(arguments: Sequence[str]) -> Sequence[str]:
    end = next((i for i, each in enumerate(arguments) if each == "--" or _is_flag(each)), len(arguments))
    return arguments[:end]


def _is_flag(argument: str) -> bool:
    return bool(_FLAG.fullmatch(argument)) and number(argument) is None


def _values(later: Sequence[str]) -> Sequence[str]:
    """Pick a flag's values from the arguments after it.

    Only numbers make a list: any other second argument is as likely to be a positional one.
    """
    arguments = _up_to_a_flag(later)
    if not arguments or _ASSIGNMENT.fullmatch(arguments[0]):
        return []
    numbers = next((i for i, argument in enumerate(arguments) if number(argument) is None), len(arguments))
    return arguments[: max(1, numbers)]


def _flag(spelling: str, texts: Sequence[str], place: int) -> CommandArgument:
    """Make a value of a flag and its texts. With no text it is true, or false if it is spelt `--no-name`."""
    values = [literal(text) for text in texts]
    if values:
        return CommandArgument(spelling.replace("-", "_"), values if len(values) > 1 else values[0], place)
    name, negations = re.subn(r"(?<![^.])no-(?=[^.]+$)", "", spelling)
    return CommandArgument(name.replace("-", "_"), not negations, place)


def literal(text: str) -> Any:
    """Return the number, constant or collection that a text spells, or else the text."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if len(text) > _LONGEST_LITERAL:
        return text
    with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (value := ast.literal_eval(text)) is not ... and "#" not in text:
            return value
    if text[:1] + text[-1:] in ("[]", "{}"):
        with suppress(Unreadable):
            spaced = _KEY_OF_HYDRAS.sub(r"\1 ", text)
            return read_yaml(spaced.encode("utf-8", "replace"))
    return text
