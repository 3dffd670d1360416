"""Finds the memory that a recorded run took, and the size of a model's weights."""

import os
from collections import Counter
from typing import Any

from asrun_schema.probe_evidence.training import PeakMemory
from asrun_schema.values import Content, unpack
from asrun_verify.artifacts.fingerprint import weight_files
from asrun_verify.errors import CannotJudge
from asrun_verify.notes.store import Location
from asrun_verify.record.evidence import LaunchRecord
from asrun_verify.record.launches import read_launches, read_manifest
from asrun_verify.settings.table import row_of
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.preflight.memory import MemoryUse

_ONLY_A_GUARD = "the weights' size is only a guard, and no recorded run's peak was given"


def use_of(baseline: Location | None, weights: Location | None, of: str) -> MemoryUse:
    size = None if weights is None else _size(weights)
    if baseline is None:
        return MemoryUse(
            weights=size, doubt=_ONLY_A_GUARD if size else "no recorded run was given as a baseline"
        )
    tree = open_tree(baseline)
    name, found = os.path.basename(tree.location.rstrip("/")), read_manifest(tree)
    records = read_launches(found[0], tree).records if found else []
    peak = max((_peak(record, of) for _, record in records), default=0)
    if not found or not peak:
        hint = "; for a run on the CPU, use of='host'" if of == "device" and found else ""
        return MemoryUse(name, weights=size, doubt=f"{name} has no recorded peak of {of} memory{hint}")
    launch, doubt = records[-1][0], None
    if not any(process.steps for _, record in records for process in record.processes):
        doubt = f"{name} recorded no optimizer step, so its peak is only a lower bound"
    elif found[0].seal is None or launch.exit_code:
        doubt = f"{name} did not finish, so its peak is only a lower bound"
    settings: dict[str, Any] = {
        str(asked.setting): unpack(asked.value)
        for asked in found[0].fields
        if asked.launch == launch.id and row_of(asked.setting).memory
    }
    plain = {key: value for key, value in settings.items() if not isinstance(value, (Content, type(None)))}
    return MemoryUse(name, peak, size, doubt, plain)


def _peak(record: LaunchRecord, of: str) -> int:
    """Return the most memory that one device or one machine held.

    A device has one rank. A machine's memory is shared by all the ranks on it.
    """
    places: dict[tuple[str, str], int] = {}
    for seen in record.seen.get(PeakMemory.name, []):
        key = seen.stamp.host if of == "host" else seen.stamp.id, seen.stamp.id
        places[key] = max(places.get(key, 0), seen.value.get(of, 0))
    totals: Counter[str] = Counter()
    for (place, _), peak in places.items():
        totals[place] += peak
    return max(totals.values(), default=0)


def _size(weights: Location) -> int:
    files = Files(open_tree(weights))
    sizes = files.tree.sizes
    paths = weight_files(files) or [p for p in sizes if files.tree.only or p.startswith("pytorch_model")]
    if not paths:
        raise CannotJudge(f"{files.tree.name} holds no weights")
    return sum(sizes[path] for path in paths)
