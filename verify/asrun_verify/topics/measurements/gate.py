"""A threshold on a measurement, and whether its answer could have been another."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from asrun_verify.checks import resolve
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.measurements import MeasuredResults, Results, refs_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.topics.measurements.measurement import reading_of
from asrun_verify.values.wording import counted, listed

Threshold = float | list[float] | None


class Gate(Check[MeasuredResults], frozen=True):
    """The figure is `at_least` and `at_most` these values, by a gate that accepts known-good input.

    A list gives each item a threshold of its own, which every item must meet; the known-answer inputs
    are then one an item too. A gate that accepts the known-bad inputs is inert.
    """

    id = "gate"
    rules_out = "A result beyond the threshold, a gate that nothing passes, and one that nothing fails."
    cannot_see = "Whether the threshold is the right one for the purpose."
    next_step = "If the known-good input fails too, fix the gate or its instrument; if not, the model."

    at_least: Threshold = None
    at_most: Threshold = None

    def __post_init__(self) -> None:
        if self.at_least is None and self.at_most is None:
            raise ValueError("a gate needs at_least, at_most or both")

    @property
    def per_item(self) -> bool:
        return isinstance(self.at_least, list) or isinstance(self.at_most, list)

    def bounds(self, index: int) -> tuple[float, float]:
        """Return the lower and the upper threshold for an item."""
        low, high = (
            side[index] if isinstance(side, list) else side for side in (self.at_least, self.at_most)
        )
        return -math.inf if low is None else low, math.inf if high is None else high

    def held(self, reading: MeasuredResults, results: Results) -> list[float]:
        """Return what is compared with the thresholds: each item, or the one figure."""
        if self.per_item:
            return [math.nan if result is None else float(result) for result in results]
        return [reading.figure_of(results)]

    def trips(self, reading: MeasuredResults, results: Results) -> list[int]:
        """List the places, among the values of `held`, that are beyond their thresholds."""
        held = enumerate(self.held(reading, results))
        return [index for index, value in held if not _within(value, *self.bounds(index))]

    def gather(self, sources: Sources) -> MeasuredResults:
        reading = reading_of(sources)
        lists = {"thresholds": self.at_least, "upper thresholds": self.at_most}
        lists |= {"known-good inputs": reading.good, "known-bad inputs": reading.bad}  # type: ignore[dict-item]
        for name, values in lists.items():
            if self.per_item and values and isinstance(values, list) and len(values) != len(reading.results):
                raise Unobserved(f"{reading} has a per-item gate, and {len(values):,} {name}")
        if not reading.good:
            sources.gap = "the gate was never shown to accept known-good input"
        return reading

    def judge(self, request: Any, evidence: MeasuredResults) -> Outcome:
        tripped = self.trips(evidence, evidence.results)
        observed = f"{evidence} {'fails' if tripped else 'passes'} the gate ({self._spelt(tripped)})"
        figures = {"measurement": evidence.figure, "passes": not tripped}
        if evidence.good and (rejected := self.trips(evidence, evidence.good)):
            which = _items(rejected) if self.per_item else f"it reads {evidence.figure_of(evidence.good):.6g}"
            return Outcome(
                False, f"{observed}, and the gate rejects known-good input ({which})", figures=figures
            )
        if tripped and not evidence.good:
            observed += ", which was never shown to accept known-good input and may itself be at fault"
        untried = not tripped and not evidence.bad
        warning = f"the gate on {evidence.corpus.name} was never shown to reject known-bad input"
        return Outcome(not tripped, observed, warning if untried else None, figures)

    def _spelt(self, tripped: list[int]) -> str:
        if self.per_item:
            return "a threshold for each item" + (f": {_items(tripped)}" if tripped else "")
        sides = {"at least": self.at_least, "at most": self.at_most}
        return " and ".join(f"{side} {value:.6g}" for side, value in sides.items() if value is not None)

    def failures(self, request: Any, evidence: MeasuredResults) -> Iterable[Failure]:
        count = len(evidence.results)
        if evidence.bad:
            name, results = "the known-bad input", evidence.bad
            if evidence.statistic == "sum" and not self.per_item:
                results = [evidence.figure_of(evidence.bad) / count] * count
        else:
            yes_or_no = all(isinstance(result, bool) for result in evidence.results)
            low, high = (0.0, 1.0) if yes_or_no else (-math.inf, math.inf)
            name = "any result that the instrument can give"
            results = [low] * count
            results = results if self.trips(evidence, results) else [high] * count
        yield Failure(name, request, msgspec.structs.replace(evidence, results=results))


def _within(value: float, low: float, high: float) -> bool:
    """Tell whether a value lies between two thresholds, allowing for rounding in the sum of a mean."""
    return low <= value <= high or any(math.isclose(value, side, rel_tol=1e-12) for side in (low, high))


def _items(indices: list[int]) -> str:
    return f"{counted(len(indices), 'item')}, at index {listed(map(str, indices))}"


class Band(NamedTuple):
    """Where repeated measurements of one thing fell, and the thresholds on it."""

    of: str
    values: list[float]
    thresholds: tuple[float, float]

    def inside(self) -> float | None:
        spread, centre = max(self.values) - min(self.values), sum(self.values) / len(self.values)
        return next((side for side in self.thresholds if abs(side - centre) < spread), None)


class Jitter(Check[list[Band]], frozen=True):
    """Each threshold is further from the mean of repeated measurements than they are from one another."""

    id = "jitter"
    rules_out = "A gate whose answer is decided by the noise of the measurement."
    cannot_see = "Noise from whatever the repeats held fixed. Few repeats understate the spread."
    next_step = "Measure on more items, or move the threshold out of the noise."

    def gather(self, sources: Sources) -> list[Band]:
        reading = reading_of(sources)
        gates = [gate for gate in map(resolve, refs_of(sources.field, Gate.id)) if isinstance(gate, Gate)]
        if not gates or not reading.repeats:
            raise Unobserved("it takes a gate and repeated measurements")
        bands = []
        for gate in gates:
            passes = [gate.held(reading, results) for results in [reading.results, *reading.repeats]]
            for index, values in enumerate(zip(*passes, strict=True)):
                of = f"item {index} of " * gate.per_item + reading.corpus.name
                if any(map(math.isnan, values)):
                    raise Unobserved(f"a repeat on {of} gave no number")
                bands.append(Band(of, list(values), gate.bounds(index)))
        return bands

    def judge(self, request: Any, evidence: list[Band]) -> Outcome:
        noisy = [band for band in evidence if band.inside() is not None]
        band = max(noisy or evidence, key=lambda band: max(band.values) - min(band.values))
        low, high = min(band.values), max(band.values)
        ranged = f"{len(band.values)} measurements on {band.of} gave {low:.6g} to {high:.6g}"
        if noisy:
            return Outcome(False, f"{ranged}, so the threshold {band.inside():.6g} is inside their jitter")
        return Outcome(True, f"{ranged}, clear of the threshold")

    def failures(self, request: Any, evidence: list[Band]) -> Iterable[Failure]:
        band = evidence[0]
        point = min(band.thresholds, key=abs)
        step = abs(point) + 1
        yield Failure("repeats on both sides", request, [band._replace(values=[point - step, point + step])])
