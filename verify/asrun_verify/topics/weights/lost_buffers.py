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


def lost_buffers(
    live: LiveStates, missing: Iterable[str], trained: Collection[str], feeding: Collection[str]
) -> LostBuffers | None:
    """Describe the missing tensors that are buffers which changed, if there are any.

    They are a fault if they are statistics of an adapter's base, or of a layer that was seen `feeding` a
    trained one. Any other part may be one that only the training needs, such as a teacher.
    """
    names = [name for name in missing if name in live.moved_buffers and name not in live.cast_buffers]
    if not names:
        return None
    bases = tuple(
        {name[: name.index(_INSIDE_PEFT)] + _INSIDE_PEFT for name in trained if _INSIDE_PEFT in name}
    )
    is_fault = any(
        name.startswith(bases) or name.rpartition(".")[0] in feeding
        for name in names
        if name.endswith((".running_mean", ".running_var"))
    )
    what = (
        f"the training changed {counted(len(names), 'buffer')} that no saved file holds: {listed(names, 3)}"
    )
    advice = (
        "A model that is put together from the files will run without those changes; "
        "save the buffers too, or keep frozen parts in `eval()` mode"
    )
    return LostBuffers(f"{what}. {advice}", is_fault)
