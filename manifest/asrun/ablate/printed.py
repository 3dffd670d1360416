"""Compares a trial's text with that of the unchanged runs: its output, its files and their names."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from asrun.ablate.changes import ValueChange
from asrun.ablate.messages import TrialResult
from asrun_schema.probe_evidence.experiments import Text
from asrun_verify.topics.experiments.trials import plainest
from asrun_verify.values.numbers import number

_TIMED = re.compile(r"it/s|s/it|examples/s|%\||\d ?(ms|s|sec|seconds)\b|time|per_sec|\bETA\b", re.IGNORECASE)
_CLOCK = re.compile(r"\d\d([-:_])\d\d\1\d\d([.,]\d+)?|0x[0-9a-f]{6,}|/host\d+/\d+")
_NUMBER = re.compile(r"\d+(\.\d*)?(e[-+]?\d+)?")


def _lines(text: str) -> set[str]:
    lines = (" ".join(_CLOCK.sub("", line).split()) for line in re.split(r"[\r\n]", text))
    return {line for line in lines if line and not _TIMED.search(line)}


def lines_of(result: TrialResult) -> set[str]:
    return _lines("\n".join([result.output, *(f"{each.path}\n{each.text or ''}" for each in result.written)]))


def announcements_of(result: TrialResult) -> set[str]:
    """Return the lines that report nothing of the training: those from before it, and the files' names."""
    texts = (f"{each.path}\n{'' if each.is_late else each.text or ''}" for each in result.written)
    return _lines("\n".join([result.before_training, *texts]))


class Difference(NamedTuple):
    """How a trial's text compares, and the lines that differ in more than the value itself."""

    text: Text
    lines: set[str]


class Printed:
    """The lines that the unchanged runs printed or wrote."""

    def __init__(self, runs: Iterable[set[str]]) -> None:
        runs = list(runs)
        self._seen, always = set().union(*runs), set.intersection(*runs)
        self._varying = {_NUMBER.sub("0", line) for line in self._seen - always}
        self._always = self._steady(always)

    def _steady(self, lines: set[str]) -> set[str]:
        return {line for line in lines if _NUMBER.sub("0", line) not in self._varying}

    def compare(self, runs: list[set[str]], changes: list[ValueChange]) -> Difference:
        """Say how the changed runs' lines differ from the usual ones, counting only what all agree on."""
        added, gone = self._steady(set.intersection(*runs) - self._seen), self._always.difference(*runs)
        kinds: list[Text] = []
        others = set()
        for line in sorted(added):
            twins = (
                old for old in gone if _only_repeats(old, line, changes) or _is_rescaled(old, line, changes)
            )
            if (twin := next(twins, None)) is None:
                others.add(line)
                continue
            gone.discard(twin)
            is_listed = any(_words(each.key.name.rpartition(".")[2]) in _words(line) for each in changes)
            kinds.append("lists" if is_listed else "repeats")
        is_a_list = any(isinstance(each.value, list) for each in changes)
        others |= {line for line in gone if not (is_a_list and _is_in(line, changes))}
        return Difference(plainest([*kinds, "differs" if others else "same"]), others)


def of_file(text: str, usual: str, changes: list[ValueChange]) -> Text:
    """Say how a file's text compares. One with rescaled numbers differs, since it may be prepared data."""
    as_text = [
        each._replace(value=str(each.value)) if type(each.value) in (int, float) else each for each in changes
    ]
    return Printed([_lines(usual)]).compare([_lines(text)], as_text).text


def reports_figures(lines: set[str], announcements: set[str]) -> bool:
    """Tell whether lines that differ do so in a figure that came once the training was under way."""
    figures = Counter(tuple(_figures(line)) for line in lines - announcements)
    # A line that has only other words is there twice, as it was and as it is.
    return any(found and count % 2 for found, count in figures.items())


def names_the_key(line: str, change: ValueChange) -> bool:
    """Tell whether a line speaks of the key, as "using augmentation" does of `use_augment`."""
    stems = [word[:5] for word in _words(change.key.name.rpartition(".")[2]).split() if len(word) > 3]
    return bool(stems) and all(any(word.startswith(stem) for word in _words(line).split()) for stem in stems)


def _figures(line: str) -> list[str]:
    return [found[0] for found in _NUMBER.finditer(re.sub(r"(?<=\d),(?=\d{3})", "", line))]


def _is_rescaled(old: str, new: str, changes: list[ValueChange]) -> bool:
    """Tell whether two lines differ only in numbers that follow a key, as a percentage or a count does."""
    before, after = _figures(old), _figures(new)
    if len(before) != len(after) or _NUMBER.sub("", old).replace(",", "") != _NUMBER.sub("", new).replace(
        ",", ""
    ):
        return False
    amounts = [(number(c.key.value), c.value) for c in changes if type(c.value) in (int, float)]
    shares = [(a, b) for a, b in amounts if a is not None]
    forms = [form for a, b in shares for form in ((a, b), (b, a), (1 - a, 1 - b), (1 + a, 1 + b))]
    differing = [pair for pair in zip(before, after, strict=True) if pair[0] != pair[1]]
    return bool(differing) and all(any(_in_proportion(*pair, *form) for form in forms) for pair in differing)


def _in_proportion(old: str, new: str, first: float, second: float) -> bool:
    """Tell whether two printed numbers are to each other as two amounts are, but for their last digits."""
    slack = [10.0 ** min(300, int(Decimal(each).as_tuple().exponent)) for each in (old, new)]
    is_same = abs(float(old) - float(new)) <= max(slack) / 2
    off = abs(float(old) * abs(second) - float(new) * abs(first))
    return not is_same and off <= slack[0] * abs(second) / 2 + slack[1] * abs(first) * 0.99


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
