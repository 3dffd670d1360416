"""Offers the checks that a field can be paired with. `manifest explain ID` describes each."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from asrun_schema.manifest import Waived
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.compute.step_time import StepTime, baseline_of
from asrun_verify.topics.generic import combined, files, observed
from asrun_verify.topics.tokens.loss_mask import LossTokenDelta

__all__ = [
    "Check",
    "Failure",
    "Outcome",
    "Sources",
    "Unobserved",
    "accepted_by",
    "any_of",
    "base_of",
    "borrowed",
    "bounds",
    "changed",
    "close",
    "count",
    "equal",
    "file_digest",
    "fits",
    "gate",
    "json_value",
    "loss_token_delta",
    "provided_by",
    "quoted",
    "same_as",
    "step_time",
    "unchanged",
]

Location = str | os.PathLike[str]

bounds = observed.Bounds
changed = observed.Changed
close = observed.Close
count = observed.Count
equal = observed.Equal
file_digest = files.FileDigest
json_value = files.JsonValue
loss_token_delta = LossTokenDelta
same_as = combined.SameAs
unchanged = observed.Unchanged


def any_of(*alternatives: Check[Any]) -> Check[Any]:
    """Make one pair, which any of the alternatives can confirm or contradict."""
    return combined.AnyOf([check.ref() for check in alternatives])


def step_time(
    p50_below: float | None = None,
    *,
    baseline: Location | None = None,
    slowdown: float = 3.0,
    fallback: float = 20.0,
) -> Check[Any]:
    """Check the times of the optimizer's steps.

    `baseline` is a recorded run's directory. Its medians are read now, and travel in the manifest.
    """
    try:
        medians = None if baseline is None else baseline_of(Files(open_tree(baseline)))
    except Unobserved as error:
        raise CannotJudge(str(error)) from None
    return StepTime(p50_below, medians, slowdown, fallback)


def accepted_by(
    target: Any, *forwards_to: Any, named: bool = False, python: Location | None = None
) -> Check[Any]:
    """Check that the configured keys are parameters of a callable, or of those that its `**kwargs` go to.

    With `python`, an interpreter's path, name each as `"package.module:Name"`.
    """
    from asrun.preflight import early_evidence, interpreters
    from asrun_verify.topics.preflight.installed import Signature

    return Signature(
        early_evidence.take(lambda: interpreters.look("parameters", [target, *forwards_to], python)), named
    )


def provided_by(target: Any, *, python: Location | None = None) -> Check[Any]:
    """Check that a class has or inherits the configured attributes, here or in the interpreter `python`."""
    from asrun.preflight import early_evidence, interpreters
    from asrun_verify.topics.preflight.installed import Capability

    return Capability(early_evidence.take(lambda: interpreters.look("members", [target], python)))


def fits(
    baseline: Location | None = None,
    *,
    weights: Location | None = None,
    of: Literal["device", "host"] = "device",
    headroom: float = 0.05,
) -> Check[Any]:
    """Check that the configured memory, such as `"80 GiB"`, holds the peak that the recorded run in
    `baseline` reached.
    """
    from asrun.preflight import early_evidence, memory
    from asrun_verify.topics.preflight.memory import MemoryFit

    if of not in ("device", "host"):
        raise ValueError('memory is that of the "device" or of the "host"')
    return MemoryFit(early_evidence.take(lambda: memory.use_of(baseline, weights, of)), headroom)


def gate(at_least: Any = None, at_most: Any = None) -> Check[Any]:
    """Set a threshold on a measurement's figure, or a sequence with a threshold for each item."""
    from asrun_verify.topics.measurements.gate import Gate

    return Gate(_threshold(at_least), _threshold(at_most))


def _threshold(value: Any) -> float | list[float] | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None:
        return None
    return [float(item) for item in value] if isinstance(value, (list, tuple)) else float(value)


def quoted(directory: Location, name: str, *, notes: Location | None = None) -> Check[Any]:
    """Check that the configured value is the figure of the measurement `name` on the
    artifact in `directory`.
    """
    from asrun.measurements import evaluate
    from asrun.preflight import early_evidence
    from asrun_verify.topics.measurements.quoted import Quoted

    return Quoted(early_evidence.take(lambda: evaluate.source_in(directory, name, notes)))


def base_of(directory: Location) -> Check[Any]:
    """Check that the configured folder is the base that the recorded adapter or fine-tune in `directory`
    began from.
    """
    from asrun.preflight import early_evidence
    from asrun_verify.tensors import model_identity
    from asrun_verify.topics.weights.lineage import BaseOf

    return BaseOf(early_evidence.take(lambda: model_identity.base_of(Files(open_tree(directory)))))


def borrowed(written_for: Location, *, same: Sequence[str] = (), **axes: Any) -> Check[Any]:
    """Say that the value comes from a recipe for the checkpoint in the folder `written_for`.

    A folder with only its config.json will do. Where there is none, give its name and what you know of
    `architecture`, `mixture` and `parameters`. A difference on an axis in `same` is a contradiction.
    """
    from asrun.preflight import early_evidence, recipes
    from asrun_verify.topics.weights.lineage import Borrowed

    evidence = early_evidence.take(lambda: recipes.checkpoint_of(written_for, **axes))
    return msgspec.convert({"evidence": evidence, "same": list(same)}, Borrowed)


def waive(reason: str) -> Waived:
    """Say why a field needs no check. Pass the result in a check's place."""
    if not isinstance(reason, str) or not reason.strip():
        raise ValueError("a waiver needs a reason")
    return Waived(reason)
