"""Tests that the ranks train on different rows.

It applies where several ranks each stand for a whole model. It changes nothing, and compares what they give
it. Rows that differ only by augmentation lie much nearer to each other than to those of another batch.
"""

from itertools import combinations
from statistics import mean
from typing import Any, NamedTuple

from asrun.probes.compute.passes import is_under_fsdp
from asrun.rehearse.results import DoesNotApply
from asrun.rehearse.trial.predictions import BackwardPass
from asrun.rehearse.trial.replays import needs_other_ranks
from asrun.rehearse.trial.run import Run, Watch
from asrun.rehearse.trial.tensors import digest, is_plain, sketch
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "ranks_differ"
_ROWS, _VALUES = 16, 512
"""So much of each batch is compared for nearness."""
_NEAR = 0.5
"""Two batches are near if they lie less than this share as far apart as two batches of one rank do."""
_FEWEST_TARGETS = 20
"""Fewer targets than this might be the same by chance."""


class Fed(NamedTuple):
    """One batch of one rank."""

    rows: str
    """A digest of its rows, in any order."""
    values: Any
    targets: list[int]


class Share(NamedTuple):
    """What one rank holds and was fed."""

    model: set[str]
    """Digests of its weights and of its gradients. Ranks that have one in common train copies of one
    model."""
    batches: list[Fed]


class Inputs(Watch):
    """Keeps what the model was given for each backward pass."""

    def __init__(self) -> None:
        self.batches: list[Fed] = []
        self.gradients: str | None = None

    def after_backward(self, run: Run) -> None:
        self.batches += [fed for latest in run.passes[:1] if (fed := _fed(latest))]

    def before_update(self, run: Run, optimizer: Any) -> None:
        if self.gradients is None and (model := run.training.model()) is not None:
            gradients = [sketch(p.grad) for p in model.parameters() if is_plain(p.grad)]
            self.gradients = digest(gradients) if any(each.any() for each in gradients) else None


def _fed(backward: BackwardPass) -> Fed | None:
    # Of several modules that are called in turn, the first is given the data.
    if (scene := backward.earliest) is None:
        return None
    given = [each for each in scene.call.inputs if each.ndim > 1 and each.numel()]
    data = [stream.ids for stream in scene.call.token_streams] + sorted(given, key=lambda each: -each.numel())
    if not data:
        return None
    rows = [sorted(map(digest, each)) for each in data if len(each) == len(data[0])]
    values = data[0].flatten(1)[:_ROWS]
    values = values[:, :: -(-values.shape[1] // _VALUES) if values.is_floating_point() else 1][:, :_VALUES]
    read = (each.targets for scene in backward.scenes for each in scene.predictions if each.targets)
    return Fed(digest(rows), values.to("cpu", copy=True), next((each.classes.tolist() for each in read), []))


def share(run: Run) -> Share:
    watch, model = run.watch(Inputs), run.training.model()
    parameters = [] if model is None else list(model.parameters())
    if parameters and (is_under_fsdp(model) or hasattr(parameters[0], "ds_id")):
        is_only_sharded = all(p.device_mesh.ndim == 1 for p in parameters if hasattr(p, "device_mesh"))
        return Share({"sharded"} if is_only_sharded else set(), watch.batches)
    if not (parameters and all(map(is_plain, parameters))):
        return Share(set(), watch.batches)
    return Share({digest([*map(sketch, parameters)]), *filter(None, [watch.gradients])}, watch.batches)


def run(run: Run) -> Rehearsed:
    shares: list[Share] = run.of_ranks(ID)
    if len(shares) < 2:
        raise DoesNotApply("there is one rank")
    own = shares[0].batches
    copies = {rank: each.batches for rank, each in enumerate(shares) if rank and each.model & shares[0].model}
    if not copies:
        raise DoesNotApply("the ranks share neither weights nor gradients, and so may rightly share a batch")
    if not own:
        raise DoesNotApply("no loss was seen to come from a call of a module")
    found = {rank: _compared(own, theirs) for rank, theirs in copies.items()}
    rank = max(
        found, key=lambda rank: (found[rank].doubt is None and found[rank].batches, found[rank].batches)
    )
    count, what, doubt = found[rank]
    if len({each.rows for each in own}) == 1:
        doubt = "every step has that batch, so the ranks may differ in something else"
    elif count and (
        not all(each.batches for each in found.values()) or needs_other_ranks(run.scenes()[0].call)
    ):
        doubt = "they may share the work on one batch, as under sequence parallelism"
    held = f"{len(shares)} ranks gave the model different rows in each of {len(own)} batches"
    broken = f"ranks 0 and {rank} had {what} in {count} of {len(own)} batches"
    # A rank that was given rank 0's batches would share them all.
    return Rehearsed(ID, [Measure(held, broken, count / len(own), 0, 1)], may_be_meant=doubt)


class _Shared(NamedTuple):
    batches: int
    what: str
    doubt: str | None = None


def _compared(own: list[Fed], theirs: list[Fed]) -> _Shared:
    """Count the batches that two ranks have in common, in the strictest sense in which most are."""
    pairs = list(zip(own, theirs, strict=False))
    same = sum(first.rows == second.rows for first, second in pairs)
    if 2 * same > len(own) or len(own) < 2:
        return _Shared(same, "the same rows")
    usual = mean(_apart(first.values, second.values) for first, second in combinations(own, 2))
    near = sum(_apart(first.values, second.values) < _NEAR * usual for first, second in pairs)
    targets = [each.targets for each in own]
    are_telling = sum(map(len, targets)) >= _FEWEST_TARGETS and any(each != targets[0] for each in targets)
    has_same_targets = are_telling and targets == [each.targets for each in theirs]
    if 2 * near > len(own):
        doubt = None if has_same_targets else "neighbouring examples may be that alike"
        return _Shared(near, "the same rows but for small changes, such as augmentation,", doubt)
    if has_same_targets:
        return _Shared(len(own), "the same targets", "a sampler may draw the same classes for each rank")
    return _Shared(same, "the same rows")


def _apart(first: Any, second: Any) -> float:
    rows, width = map(min, first.shape, second.shape)
    first, second = first[:rows, :width], second[:rows, :width]
    if first.is_floating_point():
        return float((first.float() - second.float()).nan_to_num(0, 0, 0).square().mean().sqrt())
    return float((first != second).float().mean())
