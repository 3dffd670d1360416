"""Records a measurement as a field with its pairs: in a run, or as a note on a sealed artifact."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from asrun.analysis.read_back.callsite import place_of
from asrun.api.annotate import read_history, write_note
from asrun.measurements.evaluate import Measurement, Method, read
from asrun.preflight.early_evidence import EarlyEvidence, report_of
from asrun.recorder import journal
from asrun.version import __version__
from asrun_schema.manifest import CheckRef, Field, Manifest, Paired, Source
from asrun_schema.note import Measured
from asrun_schema.values import pack
from asrun_verify.checks.base import Check
from asrun_verify.context.measurements import PREFIX, Cited, MeasuredResults, refs_of
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import CannotJudge
from asrun_verify.judging.judge import judge_field
from asrun_verify.notes.store import Location, named
from asrun_verify.render.rows import measurements
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.measurements.gate import Gate, Jitter
from asrun_verify.topics.measurements.measurement import Comparison, FigureCheck
from asrun_verify.topics.measurements.scope import Calibration, RegimeCoverage
from asrun_verify.values.plain_data import publishable

_ASKED_OF_EVERY_RUN = ("loss", "weights", "train_data", "eval_data", "loss_mask", "base_model")


def field_name(name: str) -> str:
    """Name a measurement's field. It gets a prefix where it would displace a check that every run gets."""
    if not isinstance(name, str) or not name:
        raise TypeError("measure takes the measurement's name first")
    return f"measured.{name}" if name in _ASKED_OF_EVERY_RUN else name


def field_of(
    name: str, method: Method, reading: MeasuredResults, where: str, declared: list[CheckRef]
) -> Field:
    """Make a measurement's field, with its checks.

    `declared` are the gates that were configured ahead: a measurement can add to them, and drops none.
    """
    if not isinstance(method.gate, (Gate, type(None))):
        raise CannotJudge("a gate is made with checks.gate(at_least=..., at_most=...)")
    gates = list(declared) + (
        [method.gate.ref()] if method.gate and method.gate.ref() not in declared else []
    )
    checks: list[Check[Any]] = [Comparison()] if reading.baseline else []
    checks += [Jitter()] if gates and reading.repeats else []
    checks += [Calibration()] if reading.calibrated_on else []
    checks += [_coverage(method.production)] if method.production is not None else []
    pairing = Paired([FigureCheck().ref(), *gates, *(check.ref() for check in checks)])
    figure = reading.figure if method.figure is None else float(method.figure)
    return Field(name, pack(figure), "declared", Source(where), pairing)


def _coverage(production: Any) -> Check[Any]:
    try:
        if any(isinstance(regimes, tuple) for regimes in production.values()):
            raise ValueError("a tuple is one range, and goes inside the list")
        return msgspec.convert({"production": dict(production)}, RegimeCoverage)
    except (ValueError, AttributeError) as error:
        example = "{'length': [(1, 256), (257, 4096)]}"
        raise CannotJudge(f"production gives each axis a list of regimes, as in {example}: {error}") from None


def _judged(asked: Field, reading: MeasuredResults | None, context: LaunchContext) -> Measurement:
    field = judge_field(asked, context)
    assert field is not None  # Every measurement has a check that applies to any launch.
    said = measurements(report := report_of("", [field]))
    said += [f.message for f in report.findings if f.field and not any(str(f.observed) in s for s in said)]
    figure, source = (reading.figure, Cited(asked.name, reading)) if reading else (math.nan, None)
    return Measurement(asked.name, figure, field.verdict, None, "\n".join(said), source)


def in_run(
    name: str, method: dict[str, Any], where: str, early_evidence: EarlyEvidence, declared: list[CheckRef]
) -> tuple[Field, Any, Measurement]:
    """Take a measurement in a run, and return the field, its observation and its verdict. A measurement that
    fails leaves it unobserved.
    """
    reading = None
    if name in early_evidence.fields and method.get("gate") is None:  # Measuring again does not shed a gate.
        declared = refs_of(early_evidence.fields[name], "gate")
    try:
        reading = read(name, given := Method(**method))
        asked, observed = field_of(name, given, reading, where, declared), msgspec.to_builtins(reading)
    except Exception as error:
        reading, observed = None, {"problem": publishable(f"it could not be measured: {error}")[:300]}
        asked = Field(name, None, "declared", Source(where), Paired([FigureCheck().ref(), *declared]))
        journal.warn(f"{name}: {observed['problem']}" + (f": {error.__cause__}" if error.__cause__ else ""))
    early_evidence.fields[name], early_evidence.observed[PREFIX + name] = asked, observed
    return asked, observed, _judged(asked, reading, early_evidence.context())


def measure(
    directory: Location,
    name: str,
    *,
    supersedes: str | Sequence[str] = (),
    notes: Location | None = None,
    author: str | None = None,
    key: Location | None = None,
    **method: Any,
) -> Measurement:
    """Measure a saved artifact, and write the measurement as a note beside it.

    The arguments are those of `Run.measure`, and of `annotate` for the note. The note is written whatever
    the verdict. Raises `CannotJudge` when the measurement cannot be taken.
    """
    name, given = field_name(name), Method(**method)
    artifact, history = read_history(directory, notes)
    own = [entry for entry in history.notes if entry.note.artifact_id == artifact.id]
    replaced = []
    for prefix in [supersedes] if isinstance(supersedes, str) else supersedes:
        if len(found := named(own, prefix)) != 1:
            raise CannotJudge(f"{len(found) or 'no'} notes on this artifact have an id that starts {prefix}")
        replaced.append(found[0].id)
    reading = read(name, given, notes)
    asked = field_of(name, given, reading, place_of(sys._getframe(1)), [])
    early_evidence = EarlyEvidence()
    early_evidence.fields[name], early_evidence.observed[PREFIX + name] = asked, msgspec.to_builtins(reading)
    manifest = Manifest("asrun-manifest", 1, f"asrun {__version__}", [], [asked])
    statement = Measured(manifest, {key: [pack(value)] for key, value in early_evidence.observed.items()})
    note = write_note(directory, statement, notes, author, replaced, artifact.id, key=key)
    context = early_evidence.context(Files(artifact.tree))
    context.facts["notes"] = read_history(directory, notes)[1].notes if replaced else history.notes
    source = Cited(name, reading, artifact.id, note, bool(refs_of(asked, "gate")))
    return replace(_judged(asked, reading, context), note=note, _source=source)
