"""Reads what the publisher found of a model that a training merged its own adapter into."""

from typing import NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.merges import Comparison, MergeInTraining
from asrun_verify.artifacts.saved_models import plain_name
from asrun_verify.record.evidence import LaunchRecord, typed
from asrun_verify.tensors import comparison_verdicts as verdicts


class Merged(NamedTuple):
    """A saved model's adapted tensors, compared in every element with the base plus the trained adapter."""

    comparison: Comparison
    """Of the adapted tensors alone. The others are for the live model's checksums to account for."""
    right: set[str]
    """The saved tensors that are base plus adapter, or the base's own."""
    parameters: set[str]

    def stands_for(self, parameter: str) -> bool:
        """Tell whether a live parameter went into the merge: the adapter's own, or a matrix under it."""
        return plain_name(parameter) in self.parameters

    @property
    def fault(self) -> str | None:
        return None if self.comparison.quantised else verdicts.fault_in(self.comparison, "base plus adapter")

    @property
    def gap(self) -> str | None:
        comparison = self.comparison
        if comparison.quantised and verdicts.fault_in(comparison, ""):
            return f"{comparison.quantised}, so its values may differ by more than rounding"
        if gap := verdicts.gap_in(comparison):
            return f"{comparison.quantised}, and {gap}" if comparison.quantised else gap
        if not (self.fault or any(group.wrong_in_base for group in comparison.groups)):
            return (
                "the adapter changes the base by less than rounding, so a merge cannot be told from the base"
            )
        return None

    @property
    def observed(self) -> str:
        tensors, kept = (
            verdicts.tensors_compared(self.comparison),
            verdicts.survival_in(self.comparison).observed,
        )
        return f"base plus the trained adapter in every element of {tensors}{kept}"

    @property
    def warning(self) -> str | None:
        return verdicts.survival_in(self.comparison).warning

    def skipped(self) -> "Merged":
        """Return what would have been found had the base been saved in place of the merge."""
        return self._replace(comparison=verdicts.with_merge_skipped(self.comparison))


def merge_of(record: LaunchRecord, path: str) -> Merged | None:
    """Return the comparison of the model in this file, or None if it is no merge of a trained adapter."""
    for seen in record.seen.get(MergeInTraining.name, []):
        if path in (merge := typed(seen.value, MergeInTraining)).paths:
            whole = merge.comparison
            adapted = replace(
                whole,
                groups=[group for group in whole.groups if group.is_adapted],
                unmatched=[group for group in whole.unmatched if group.is_adapted],
            )
            return Merged(adapted, set(merge.right), set(map(plain_name, merge.parameters)))
    return None
