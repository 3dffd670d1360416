"""Checks a recorded step that merged an adapter into a model."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from asrun_schema.probe_evidence.chain import Merge, MergeBase
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.tensors.model_identity import Checkpoint
from asrun_verify.topics.weights.against_base import MergedAdapter, merge_outcome
from asrun_verify.topics.weights.lineage import BaseOf, Bases, ComparesBases
from asrun_verify.values.wording import listed

_MOST_NAMES = 10_000


def _nothing_was_merged(judged: Judged[Merge]) -> None:
    if not judged.evidence.adapted:
        raise Unobserved("none of the adapter's modules is of a kind that asrun can merge")


def _parts_were_not_compared(judged: Judged[Merge]) -> None:
    if unknown := judged.evidence.unknown:
        raise Unobserved(f"{judged.outcome.observed}, but {listed(unknown, 2)} could not be compared")


def _adapter_changes_nothing(judged: Judged[Merge]) -> None:
    if not judged.evidence.moved:
        raise Unobserved(f"{judged.outcome.observed}, but the adapter changes no value of the base")


class MergeEqual(Check[Merge], frozen=True):
    """When the step was sealed, each saved tensor was that of the base that it read, plus the scaled product
    of the adapter that it read, to within rounding. The seal shows that the files are still those."""

    id = "merge_equal"
    rules_out = "A merge that was skipped, done twice or scaled otherwise, or that lost a module saved whole."
    cannot_see = "DoRA, convolutions, several adapters at once, and quantised weights."
    next_step = MergedAdapter.next_step
    doubts = (_nothing_was_merged, _parts_were_not_compared, _adapter_changes_nothing)

    def gather(self, sources: Sources) -> Merge:
        return probes.latest(sources, Merge)

    def judge(self, request: Any, evidence: Merge) -> Outcome:
        return merge_outcome(evidence.tensors, evidence.wrong)

    def failures(self, request: Any, evidence: Merge) -> Iterable[Failure]:
        # The record holds only counts. A skipped merge is wrong in just the tensors that this one moved.
        left_as_they_were = ["an adapted tensor"] * min(evidence.moved, _MOST_NAMES)
        yield Failure(
            "a merge that was skipped", request, replace(evidence, moved=0, wrong=left_as_they_were)
        )


class MergedIntoItsBase(ComparesBases, frozen=True):
    """The model that a recorded step merged into has the weights that the adapter was trained on."""

    id = "merge_base"
    rules_out = BaseOf.rules_out
    cannot_see = "The base of an adapter that was not recorded, and edits between the samples."
    next_step = BaseOf.next_step

    def gather(self, sources: Sources) -> Bases:
        seen = probes.latest(sources, MergeBase)
        return Bases(
            Checkpoint(seen.trained_on, seen.trained_tensors), Checkpoint(seen.target, seen.target_tensors)
        )
