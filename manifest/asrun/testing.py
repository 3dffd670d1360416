"""Shows, in your own tests, that a check or a gate can both pass and fail."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from asrun.measurements.evaluate import results_of
from asrun.preflight.early_evidence import EarlyEvidence, evidence_for
from asrun.recorder.content import recordable
from asrun_schema.manifest import Field, Paired, Source
from asrun_schema.values import pack
from asrun_verify.checks.base import Check
from asrun_verify.context.measurements import MeasuredResults, Named
from asrun_verify.context.sources import ExternalInputs, LaunchContext
from asrun_verify.judging import judge
from asrun_verify.judging.load import load_launches
from asrun_verify.record.launches import read_manifest
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.measurements.gate import Gate

__all__ = ["assert_passes_and_fails"]

Trial = Callable[[Any], tuple[str, str]]
"""From an input to a verdict, and what was seen."""


def assert_passes_and_fails(
    check: Check[Any] | Callable[[Any], Any],
    *,
    good: Any,
    bad: Any,
    asked: Any = None,
    field: str = "field",
    instrument: Callable[[Any], Any] | None = None,
) -> None:
    """Raise `AssertionError` unless `check` confirms `good` and contradicts `bad`.

    For a check, each is a value observed for the request `asked`, or the `Path` of a run's directory, in
    which the check is paired with `field`. For a gate, each is a list of inputs to `instrument`. A plain
    function passes by returning true, and fails by returning false or by a failed `assert`.
    """
    __tracebackhide__ = True
    if isinstance(check, Gate):
        trial = _of_gate(check, instrument)
    else:
        trial = _of_check(check, field, asked) if isinstance(check, Check) else _of_function(check)
    (on_good, seen_good), (on_bad, seen_bad) = trial(good), trial(bad)
    faults = [f"it does not pass the good input: {on_good}, {seen_good}"] * (on_good != "confirmed")
    faults += [f"it does not fail the bad input: {on_bad}, {seen_bad}"] * (on_bad != "contradicted")
    if faults:
        raise AssertionError("; and ".join(faults))


def _of_function(function: Callable[[Any], Any]) -> Trial:
    def trial(value: Any) -> tuple[str, str]:
        try:
            answer = function(value)
        except AssertionError as error:
            return "contradicted", f"it raised {error!r}"
        return "confirmed" if answer is None or answer else "contradicted", f"it returned {answer!r}"

    return trial


def _of_gate(gate: Gate, instrument: Callable[[Any], Any] | None) -> Trial:
    def trial(inputs: Any) -> tuple[str, str]:
        results = results_of(instrument or (lambda result: result), inputs, "the inputs")
        if not results:
            return "unobserved", "there is no input"
        reading = MeasuredResults(Named("the inputs", ""), Named("", ""), "mean", results)
        return "contradicted" if gate.trips(reading, results) else "confirmed", f"it read {reading}"

    return trial


def _of_check(check: Check[Any], name: str, asked: Any) -> Trial:
    field = Field(name, pack(recordable(asked, name)), "declared", Source("a test"), Paired([check.ref()]))

    def trial(value: Any) -> tuple[str, str]:
        is_run = isinstance(value, os.PathLike) and Path(value).is_dir()
        pair = judge.judge_pair(check, field, _run(value) if is_run else _observing(field, value))
        return (pair.verdict, pair.observed) if pair else ("unobserved", "the check does not apply")

    return trial


def _run(directory: Path) -> LaunchContext:
    files = Files(open_tree(directory))
    found = read_manifest(files.tree)
    return load_launches(found[0] if found else None, files, None, ExternalInputs())[0][-1]


def _observing(field: Field, value: Any) -> LaunchContext:
    """Make a launch in which a worker observed the value inside a step, which satisfies every boundary."""
    in_hand = EarlyEvidence()
    in_hand.observed = evidence_for(field) | {field.name: recordable(value, field.name)}
    context = in_hand.context()
    context.record.seen[field.name] = [msgspec.structs.replace(context.record.seen[field.name][0], step=1)]
    return context
