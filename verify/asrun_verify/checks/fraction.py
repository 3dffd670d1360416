"""Defines the common form of a check that counts flawed things among those that were seen."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from asrun_verify.checks.base import Check, Evidence, Outcome
from asrun_verify.values.wording import listed


class Fraction(NamedTuple):
    """Holds how many of the things that were seen are flawed."""

    flawed: int
    total: int
    what: str
    """Follows "3 of 20" in a message."""
    excused: bool = False
    """Whether a healthy run could look like this too, so that it is only a warning."""
    examples: Sequence[str] = ()


class CountsFlaws(Check[Evidence], frozen=True):
    """Disagrees when more than the `tolerated` share is flawed, and warns above the `noted` share.

    A subclass that is no guard names its failures as observations, so that `count` has to find the flaws.
    """

    tolerated: ClassVar[float] = 0.5
    noted: ClassVar[float] = 0.1

    def count(self, request: Any, evidence: Evidence) -> Fraction:
        """Count the flawed things among the observations."""
        raise NotImplementedError

    def judge(self, request: Any, evidence: Evidence) -> Outcome:
        flawed, total, what, excused, examples = self.count(request, evidence)
        observed = f"{flawed:,} of {total:,} {what}" + (f": {listed(examples, 2)}" if examples else "")
        agrees = excused or flawed <= self.tolerated * total
        return Outcome(agrees, observed, observed if agrees and flawed > self.noted * total else None)
