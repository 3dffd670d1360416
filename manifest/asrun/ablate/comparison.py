"""Compares a changed run with the unchanged ones."""

import hashlib
import os
import re
from collections.abc import Iterator
from itertools import takewhile

import msgspec

from asrun.ablate.changes import ValueChange
from asrun.ablate.messages import Mark, Reference, TrialResult
from asrun.ablate.printed import Printed, announcements_of, lines_of, names_the_key, of_file, reports_figures
from asrun_schema.probe_evidence.experiments import Reading, Stage, Trial
from asrun_verify.topics.experiments.trials import UPSTREAM, differs, first_difference, plainest
from asrun_verify.values.compare import same

_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?(?:[\w.]+\.)?(\w*(?:Error|Exception))\b", re.MULTILINE)


def agree(runs: list[TrialResult]) -> bool:
    """Tell whether these runs had the same digests at every step, and saved the same tensors."""

    def course(run: TrialResult) -> object:
        return [[mark.digests for mark in run.marks(rank)] for rank in sorted(run.traces)], _saved(run)

    return all(course(run) == course(runs[0]) for run in runs)


def _saved(run: TrialResult) -> str:
    """Digest the tensors that a finished run saved, whatever its files are called."""
    tensors = sorted(each.tensors for each in run.written if each.tensors and each.is_late and run.finished)
    return hashlib.sha256(" ".join(tensors).encode()).hexdigest()[:16]


def _saves(run: TrialResult) -> str:
    """Count the files that a run had saved at its stop. Their content may hold the config, and so differ."""
    return str(sum(bool(each.tensors) and each.is_late for each in run.written))


class Baseline:
    """The unchanged runs, which each trial is compared with."""

    def __init__(self, runs: list[TrialResult], others: list[TrialResult]) -> None:
        """`others` were started in another way, and only show what varies."""
        self.runs, self.is_noisy, self._others = runs, not agree(runs), others
        self.steps, self.finished = runs[0].steps, runs[0].finished
        self.seconds = sum(run.seconds for run in runs) / len(runs)
        self._printed = Printed(map(lines_of, runs + others))

    def reference(self) -> Reference:
        """Collect what the unchanged runs agree on, by which a trial can stop at its first difference."""
        found = Reference({}, {})
        for rank in self.runs[0].traces:
            rows = zip(*([mark.digests for mark in run.marks(rank)] for run in self.runs), strict=False)
            agreed = takewhile(lambda row: row.count(row[0]) == len(row), rows)
            found.digests[rank] = [] if self.is_noisy else [row[0] for row in agreed]
            states = [stop.state for run in self.runs if (stop := run.stop(rank))]
            loose = [stop.state for run in self._others if (stop := run.stop(rank))]
            found.state[rank] = {
                path: digest if all(each.get(path) == digest for each in states) else ""
                for state in states
                for path, digest in state.items()
            }
            for state in loose:
                found.state[rank] |= {p: "" for p, d in found.state[rank].items() if state.get(p, d) != d}
        return found

    def readings(self, changed: list[TrialResult]) -> list[Reading]:
        """Read the runs at the first step that differs, or else at the last step and at their ends."""
        last: list[Reading] = []
        for rank in sorted(self.runs[0].traces):
            for marks in zip(*(run.marks(rank) for run in (*self.runs, *changed)), strict=False):
                last = [self._reading(stage, rank, marks) for stage in marks[0].digests]
                if first_difference(last):
                    return last
        return [*last, *self._endings(changed)]

    def _reading(self, stage: Stage, rank: int, marks: tuple[Mark, ...]) -> Reading:
        count, digests = len(self.runs), [mark.digests.get(stage, "") for mark in marks]
        reading = Reading(stage, marks[0].step, digests[:count], digests[count:], rank)
        if self.is_noisy and (stage not in UPSTREAM or len(set(reading.unchanged)) > 1):
            sums = [[float(f"{each:.9g}") for each in mark.sums.get(stage, [])] for mark in marks]
            reading.unchanged_sums, reading.changed_sums = sums[:count], sums[count:]
        return reading

    def _endings(self, changed: list[TrialResult]) -> Iterator[Reading]:
        usual, steps = self.runs, self.steps
        if any(run.finished for run in (*usual, *changed)):
            counts = [[str(run.steps) for run in runs] for runs in (usual, changed)]
            yield Reading("number of steps", steps, counts[0], counts[1])
        if all(run.finished for run in (*usual, *changed)):
            yield Reading("saved tensors", steps, [*map(_saved, usual)], [*map(_saved, changed)])
        elif differs(
            saves := Reading("saved tensors", steps, [*map(_saves, usual)], [*map(_saves, changed)])
        ):
            yield saves
        for rank in changed[0].traces:
            if (stop := changed[0].stop(rank)) and stop.shipped:
                known = [each.state.get(stop.shipped, "") for run in usual if (each := run.stop(rank))]
                yield Reading("other tensors", steps, known, [stop.state[stop.shipped]], rank)

    def trial(self, changes: list[ValueChange], changed: list[TrialResult]) -> Trial:
        """Sum up the runs of one set of changes as the evidence that the verifier judges."""
        result, trial = changed[0], Trial(changes[0].title)
        if failed := next((run for run in changed if run.status), None):
            trial.failure, trial.refused = failure_of(failed, changes)
            return trial
        trial.readings, trial.finished = self.readings(changed), result.finished
        if first_difference(trial.readings):
            return trial
        if not all(_has_arrived(change, result) for change in changes):
            return Trial(trial.value, failure="the program did not get that value", refused=True)
        stops = result.stops
        trial.later = next((stop.later for stop in stops if stop.later), None) or self._in_a_file(
            changes, result
        )
        trial.read_later = next((stop.read_later for stop in stops if stop.read_later), None)
        printed, lines = self._printed.compare([*map(lines_of, changed)], changes)
        announcements = set().union(*map(announcements_of, (*self.runs, *changed)))
        adds_a_file = len(result.written) != len(self.runs[0].written)
        only_announces = bool(lines) and not adds_a_file and not reports_figures(lines, announcements)
        if only_announces and len(changes) == 1 and all(names_the_key(line, changes[0]) for line in lines):
            printed = "repeats"
        trial.text = plainest([printed, *(stop.text for stop in stops)])
        trial.only_announces = only_announces and printed == "differs"
        return trial

    def _in_a_file(self, changes: list[ValueChange], result: TrialResult) -> str | None:
        """Name a file that the change made differ, since data that was prepared may reach a later batch."""
        usual = [{each.path: each for each in run.written} for run in self.runs]
        for file in [] if result.finished else result.written:
            known = [files[file.path] for files in usual if file.path in files]
            if len({each.digest for each in known}) == 1 and known[0].digest != file.digest:
                is_text = file.tensors is None and file.text is not None
                if not is_text or of_file(file.text or "", known[0].text or "", changes) == "differs":
                    return f"it changes {os.path.basename(file.path)}, which may be read later"
        return None


def _has_arrived(change: ValueChange, result: TrialResult) -> bool:
    """Tell whether the program got the other value. Another file or flag may outrank the changed one."""
    keys = {key.name: key for key in result.start.keys} if result.start else {}
    if change.key.name in keys and same(keys[change.key.name].value, change.key.value):
        return False
    return not change.needs_proof or any(stop.has_key for stop in result.stops)


def failure_of(result: TrialResult, changes: list[ValueChange]) -> tuple[str, bool]:
    """Say how a trial failed, quoting no data, and whether the program only refused the value."""
    if result.error:
        return result.error, False
    ending = result.output[-3000:]
    kind = [None, *_EXCEPTION.findall(ending)][-1]
    names_the_key = any(each.key.name.rpartition(".")[2] in ending[-600:] for each in changes)
    is_checked = kind in ("ValidationError", "ValueError", "AssertionError") and names_the_key
    if result.start is None and (is_checked or (result.status == 2 and not kind)):
        return "the program refuses that value", True
    return f"the run fails ({kind or f'exit status {result.status}'})", False


def without_digests(trial: Trial) -> Trial:
    """Replace each digest by a number that is equal where the digests are.

    A trial gets published, and the digest of a small batch would give back an example that can be guessed.
    """
    return msgspec.structs.replace(trial, readings=[*map(_numbered, trial.readings)])


def _numbered(reading: Reading) -> Reading:
    digests = list(dict.fromkeys([*reading.unchanged, *reading.changed]))
    unchanged, changed = (
        [str(digests.index(each)) for each in runs] for runs in (reading.unchanged, reading.changed)
    )
    return msgspec.structs.replace(reading, unchanged=unchanged, changed=changed)
