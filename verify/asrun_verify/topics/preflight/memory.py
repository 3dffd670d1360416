"""Whether a run will fit, by what a run like it took."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from asrun_verify.checks.base import Failure, Outcome
from asrun_verify.checks.early import EarlyCheck
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.settings.table import row_of
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import number
from asrun_verify.values.wording import listed, shown

HEADROOM = 0.05
_SMALLER_WEIGHTS = "load the model in a smaller dtype, quantise it or shard it"


def byte_count(size: Any) -> int:
    """Convert a number of bytes, or a text such as `80 GiB` or `24GB`, to bytes. Raises `ValueError`."""
    if isinstance(size, (int, float)) and not isinstance(size, bool) and 0 < size < 2**63:
        return int(size)
    if found := re.fullmatch(r"(\d+\.?\d*) ?([KMGT])(i?)B", str(size).strip(), re.IGNORECASE):
        return int(float(found[1]) * (1024 if found[3] else 1000) ** ("KMGT".index(found[2].upper()) + 1))
    raise ValueError(f"{shown(size)} is not a size; write it as '80 GiB', '24 GB' or a number of bytes")


def spelt(size: float) -> str:
    """Write a number of bytes in the largest unit that fits it, up to GiB."""
    power = min(3, max(0, (int(size).bit_length() - 1) // 10))
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


class MemoryUse(msgspec.Struct, frozen=True, omit_defaults=True):
    """The memory that a recorded run took, and the settings that it ran with."""

    run: str = ""
    peak: int | None = None
    weights: int | None = None
    doubt: str | None = None
    """Why the peak is absent, or only a lower bound."""
    settings: dict[str, Any] = {}


class MemoryFit(EarlyCheck[MemoryUse], frozen=True):
    """A recorded run's measured peak, plus `headroom`, is within the configured amount of memory.

    The weights' own size is only a guard: it can show that a run will not fit, and never that it will.
    A peak does not confirm a run configured with a larger batch or length, or another model or precision.
    """

    id = "memory_fit"
    rules_out = "A launch that is sized by its weights, and runs out of memory on activations and state."
    cannot_see = "Longer inputs than the recorded run met, other processes, and data loader workers."
    next_step = "Lower the batch size or the length and record a short run again, or use more memory."

    headroom: float = HEADROOM

    def gather(self, sources: Sources) -> MemoryUse:
        use = self.taken(sources, MemoryUse)
        try:
            byte_count(sources.request)
        except ValueError as error:
            raise Unobserved(str(error)) from None
        if use.peak is None and use.weights is None:
            raise Unobserved(str(use.doubt))
        changes = listed(_changes(use, sources))
        sources.gap = use.doubt or (f"{use.run} ran with other settings: {changes}" if changes else None)
        return use

    def judge(self, request: Any, evidence: MemoryUse) -> Outcome:
        limit, weights = byte_count(request), evidence.weights or 0
        if weights > limit or evidence.peak is None:
            return Outcome(weights <= limit, f"the weights alone take {spelt(weights)} of {spelt(limit)}")
        needed = evidence.peak * (1 + self.headroom)
        observed = (
            f"{evidence.run} peaked at {spelt(evidence.peak)}"
            + (f" with {spelt(weights)} of weights" if weights else "")
            + f", which with {self.headroom:.0%} of headroom needs {spelt(needed)} of {spelt(limit)}"
        )
        return Outcome(needed <= limit, observed, figures={"peak": evidence.peak, "limit": limit})

    def failures(self, request: Any, evidence: MemoryUse) -> Iterable[Failure]:
        over = msgspec.structs.replace(evidence, peak=byte_count(request) + 1)
        yield Failure("a peak above the limit", request, over)

    def advice(self, evidence: MemoryUse) -> str | None:
        if evidence.peak is None:
            return f"{_SMALLER_WEIGHTS.capitalize()}, or use more memory."
        return f"{self.next_step} If the weights alone are too large, {_SMALLER_WEIGHTS}."


def _changes(use: MemoryUse, sources: Sources) -> Iterator[str]:
    """Describe each setting that may need more memory now than in the recorded run.

    Values of two types are not compared, such as a path and its content, or a flag that one side leaves
    unset.
    """
    for setting, then in use.settings.items():
        now = sources.setting(setting)
        before, after = number(then), number(now)
        if row_of(setting).memory == "grows" and before is not None and after is not None:
            changed = after > before
        else:
            changed = type(now) is type(then) and not same(now, then)
        if changed:
            yield f"{setting} was {shown(then, 40)} and is now {shown(now, 40)}"
