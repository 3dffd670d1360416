"""Tests that the scores are turned into probabilities once.

It applies where the loss turns scores into probabilities itself. It changes nothing, and looks in the loss's
graph at what made those scores.
"""

from typing import Any

from asrun.probes.compute.nodes import inputs_of, name_of, nodes_under, roots_of
from asrun.rehearse.results import DoesNotApply
from asrun.rehearse.trial.run import Run, Watch
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "scores_are_logits"
_ALREADY = {
    "LogSoftmaxBackward": "SoftmaxBackward",
    "BinaryCrossEntropyWithLogitsBackward": "SigmoidBackward",
}
"""Each operation that takes logits, and the one that would have made probabilities of them before it."""
_RESHAPING = ("View", "UnsafeView", "Reshape", "Clone", "ToCopy", "Transpose", "Permute", "Squeeze", "Slice")


class Probabilities(Watch):
    """Counts the losses that take logits, and those of them that are given probabilities."""

    def __init__(self) -> None:
        self.taking_logits = 0
        self.given: list[str] = []

    def before_backward(self, run: Run, losses: list[Any]) -> None:
        for node in nodes_under(roots_of(losses)) if not run.training.steps else ():
            if earlier := _ALREADY.get(name_of(node).rstrip("0123456789")):
                self.taking_logits += 1
                self.given += [earlier] * name_of(_source_of(node)).startswith(earlier)


def _source_of(node: Any) -> Any:
    """Return the operation that made a node's input, however that was reshaped since."""
    source = next(iter(inputs_of(node)), None)
    while name_of(source).startswith(_RESHAPING):
        source = next(iter(inputs_of(source)), None)
    return source


def run(run: Run) -> Rehearsed:
    watch = run.watch(Probabilities)
    if not watch.taking_logits:
        raise DoesNotApply("no loss of torch's that takes logits was seen")
    function = next(iter(watch.given), "").removesuffix("Backward").lower()
    broken = f"a loss that takes logits is given the output of a {function}, and applies its own to that"
    # Each of them would count if it were given probabilities.
    return Rehearsed(
        ID, [Measure("the loss is given logits", broken, len(watch.given), 0, watch.taking_logits)]
    )
