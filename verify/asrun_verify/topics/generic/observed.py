"""Checks on the values that the run passed to `asrun.observe`."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar, get_args

from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.sources import Sources, Where
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import Seen
from asrun_verify.values.compare import another, same
from asrun_verify.values.numbers import number
from asrun_verify.values.plain_data import is_hidden
from asrun_verify.values.wording import counted, listed, shown


def _require_place(where: str) -> None:
    if where not in get_args(Where):
        raise ValueError(f"where must be one of {', '.join(map(repr, get_args(Where)))}, not {where!r}")


def _all_agree(seen: list[Seen], wrong: list[Seen]) -> Outcome:
    """Describe the observations that disagree, or all of them if none does."""
    part = wrong or seen
    values = listed(dict.fromkeys(shown(one.value) for one in part[:1000]), 3)
    count, total = (sum(one.times for one in some) for some in (part, seen))
    share = f"{count:,} of {counted(total, 'observation')}" if wrong else counted(total, "observation")
    processes = counted(len({one.stamp.id for one in part}), "process")
    return Outcome(not wrong, f"{values} ({share}, in {processes})")


class Equal(Check[list[Seen]], frozen=True):
    """Every observation equals the configured value. A text equals a file with the same content.

    `where` says where the failure lives: `"worker"` needs evidence from a process that did not
    configure the field, `"step"` evidence taken inside a step, and `"anywhere"` takes any.
    `processes` is the least number of processes that must have observed.
    """

    id = "equal"
    rules_out = "A value that did not reach the place where it is used."
    cannot_see = "A process that did the work and never called `observe`, unless `processes` is given."
    next_step = "Find where the observing code gets its value, and pass the configured one there."
    is_final = finality.always

    where: Where
    processes: int = 1

    def __post_init__(self) -> None:
        _require_place(self.where)

    def gather(self, sources: Sources) -> list[Seen]:
        if is_hidden(sources.request):
            raise Unobserved("a credential is not recorded, so it cannot be compared")
        seen = sources.observations(where=self.where)
        home = sources.context.record.configured_by.get(sources.field.name, set())
        count = len({one.stamp.id for one in seen} - (home if self.where == "worker" else set()))
        if count < self.processes and not any(one.site.relayed for one in seen):
            sources.gap = f"only {count} of {counted(self.processes, 'process')} observed it"
        return seen

    def judge(self, request: Any, evidence: list[Seen]) -> Outcome:
        return _all_agree(evidence, [one for one in evidence if not same(one.value, request)])


class Close(Check[list[Seen]], frozen=True):
    """Every observation is within `rel` (a share of the configured value) or `abs` of the
    configured value.
    """

    id = "close"
    rules_out = "A number that was replaced on its way, such as by a default."
    cannot_see = "An error smaller than the tolerance."
    next_step = "Find where the observing code gets its number, and pass the configured one there."
    is_final = finality.always

    rel: float = 1e-6
    abs: float = 0.0
    where: Where = "anywhere"

    def __post_init__(self) -> None:
        _require_place(self.where)

    def gather(self, sources: Sources) -> list[Seen]:
        if number(sources.request) is None:
            raise Unobserved(f"the configured value, {shown(sources.request)}, is not a number")
        return sources.observations(where=self.where)

    def judge(self, request: Any, evidence: list[Seen]) -> Outcome:
        target = number(request) or 0
        allowed = max(self.abs, self.rel * abs(target))
        values = [(one, number(one.value)) for one in evidence]
        wrong = [one for one, x in values if x is None or not (x == target or abs(x - target) <= allowed)]
        return _all_agree(evidence, wrong)


def _limit_was_not_reached(judged: Judged[list[Seen]]) -> None:
    """Note a gap if the configured value is the limit, and no observation reached it.

    It does not raise, so that a check that is self-comparing or inert is still reported as that.
    """
    check, request = judged.check, judged.sources.request
    if isinstance(check, Bounds) and check.low is None and check.high is None:
        limit = check.limits(request)[1]
        if not any(same(one.value, limit, 1e-4) for one in judged.evidence):
            judged.sources.gap = f"no observation reached the limit of {shown(request)}"


class Bounds(Check[list[Seen]], frozen=True):
    """Every observation lies between `low` and `high`. With neither, the configured value is the upper limit.

    A limit that no observation reached was never put to the test, and is unobserved. With `low` or
    `high`, the bounds must shut out both half and twice of what was seen, on the sides that they have.
    """

    id = "bounds"
    rules_out = "A limit that was not applied."
    cannot_see = "A limit that was applied in a wrong way, such as by dropping what exceeded it."
    next_step = "Apply the limit before the place that observes, or correct the bounds."
    doubts = (_limit_was_not_reached,)
    is_final = finality.always

    low: float | None = None
    high: float | None = None
    where: Where = "anywhere"

    def __post_init__(self) -> None:
        _require_place(self.where)

    def limits(self, request: Any) -> tuple[float, float]:
        high = number(request) if self.low is None and self.high is None else self.high
        return -math.inf if self.low is None else self.low, math.inf if high is None else high

    def gather(self, sources: Sources) -> list[Seen]:
        return sources.observations(where=self.where)

    def judge(self, request: Any, evidence: list[Seen]) -> Outcome:
        low, high = self.limits(request)
        values = [(one, number(one.value)) for one in evidence]
        return _all_agree(evidence, [one for one, x in values if x is None or not low <= x <= high])

    def failures(self, request: Any, evidence: list[Seen]) -> Iterable[Failure]:
        values = [number(one.value) or 0 for one in evidence]
        beyond = []
        if self.low is not None:
            beyond.append(min(values) - (abs(min(values)) or 2) * (0.5 if min(values) > 0 else 1))
        if self.high is not None or self.low is None:
            beyond.append(max(values) + (abs(max(values)) or 1))
        for value in beyond:
            first = evidence[0]
            yield Failure(
                f"a value of {shown(value)}", request, [Seen(value, first.site, first.stamp, None, 1)]
            )


class Count(Check[float], frozen=True):
    """The observed numbers add up to the configured value, over all processes. `observe(name, 1)` counts
    calls.
    """

    id = "count"
    rules_out = "Items that were dropped or done twice."
    cannot_see = "Losses and repeats that cancel out."
    next_step = (
        "Look for a filter, a shard or a repeat between the configured value and the place that counts."
    )

    where: Where = "anywhere"

    def __post_init__(self) -> None:
        _require_place(self.where)

    def gather(self, sources: Sources) -> float:
        seen = sources.observations(where=self.where)
        if wrong := [one for one in seen if number(one.value) is None]:
            raise Unobserved(f"{wrong[0].site.where} observed {shown(wrong[0].value)}, which is not a count")
        if sources.gap:
            raise Unobserved(sources.gap)  # A part of a sum cannot contradict the whole.
        return sum((number(one.value) or 0) * one.times for one in seen)

    def judge(self, request: Any, evidence: float) -> Outcome:
        return Outcome(same(request, evidence, 1e-9), f"a total of {shown(evidence)}")


class _BeforeAndAfter(Check[list[list[Any]]], frozen=True):
    """A check that compares the values that each process observed, one after another."""

    expects_change: ClassVar[bool]

    def gather(self, sources: Sources) -> list[list[Any]]:
        series: dict[str, list[Any]] = {}
        for one in sources.observations():
            series.setdefault(one.stamp.id, []).extend([one.value] * min(one.times, 2))
        if not (compared := [values for values in series.values() if len(values) > 1]):
            raise Unobserved("no process observed it twice, so there is no before and after")
        return compared

    def judge(self, request: Any, evidence: list[list[Any]]) -> Outcome:
        for values in evidence:
            other = [value for value in values if not same(value, values[0])]
            text = (
                f"{shown(values[0])} became {shown(other[-1])}" if other else f"{shown(values[0])} throughout"
            )
            if bool(other) != self.expects_change:
                return Outcome(False, text)
        return Outcome(True, text)

    def failures(self, request: Any, evidence: list[list[Any]]) -> Iterable[Failure]:
        first = evidence[0][0]
        if self.expects_change:
            yield Failure("a value that stayed the same", request, [[first, first]])
        else:
            yield Failure("a value that changed", request, [[first, another(first)]])


class Changed(_BeforeAndAfter, frozen=True):
    """The value changed in every process that observed it more than once, as a weight's digest should."""

    id = "changed"
    expects_change = True
    rules_out = "A step that did nothing."
    cannot_see = "Whether the change was the right one."
    next_step = "Check that the code between the two observations ran, and acted on this object."


class Unchanged(_BeforeAndAfter, frozen=True):
    """The value stayed the same in every process that observed it more than once."""

    id = "unchanged"
    expects_change = False
    rules_out = "Something frozen that moved."
    cannot_see = "A change that was undone between two observations."
    next_step = "Find what writes to this object between the two observations."
    is_final = finality.always
