"""A figure, compared with its items and with a baseline."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.measurements import PREFIX, MeasuredResults, Named, is_rounding, last_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import typed
from asrun_verify.topics.measurements.quoted import SourceStatus, status_of
from asrun_verify.values.wording import counted


def reading_of(sources: Sources) -> MeasuredResults:
    """Return the results of the field's measurement. Raises `Unobserved` if it gave none."""
    name, record = sources.field.name, sources.context.record
    if PREFIX + name not in record.seen and not record.trouble(PREFIX + name):
        raise Unobserved(f"{name} was declared, and the measurement never ran")
    sources.observations(PREFIX + name)
    if "problem" in (value := last_of(record, name)):
        raise Unobserved(value["problem"])
    return typed(value, MeasuredResults)


class FigureCheck(Check[MeasuredResults], frozen=True):
    """The stated figure follows from the per-item results, and the instrument is shown to be alive.

    Results that are all zero are what a dead instrument gives too, so they are inert until a known-answer
    input has read otherwise.
    """

    id = "measurement"
    rules_out = "A figure that its items do not give, and a zero from an instrument that cannot fire."
    cannot_see = "Whether the instrument measures what its name says, or the outputs came from this corpus."
    next_step = "State the figure that the items give; if the controls read alike, fix the instrument."

    def gather(self, sources: Sources) -> MeasuredResults:
        return reading_of(sources)

    def judge(self, request: Any, evidence: MeasuredResults) -> Outcome:
        observed = f"{evidence}, by {evidence.instrument}"
        figures = {
            "measurement": evidence.figure,
            "corpus": msgspec.to_builtins(evidence.corpus),
            "instrument": msgspec.to_builtins(evidence.instrument),
            "items": len(evidence.results),
        }
        if math.isnan(evidence.figure):
            return Outcome(False, f"{observed}: the results give no number", figures=figures)
        if evidence.good and evidence.bad and len({*evidence.good, *evidence.bad}) == 1:
            observed += f", which reads {evidence.good[0]} for known-good and known-bad input alike"
            return Outcome(False, observed, figures=figures)
        missing = counted(evidence.results.count(None), "item")
        warning = (
            f"the figure on {evidence.corpus.name} leaves out {missing}" if None in evidence.results else None
        )
        return Outcome(is_rounding(request, evidence.figure), observed, warning, figures)

    def failures(self, request: Any, evidence: MeasuredResults) -> Iterable[Failure]:
        if not any(evidence.results + evidence.good + evidence.bad):
            # A dead instrument would have left these very results.
            yield Failure(
                "an instrument that always reads 0: there is no positive control", request, evidence
            )
        yield Failure("another figure", evidence.figure * 2 or 1.0, evidence)


class Arms(NamedTuple):
    """A measurement and its baseline."""

    now: MeasuredResults
    before: MeasuredResults
    standing: SourceStatus

    def only_value(self) -> float | None:
        """Return the value that every item has on both arms, if there is one."""
        values = {float(result) for result in self.now.results + self.before.results if result is not None}
        return values.pop() if len(values) == 1 else None

    def noise(self) -> float:
        return max(self.now.jitter, self.before.jitter, abs(self.now.figure) * 1e-9)

    def shows_a_difference(self) -> bool:
        """Tell whether the instrument has told any two sets of inputs apart: the arms, or a control."""
        sets = [
            (arm, results) for arm in (self.now, self.before) for results in (arm.results, arm.good, arm.bad)
        ]
        figures = [arm.figure_of(results) for arm, results in sets]
        return any(abs(figure - self.now.figure) > self.noise() for figure in figures)


class Comparison(Check[Arms], frozen=True):
    """The baseline comes from the same instrument, corpus and statistic, and has not been superseded.

    No difference between the arms is inert until a known-answer input has shown that the instrument can
    see one. One value for every item on both arms is reported as a limit of the instrument.
    """

    id = "comparison"
    rules_out = "A difference that comes from the instrument or the corpus, and a null from a blind one."
    cannot_see = "Whether a difference is significant, or the arms differ in more than was meant."
    next_step = "Measure the baseline again, with this instrument on this corpus."

    def gather(self, sources: Sources) -> Arms:
        reading = reading_of(sources)
        if reading.baseline is None:
            raise Unobserved("the measurement names no baseline")
        return Arms(reading, reading.baseline.reading, status_of(reading.baseline, sources.context))

    def judge(self, request: Any, evidence: Arms) -> Outcome:
        now, before, standing = evidence
        observed, warning = f"{now} against a baseline of {before}", standing.warning
        if fault := _mismatch(now, before) or standing.superseded:
            return Outcome(False, f"{observed}, {fault}")
        if (value := evidence.only_value()) is not None:
            limit = f"every item reads {value:g} on both arms, which is a limit of the instrument"
            observed += f": {limit}"
            if evidence.shows_a_difference():
                warning = f"{limit} on {now.corpus.name}, and says nothing of how the arms compare"
        else:
            difference = now.figure - before.figure
            within = ", within the jitter" if 0 < abs(difference) <= evidence.noise() else ""
            observed += f": {difference:+.3g}{within}"
        return Outcome(True, observed, warning, {"measurement": now.figure, "baseline": before.figure})

    def failures(self, request: Any, evidence: Arms) -> Iterable[Failure]:
        if not evidence.shows_a_difference():
            # A blind instrument would have left these very results.
            yield Failure(
                "an instrument blind to the change: there is no positive control", request, evidence
            )
        other = msgspec.structs.replace(evidence.before, instrument=Named("another", ""))
        yield Failure("a baseline from another instrument", request, evidence._replace(before=other))


def _mismatch(now: MeasuredResults, before: MeasuredResults) -> str | None:
    for kind in ("instrument", "corpus"):
        ours, theirs = getattr(now, kind), getattr(before, kind)
        if not ours.matches(theirs):
            return f"which is from another {kind}: {theirs}, not {ours}"
    if len(now.results) != len(before.results):
        return "which is from another part of the corpus"
    return "which is another statistic" if now.statistic != before.statistic else None
