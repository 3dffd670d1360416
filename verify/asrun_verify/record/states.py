"""Reads the state that a launch began with and those that it saved, and compares them across launches."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.resuming import SavedState, Snapshot, StartingState
from asrun_verify.record.evidence import LaunchRecord, typed

Kind = TypeVar("Kind", bound=ProbeEvidence)


def of_lowest_rank(record: LaunchRecord, kind: type[Kind]) -> list[Kind]:
    seen = record.seen.get(kind.name, [])
    return [typed(one.value, kind) for one in seen if one.stamp.id == seen[0].stamp.id]


def starting_state(record: LaunchRecord) -> list[Snapshot]:
    return [each.optimizer for each in of_lowest_rank(record, StartingState)]


def counted_from(record: LaunchRecord) -> int:
    """Return the step after which a launch's own numbering goes on.

    It is 0 for a resumed launch too, if neither a framework nor the optimizer's state gave it the count.
    """
    return next((process.resumed_from for process in record.processes if process.resumed_from), 0)


class SavedWeight(NamedTuple):
    """A trained parameter of a saved state, and whether a later launch began with it."""

    optimizer: int
    place: int
    is_loaded: bool


def saved_weights(saved: SavedState, start: list[Snapshot]) -> Iterator[SavedWeight]:
    """Look for each trained parameter of a saved state among those that a launch began with.

    Another network's are left out if the launch does not train that network any more.
    """
    began_with = {sample for each in start for sample in each.weights.values()}
    for index, optimizer in enumerate(saved.optimizers):
        if not index or any(each.form == optimizer.form for each in start):
            for place, sample in optimizer.weights.items():
                yield SavedWeight(index, place, sample in began_with)
