"""Checks a recorded step that merged an adapter into a model. Stored records name version 1 of each check."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from asrun_schema.probe_evidence.chain import Merge, MergeBase
from asrun_schema.probe_evidence.merges import BaseComparison, Comparison
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.tensors.model_identity import Checkpoint
from asrun_verify.topics.weights.against_base import ComparesMerge
from asrun_verify.topics.weights.lineage import BaseOf, Bases, ComparesBases
from asrun_verify.values.wording import counted, listed


def _nothing_was_merged(judged: Judged[Merge]) -> None:
    if not judged.evidence.adapted:
        raise Unobserved("none of the adapter's modules is of a kind that asrun can merge")


def _parts_were_not_compared(judged: Judged[Merge]) -> None:
    if unknown := judged.evidence.unknown:
        raise Unobserved(f"{judged.outcome.observed}, but {listed(unknown, 2)} could not be compared")


def _adapter_changes_nothing(judged: Judged[Merge]) -> None:
    if not judged.evidence.moved:
        raise Unobserved(f"{judged.outcome.observed}, but the adapter changes no value of the base")


class SampledMergeEqual(Check[Merge], frozen=True):
    """When the step was sealed, each saved tensor with the name and shape of one in the base was that one
    plus the adapter's scaled product, to within rounding. Modules that were saved whole were sampled."""

    id = "merge_equal"
    rules_out = "A merge that was skipped, done twice or scaled otherwise, or that lost a module saved whole."
    cannot_see = (
        "Lost and extra tensors, DoRA, convolutions, several adapters at once, and quantised weights."
    )
    next_step = ComparesMerge.next_step
    doubts = (_nothing_was_merged, _parts_were_not_compared, _adapter_changes_nothing)

    def gather(self, sources: Sources) -> Merge:
        return probes.latest(sources, Merge)

    def judge(self, request: Any, evidence: Merge) -> Outcome:
        tensors, wrong = counted(evidence.tensors, "tensor"), evidence.wrong
        if wrong:
            return Outcome(False, f"not base plus adapter in {len(wrong):,} of {tensors}: {listed(wrong, 2)}")
        limits = (
            "this older record sampled the modules that were saved whole, and did not look for lost tensors"
        )
        return Outcome(True, f"base plus adapter in {tensors} ({limits})")

    def failures(self, request: Any, evidence: Merge) -> Iterable[Failure]:
        # The record holds only counts. A skipped merge is wrong wherever this one moved a tensor.
        left_as_it_was = ["an adapted tensor"] if evidence.moved else []
        yield Failure("a merge that was skipped", request, replace(evidence, moved=0, wrong=left_as_it_was))


class MergeEqual(ComparesMerge, frozen=True):
    """When the step was sealed, every element of the saved model was that of the base that it read plus the
    adapter that it read, to within rounding, with no tensor lost or added. The seal shows that the files are
    still those. It says how much of the update the saved dtype kept, and warns if that is less than half."""

    id = "merge_equal"
    version = 2
    rules_out = (
        "A merge that was skipped, done twice or scaled otherwise, and a damaged, lost or swapped tensor."
    )
    cannot_see = (
        "Several adapters at once, quantised weights, and PEFT's methods other than LoRA, DoRA, IA3 and "
        "trainable tokens."
    )

    def gather(self, sources: Sources) -> Comparison:
        return probes.latest(sources, Comparison)


class MergedIntoSampledBase(ComparesBases, frozen=True):
    """The model that a recorded step merged into has, in a sample of each tensor, the weights that the
    adapter was trained on."""

    id = "merge_base"
    rules_out = BaseOf.rules_out
    cannot_see = "The base of an adapter that was not recorded, and edits between the samples."
    next_step = BaseOf.next_step

    def gather(self, sources: Sources) -> Bases:
        seen = probes.latest(sources, MergeBase)
        return Bases(
            Checkpoint(seen.trained_on, seen.trained_tensors), Checkpoint(seen.target, seen.target_tensors)
        )


def _only_samples_were_compared(judged: Judged[BaseComparison]) -> None:
    if unknown := judged.evidence.unknown:
        lacking = f"{counted(unknown, 'tensor')} could not be compared in every element"
        raise Unobserved(
            f"{judged.evidence.target} is not seen to differ from the training's base, but {lacking}"
        )
    if not judged.evidence.same:
        raise Unobserved(
            f"the weights of {judged.evidence.target} cannot be compared with the training's base"
        )


class MergedIntoItsBase(Check[BaseComparison], frozen=True):
    """The model that a recorded step merged into has, in every element, the weights that the adapter was
    trained on: by the checksums that the training took of its base's files."""

    id = "merge_base"
    version = 2
    rules_out = (
        "A merge into a sibling of the base, such as its instruction-tuned release, or an edited copy."
    )
    cannot_see = "The base of an adapter that was not recorded, or of which only samples were."
    next_step = BaseOf.next_step
    doubts = (_only_samples_were_compared,)

    def gather(self, sources: Sources) -> BaseComparison:
        return probes.latest(sources, BaseComparison)

    def judge(self, request: Any, evidence: BaseComparison) -> Outcome:
        tensors = counted(evidence.same + evidence.unknown + evidence.different, "tensor")
        weights = f"the weights that the training began from, recorded as {evidence.trained_on}"
        if evidence.different:
            which = f"{evidence.different:,} of {tensors} differ, such as {listed(evidence.examples, 2)}"
            return Outcome(False, f"{evidence.target} does not have {weights} ({which})")
        return Outcome(True, f"{evidence.target} has {weights}, in every element of {tensors}")

    def failures(self, request: Any, evidence: BaseComparison) -> Iterable[Failure]:
        edited = replace(evidence, same=evidence.same - 1, different=1, examples=["one of them"])
        yield Failure("a base with one tensor changed", request, edited)
