"""Works out what each saved state dict is to the trained model: the model, a copy of it, or neither."""

from typing import TYPE_CHECKING, NamedTuple

from asrun_verify.artifacts.saved_models import plain_name
from asrun_verify.tensors.live.states import GivenCopy, LiveStates
from asrun_verify.tensors.names import Names
from asrun_verify.tensors.trained_model import TrainedModel

if TYPE_CHECKING:
    from asrun_verify.tensors.live.matching import Match, Unmatched

_REACH = 1.5
"""A copy is near the live tensor within this many times the distance that the training moved that."""
_ROUNDING = 2.0**-8
_DRIFT = 1e-5
"""How far a moving average in float32 strays from a frozen tensor, as a share of its size."""


class Holding(NamedTuple):
    """What one state dict holds of the trained model."""

    match: "Match"
    held: set[str]
    """The live tensors that it holds, as they were or as a copy."""
    copied_at: int | None
    """If it holds copies, the step of the save call that was given them."""
    unmatched: "list[Unmatched]"
    misplaced: list[str]

    @property
    def path(self) -> str:
        return self.match.model.path

    @property
    def step(self) -> int:
        return self.match.state.step if self.copied_at is None else self.copied_at

    @property
    def is_clean(self) -> bool:
        return not self.unmatched and not self.misplaced


def trained_names(trained: TrainedModel) -> set[str]:
    """Name the parameters that the training changed, in however few elements."""
    return {p.name for p in trained.parameters if p.before != p.after or (p.moved and "t" in p.role)}


def holding(match: "Match", trained: TrainedModel, live: LiveStates) -> Holding:
    """Add the copies to a match, if it is an average or an earlier state that a save call was given.

    Most of its trained tensors must then be copies. A few among live ones are tensors that were altered.
    """
    changed = trained_names(trained)
    near = _near_copies(match, trained, live) if match.unmatched else {}
    of_trained = {given.copy.of for given in near.values()} & changed - match.found
    is_a_copy = len(of_trained) > len(match.found & changed)
    copies = {name: given for name, given in near.items() if is_a_copy or given.copy.of in match.found}
    held = match.found | {given.copy.of for given in copies.values()}
    unmatched = [each for each in match.unmatched if each.name not in copies and not _is_anothers(each, held)]
    misplaced = list(match.misplaced)
    if copies:
        names = Names({name: tensor.shape for name, tensor in match.state.tensors.items()})
        misplaced += [pair.found_as for pair in names.misplaced((g.copy.of, n) for n, g in copies.items())]
    step = max(given.step for given in copies.values()) if is_a_copy else None
    return Holding(match, held, step, unmatched, misplaced)


def _is_anothers(tensor: "Unmatched", held: set[str]) -> bool:
    """Tell whether a tensor is another module's own, and takes the place of none of the model's."""
    is_free = tensor.counterpart is None or tensor.counterpart in held
    return is_free and any(not given.copy.of for given in tensor.given)


def _near_copies(match: "Match", trained: TrainedModel, live: LiveStates) -> dict[str, GivenCopy]:
    """Find, by saved name, the tensors that a save call was given and that lay near the live ones."""
    changed = trained_names(trained)
    first = {each.name: each.before for each in trained.changed}
    samples = {tensor.name: tensor.samples for tensor in match.model.tensors}

    def is_near(name: str, given: GivenCopy) -> bool:
        copy, tensor = given.copy, match.state.tensors.get(given.copy.of)
        if tensor is None or first.get(copy.of) in samples.get(plain_name(name), ()):
            return False
        if copy.of in live.moved_buffers:  # Statistics and counters follow no path that could be known.
            return True
        rounding = _DRIFT if copy.dtype == tensor.dtype == "F32" and copy.of not in changed else _ROUNDING
        reach = _REACH * max(copy.travelled, given.typical) if copy.of in changed else 0.0
        return copy.distance <= reach + rounding * copy.size

    return {each.name: given for each in match.unmatched for given in each.given if is_near(each.name, given)}
