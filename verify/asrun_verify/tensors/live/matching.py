"""Matches every tensor of a saved state dict with the live model, by checksum and shape."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from asrun_verify.artifacts.saved_models import SavedModel
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.live.joined_parts import Candidate, joins
from asrun_verify.tensors.live.saved_values import SavedValues
from asrun_verify.tensors.live.states import Content, GivenCopy, LiveState, LiveStates
from asrun_verify.tensors.names import Names, pattern_of


class Unmatched(NamedTuple):
    """A saved tensor that is not one of the live model's."""

    name: str
    dtype: str
    counterpart: str | None
    """The live tensor that its name and shape stand for."""
    given: list[GivenCopy]
    """The save calls that were given this very content."""


@dataclass
class Match:
    """What one state dict holds of one state of the live model. A file may have several state dicts."""

    model: SavedModel
    state: LiveState
    found: set[str] = field(default_factory=set)
    """The live tensors of which it has every element."""
    live_names: dict[str, str] = field(default_factory=dict)
    """By its saved name, the live tensor that each is, where it was only renamed or cast."""
    unmatched: list[Unmatched] = field(default_factory=list)
    misplaced: list[str] = field(default_factory=list)
    """The saved tensors that hold the content of another."""


class Matcher:
    """Matches saved models with the states of one launch."""

    def __init__(self, live: LiveStates, trained: Collection[str]) -> None:
        self._live = live
        self._states_with: dict[Content, set[int]] = defaultdict(set)
        for index, state in enumerate(live.states):
            for name, sums in state.sums.items():
                if name in trained or state.tensors[name].kind != "parameter":
                    for content in sums.items():
                        self._states_with[content].add(index)
        self._trained = trained

    def matches(self, files: Files, model: SavedModel) -> list[Match]:
        """Match each state dict of a saved model."""
        state_dicts: dict[str, list[SavedValues]] = defaultdict(list)
        for entry in model.entries:
            if (values := SavedValues(files, entry)).size:
                state_dicts[entry.state_dict].append(values)
        return [
            _Matching(Match(model, self._closest(saved)), saved, self._live).result()
            for saved in state_dicts.values()
        ]

    def _closest(self, saved: list[SavedValues]) -> LiveState:
        """Choose the state that has most of these tensors, and of equals the last."""
        contents = (content for each in saved for content in each.contents)
        votes = Counter(index for content in contents for index in self._states_with.get(content, ()))
        state, last = (self._live.states[i] for i in (min(votes, key=lambda i: (-votes[i], i), default=0), 0))
        # A save takes no checksum of a frozen shard, which is then as it was at the end. The end takes none
        # of an adapter's base, which is then as it was at a save after the same step.
        frozen = {
            name: sums
            for other in self._live.states
            for name, sums in other.sums.items()
            if name in state.tensors and name not in self._trained
            if (other is last and other.tensors[name].part)
            or (other.step == state.step and other.tensors[name].kind == "parameter")
        }
        return state._replace(sums=frozen | state.sums)


class _Matching:
    """Fills in one match: first the tensors that were saved as they were, and then the converted ones."""

    def __init__(self, match: Match, saved: list[SavedValues], live: LiveStates) -> None:
        self._match, self._copies = match, live.copies
        self._tensors, self._sums = match.state.tensors, match.state.sums
        self._left = {each.name: each for each in saved}
        self._first_name = {
            name: each.name for each in self._tensors.values() for name in (each.name, *each.tied)
        }
        """The name by which the record knows a tensor, for each name that the model gives it."""
        named = {name: self._tensors[first] for name, first in self._first_name.items()}
        self._names = Names({name: each.shape for name, each in named.items() if each.kind != "outside"})
        self._pairs: list[tuple[str, str]] = []
        self._with_content: dict[Content, list[str]] = defaultdict(list)
        for name, first in self._first_name.items():
            for content in self._sums.get(first, {}).items():
                self._with_content[content].append(name)

    def result(self) -> Match:
        self._as_they_were()
        if self._left:
            self._widened()
            self._joined()
            self._transposed()
        match = self._match
        match.misplaced += [pair.found_as for pair in self._names.misplaced(self._pairs)]
        for each in self._left.values():
            given = [copy for content in each.contents for copy in self._copies.get(content, [])]
            counterpart = self._first_name.get(self._names.counterpart(each.name, each.shape) or "")
            # A lone number is a loss or a step, unless it has the very name of a live tensor.
            if not each.is_number or self._names.same(each.name, ()):
                match.unmatched.append(Unmatched(each.name, each.dtype, counterpart, given))
        return match

    def _equal(self, contents: Sequence[Content], shape: Sequence[int]) -> list[str]:
        """List the names of the live tensors of this content and shape."""
        names = (name for content in contents for name in self._with_content.get(content, []))
        return [name for name in names if _fits(self._tensors[self._first_name[name]].shape, shape)]

    def _as_they_were(self) -> None:
        """Match equal content. Where several live tensors have it, as norms do, each needs a saved one."""
        undecided = []
        for each in list(self._left.values()):
            equal = self._equal(each.contents, each.shape)
            same = self._names.same(each.name, each.shape) if len(equal) > 1 or each.is_number else []
            if len(named := set(same).intersection(equal)) == 1:
                self._pair(named.pop(), each)
            elif len(equal) == 1 and not each.is_number:
                self._pair(equal[0], each)
            elif equal and (named or not same):
                undecided.append((each, equal))
        for each, equal in undecided:
            free = {name for name in equal if self._first_name[name] not in self._match.found}
            likeliest = next(
                (name for name in self._names.ranked(each.name, each.shape) if name in free), None
            )
            if free or not each.is_number:
                self._pair(likeliest or min(free or equal), each, is_certain=False)

    def _pair(self, name: str, saved: SavedValues, is_certain: bool = True, is_alike: bool = True) -> None:
        first = self._first_name[name]
        self._match.found.add(first)
        del self._left[saved.name]
        if self._tensors[first].kind == "outside":
            return
        if is_alike:
            self._match.live_names[saved.name] = first
        if is_certain:
            self._pairs.append((name, saved.name))

    def _missing(self) -> Iterator[Candidate]:
        for name, sums in self._sums.items():
            if name not in self._match.found:
                yield Candidate(name, tuple(self._tensors[name].shape), sums)

    def _choose(self, saved: SavedValues, content: Content, shape: Sequence[int]) -> str | None:
        equal = self._equal([content], shape)
        free = {name for name in equal if self._first_name[name] not in self._match.found} or set(equal)
        return (
            next((name for name in self._names.ranked(saved.name, shape) if name in free), None)
            if free
            else None
        )

    def _widened(self) -> None:
        """Match float32 tensors that round to those of a 16-bit model, as an engine's master weights do."""
        dtypes: dict[tuple[int, ...], set[str]] = defaultdict(set)
        for live in self._missing():
            dtypes[live.shape].add(self._tensors[live.name].dtype)
        for each in list(self._left.values()):
            for dtype in dtypes.get(each.shape, ()):
                checksum = each.rounded_to(dtype)
                name = None if checksum is None else self._choose(each, (dtype, checksum), each.shape)
                if name and self._tensors[self._first_name[name]].dtype == dtype:
                    self._pair(name, each)
                    break

    def _joined(self) -> None:
        """Match live tensors that were saved in parts, and then those that were saved joined."""
        # A tensor that kept its name and its shape was not cut or joined, though it may be an average.
        namesakes = {name: self._names.same(name, each.shape) for name, each in self._left.items()}
        kept_whole = {self._first_name[name] for names in namesakes.values() for name in names}
        for is_saved_whole in (False, True):
            live = [each for each in self._missing() if each.name not in kept_whole]
            left = (each for each in self._left.values() if not namesakes[each.name])
            saved = [Candidate(each.name, each.shape, dict(each.contents)) for each in left]
            for join in joins(saved, live) if is_saved_whole else joins(live, saved):
                live_names, saved_names = (
                    (join.parts, [join.whole]) if is_saved_whole else ([join.whole], join.parts)
                )
                if self._left.keys() >= set(saved_names):
                    self._match.found.update(live_names)
                    self._match.misplaced += [] if join.is_in_order else saved_names
                    for name in saved_names:
                        del self._left[name]

    def _transposed(self) -> None:
        """Match matrices that a conversion transposed. One that is transposed on its own is a fault."""
        shapes, found = {live.shape for live in self._missing()}, {}
        for each in self._left.values():
            shape = (*each.shape[:-2], *each.shape[:-3:-1])
            # No conversion transposes the kernels of a convolution, and each would be read on its own.
            checksum = each.transposed() if shape in shapes and len(shape) <= 3 else None
            if checksum is not None and (name := self._choose(each, (each.dtype, checksum), shape)):
                found[name] = each
        upright = {
            pattern_of(name) for name in self._match.live_names.values() if len(self._tensors[name].shape) > 1
        }
        is_a_conversion = len(found) > 1 and any(each.shape[-1] != each.shape[-2] for each in found.values())
        for name, each in found.items():
            if is_a_conversion and pattern_of(name) not in upright:
                self._pair(name, each, is_alike=False)


def _fits(live: Sequence[int], saved: Sequence[int]) -> bool:
    """Tell whether two shapes are the same, apart from axes of length 1."""
    return [length for length in live if length != 1] == [length for length in saved if length != 1]
