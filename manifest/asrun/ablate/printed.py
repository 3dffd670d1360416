"""Compares a trial's text with that of the unchanged runs: its output, its files and their names."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from asrun.ablate.changes import ValueChange
from asrun.ablate.messages import TrialResult
from asrun_schema.probe_evidence.experiments import Text
from asrun_verify.topics.experiments.trials import plainest

_TIMED = re.compile(r"it/s|s/it|examples/s|%\||\d ?(ms|s|sec|seconds)\b|time|per_sec|\bETA\b", re.IGNORECASE)
_CLOCK = re.compile(r"\d\d([-:_])\d\d\1\d\d([.,]\d+)?|0x[0-9a-f]{6,}|/host\d+/\d+")
_NUMBER = re.compile(r"\d+(\.\d*)?(e[-+]?\d+)?")


def _lines(text: str) -> set[str]:
    lines = (" ".join(_CLOCK.sub("", line).split()) for line in re.split(r"[\r\n]", text))
    return {line for line in lines if line and not _TIMED.search(line)}


def lines_of(result: TrialResult) -> set[str]:
    return _lines("\n".join([result.output, *(f"{each.path}\n{each.text or ''}" for each in result.written)]))


class Printed:
    """The lines that the unchanged runs printed or wrote."""

    def __init__(self, runs: Iterable[set[str]]) -> None:
        runs = list(runs)
        self._seen, always = set().union(*runs), set.intersection(*runs)
        self._varying = {_NUMBER.sub("0", line) for line in self._seen - always}
        self._always = self._steady(always)

    def _steady(self, lines: set[str]) -> set[str]:
        return {line for line in lines if _NUMBER.sub("0", line) not in self._varying}

    def compare(self, runs: list[set[str]], changes: list[ValueChange]) -> Text:
        """Say how the changed runs' lines differ from the usual ones, counting only what all agree on."""
        added, gone = self._steady(set.intersection(*runs) - self._seen), self._always.difference(*runs)
        kinds: list[Text] = []
        for line in added:
            twin = next((old for old in gone if _only_repeats(old, line, changes)), None)
            gone.discard(twin or "")
            is_listed = any(_words(each.key.name.rpartition(".")[2]) in _words(line) for each in changes)
            kinds.append("differs" if twin is None else "lists" if is_listed else "repeats")
        is_a_list = any(isinstance(each.value, list) for each in changes)
        unexplained = [line for line in gone if not (is_a_list and _is_in(line, changes))]
        return plainest([*kinds, "differs" if unexplained else "same"])


def of_file(text: str, usual: str, changes: list[ValueChange]) -> Text:
    return Printed([_lines(usual)]).compare([_lines(text)], changes)


def _words(text: str) -> str:
    return re.sub(r"[\W_]+", " ", text.lower())


def _tokens(text: str) -> list[str]:
    """Split a text into words and numbers. A number counts by its amount, however it is written."""
    found = re.findall(r"\d+(?:\.\d+)?(?:e[-+]?\d+)?|[^\W\d_]+", text.lower())
    return [f"{float(token):.3g}" if token[0].isdigit() else token for token in found]


def _of_values(values: Iterable[Any]) -> Iterator[str]:
    return (token for value in values for token in _tokens(str(value)))


def _is_in(line: str, changes: list[ValueChange]) -> bool:
    return set(_tokens(line)) <= set(_of_values(each.key.value for each in changes))


def _only_repeats(old: str, new: str, changes: list[ValueChange]) -> bool:
    """Tell whether the two lines are the same, but for the words of the two values."""
    own = set(_of_values(value for each in changes for value in (each.key.value, each.value)))
    before, after = _tokens(old), _tokens(new)
    return before != after and [t for t in before if t not in own] == [t for t in after if t not in own]
