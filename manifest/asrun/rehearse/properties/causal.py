"""Tests that a causal model does not see its targets.

It applies where the targets are later tokens of the input. It changes a target and all tokens after it, and
compares the scored predictions up to the one for that target.
"""

from typing import Any

from asrun.rehearse.results import DoesNotApply, differs
from asrun.rehearse.trial.leaks import with_running_statistics
from asrun.rehearse.trial.model_calls import Stream
from asrun.rehearse.trial.module_calls import ModuleCall, Place
from asrun.rehearse.trial.next_tokens import Cut, Head, heads_of
from asrun.rehearse.trial.replays import replay
from asrun.rehearse.trial.run import Run
from asrun.rehearse.trial.sequences import part_of_row
from asrun.rehearse.trial.tensors import is_plain
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "causal"


def run(run: Run) -> Rehearsed:
    heads = heads_of(run)
    # A model that shifts its input itself has each target at its own position, and must not see it either.
    heads = [head for head in heads if head.ahead] or [h for h in heads if not any(c.leaks for c in h.cuts)]
    if not heads:
        raise DoesNotApply("each target is the token at its own position, so nothing is said to come later")
    results = [_of_head(run, head) for head in heads]
    leaking = [(head, result) for head, result in zip(heads, results, strict=True) if result.module]
    if not leaking:
        return max(results, key=lambda result: result.measures[0].control)
    head, result = leaking[0]
    others = [each for each in head.scene.call.token_streams if _is_another_input(head, each)]
    others += [each.stream for each in heads]
    if any(all(stream.place != each.stream.place for each, _ in leaking) for stream in others):
        result.may_be_meant = "the model has a second input of tokens, as the decoder of an autoencoder has"
    return result


def _is_another_input(head: Head, stream: Stream) -> bool:
    """Tell whether a stream holds tokens of the same vocabulary as the head's, and about as many."""
    sizes = {getattr(each.place.module, "num_embeddings", None) for each in (stream, head.stream)}
    lengths = zip(stream.ids.shape, head.stream.ids.shape, strict=True)
    return len(sizes) == 1 and all(abs(first - second) <= 2 for first, second in lengths)


def _of_head(run: Run, head: Head) -> Rehearsed:
    cut = max(head.cuts, key=lambda cut: (cut.leaks, cut.sizes.difference * cut.leaks, cut.sizes.control))
    change, position = f"token {cut.token} of row {cut.row} and those after it", cut.token - head.offset
    first = cut.sizes.saying(
        f"changing {change} left the predictions up to position {position} as they were",
        f"changing {change} changed the prediction at position {_most_moved(head, cut)}",
    )
    if not cut.leaks:
        return Rehearsed(ID, [first])
    smooth = cut.leak.by_gradient().saying(
        f"{change} reach the predictions up to position {position} only by rounding or a discrete choice", ""
    )
    if not differs(ID, smooth) and smooth.control:
        return Rehearsed(ID, [first, smooth])
    module = cut.leak.first_module(lambda output: part_of_row(output, head.size, cut.row, slice(cut.token)))
    outermost = head.scene.call.module
    name = run.name_of(module or outermost, outermost)
    return Rehearsed(ID, [first, smooth], module=name, may_be_meant=_design_behind(head, cut))


def _most_moved(head: Head, cut: Cut) -> int:
    return int(head.layout.per_position(cut.leak.moved[head.prediction.place].kept)[cut.row].argmax())


def _design_behind(head: Head, cut: Cut) -> str | None:
    """Name what the leak goes through, if a design may put that in a causal model."""
    statistics = with_running_statistics(head.scene.call.module)
    if statistics and _is_gone(cut.leak.under(in_evaluation_mode=statistics).sizes().saying("", "")):
        return "it comes through batch statistics, and is gone when the running ones are used"
    summaries: dict[Place, Any] = {}

    def hold(ended: ModuleCall) -> None:
        """Give each layer that sums a whole sequence up the output that it had in the unchanged call."""
        output = ended.output
        if ended.is_layer and is_plain(output) and output.numel() == head.size[0] * output.shape[-1]:
            ended.output = summaries.setdefault(ended.place(), output).clone()

    replay(head.scene.call, head.baseline.setup.but(results=hold), ())
    if summaries and _is_gone(cut.leak.under(results=hold).sizes().saying("", "")):
        return "it comes through a summary of the whole sequence, as in an autoencoder"
    return None


def _is_gone(measure: Measure) -> bool:
    return not differs(ID, measure)
