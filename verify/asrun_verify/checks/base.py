"""Defines what a check is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from asrun_schema.manifest import CheckRef
from asrun_schema.values import pack
from asrun_verify.context.sources import Sources
from asrun_verify.values.compare import another
from asrun_verify.values.wording import shown

Evidence = TypeVar("Evidence")


class Outcome(msgspec.Struct, frozen=True):
    """Says whether the evidence agrees with a configured value, and what was seen, as a
    phrase for the user.
    """

    agrees: bool
    observed: str
    warning: str | None = None
    figures: dict[str, Any] = {}


class Failure(msgspec.Struct, frozen=True):
    """Describes a fault that a check is there for: another configured value, or the observations of a faulty
    run.
    """

    name: str
    request: Any
    evidence: Any


@dataclass(frozen=True)
class Judged(Generic[Evidence]):
    """Holds what a check made of its evidence, for the reasons to abstain to look at."""

    check: "Check[Evidence]"
    sources: Sources
    evidence: Evidence
    outcome: Outcome

    def would_agree(self, evidence: Evidence, check: "Check[Evidence] | None" = None) -> bool:
        """Tell whether the check, or another one, would agree with some evidence."""
        return (check or self.check).judge(self.sources.request, evidence).agrees

    def consult(self, check: "Check[Any]", sources: Sources) -> "Judged[Any]":
        """See what another check makes of the launch. Only a reason to abstain may, and never a `gather`."""
        evidence = check.gather(sources)
        return Judged(check, sources, evidence, check.judge(sources.request, evidence))


Reason = Callable[[Judged[Any]], None]
"""A reason to abstain. Where it holds, it raises `Unobserved`, `NeverReached` or `NotApplicable`.

A doubt may set `Sources.gap` instead, which also keeps the check from confirming, and keeps its warning.
"""


class Check(msgspec.Struct, Generic[Evidence], frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Compares a configured value with its evidence, as a named and versioned pure function.

    A subclass's struct fields are its parameters, and its docstring is its entry in the reference.
    """

    id: ClassVar[str]
    version: ClassVar[int] = 1
    guard: ClassVar[bool] = False
    """A guard can only contradict."""
    rules_out: ClassVar[str]
    cannot_see: ClassVar[str]
    next_step: ClassVar[str]
    """What to do when it contradicts."""
    excuses: ClassVar[Sequence[Reason]] = ()
    """The reasons why a disagreement may be no fault, in the order in which they are tried."""
    doubts: ClassVar[Sequence[Reason]] = ()
    """The reasons why an agreement may show nothing, in the order in which they are tried."""
    shows_figures_in_doubt: ClassVar[bool] = False
    """Whether its figures are still shown when it abstains, because they show why."""

    def gather(self, sources: Sources) -> Evidence:
        """Collect the observations, and leave every comparison with the configured value to `judge`.

        Raises `Unobserved` or `NeverReached` with the reason when there are none, or `NotApplicable`.
        """
        raise NotImplementedError

    def judge(self, request: Any, evidence: Evidence) -> Outcome:
        """Compare a configured value with evidence, and touch nothing else."""
        raise NotImplementedError

    def failures(self, request: Any, evidence: Evidence) -> Iterable[Failure]:
        """Name the faults that `judge` must reject for its agreement to count.

        Each is another configured value, which is the default, or the observations of a faulty run.
        """
        other = another(request)
        yield Failure(f"a configured value of {shown(other)}", other, evidence)

    def advice(self, evidence: Evidence) -> str | None:
        """Say what to do about a contradiction, if this evidence calls for other advice than `next_step`."""
        return None

    def is_final(self, sources: Sources) -> bool:
        """Tell whether a contradiction in a launch that is under way is one that no later step can clear."""
        return False

    def is_guard(self) -> bool:
        return self.guard

    def ref(self) -> CheckRef:
        return CheckRef(self.id, self.version, pack(msgspec.to_builtins(self)))
