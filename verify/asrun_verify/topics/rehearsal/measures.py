"""What all the checks of a rehearsal share: how a measure is held against its noise."""

from collections.abc import Iterable
from typing import Any, ClassVar

from msgspec.structs import replace

from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved

TIMES_THE_NOISE = 5
"""A difference counts when it is this many times what rounding was measured to make."""


class RehearsalCheck(Check[Rehearsed], frozen=True):
    """Judges the numbers of one test of `manifest rehearse`."""

    is_error: ClassVar[bool] = True
    """Whether no design could mean a difference. If one might, a difference is a warning."""
    is_equivalence: ClassVar[bool] = False
    """Whether it is a further pair of a setting that claims to leave the mathematics alone."""
    is_relative: ClassVar[bool] = True
    """Whether the difference is a relative size, which the report shows. If not, the sentence has a count."""
    smallest: ClassVar[float] = 1e-4
    """No smaller difference counts, however little noise was measured."""
    settings: ClassVar[tuple[str, ...]] = ()
    """The result goes to the first of these that the user set."""
    otherwise: ClassVar[str] = "loss"
    """The field that gets the result if the user set none of those."""

    def tolerance(self, measure: Measure) -> float:
        return max(self.smallest, TIMES_THE_NOISE * measure.noise)

    def differs(self, measure: Measure) -> bool:
        return measure.difference > self.tolerance(measure)

    def _clears(self, evidence: Rehearsed) -> Measure | None:
        """Find a measure in which the property holds. A later one counts only if it could have failed."""
        first, *later = evidence.measures
        telling = [first, *(each for each in later if each.control > self.tolerance(each))]
        return next((each for each in telling if not self.differs(each)), None)

    def gather(self, sources: Sources) -> Rehearsed:
        results: dict[str, tuple[Rehearsed, str]] = sources.context.facts.get(Rehearsed, {})
        if self.id not in results:
            raise NotApplicable("there was no rehearsal")
        result, source = results[self.id]
        sources.cite(source)
        if not result.measures:
            raise Unobserved("it could not be carried out: " * result.failed + str(result.skipped))
        return result

    def judge(self, request: Any, evidence: Rehearsed) -> Outcome:
        if clearing := self._clears(evidence):
            return Outcome(True, clearing.held, figures=_figures(clearing))
        first = evidence.measures[0]
        size = f" by {_share(first.difference)}, where rounding explains {_share(self.tolerance(first))}"
        parts = [
            first.broken + size * self.is_relative,
            evidence.module and f"it first shows in the output of {evidence.module}",
            evidence.may_be_meant,
        ]
        return Outcome(False, "; ".join(filter(None, parts)), figures=_figures(first))

    def failures(self, request: Any, evidence: Rehearsed) -> Iterable[Failure]:
        broken = [replace(each, difference=max(each.difference, each.control)) for each in evidence.measures]
        yield Failure("a run that breaks it on purpose", request, replace(evidence, measures=broken))


def _figures(measure: Measure) -> dict[str, float]:
    return {"difference": measure.difference, "noise": measure.noise, "control": measure.control}


def _share(value: float) -> str:
    return f"{value:,.0%}" if value >= 0.1 else f"{100 * value:.2g}%"
