"""When a changed run differs from the unchanged ones, and which experiment speaks for a key."""

import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations
from typing import TypeVar, get_args

from asrun_schema.note import Measured
from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.experiments import Experiment, Reading, Stage, Text, Trial
from asrun_schema.values import unpack
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import typed
from asrun_verify.verdicts import NoteReport, Results

STAGES: tuple[Stage, ...] = get_args(Stage)
UPSTREAM: tuple[Stage, ...] = ("initial weights", "batches", "loss")
"""The stages that say where a difference began, and alone show nothing.

A batch can carry a column that no loss reads, and a loss a term with no gradient.
"""
MARGIN = 10
"""How many times the unchanged runs' own spread a difference must be."""
Result = TypeVar("Result", bound=ProbeEvidence)
FEWEST_FOR_A_SPREAD = 4
_ROUNDING = 1e-5


def is_noisy(reading: Reading) -> bool:
    return bool(reading.unchanged_sums) or len(set(reading.unchanged)) > 1


def differs(reading: Reading) -> bool:
    if len(reading.unchanged) < 2 or not reading.changed or set(reading.changed) & set(reading.unchanged):
        return False
    return _is_beyond_the_spread(reading) if is_noisy(reading) else True


def _is_beyond_the_spread(reading: Reading) -> bool:
    """Tell whether the changed runs lie far outside the spread of the unchanged ones.

    Noise has heavy tails, so it takes two changed runs.
    """
    usual, changed = reading.unchanged_sums, reading.changed_sums
    if len(usual) < FEWEST_FOR_A_SPREAD or len(changed) < 2 or len({*map(len, usual + changed)}) > 1:
        return False
    spread = max(math.dist(*two) for two in combinations(usual, 2))
    limit = max(MARGIN * spread, _ROUNDING * math.hypot(*usual[0]))
    return all(math.dist(one, other) > limit for one in changed for other in usual)


def first_difference(readings: Iterable[Reading]) -> Reading | None:
    """Find the earliest stage that differs, if the difference reaches the training or what it saves."""
    found = [reading for reading in readings if differs(reading)]
    if all(reading.stage in UPSTREAM for reading in found):
        return None
    return min(found, key=lambda reading: STAGES.index(reading.stage))


def ran(experiment: Experiment) -> list[Trial]:
    """List the trials that did not fail."""
    return [trial for trial in experiment.trials if trial.failure is None]


def acting(experiment: Experiment) -> tuple[Trial, Reading] | None:
    """Find the first trial that changed the training, and the stage at which it did."""
    found = ((trial, first_difference(trial.readings)) for trial in ran(experiment))
    return next(((trial, first) for trial, first in found if first), None)


def plainest(texts: Iterable[Text]) -> Text:
    """Pick the effect on the printed text that shows the most of a change."""
    same: Text = "same"
    return max(texts, key=get_args(Text).index, default=same)


def in_note(entry: NoteReport, kind: type[Result]) -> list[Result]:
    statement = entry.note.statement
    values = statement.observations.get(kind.name, []) if isinstance(statement, Measured) else []
    with suppress(ValueError):
        return typed_results(map(unpack, values), kind)
    return []


def in_notes(report: Results, kind: type[Result]) -> list[tuple[Result, str]]:
    """List the results in the notes that hold for a report's artifact, each with the name of its note."""
    return [
        (each, f"note {entry.id[:12]}")
        for entry in report.notes
        if entry.state == "standing" and entry.note.artifact_id == report.artifact_id
        for each in in_note(entry, kind)
    ]


def in_record(context: LaunchContext, kind: type[Result]) -> list[Result]:
    seen = context.record.seen.get(kind.name, [])
    return typed_results((one.value for one in seen if one.site.label == "probe"), kind)


def typed_results(values: Iterable[object], kind: type[Result]) -> list[Result]:
    """Convert recorded values to the results of trials, and leave out those that are malformed."""
    found = []
    for value in values:
        with suppress(Unobserved):
            found.append(typed(value, kind))
    return found


def strongest(experiments: Iterable[Experiment]) -> dict[str, Experiment]:
    """Pick an experiment for each key.

    One that saw a difference comes first, then one that ran to the end, then the latest that ran.
    """
    return {each.key: each for each in sorted(experiments, key=_strength)}


def _strength(experiment: Experiment) -> tuple[bool, bool, bool]:
    trials = ran(experiment)
    return bool(acting(experiment)), any(trial.finished for trial in trials), bool(trials)
