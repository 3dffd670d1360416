"""Finds the buffers that the training changed and that no file holds, such as batch norm's statistics."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from asrun_verify.tensors.live.states import LiveStates
from asrun_verify.values.wording import counted, listed

_INSIDE_PEFT = "base_model.model."


class LostBuffers(NamedTuple):
    """What to tell the user of them."""

    message: str
    is_fault: bool


def lost_buffers(live: LiveStates, missing: Iterable[str], trained: Collection[str]) -> LostBuffers | None:
    """Describe the missing tensors that are buffers which changed, if there are any.

    An adapter always runs inside its base, so the base's statistics are a fault. Any other part may be one
    that only the training needs, such as a teacher, and the record does not show which part feeds which.
    """
    names = [name for name in missing if name in live.moved_buffers and name not in live.cast_buffers]
    if not names:
        return None
    bases = tuple(
        {name[: name.index(_INSIDE_PEFT)] + _INSIDE_PEFT for name in trained if _INSIDE_PEFT in name}
    )
    is_fault = any(
        name.startswith(bases) and name.endswith((".running_mean", ".running_var")) for name in names
    )
    what = (
        f"the training changed {counted(len(names), 'buffer')} that no saved file holds: {listed(names, 3)}"
    )
    advice = (
        "A model that is put together from the files will run without those changes; "
        "save the buffers too, or keep frozen parts in `eval()` mode"
    )
    return LostBuffers(f"{what}. {advice}", is_fault)
