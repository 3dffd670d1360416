"""Whether a value that has changed nothing so far can still act.

At the stop, the program's objects are compared with those of an unchanged run: what differs is all that is
kept of the value. It can act only if a library holds it, or if code that is still to run uses its name.
Every doubt counts as a use.
"""

import gc
import sys

from asrun.ablate.later.branches import switched_off
from asrun.ablate.later.code import Future
from asrun.ablate.later.holders import holding
from asrun.ablate.later.state import State
from asrun.ablate.later.uses import Search, is_saved
from asrun.ablate.messages import Key, Stop
from asrun_verify.topics.experiments.trials import plainest


def look(stop: Stop, key: str | None, usual: dict[str, str] | None, keys: list[Key]) -> None:
    """Fills in the stop: with `usual` and a key what can still act, and otherwise the state."""
    gc.collect()
    future = (
        Future(sys._getframe()) if key and usual is not None else None
    )  # Before the walk holds functions.
    state = State(sys._getframe())
    if future is None or key is None or usual is None:
        stop.state = state.digests
        return
    leaf = key.rpartition(".")[2]
    others = {each.name.rpartition(".")[2]: each.value for each in keys}
    off = switched_off(future, state, {name: value for name, value in others.items() if name != leaf})
    future.nodes = [node for node in future.nodes if node not in off]
    firm = [state.doubt, future.doubt, Search(future).of_the_key(leaf)]
    for place in state.changed(usual):
        held = holding(state, place)
        stop.has_key |= place.label == leaf
        if held.ships_as and is_saved(future, held.ships_as):
            stop.shipped, stop.state = place.path, {place.path: state.digests[place.path]}
            return
        if not any(firm):
            found = Search(future).of(held)
            firm += [held.by_a_library, found.under_way]
            if held.is_watched and place.label == leaf:
                stop.read_later = stop.read_later or found.acts
            else:
                firm.append(found.acts)
            stop.text = plainest([stop.text, found.text])
    stop.later = next(filter(None, firm), None)
