"""Reads the faults, the gaps and the update that survived from a comparison of two models."""

from msgspec.structs import replace

from asrun_schema.probe_evidence.merges import Comparison, Mismatch, TensorGroup, UnmatchedGroup
from asrun_verify.tensors.survival import Survival, kept_update, size_kept
from asrun_verify.values.wording import counted

_FAULTS: dict[Mismatch, str] = {
    "missing": "missing",
    "reshaped": "of another shape",
    "misnamed": "under a name that a loader would misread",
    "unmerged": "of the adapter left unmerged",
}
_GAPS: dict[Mismatch, str] = {
    "left out": "of the source left out",
    "extra": "that the source does not account for",
    "resized": "resized, with rows that only one of the two models has",
    "unknown": "that could not be compared",
}
_SHARED = (
    "the embedding and the output head share one matrix, so the merge changed both, where the training "
    "changed one; untie them before merging"
)


def _named(groups: list[TensorGroup] | list[UnmatchedGroup]) -> str:
    others = sum(group.tensors for group in groups) - 1
    return groups[0].name + (f" and {others:,} more" if others else "")


def _unmatched(comparison: Comparison, wording: dict[Mismatch, str]) -> list[str]:
    found = (
        (words, [each for each in comparison.unmatched if each.why == why]) for why, words in wording.items()
    )
    return [
        f"{counted(sum(each.tensors for each in groups), 'tensor')} {words} ({_named(groups)})"
        for words, groups in found
        if groups
    ]


def tensors_compared(comparison: Comparison) -> str:
    return counted(sum(group.tensors for group in comparison.groups), "tensor")


def fault_in(comparison: Comparison, expected: str) -> str | None:
    """Say what is wrong with the model, if anything. `expected` is what it should be, in a few words."""
    faults = _unmatched(comparison, _FAULTS)
    if wrong := [group for group in comparison.groups if group.wrong]:
        count, elements = sum(each.tensors for each in wrong), sum(each.wrong for each in wrong)
        fault = f"not {expected} in {count:,} of {tensors_compared(comparison)} ({_named(wrong)})"
        if all(group.is_adapted and group.update and not group.moved for group in wrong):
            faults.insert(0, f"{fault}, which have the base model's own values")
        else:
            faults.insert(0, f"{fault}, with {counted(elements, 'element')} off by more than rounding")
    return "; ".join(faults) or None


def gap_in(comparison: Comparison) -> str | None:
    """Say what the comparison does not cover, if anything."""
    unmatched = [
        f"there {'is' if each.startswith('1 ') else 'are'} {each}" for each in _unmatched(comparison, _GAPS)
    ]
    return "; ".join([*comparison.gaps, *unmatched][:3]) or None


def share_kept(comparison: Comparison) -> float | None:
    """Return the projection of the model's change on the update, or None if there is no update to measure."""
    update = sum(group.update for group in comparison.groups)
    return sum(group.along for group in comparison.groups) / update if update else None


def figures_of(comparison: Comparison) -> dict[str, float]:
    """Return the share of the update that was kept, as the report words it, where there is one."""
    share = share_kept(comparison)
    return {} if share is None else {"update_kept": size_kept(share)}


def survival_in(comparison: Comparison) -> Survival:
    """Word how much of the update survived, as a phrase to append, with any warning about the result."""
    shared = _SHARED if comparison.changes_shared_matrix else None
    if (share := share_kept(comparison)) is None:
        return Survival("", shared)
    observed, warning = kept_update(share, comparison.dtype)
    return Survival(f"; {observed}", "; ".join(filter(None, (warning, shared))) or None)


def with_merge_skipped(comparison: Comparison) -> Comparison:
    """Return what the comparison measured with the base's tensors in place of the adapted ones."""
    groups = [
        replace(group, wrong=group.wrong_in_base, moved=0, along=0.0) if group.is_adapted else group
        for group in comparison.groups
    ]
    return replace(comparison, groups=groups)


def with_damage(comparison: Comparison) -> list[tuple[str, Comparison]]:
    """Name the least damage of each kind, with the comparison that it would have left."""
    if not comparison.groups:
        return []
    first, *others = comparison.groups
    lost = [*comparison.unmatched, UnmatchedGroup(first.name, 1, "missing", first.is_adapted)]
    return [
        ("one wrong element", replace(comparison, groups=[replace(first, wrong=first.wrong + 1), *others])),
        ("a lost tensor", replace(comparison, unmatched=lost)),
    ]
