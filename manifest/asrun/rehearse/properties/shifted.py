"""Tests that the labels are shifted once.

It applies to a causal model whose targets are tokens of its input. It changes the input from a target on, and
finds the first prediction that moves. That must be the one for the token after the target.
"""

from asrun.rehearse.results import DoesNotApply, differs
from asrun.rehearse.trial.next_tokens import Cut, Head, heads_of
from asrun.rehearse.trial.run import Run
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "labels_shifted"


def run(run: Run) -> Rehearsed:
    spots = [(spot, head) for head in heads_of(run) if (spot := _blind_spot(head)) is not None]
    if not spots:
        raise DoesNotApply("the predictions see tokens beyond their own position, so the model is not causal")
    # One head for the next token shows that the others look further by design.
    (blind, cut), head = min(spots, key=lambda each: abs(each[0][0]))
    position = cut.token - head.ahead
    seen = f"the prediction at position {position} of row {cut.row} is trained on token {cut.token}"
    if blind < 0:
        broken = f"{seen}, and changing that very token changed it: the labels are never shifted"
    else:
        times = "twice" if blind == 1 else f"{blind + 1} times"
        broken = f"{seen}, and sees only up to token {cut.token - blind - 1}: the labels are shifted {times}"
    # Labels that were shifted once more would lie one token further from what is seen.
    measure = Measure(f"{seen}, and sees up to the token before it", broken, abs(blind), 0, abs(blind + 1))
    return Rehearsed(ID, [measure], may_be_meant=_design_behind(head, blind))


def _blind_spot(head: Head) -> tuple[int, Cut] | None:
    """Count the tokens that a causal head does not see before its target, at the cut where that is fewest."""
    found = []
    for cut in head.cuts:
        spot = head.blind_spot(cut)
        if spot is not None and spot < 0 and not differs("causal", cut.leak.by_gradient().saying("", "")):
            spot = 0
        if spot is not None and spot < -(head.ahead == 0):
            return None
        found += [] if spot is None else [(spot, cut)]
    # At a row's first scored position, a model that looks both ways has no earlier prediction to move.
    if any(spot < 0 for spot, _ in found) and not any(_has_earlier(head, cut) for _, cut in found):
        return None
    return min(found, key=lambda each: abs(each[0]), default=None)


def _has_earlier(head: Head, cut: Cut) -> bool:
    return bool(head.layout.scored(head.prediction)[cut.row, : cut.token - head.offset].any())


def _design_behind(head: Head, blind: int) -> str | None:
    if blind > 1:
        return "a model may be meant to look that far ahead"
    assert head.prediction.targets
    model, classes = head.scene.call.module, head.prediction.targets.count_classes
    embeddings = {stream.place.module for stream in head.scene.call.streams}
    others = (module._parameters.get("weight") for module in model.modules() if module not in embeddings)
    widths = [weight.shape[1] for weight in others if weight is not None and weight.shape[:-1] == (classes,)]
    # A LoRA matrix on the head has as many rows, and a layer inside the model may have them by chance.
    if blind > 0 and sum(width == max(widths) != classes for width in widths) > 1:
        return "the model has another head, which may be the one for the next token"
    return None
