"""Puts together the states of the live model of which a launch took checksums, over all of its ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from asrun_schema.probe_evidence.checksums import Checksums, Copies, Copy, LiveTensor
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import LaunchRecord, typed

Content = tuple[str, int]
"""A dtype, and the checksum of a tensor's bytes in it."""
_Moment = tuple[str, int]
_Parts = dict[tuple[int, ...], int]
"""The checksum of each part of a tensor. The key of a whole one is empty."""


class LiveState(NamedTuple):
    """The live model at a save, or at the end of the training."""

    step: int
    is_final: bool
    tensors: dict[str, LiveTensor]
    sums: dict[str, dict[str, int]]
    """By name and dtype. A tensor has none if it was not read, or if a rank's part of it is missing."""
    edited: frozenset[str] = frozenset()
    replaced: Mapping[str, list[float]] = {}
    """A few values of the followed matrices that were not as the last update had left them."""


class GivenCopy(NamedTuple):
    """A tensor that a save call was given in place of the live one."""

    copy: Copy
    step: int
    typical: float
    """How far the training had moved the tensors of that call, as a root mean square."""


class LiveStates(NamedTuple):
    """All that the checksums say of one launch."""

    states: list[LiveState]
    """The last comes first."""
    moved_buffers: set[str]
    copies: dict[Content, list[GivenCopy]]
    cast_buffers: frozenset[str] = frozenset()
    """Those of the moved buffers whose dtype changed, and whose values may have stayed."""

    @property
    def is_sharded(self) -> bool:
        return any(tensor.part for tensor in self.states[0].tensors.values())


def live_states(record: LaunchRecord) -> LiveStates:
    """Read a launch's checksums. Raises `Unobserved` if it has none of its trained model."""
    try:
        moments, copies = _by_moment(record), _copies(record)
    except ValueError:
        raise Unobserved("the recorded checksums are malformed") from None
    order = sorted((key for key in moments if key[0] != "start"), key=lambda key: (-key[1], key[0]))
    final = next((key for key in order if key[0] == "end"), None)
    states = [state for key in order for state in moments[key].states(key[1], key == final)]
    if not states:
        raise Unobserved(record.trouble(Checksums.name) or "no checksums of the trained model were taken")
    starts = [state for key in moments if key[0] == "start" for state in moments[key].states(key[1], False)]
    moved = {name for start in starts for name in start.sums if _differs(name, start, states[0])}
    dtypes = {(name, each.dtype) for start in starts for name, each in start.tensors.items()}
    cast = {name for name, each in states[0].tensors.items() if (name, each.dtype) not in dtypes}
    return LiveStates(states, moved, copies, frozenset(moved & cast))


def _differs(name: str, first: LiveState, last: LiveState) -> bool:
    """Tell whether a buffer has changed. One that has been cast cannot be shown not to have."""
    return not first.sums[name].items() & last.sums.get(name, {}).items()


class _Rows:
    """Collects the rows of one moment. Ranks share their parts, and each has whole tensors of its own."""

    def __init__(self) -> None:
        self._tensors: dict[str, LiveTensor] = {}
        self._parts: dict[str, dict[str, _Parts]] = defaultdict(lambda: defaultdict(dict))
        self._whole: dict[int, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
        self._first: Checksums | None = None

    def add(self, row: Checksums, tensors: list[LiveTensor], rank: int) -> None:
        """Add a row. What was taken first stands, since the script may have changed the model since."""
        self._first = self._first or row
        for tensor in tensors:
            self._tensors.setdefault(tensor.name, tensor)
        for dtype, column in row.sums.items():
            for tensor, text in zip(tensors, column, strict=True):
                if text and tensor.part:
                    self._parts[tensor.name][dtype].setdefault(tuple(tensor.part), _number(text))
                elif text:
                    self._whole[rank][tensor.name].setdefault(dtype, _number(text))

    def states(self, step: int, is_final: bool) -> Iterator[LiveState]:
        joined = {name: sums for name in self._parts if (sums := self._joined(name))}
        assert self._first
        edited, replaced = frozenset(self._first.edited), self._first.replaced
        for whole in self._whole.values() or [{}]:
            yield LiveState(step, is_final, self._tensors, joined | whole, edited, replaced)

    def _joined(self, name: str) -> dict[str, int]:
        """Join a tensor's parts, in each dtype in which they are all there."""
        size, sums = math.prod(self._tensors[name].shape), dict[str, int]()
        for dtype, parts in self._parts[name].items():
            if sum(part[0] for part in parts) == size:
                for checksum in parts.values():
                    sums[dtype] = sums.get(dtype, 0) ^ checksum
        return sums


def _by_moment(record: LaunchRecord) -> dict[_Moment, _Rows]:
    moments: dict[_Moment, _Rows] = defaultdict(_Rows)
    tables: dict[str, list[LiveTensor]] = {}
    for one in record.seen.get(Checksums.name, []):
        row = typed(one.value, Checksums)
        tensors = tables[one.stamp.id] = row.tensors or tables.get(one.stamp.id, [])
        moments[row.moment, row.step].add(row, tensors, one.stamp.rank)
    return moments


def _copies(record: LaunchRecord) -> dict[Content, list[GivenCopy]]:
    found: dict[Content, list[GivenCopy]] = {}
    for call in typed([one.value for one in record.seen.get(Copies.name, [])], list[Copies]):
        moves = [each.travelled for each in call.tensors if each.travelled > 0]
        typical = math.hypot(*moves) / math.sqrt(len(moves) or 1)
        for each in call.tensors:
            found.setdefault((each.dtype, _number(each.checksum)), []).append(
                GivenCopy(each, call.step, typical)
            )
    return found


def _number(text: str) -> int:
    return abs(int(text[:32], 16))
