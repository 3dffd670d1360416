"""Tests that the ranks train on different rows.

It applies where several ranks each stand for a whole model. It changes nothing, and compares what they give
it.
"""

from typing import Any, NamedTuple

from asrun.probes.compute.passes import is_under_fsdp
from asrun.rehearse.results import DoesNotApply
from asrun.rehearse.trial.replays import needs_other_ranks
from asrun.rehearse.trial.run import Run, Watch
from asrun.rehearse.trial.tensors import digest, is_plain, sketch
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "ranks_differ"


class Share(NamedTuple):
    """What one rank holds and was fed."""

    weights: str | None
    """A digest of the model, which is equal where ranks are copies. None if they share the work on a
    batch."""
    batches: list[str]


class Inputs(Watch):
    """Digests the rows that the model was given for each backward pass, in any order."""

    def __init__(self) -> None:
        self.batches: list[str] = []

    def after_backward(self, run: Run) -> None:
        # Of several modules that are called in turn, the first is given the data.
        for scene in [latest.earliest for latest in run.passes[:1] if latest.earliest]:
            tensors = [stream.ids for stream in scene.call.token_streams] + scene.call.inputs
            if data := [each for each in tensors if each.ndim > 1 and each.numel()]:
                rows = (sorted(map(digest, each)) for each in data if len(each) == len(data[0]))
                self.batches.append(digest([*rows]))


def share(run: Run) -> Share:
    return Share(_copy_of(run.training.model()), run.watch(Inputs).batches)


def _copy_of(model: Any) -> str | None:
    parameters = [] if model is None else list(model.parameters())
    meshes = [p.device_mesh for p in parameters if hasattr(p, "device_mesh")]
    if parameters and (is_under_fsdp(model) or hasattr(parameters[0], "ds_id")):
        return "sharded" if all(mesh.ndim == 1 for mesh in meshes) else None
    return digest([sketch(p) for p in parameters]) if parameters and all(map(is_plain, parameters)) else None


def run(run: Run) -> Rehearsed:
    shares: list[Share] = run.of_ranks(ID)
    if len(shares) < 2:
        raise DoesNotApply("there is one rank")
    first, *others = shares
    copies = {rank: each for rank, each in enumerate(others, 1) if each.weights == first.weights is not None}
    if not copies:
        raise DoesNotApply("the ranks hold different parts of the model, and may rightly share a batch")
    if not first.batches:
        raise DoesNotApply("no loss was seen to come from a call of a module")
    same = {rank: sum(map(str.__eq__, first.batches, each.batches)) for rank, each in copies.items()}
    rank, total = max(same, key=same.__getitem__), len(first.batches)
    held = f"{len(shares)} ranks gave the model different rows in each of {total} batches"
    broken = f"ranks 0 and {rank} gave the model the same rows in {same[rank]} of {total} batches"
    # A rank that was given rank 0's batches would share them all.
    result = Rehearsed(ID, [Measure(held, broken, same[rank] / total, 0, 1)])
    if len(set(first.batches)) == 1:
        result.may_be_meant = "every step has that batch, so the ranks may differ in something else"
    elif same[rank] and (min(same.values()) == 0 or needs_other_ranks(run.scenes()[0].call)):
        result.may_be_meant = "they may share the work on one batch, as under sequence parallelism"
    return result
