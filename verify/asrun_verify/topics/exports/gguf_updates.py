"""Decides from a GGUF file's measurements how much of a fine-tune's update it holds.

The share is 1 for the fine-tune and 0 for its base. Rounding errors add noise to it, whose size is known.
"""

import math
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.exports import ConvertedFile, ConvertedTensor
from asrun_verify.tensors.gguf.limits import limits_of
from asrun_verify.tensors.survival import MOSTLY_LOST, kept_update, size_kept
from asrun_verify.topics.exports.gguf_faults import PLAIN_TYPES
from asrun_verify.values.wording import listed

_DEVIATIONS = 6
"""How many standard deviations make a difference measurable. Chance gives that once in a billion tensors."""


class _Share(NamedTuple):
    """The share of the update that some tensors hold."""

    kept: float
    deviation: float
    expected: float
    """The share that plain rounding would have kept."""
    errors: float
    """The norm of the rounding errors, over that of the update."""

    @property
    def is_of_the_base(self) -> bool:
        return (
            self.kept < self.expected / 4 and self.expected - self.kept > _DEVIATIONS * self.deviation + 0.1
        )


class Kept(NamedTuple):
    """What a report says of the update."""

    overall: float
    """The share that is left after this step and the earlier ones."""
    text: str
    warning: str | None


def _share(tensors: list[ConvertedTensor]) -> _Share | None:
    updates = [tensor.update for tensor in tensors if tensor.update]
    size = sum(each.size for each in updates)
    if not size > 0:
        return None
    return _Share(
        sum(each.along for each in updates) / size,
        math.sqrt(abs(sum(each.variance for each in updates))) / size,
        min(1.0, sum(each.expected for each in updates) / size),
        math.sqrt(abs(sum(each.error for each in updates)) / size),
    )


def _quantised(file: ConvertedFile) -> list[ConvertedTensor]:
    return [t for t in file.tensors if t.type not in PLAIN_TYPES and t.match == "compared"]


def _rounded(file: ConvertedFile) -> list[ConvertedTensor]:
    """List the tensors whose rounding errors have their usual size.

    They are far smaller where the base lay on the type's grid already, as after quantisation-aware training.
    A sound file may then have the base's very values.
    """
    return [
        t for t in _quantised(file) if (limits := limits_of(t.type)) and t.distances.whole > limits.usual / 3
    ]


def fault_of(file: ConvertedFile) -> str | None:
    """Say which quantised tensors are measurably the base's. Plain numbers are compared exactly anyway."""
    tensors = _rounded(file)
    if (share := _share(tensors)) and share.is_of_the_base:
        kept = f"{max(share.kept, 0):.0%}{_margin(2 * share.deviation)}"
        return f"the base's values, with {kept} of the update in {file.source}"
    names = [each.name for each in tensors if (own := _share([each])) and own.is_of_the_base]
    return f"the base's values in {listed(names, 2)}, without the update" if names else None


def gap_of(file: ConvertedFile) -> str | None:
    """Say why a file that has no fault cannot be told to be the fine-tune, and not its base."""
    if file.base == "absent" and _quantised(file):
        return "its base was not found, and may lie within rounding too; name the base with --input"
    if file.base != "compared" or all(tensor.match == "copied" for tensor in file.tensors):
        return None
    share = _share(_quantised(file)) or _share(file.tensors)
    if share is None:
        return f"{file.source} has its base's values"
    if _DEVIATIONS * share.deviation > max(share.kept, 0.5):
        return "this type is too coarse to tell so small an update from the base"
    return "it is no nearer to the fine-tune than to the base" if share.kept <= 0.5 else None


def made_from_the_base(file: ConvertedFile) -> ConvertedFile | None:
    """Return the measurements of a file that was made from the base, if those could be told from these."""
    share = _share(_rounded(file))
    if share is None or gap_of(file):
        return None
    tensors = [replace(t, update=replace(t.update, along=0.0)) if t.update else t for t in file.tensors]
    return replace(file, tensors=tensors)


def kept_in(file: ConvertedFile) -> Kept | None:
    """Say how much of the update is in the file, if that can be measured."""
    share, before = _share(file.tensors), file.kept_before
    if share is None or share.deviation > 0.25:
        return (
            None
            if before is None
            else Kept(before, f"earlier steps kept {size_kept(before):.0%} of the update", None)
        )
    own = min(max(share.kept, 0.0), 1.0)
    overall = own * (1.0 if before is None else before)
    kind = Counter(tensor.type for tensor in file.tensors if tensor.update).most_common(1)[0][0]
    kind = kind if kind in PLAIN_TYPES else "quantising"
    text = kept_update(own, kind).observed + _margin(size_kept(own) - size_kept(own - 2 * share.deviation))
    if share.errors > 1.5:
        text += f", under rounding errors {share.errors:,.0f} times its size"
    if before is not None and before < 0.995:
        text += f"; {size_kept(overall):.0%} is left after all steps"
    cause = "the types of all steps" if own >= MOSTLY_LOST else "this file's types"
    warning = kept_update(overall, cause, "take a finer type at each step, or a GGUF adapter").warning
    return Kept(overall, text, warning if overall + 2 * share.deviation < MOSTLY_LOST else None)


def _margin(size: float) -> str:
    return f" (± {size:.0%})" if size >= 0.005 else ""
