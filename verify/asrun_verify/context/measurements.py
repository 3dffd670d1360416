"""What a measurement records, where readings are found, and the figure that follows from one."""

import math
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, Literal

import msgspec

from asrun_schema.manifest import CheckRef, Field, Paired
from asrun_schema.note import Measured
from asrun_schema.values import unpack
from asrun_verify.record.evidence import LaunchRecord
from asrun_verify.record.launches import read_launches, read_manifest
from asrun_verify.storage.tree import Tree
from asrun_verify.values.wording import counted
from asrun_verify.verdicts import NoteReport

PREFIX = "probe.measurement."
Results = list[bool | float | None]
"""One number an item, and never its text. None where the instrument gave no result."""
Statistic = Literal["mean", "median", "min", "max", "sum"]


def _median(values: Sequence[float]) -> float:
    import statistics  # It is slow to import, and every verification imports this module.

    return statistics.median(values)


STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "mean": lambda values: sum(values) / len(values),
    "median": _median,
    "min": min,
    "max": max,
    "sum": sum,
}


class Named(msgspec.Struct, frozen=True, omit_defaults=True):
    """A corpus, an instrument or a model. The digest tells them apart; the name is for people."""

    name: str
    sha256: str
    text_sha256: str | None = None
    """The digest with LF line ends and no BOM, when that differs."""

    def matches(self, other: "Named") -> bool:
        return bool({self.sha256, self.text_sha256} & {other.sha256, other.text_sha256} - {None})

    def __str__(self) -> str:
        return f"{self.name} (sha256 {self.sha256[:8]})"


class MeasuredResults(msgspec.Struct, frozen=True, omit_defaults=True):
    """The raw results of one measurement. No figure is stored."""

    corpus: Named
    instrument: Named
    statistic: Statistic
    results: Results
    good: Results = []
    """The instrument's results for inputs that are known to be good."""
    bad: Results = []
    repeats: list[Results] = []
    regimes: dict[str, list[Any]] = {}
    model: Named | None = None
    """The model that was measured. It is absent when that is the artifact itself."""
    calibrated_on: Named | None = None
    baseline: "Cited | None" = None

    @property
    def figure(self) -> float:
        return self.figure_of(self.results)

    def figure_of(self, results: Results) -> float:
        """Apply the statistic to some results.

        A sum over other inputs is scaled to the size of the corpus, so that one threshold fits both.
        """
        values = [float(result) for result in results if result is not None]
        if not values or any(map(math.isnan, values)):
            return math.nan
        scale = len(self.results) / len(results) if self.statistic == "sum" else 1
        return STATISTICS[self.statistic](values) * scale

    @property
    def jitter(self) -> float:
        figures = list(map(self.figure_of, [self.results, *self.repeats]))
        return max(figures) - min(figures)

    def __str__(self) -> str:
        """Write the figure with its corpus, without which it means nothing."""
        items = counted(sum(result is not None for result in self.results), "item")
        items += f", {missing:,} more with no result" if (missing := self.results.count(None)) else ""
        return f"{self.figure:.6g} on {self.corpus.name} ({self.statistic} of {items})"


class Cited(msgspec.Struct, frozen=True, omit_defaults=True):
    """A reading, and where it is recorded. One from the same launch has no artifact id yet."""

    name: str
    reading: MeasuredResults
    artifact_id: str | None = None
    note: str | None = None
    gated: bool = False


def is_rounding(stated: Any, figure: float) -> bool:
    """Tell whether a stated figure is this one to the digits that it gives, and to within 1%."""
    if isinstance(stated, bool) or not isinstance(stated, (int, float)) or not math.isfinite(stated):
        return bool(stated == figure)
    last_digit = 10.0 ** int(Decimal(repr(stated)).as_tuple().exponent)
    return math.isclose(stated, figure, rel_tol=1e-5, abs_tol=min(0.500001 * last_digit, abs(figure) / 100))


def refs_of(field: Field, check_id: str) -> list[CheckRef]:
    """List the field's pairs with the check of that id."""
    refs = field.pairing.checks if isinstance(field.pairing, Paired) else []
    return [ref for ref in refs if ref.id == check_id]


def last_of(record: LaunchRecord, name: str) -> Any:
    """Return the lowest rank's last result: a measurement that is taken again replaces the earlier one."""
    seen = record.seen[PREFIX + name]
    return [one for one in seen if one.stamp.id == seen[0].stamp.id][-1].value


def in_record(
    fields: Sequence[Field], record: LaunchRecord, artifact_id: str | None = None
) -> Iterator[Cited]:
    """Yield the measurements of one launch that gave a result."""
    for field in fields:
        if PREFIX + field.name in record.seen and "problem" not in (value := last_of(record, field.name)):
            reading = msgspec.convert(value, MeasuredResults)
            yield Cited(field.name, reading, artifact_id, gated=bool(refs_of(field, "gate")))


def in_run(tree: Tree, artifact_id: str | None = None) -> Iterator[Cited]:
    """Yield the measurements in a run's record, oldest launch first."""
    if found := read_manifest(tree):
        for launch, record in read_launches(found[0], tree).records:
            fields = [field for field in found[0].fields if field.launch == launch.id]
            yield from in_record(fields, record, artifact_id)


def in_notes(notes: Sequence[NoteReport]) -> Iterator[Cited]:
    """Yield the measurements in the notes that still stand, oldest first."""
    for entry in notes:
        statement = entry.note.statement
        if entry.state == "standing" and isinstance(statement, Measured):
            for field in statement.manifest.fields:
                if values := statement.observations.get(PREFIX + field.name):
                    reading = msgspec.convert(unpack(values[-1]), MeasuredResults)
                    gated = bool(refs_of(field, "gate"))
                    yield Cited(field.name, reading, entry.note.artifact_id, entry.id, gated)
