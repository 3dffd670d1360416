"""Takes the last look at a trial, when it has run all its steps."""

import gc
import sys

from asrun.ablate.heap.callbacks import callbacks, program_frames
from asrun.ablate.heap.holders import holders_of
from asrun.ablate.heap.state import State
from asrun.ablate.messages import Key, Stop
from asrun.analysis.later_uses.branches import drop_untaken_branches
from asrun.analysis.later_uses.remaining import RemainingCode
from asrun.analysis.later_uses.saves import is_saved
from asrun.analysis.later_uses.uses import use_of_key, uses_through
from asrun.analysis.program import Program
from asrun_verify.topics.experiments.trials import plainest


def look(stop: Stop, key: str | None, usual: dict[str, str] | None, keys: list[Key]) -> None:
    """Fill in the stop with how the changed key can still act. `usual` is the state of an unchanged run.

    With no key, or no such state, fill in this run's own state.
    """
    gc.collect()
    if not key or usual is None:
        stop.state = State(sys._getframe()).digests
        return
    program = Program()
    # Callbacks are found by their reference counts, which the state would raise, so they come first.
    code = RemainingCode(program, program_frames(sys._getframe()), callbacks(program, sys._getframe()))
    state = State(sys._getframe())
    name = key.rpartition(".")[2]
    settings = {each.name.rpartition(".")[2]: each.value for each in keys}
    drop_untaken_branches(
        code,
        {
            other: value
            for other, value in settings.items()
            if other != name and state.always_has(other, value)
        },
    )
    later = state.doubt or code.doubt or use_of_key(code, name)
    for place in state.changed(usual):
        holders = holders_of(state, place)
        stop.has_key |= place.label == name
        if holders.ships_as and is_saved(code, holders.ships_as):
            stop.shipped, stop.state = place.path, {place.path: state.digests[place.path]}
            return
        if not later:
            uses = uses_through(code, holders.handles)
            later = holders.by_a_library or uses.under_way
            if holders.is_watched and place.label == name:
                stop.read_later = stop.read_later or uses.acts
            else:
                later = later or uses.acts
            stop.text = plainest([stop.text, uses.text])
    stop.later = later
