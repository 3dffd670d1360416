"""Uses tensors' names as hints: which counterpart to try first, and which match by content is out of place.

Libraries rename tensors when they load, wrap, save and convert a model, so a name never confirms anything.
Two names are compared by their words and by their indices, such as those of the layer and of the expert.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from asrun_verify.artifacts.saved_models import plain_name

Shape = tuple[int, ...]
Indices = tuple[int, ...]
_INDEX = re.compile(r"(?<![^._])\d{1,9}(?![^._])")
_LONGEST_PREFIX = 32
_SAME_WORD = {"w1": "gate", "w2": "down", "w3": "up", "query": "q", "key": "k", "value": "v"}
"""Mixtral's and BERT's words for matrices that have one shape, and that only their names tell apart."""


class Pair(NamedTuple):
    """A known tensor, and the name under which its content was found."""

    source: str
    found_as: str


class _Name(NamedTuple):
    pattern: str
    """The name without wrappers, with `#` in place of each index."""
    indices: Indices


@lru_cache(maxsize=1 << 16)
def _parsed(name: str) -> _Name:
    plain = plain_name(name)
    return _Name(_INDEX.sub("#", plain), tuple(map(int, _INDEX.findall(plain))))


def indices_of(name: str) -> Indices:
    """Return the numbers in a name, such as those of the layer and of the expert."""
    return _parsed(name).indices


def pattern_of(name: str) -> str:
    """Return what a name has in common with those of the same tensor in other layers."""
    return _parsed(name).pattern


def is_in_order(whole: str, parts: Sequence[str]) -> bool:
    """Tell whether the parts of a fused tensor come in the order that its name gives, if it gives one.

    `gate_up_proj` has `gate_proj` before `up_proj`, and `qkv_proj` has `q_proj` first.
    """
    words = [set(_words(pattern_of(part))) for part in parts]
    own = "".join(_words(pattern_of(whole).removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]))
    places = [max((own.find(word) for word in each - set.intersection(*words)), default=-1) for each in words]
    return -1 in places or places == sorted(places)


def _words(pattern: str) -> list[str]:
    return [_SAME_WORD.get(word, word) for word in re.split(r"[._]+", pattern.lower())]


@lru_cache(maxsize=1 << 16)
def _likeness(first: str, second: str) -> tuple[float, int]:
    """Return the share of words that two patterns have in common, and how many words both end with."""
    left, right = _words(first), _words(second)
    ending = next(
        (n for n, (a, b) in enumerate(zip(left[::-1], right[::-1], strict=False)) if a != b),
        min(len(left), len(right)),
    )
    return len({*left} & {*right}) / len({*left, *right}), ending


def _fit(first: str, second: str) -> tuple[float, int, bool]:
    """Say how well two names fit each other, as a value that is larger for a better fit."""
    left, right = _parsed(first), _parsed(second)
    return *_likeness(left.pattern, right.pattern), left.indices == right.indices


class Names:
    """The names and shapes of one model's tensors, among which counterparts are looked for."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self._shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self._by_shape: dict[Shape | None, list[str]] = defaultdict(list)
        self._by_indices: dict[tuple[Shape | None, Indices], list[str]] = defaultdict(list)
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for name, shape in self._shapes.items():
            for key in (shape, None):
                self._by_shape[key].append(name)
                self._by_indices[key, _parsed(name).indices].append(name)
            self._by_name[plain_name(name)].append(name)
            for ending in _endings(name):
                self._by_ending[ending].append(name)

    def ranked(self, name: str, shape: Sequence[int] | None = None) -> Iterator[str]:
        """Yield every name of this shape, or of any shape if none is given, the likeliest counterpart first.

        Those with the same indices come first. The others are only sorted if the caller goes on to them.
        """
        key, indices = None if shape is None else tuple(shape), _parsed(name).indices
        yield from _best_first(name, self._by_indices.get((key, indices), []))
        yield from _best_first(
            name, [each for each in self._by_shape.get(key, []) if _parsed(each).indices != indices]
        )

    def in_layer(self, name: str, shape: Sequence[int] | None = None) -> list[str]:
        """List the names with the same indices, of this shape if one is given, the likeliest first."""
        key = None if shape is None else tuple(shape)
        return _best_first(name, self._by_indices.get((key, indices_of(name)), []))

    def likeliest(self, name: str, shape: Sequence[int] | None = None) -> str | None:
        """Return the one name with the same indices that fits best, or None if none does, or two tie."""
        best = self.in_layer(name, shape)[:2]
        if not best or (len(best) == 2 and _fit(name, best[0]) == _fit(name, best[1])):
            return None
        return best[0]

    def same(self, name: str, shape: Sequence[int] | None = None) -> list[str]:
        """List the names that are this very name, apart from wrappers and from a prefix on either side."""
        own, *shorter = _endings(name)
        del shorter[-1:]  # The last word alone says nothing: every module has a `weight`.
        found = [
            *self._by_ending.get(own, []),
            *(e for ending in shorter for e in self._by_name.get(ending, [])),
        ]
        return [each for each in found if shape is None or self._shapes[each] == tuple(shape)]

    def counterpart(self, name: str, shape: Sequence[int]) -> str | None:
        """Return the name for which a tensor stands: the very same one, or else the likeliest."""
        same = self.same(name, shape)
        return same[0] if len(same) == 1 else self.likeliest(name, shape)

    def misplaced(self, pairs: Iterable[tuple[str, str]]) -> list[Pair]:
        """List the matches by content that no consistent renaming explains.

        Each pair is one of these names, and the name under which its content was found in one other model.
        Where several tensors have equal content, give the likeliest, or all of them.
        """
        sources: dict[str, list[str]] = defaultdict(list)
        for source, found_as in pairs:
            sources[found_as].append(source)
        chosen = [Pair(_best_first(found_as, equal)[0], found_as) for found_as, equal in sources.items()]
        certain = [pair for pair in chosen if _is_certain(pair, sources[pair.found_as])]
        wrong = {*self._under_anothers_name(chosen), *_out_of_order(certain), *_against_the_pattern(certain)}
        return [pair for pair in chosen if pair in wrong]

    def _under_anothers_name(self, pairs: list[Pair]) -> Iterator[Pair]:
        """Yield the pairs whose name suits another tensor of that shape, which has no better name itself."""
        found: dict[str, list[str]] = defaultdict(list)
        for source, found_as in pairs:
            found[source].append(found_as)
        for source, found_as in pairs:
            if _parsed(source) == _parsed(found_as) or not pattern_of(found_as).strip("#."):
                continue
            own = _fit(source, found_as)
            for rival in self._by_indices.get((self._shapes[source], _parsed(found_as).indices), []):
                if (fit := _fit(rival, found_as)) <= own:
                    continue
                if rival in found and _are_in_one_sequence(rival, source):
                    continue  # An export may leave out dropout layers, which renumbers the others in order.
                if rival in found:
                    has_no_better = fit >= min(_fit(rival, name) for name in found[rival])
                else:  # The state dict of one module has the ends of its tensors' names.
                    has_no_better = not _ends_with(source, found_as)
                if has_no_better:
                    yield Pair(source, found_as)
                    break


def _are_in_one_sequence(first: str, second: str) -> bool:
    """Tell whether two tensors belong to plain layers of one `Sequential`."""
    left, right = _parsed(first), _parsed(second)
    is_plain = left.pattern.rpartition(".")[0].endswith("#")
    return is_plain and left.pattern == right.pattern and left.indices[:-1] == right.indices[:-1]


def _best_first(name: str, names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda each: _fit(name, each), reverse=True)


def _endings(name: str) -> list[str]:
    """List a name without its wrappers, and then with ever more of its first parts left out."""
    parts = plain_name(name).split(".")
    return [".".join(parts[first:]) for first in range(min(len(parts), _LONGEST_PREFIX))]


def _ends_with(name: str, ending: str) -> bool:
    return f".{plain_name(name)}".endswith(f".{plain_name(ending)}")


def _is_certain(pair: Pair, equal: list[str]) -> bool:
    """Tell whether no other tensor of the same content fits the name as well."""
    own = _fit(*pair)
    return all(_fit(each, pair.found_as) < own for each in equal if each != pair.source)


def _patterns(pair: Pair) -> tuple[str, str]:
    return _parsed(pair.source).pattern, _parsed(pair.found_as).pattern


def _out_of_order(pairs: list[Pair]) -> Iterator[Pair]:
    """Yield the pairs whose indices were shuffled. A renaming may shift the layers, and keeps their order."""
    series: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    for pair in pairs:
        series[_patterns(pair)].append(pair)
    for members in series.values():
        members.sort(key=lambda pair: (_parsed(pair.source).indices, _parsed(pair.found_as).indices))
        for both in pairwise(members):
            if _parsed(both[0].found_as).indices > _parsed(both[1].found_as).indices:
                yield from (p for p in both if _parsed(p.source).indices != _parsed(p.found_as).indices)


def _against_the_pattern(pairs: list[Pair]) -> Iterator[Pair]:
    """Yield the pairs that are renamed in one way in their layer, and in another way in other layers."""
    counts = Counter(map(_patterns, pairs))
    by_source: dict[str, list[int]] = defaultdict(list)
    by_found: dict[str, list[int]] = defaultdict(list)
    for (source, found_as), count in counts.items():
        by_source[source].append(count)
        by_found[found_as].append(count)
    for pair in pairs:
        source, found_as = patterns = _patterns(pair)
        if source != found_as and all(
            _has_rival(counts[patterns], each) for each in (by_source[source], by_found[found_as])
        ):
            yield pair


def _has_rival(count: int, counts: list[int]) -> bool:
    """Tell whether another of the counts, which include this one, is at least as large."""
    return sum(each >= count for each in counts) > 1
