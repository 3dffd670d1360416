"""Compares the saved weights with the base model that `--base` names."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import entry_of, stored
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.directory import directory_of
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.lora.adapter import SavedAdapter, adapter_in, base_tensors, shipped_adapter
from asrun_verify.values.wording import counted, listed

if TYPE_CHECKING:
    from asrun_verify.topics.weights.tensor_diff import TensorChange
Differences = dict[str, "TensorChange"]
LEAST_MOVED = 0.05
UNRELATED = 0.9
"""The relative distance from which a matrix is unrelated. Independent ones of one scale are √2 apart."""


def _given_adapter(context: LaunchContext) -> SavedAdapter | None:
    files = context.elsewhere.adapter
    directory = files and Directory(files)
    return adapter_in(directory, directory.home) if directory else None


def _differences(context: LaunchContext) -> Differences:
    from asrun_verify.topics.weights import tensor_diff

    sources = Sources(context, context.fields[0])
    directory, base, theirs = directory_of(sources), context.elsewhere.base, base_tensors(sources)
    assert base and theirs
    if entry_of(directory.files, directory.home, "model"):
        ours = stored(directory.files, directory.home, "model")
        return tensor_diff.of_model(directory.files, ours, base, theirs, _given_adapter(context))
    if entry_of(directory.files, directory.home, "adapter"):
        return tensor_diff.of_adapter(shipped_adapter(sources), base, theirs)
    raise directory.absence("model.safetensors")


def differences_of(sources: Sources) -> Differences:
    """Measure the saved tensors against the base model's, once for all the checks of a launch."""
    directory_of(sources)
    if base_tensors(sources) is None:
        raise Unobserved("only the base model can show it: name its folder with --base")
    if not (found := sources.once(_differences)):
        raise Unobserved("no saved tensor has the name and shape of one in the base model")
    return found


class WeightsMoved(Check[Differences], frozen=True):
    """With `--base`: the weights differ from the base model's, in at least 5% of the elements of the
    matrices that changed at all. Frozen tensors are normal, and a mere cast is no movement."""

    id = "weights_moved"
    rules_out = "Saving the base model, and updates that 16-bit weights rounded away."
    cannot_see = "Whether the tensors that stayed were meant to be frozen."
    next_step = (
        "Keep the weights in float32 under autocast, or raise the learning rate; save the trained model."
    )

    def gather(self, sources: Sources) -> Differences:
        return differences_of(sources)

    def judge(self, request: Any, evidence: Differences) -> Outcome:
        movement = {name: {"share": one.share, "relative": one.relative} for name, one in evidence.items()}
        moved = {name: one for name, one in evidence.items() if one.moved}
        if not moved:
            seen = f"the base model's own values in all {counted(len(evidence), 'tensor')}"
            return Outcome(False, seen, figures={"movement": movement})
        # Only the rows of tokens that occurred move in an embedding, and norms near 1 move least.
        dense = [one for name, one in moved.items() if one.matrix and not _is_embedding(name)]
        share = sum(one.moved for one in dense) / sum(one.elements for one in dense) if dense else 1.0
        typical = _median(one.relative for one in moved.values())
        seen = f"{len(moved):,} of {counted(len(evidence), 'tensor')} moved"
        seen += f", by a median {typical:.2g} of their norm"
        seen += f", in {share:.1%} of the matrices' elements" * bool(dense)
        few = f"only {share:.0%} of the elements moved; small updates may have been rounded away"
        return Outcome(
            share >= LEAST_MOVED, seen, few if LEAST_MOVED <= share < 0.5 else None, {"movement": movement}
        )

    def failures(self, request: Any, evidence: Differences) -> Iterable[Failure]:
        at_no_distance = {name: one._replace(moved=0, relative=0.0) for name, one in evidence.items()}
        yield Failure("the base model itself", request, at_no_distance)


def _median(values: Iterable[float]) -> float:
    """Return the median of the values that are numbers, or NaN if there are none."""
    ordered = sorted(value for value in values if not math.isnan(value))
    return ordered[len(ordered) // 2] if ordered else math.nan


def _is_embedding(name: str) -> bool:
    return any(word in name for word in ("embed", "wte", "wpe", "shared."))


class NearBase(Check[list[float]], frozen=True):
    """With `--base`: the saved model's matrices are much nearer to that model's than unrelated ones are."""

    id = "near_base"
    rules_out = "Training that began from random weights, or from an unrelated model."
    cannot_see = "The difference between close relatives, such as a base model and its instruct version."
    next_step = "Look in the run's output for weights that were reported as newly initialized."

    def gather(self, sources: Sources) -> list[float]:
        directory = directory_of(sources)
        if not entry_of(directory.files, directory.home, "model"):
            raise Unobserved("no full model was saved")
        distances = [one.relative for one in differences_of(sources).values() if one.matrix]
        if not distances:
            raise Unobserved("the two models have no matrix in common")
        return distances

    def judge(self, request: Any, evidence: list[float]) -> Outcome:
        typical = _median(evidence)
        return Outcome(
            not typical >= UNRELATED, f"matrices a median {typical:.2g} of their norm from the base model's"
        )

    def failures(self, request: Any, evidence: list[float]) -> Iterable[Failure]:
        # A matrix that diverged has no distance, whichever model it began as.
        distances = [distance if math.isnan(distance) else math.sqrt(2) for distance in evidence]
        yield Failure("an unrelated model", request, distances)


def merge_outcome(compared: int, unmerged: Sequence[str]) -> Outcome:
    """Judge a merge by the names of the compared tensors that are not base plus adapter."""
    tensors = counted(compared, "tensor")
    if unmerged:
        return Outcome(
            False, f"not base plus adapter in {len(unmerged):,} of {tensors}: {listed(unmerged, 2)}"
        )
    return Outcome(True, f"base plus adapter in all {tensors}")


class MergedAdapter(Check[Differences], frozen=True):
    """With `--base` and `--adapter`: each saved tensor is the base model's plus the adapter's scaled
    product, to within the rounding of its dtype."""

    id = "merged_adapter"
    guard = True
    rules_out = "A merge that was skipped, done twice, scaled otherwise, or made onto another base."
    cannot_see = "DoRA, convolutions, and a merge onto a quantized copy of the base."
    next_step = "Merge once, onto the base model that the adapter was trained on, loaded unquantized."

    def gather(self, sources: Sources) -> Differences:
        directory = directory_of(sources)
        if sources.context.elsewhere.adapter is None or not entry_of(
            directory.files, directory.home, "model"
        ):
            raise NotApplicable("no merge is claimed")
        found = {name: one for name, one in differences_of(sources).items() if one.merge_error is not None}
        if not any(one.adapted for one in found.values()):
            raise Unobserved("none of the adapter's modules is of a kind that asrun can merge")
        sources.cite("the adapter")
        return found

    def judge(self, request: Any, evidence: Differences) -> Outcome:
        return merge_outcome(len(evidence), [name for name, one in evidence.items() if one.unmerged])
