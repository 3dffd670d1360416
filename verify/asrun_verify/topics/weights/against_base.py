"""Compares the saved weights with the base model that `--base` names."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from asrun_schema.probe_evidence.merges import Comparison
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import entry_of
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.directory import base_tensors, directory_of
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.tensors import comparison_verdicts as verdicts
from asrun_verify.values.wording import counted

if TYPE_CHECKING:
    from asrun_verify.tensors.model_comparison import Model
    from asrun_verify.topics.weights.tensor_diff import TensorChange
Differences = dict[str, "TensorChange"]
LEAST_MOVED = 0.05
UNRELATED = 0.9
"""The relative distance from which a matrix is unrelated. Independent ones of one scale are √2 apart."""


def _base(context: LaunchContext) -> "Model":
    from asrun_verify.tensors.model_comparison import model_in

    assert context.elsewhere.base
    return model_in(context.elsewhere.base, Directory(context.elsewhere.base).home)


def _differences(context: LaunchContext) -> Differences:
    from asrun_verify.tensors.model_comparison import adapter_in, model_in
    from asrun_verify.topics.weights import tensor_diff

    sources = Sources(context, context.fields[0])
    directory = directory_of(sources)
    if entry_of(directory.files, directory.home, "model"):
        return tensor_diff.of_model(model_in(directory.files, directory.home), _base(context))
    if entry_of(directory.files, directory.home, "adapter"):
        return tensor_diff.of_adapter(adapter_in(directory.files, directory.home), _base(context))
    raise directory.absence("model.safetensors")


def _require_base(sources: Sources) -> None:
    if base_tensors(sources) is None:
        raise Unobserved("only the base model can show it: name its folder with --base")


def differences_of(sources: Sources) -> Differences:
    """Measure the saved tensors against the base model's, once for all the checks of a launch."""
    directory_of(sources)
    _require_base(sources)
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


def is_quantised(judged: Judged[Comparison]) -> None:
    if reason := judged.evidence.quantised:
        raise Unobserved(f"{reason}, so its values may differ by more than rounding")


def has_gaps(judged: Judged[Comparison]) -> None:
    if gap := verdicts.gap_in(judged.evidence):
        judged.sources.gap = gap


def _base_would_pass(judged: Judged[Comparison]) -> None:
    """Abstain if the adapter was not merged in, or if nothing of it stands out from rounding."""
    comparison = judged.evidence
    if not any(group.is_adapted and group.wrong_in_base for group in comparison.groups):
        if gap := verdicts.gap_in(comparison):
            raise Unobserved(gap)
        if verdicts.share_kept(comparison) is None:
            raise Unobserved(f"{judged.outcome.observed}, but the adapter changes no value of the base")


class ComparesMerge(Check[Comparison], frozen=True):
    """Agrees if a model is base plus adapter in every element. A subclass gathers the comparison."""

    next_step = "Merge once, onto the base model that the adapter was trained on, loaded unquantized."
    excuses = (is_quantised,)
    doubts = (_base_would_pass, has_gaps)

    def judge(self, request: Any, evidence: Comparison) -> Outcome:
        if fault := verdicts.fault_in(evidence, "base plus adapter"):
            return Outcome(False, fault)
        kept, warning = verdicts.survival_in(evidence)
        observed = f"base plus adapter in every element of {verdicts.tensors_compared(evidence)}{kept}"
        return Outcome(True, observed, warning, verdicts.figures_of(evidence))

    def failures(self, request: Any, evidence: Comparison) -> Iterable[Failure]:
        yield Failure("a merge that was skipped", request, verdicts.with_merge_skipped(evidence))
        yield from (Failure(name, request, damaged) for name, damaged in verdicts.with_damage(evidence))


class MergedAdapter(ComparesMerge, frozen=True):
    """With `--base` and `--adapter`: every element of the saved model is the base model's plus the
    adapter's, to within rounding, and no tensor is lost or added."""

    id = "merged_adapter"
    guard = True
    rules_out = "A merge that was skipped, done twice, scaled otherwise, damaged, or made onto another base."
    cannot_see = "Quantised weights, and PEFT's methods other than LoRA, DoRA, IA3 and trainable tokens."

    def gather(self, sources: Sources) -> Comparison:
        directory, adapter = directory_of(sources), sources.context.elsewhere.adapter
        if adapter is None or not entry_of(directory.files, directory.home, "model"):
            raise NotApplicable("no merge is claimed")
        from asrun_verify.tensors.model_comparison import adapter_in, compare_merge, model_in

        _require_base(sources)
        sources.cite("the adapter")
        found, base = model_in(directory.files, directory.home), _base(sources.context)
        return compare_merge(found, base, adapter_in(adapter, Directory(adapter).home)).evidence
