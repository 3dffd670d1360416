"""A recorded merge."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from asrun_schema.probe_evidence.chain import Merge, MergeBase
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.tensors.model_identity import Checkpoint
from asrun_verify.topics.weights.against_base import MergedAdapter
from asrun_verify.topics.weights.lineage import BaseOf, Bases, other_weights
from asrun_verify.values.wording import counted, listed


class MergeEqual(Check[Merge], frozen=True):
    """When the step was sealed, each saved tensor was that of the base that it read, plus the scaled product
    of the adapter that it read, to within rounding. The seal shows that the files are still those."""

    id = "merge_equal"
    rules_out = "A merge that was skipped, done twice or scaled otherwise, or that lost a module saved whole."
    cannot_see = "DoRA, convolutions, several adapters at once, and quantised weights."
    next_step = MergedAdapter.next_step

    def gather(self, sources: Sources) -> Merge:
        merge = probes.latest(sources, Merge)
        if not merge.wrong and not merge.adapted:
            raise Unobserved("none of the adapter's modules is of a kind that asrun can merge")
        if merge.unknown:
            sources.gap = f"{listed(merge.unknown, 2)} could not be compared"
        elif not merge.moved:
            sources.gap = "the adapter changes no value of the base"
        return merge

    def judge(self, request: Any, evidence: Merge) -> Outcome:
        tensors, wrong = counted(evidence.tensors, "tensor"), evidence.wrong
        if wrong:
            return Outcome(False, f"not base plus adapter in {len(wrong):,} of {tensors}: {listed(wrong, 2)}")
        return Outcome(True, f"base plus adapter in all {tensors}")

    def failures(self, request: Any, evidence: Merge) -> Iterable[Failure]:
        yield Failure("a tensor that was left as it was", request, replace(evidence, wrong=["one"]))


class MergedIntoItsBase(Check[Bases], frozen=True):
    """The model that a recorded step merged into has the weights that the adapter was trained on."""

    id = "merge_base"
    rules_out = BaseOf.rules_out
    cannot_see = "The base of an adapter that was not recorded, and edits between the samples."
    next_step = BaseOf.next_step

    def gather(self, sources: Sources) -> Bases:
        seen = probes.latest(sources, MergeBase)
        return Bases(
            Checkpoint(seen.trained_on, seen.trained_tensors), Checkpoint(seen.target, seen.target_tensors)
        ).comparable()

    def judge(self, request: Any, evidence: Bases) -> Outcome:
        return evidence.outcome()

    def failures(self, request: Any, evidence: Bases) -> Iterable[Failure]:
        yield Failure("other weights under the same names", request, other_weights(evidence))
