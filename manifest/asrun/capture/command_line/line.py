"""Holds this process's command line: what parsers made of it, and the arguments that none of them took."""

import os
import sys
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any, NamedTuple

from asrun.capture import authors
from asrun.capture.command_line import words
from asrun.capture.command_line.words import CommandArgument
from asrun.capture.config_files import RunConfigs
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.probe_evidence.base import FLAGS


class ParsedLine(NamedTuple):
    """Holds a command line and what parsers have made of it, which is what a spawned rank inherits."""

    arguments: list[str]
    """They are as they were at the start, since scripts pop arguments off `sys.argv`."""
    taken: set[int]
    """These are the positions of the arguments that a parser took."""
    values: dict[str, Any]
    """These are the values that parsers made of them, by name."""


class CommandLine(Watcher):
    """Keeps this process's arguments, and gives each a name: its parser's, or else the one that it spells."""

    def __init__(self) -> None:
        self.known = ParsedLine([], set(), {})
        self._of_the_host: list[str] = []
        """These are the arguments of a notebook's kernel or of a worker, which the script may parse too."""

    def hooks(self) -> list[Hook]:
        return [Hook("sys", lambda _sys: self.begin(), [FLAGS])]

    def begin(self) -> None:
        """Take the arguments from `sys.argv`, and the configs that they name. A host's are left alone."""
        if authors.is_hosted():
            self._of_the_host = sys.argv[1:]
            return
        arguments = self.known.arguments
        arguments[:] = sys.argv[1:]
        SESSION.watcher(RunConfigs).keep_as_they_are([*arguments, *authors.outer_arguments()])
        self._notice(list(words.read(arguments)))

    def inherit(self, parent: ParsedLine) -> None:
        self.known = parent
        self._notice([*self._unparsed(), *_named(parent.values)])

    def parsed(self, given: Sequence[str], left: Sequence[str], values: dict[str, Any]) -> None:
        """Note that a parser was given these arguments, and made `values` of all but those that it left."""
        if given and list(given) == self._of_the_host:
            return
        left_places = set(_places(left, given).values())
        places = _places(given, self.known.arguments)
        if len(places) < min(len(given), len(self.known.arguments)):
            # The parser had other arguments, so a flag that both lists have may have had another value.
            places = {at: own for at, own in places.items() if not _is_lone_flag(given, at, places)}
        self.known.taken.update(own for at, own in places.items() if at not in left_places)
        self.known.values.update(values)
        self._notice([*_named(values), *words.read(left)])

    def user_set(self) -> list[CommandArgument]:
        """List the values that parsers made, and then the user's arguments that no parser took."""
        if authors.is_hosted():
            unparsed = []
        else:
            unparsed = [each for each in self._unparsed() if each.name or not _names_the_program(each.value)]
        return [*_named(self.known.values), *unparsed]

    def _notice(self, arguments: list[CommandArgument]) -> None:
        for each in arguments:
            SESSION.watcher(RunConfigs).notice(each.name, each.value, self.known.arguments)

    def _unparsed(self) -> Iterator[CommandArgument]:
        """Read each run of arguments that no parser took. The script's first argument has place 1."""
        first, arguments = self._first_own(), self.known.arguments
        for taken, run in groupby(range(first, len(arguments)), self.known.taken.__contains__):
            if not taken:
                places = list(run)
                for each in words.read([arguments[place] for place in places]):
                    yield each._replace(place=places[each.place] - first + 1)

    def _first_own(self) -> int:
        """Find the script's first argument, after those of a profiler or a debugger that runs it."""
        script = os.path.basename(sys.argv[0]) if sys.argv else None
        names = [os.path.basename(argument) for argument in self.known.arguments]
        started_as = sys.orig_argv[-len(names) - 1] if len(sys.orig_argv) > len(names) else ""
        return names.index(script) + 1 if script in names and script != os.path.basename(started_as) else 0


def _named(values: dict[str, Any]) -> list[CommandArgument]:
    return [CommandArgument(name, value, 0) for name, value in values.items()]


def _places(part: Sequence[str], whole: Sequence[str]) -> dict[int, int]:
    """Map positions in `part` to those in `whole`. Some parsers respell `--a_b` as `--a-b` first."""
    first, second = ([argument.replace("_", "-") for argument in each] for each in (part, whole))
    blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    return {block.a + step: block.b + step for block in blocks for step in range(block.size)}


def _is_lone_flag(given: Sequence[str], at: int, places: dict[int, int]) -> bool:
    """Tell whether the argument is a flag whose value has no match on the command line."""
    takes_next = "=" not in given[at] and at + 1 < len(given) and not given[at + 1].startswith("--")
    return given[at].startswith("-") and takes_next and at + 1 not in places


def _names_the_program(argument: Any) -> bool:
    """Tell whether the training runs inside a function or module of this name, as under `fit` or `sft`."""
    return isinstance(argument, str) and argument.replace("-", "_") in authors.running()
