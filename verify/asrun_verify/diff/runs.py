"""Puts two runs side by side: what was configured and observed differently, and what does not add up."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from asrun_schema.values import unpack
from asrun_verify.diff.figures import FigureChange, compare_figures
from asrun_verify.errors import CannotJudge
from asrun_verify.judging.findings import deciding_pair
from asrun_verify.notes.lookup import identify
from asrun_verify.record.launches import read_manifest
from asrun_verify.render.rows import trainings_before
from asrun_verify.report import Report
from asrun_verify.settings.naming.effects import BETWEEN_SETTINGS, CAUSES
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.values.compare import same
from asrun_verify.values.wording import listed, shown
from asrun_verify.verdicts import FieldReport, PairReport, Status, Verdict
from asrun_verify.verify import Location, Options, verify_files

NOT_STATED = "(not stated)"
_CODE = "code.commit"
_FROM_STEP = "first step of the last launch"
_HOW_OFTEN = re.compile(r" \([\d, of]+ observations?, in [^)]*\)$|,? in [\d,]+ [a-z ]+$|(?<=^0) of [\d,]+")
"""These parts of an observation say only how much was looked at, which grows with the length of the run."""
_SETS = re.compile(r"lora\..*|(.*[._])?(modules|roles_to_train|label_names|report_to|tags|fsdp)")
_TELLING = ("confirmed", "contradicted", "inert")


class Side(msgspec.Struct):
    path: str
    mode: str
    status: Status


class Change(msgspec.Struct):
    """Holds one thing as it is in each run, in words. None where a run does not have it."""

    name: str
    a: str | None
    b: str | None


class Surprise(msgspec.Struct):
    """Holds a setting and a consequence, of which only one changed."""

    field: str
    asked: str
    observed: str


class Difference(msgspec.Struct):
    """Holds what `manifest diff --format json` prints."""

    a: Side
    b: Side
    no_consequence: list[Surprise]
    unexplained: list[Surprise]
    asked: list[Change]
    observed: list[Change]
    verdicts: list[Change]
    context: list[Change]
    """Libraries and ranks: no settings, and the first place to look for a cause."""


class _Run(NamedTuple):
    report: Report
    weights: dict[str, str]


class _Match(NamedTuple):
    """Holds a field as each run has it."""

    name: str
    a: FieldReport | None
    b: FieldReport | None

    @property
    def changed(self) -> bool:
        if self.a and self.b:
            return not same(_value(self.a), _value(self.b))
        return any(field.origin != "default" for field in (self.a, self.b) if field)


def _value(field: FieldReport) -> Any:
    """Return a field's value, sorted if it is a set: PEFT writes its modules in another order each time."""
    value = unpack(field.asked)
    is_a_set = _SETS.fullmatch(field.setting or field.name) and isinstance(value, list)
    return sorted(value, key=repr) if is_a_set else value


def difference(a: Location, b: Location, options: Options) -> Difference:
    first, second = _gather(a, options), _gather(b, options)
    matches = _matches(first.report.fields, second.report.fields)
    matches += _of_the_trainings(first.report, second.report)
    sides = [Side(run.report.path, run.report.mode, run.report.status) for run in (first, second)]
    result = Difference(sides[0], sides[1], [], [], [], [], [], list(_context(first.report, second.report)))
    changed = [match for match in matches if match.changed]
    result.asked = [Change(match.name, _asked(match.a), _asked(match.b)) for match in changed]
    causes = [f"{m.name} {(m.a or m.b).setting}" for m in changed]  # type: ignore[union-attr]
    causes += [change.name for change in result.context if change.name == "ranks"]
    same_weights = bool(first.weights) and first.weights == second.weights
    for match in matches:
        if match.a and match.b:
            _classify_change(result, match, match.a, match.b, causes, same_weights)
    return result


def _gather(location: Location, options: Options) -> _Run:
    files = Files(open_tree(location))
    report = verify_files(files, options)
    if not report.fields:
        raise CannotJudge(f"{report.path}: it has no field to compare; name a run's directory")
    found = read_manifest(files.tree)
    artifact = identify(files.scanner, found[0].seal if found else None)
    return _Run(report, artifact.marks.weights if artifact.id else {})


def _of_the_trainings(a: Report, b: Report) -> list[_Match]:
    """Match the fields of the trainings that two merged or converted models came from."""
    if any(step.kind == "training" for step in (*a.chain, *b.chain) if step.place == "own"):
        return []
    trainings = [steps[0] for steps in (trainings_before(a), trainings_before(b)) if steps]
    fields = (
        [msgspec.structs.replace(each, name=f"{each.name} (training)") for each in step.fields]
        for step in trainings
    )
    return _matches(*fields) if len(trainings) == 2 else []


def _matches(a: list[FieldReport], b: list[FieldReport]) -> list[_Match]:
    """Match the two runs' fields by name, and then by setting: one config's `optim.lr` is another's
    `learning_rate`.
    """
    rest = {field.name: field for field in b}
    others = [rest.pop(field.name, None) for field in a]
    by_setting = {field.setting: name for name, field in rest.items() if field.setting}
    matches = [
        _Match(field.name, field, other or rest.pop(by_setting.get(field.setting or "", ""), None))
        for field, other in zip(a, others, strict=True)
    ]
    return matches + [_Match(name, None, field) for name, field in rest.items()]


def _asked(field: FieldReport | None) -> str | None:
    return shown(unpack(field.asked)) if field and field.asked is not None else None


def _context(a: Report, b: Report) -> Iterator[Change]:
    if a.launches and b.launches:
        facts: list[dict[str, Any]] = [
            {"ranks": launch.world_size, "code": launch.identity.code.state, **launch.identity.libraries}
            | {_FROM_STEP: (launch.first_step or 0) + 1}
            for launch in (a.launches[-1], b.launches[-1])
        ]
        for name in facts[0] | facts[1]:
            first, second = (str(one[name]) if name in one else None for one in facts)
            if first != second:
                yield Change(name, first, second)


def _classify_change(
    result: Difference, match: _Match, a: FieldReport, b: FieldReport, causes: list[str], same_weights: bool
) -> None:
    comparisons = list(_comparisons(a, b))
    is_alike = not match.changed and a.verdict == b.verdict
    if is_alike and any(change.name == _FROM_STEP for change in result.context):
        # The launches cover other steps, so their counts differ although the trainings may not.
        comparisons = [each for each in comparisons if each.size == "large" and each.kind != "loss tokens"]
    for found in comparisons:
        if found.size != "none" and all((found.a, found.b) != (seen.a, seen.b) for seen in result.observed):
            result.observed.append(Change(_subject(match, found), found.a, found.b))
    if a.verdict != b.verdict:
        result.verdicts.append(Change(match.name, a.verdict, b.verdict))
    if not match.changed:
        _unexplained(result, match, a, {a.verdict, b.verdict}, comparisons, causes)
        return
    if (
        not comparisons
        and same_weights
        and not match.name.startswith(_CODE)
        and "confirmed" not in (a.verdict, b.verdict)
    ):
        comparisons = [] if a.verdict == "waived" else [FigureChange("", "none", "the same weights", "")]
    if comparisons and all(found.size == "none" for found in comparisons):
        seen = listed(dict.fromkeys(found.a for found in comparisons), 2)
        result.no_consequence.append(
            Surprise(
                match.name, " → ".join(_asked(each) or NOT_STATED for each in (a, b)), f"{seen}, in both"
            )
        )


def _subject(match: _Match, found: FigureChange) -> str:
    """Name what a change is of. Step times are the whole run's, whichever setting's check measured them."""
    return found.kind if found.kind == "step times" and not match.changed else match.name


def _unexplained(
    result: Difference,
    match: _Match,
    field: FieldReport,
    verdicts: set[Verdict],
    comparisons: list[FigureChange],
    causes: list[str],
) -> None:
    """Note each consequence that changed with no setting to account for it.

    A verdict that turned is not explained away, since its check already allows for the other settings,
    unless that check only holds the setting against those.
    """
    turned = verdicts == {"confirmed", "contradicted"}
    for found in sorted(comparisons, key=lambda found: found.size != "large"):
        explained = found.kind in CAUSES and any(map(CAUSES[found.kind].search, causes))
        if found.kind in BETWEEN_SETTINGS and any(map(BETWEEN_SETTINGS[found.kind].search, causes)):
            continue
        if (found.size == "large" and not explained) or (turned and found.size != "none"):
            observed = f"{found.a} → {found.b}"
            if all(surprise.observed != observed for surprise in result.unexplained):
                subject = field.name if turned else _subject(match, found)
                is_stated = field.asked is not None and subject == field.name
                result.unexplained.append(
                    Surprise(subject, f"{_asked(field)}, in both" if is_stated else "the same", observed)
                )
            return


def _comparisons(a: FieldReport, b: FieldReport) -> Iterator[FigureChange]:
    first, second = _evidence(a), _evidence(b)
    for check, one in first.items():
        if (other := second.get(check)) is None:
            continue
        turned = {one.verdict, other.verdict} == {"confirmed", "contradicted"}
        figures = list(compare_figures(unpack(one.figures), unpack(other.figures)))
        if one.verdict == other.verdict == "confirmed":  # `warmup_steps` 0.2 and 4 can mean the same warmup.
            yield from (f for f in figures if (f.kind, f.size) != ("learning rates", "none"))
        else:
            yield from figures
        if figures and not (turned and check == "step_time"):  # A partial fallback leaves the medians alone.
            continue
        if _words(one.observed) != _words(other.observed):
            if turned or not one.guard:
                said = (_what_was_seen(field, pair) for field, pair in ((a, one), (b, other)))
                yield FigureChange(check, "large" if turned else "small", *said)
        elif not one.guard and "contradicted" in (one.verdict, other.verdict):
            # Where both agree with their configured values, equal words may only say so, and show no value.
            yield FigureChange(check, "none", one.observed, other.observed)


def _what_was_seen(field: FieldReport, pair: PairReport) -> str:
    """Give a check's observation. A guard that found nothing says less than the check that confirmed."""
    confirming = deciding_pair(field) if pair.guard and field.verdict == "confirmed" else None
    return (confirming or pair).observed


def _words(observed: str) -> list[Any]:
    """Split an observation into comparable parts, with each list of names in one order."""
    parts = re.split(r"([^\W\d][\w.]*(?:, [^\W\d][\w.]*)+)", _HOW_OFTEN.sub("", observed))
    return [sorted(part.split(", ")) for part in parts]


def _evidence(field: FieldReport) -> dict[str, PairReport]:
    """Return the last launch's report of each check. A copy of the configured value and a note are no
    consequences.
    """
    copies = ("resolved_value", "ranks_asked", "correction")
    return {p.check: p for p in field.pairs if (p.verdict in _TELLING or p.figures) and p.check not in copies}
