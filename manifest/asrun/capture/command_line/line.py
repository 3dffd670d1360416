"""This process's command line: what parsers made of it, and the words that none of them took."""

import os
import sys
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

from asrun.capture import authors, config_files
from asrun.capture.command_line import words
from asrun.capture.command_line.words import Typed


class CommandLine:
    def __init__(self) -> None:
        self._words: list[str] = []
        """As they were at the start: scripts pop words off `sys.argv`."""
        self._taken: set[int] = set()
        self._parsed: dict[str, Any] = {}

    def begin(self) -> None:
        self._words = list(sys.argv[1:])
        config_files.keep_as_they_are([*self._words, *authors.outer_words()])
        self._notice(list(words.read(self._words)))

    def state(self) -> tuple[list[str], set[int], dict[str, Any]]:
        return self._words, self._taken, self._parsed

    def restore(self, given: list[str], taken: set[int], parsed: dict[str, Any]) -> None:
        self._words, self._taken, self._parsed = given, taken, parsed
        self._notice([*self._unparsed(), *(Typed(name, value, 0) for name, value in parsed.items())])

    def parsed(self, given: Sequence[str], left: Sequence[str], values: dict[str, Any]) -> None:
        """A parser was given these words, and made `values` of all but those that it left."""
        left_places = set(_places(left, given).values())
        places = _places(given, self._words)
        if len(places) < min(len(given), len(self._words)):
            # The parser had other words: a lone flag that both have is no sign that it took this one's value.
            places = {at: own for at, own in places.items() if not _is_lone_flag(given, at, places)}
        self._taken |= {own for at, own in places.items() if at not in left_places}
        self._parsed |= values
        self._notice([*(Typed(name, value, 0) for name, value in values.items()), *words.read(left)])

    def _notice(self, typed: list[Typed]) -> None:
        for each in typed:
            config_files.notice(each.name, each.value, self._words)

    def typed(self) -> list[Typed]:
        """A bare word's place counts from 1, among the script's own words."""
        if authors.is_hosted():
            unparsed = []
        else:
            unparsed = [each for each in self._unparsed() if each.name or not _names_the_program(each.value)]
        return [*(Typed(name, value, 0) for name, value in self._parsed.items()), *unparsed]

    def _unparsed(self) -> Iterator[Typed]:
        first = self._first_own()
        for taken, run in groupby(range(first, len(self._words)), self._taken.__contains__):
            if not taken:
                places = list(run)
                for each in words.read([self._words[place] for place in places]):
                    yield each._replace(place=places[each.place] - first + 1)

    def _first_own(self) -> int:
        """A profiler or a debugger runs the script in its own process, and its words come first."""
        script = os.path.basename(sys.argv[0]) if sys.argv else None
        names = [os.path.basename(word) for word in self._words]
        started_as = sys.orig_argv[-len(names) - 1] if len(sys.orig_argv) > len(names) else ""
        return names.index(script) + 1 if script in names and script != os.path.basename(started_as) else 0


def _places(part: Sequence[str], whole: Sequence[str]) -> dict[int, int]:
    """Where each word of `part` lies in `whole`. Some parsers respell `--a_b` as `--a-b` first."""
    first, second = ([word.replace("_", "-") for word in each] for each in (part, whole))
    blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    return {block.a + step: block.b + step for block in blocks for step in range(block.size)}


def _is_lone_flag(given: Sequence[str], at: int, places: dict[int, int]) -> bool:
    takes_next = "=" not in given[at] and at + 1 < len(given) and not given[at + 1].startswith("--")
    return given[at].startswith("-") and takes_next and at + 1 not in places


def _names_the_program(word: Any) -> bool:
    """Whether the training runs inside a function or module of this name, as under `fit` or `sft`."""
    return isinstance(word, str) and word.replace("-", "_") in authors.running()


LINE = CommandLine()
