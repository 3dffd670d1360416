"""What a check is."""

from collections.abc import Iterable
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from asrun_schema.manifest import CheckRef
from asrun_schema.values import pack
from asrun_verify.context.sources import Sources
from asrun_verify.values.compare import another
from asrun_verify.values.wording import shown

Evidence = TypeVar("Evidence")


class Outcome(msgspec.Struct, frozen=True):
    """Whether the evidence agrees with a configured value, and what was seen, as a phrase for the user."""

    agrees: bool
    observed: str
    warning: str | None = None
    figures: dict[str, Any] = {}


class Failure(msgspec.Struct, frozen=True):
    """A failure that a check is there for: another configured value, or evidence with the effect
    taken out.
    """

    name: str
    request: Any
    evidence: Any


class Check(msgspec.Struct, Generic[Evidence], frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A named, versioned, pure function of a configured value and its evidence.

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

    def gather(self, sources: Sources) -> Evidence:
        """Collect the evidence. Raises `Unobserved` or `NeverReached` with the reason, or `NotApplicable`."""
        raise NotImplementedError

    def judge(self, request: Any, evidence: Evidence) -> Outcome:
        """Compare a configured value with evidence, and touch nothing else."""
        raise NotImplementedError

    def failures(self, request: Any, evidence: Evidence) -> Iterable[Failure]:
        """What `judge` must reject for its agreement to count. By default, another configured value."""
        other = another(request)
        yield Failure(f"a configured value of {shown(other)}", other, evidence)

    def is_guard(self) -> bool:
        return self.guard

    def ref(self) -> CheckRef:
        return CheckRef(self.id, self.version, pack(msgspec.to_builtins(self)))
