"""Gives a field one of the seven verdicts, from its launch's evidence."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from asrun_schema.manifest import CheckRef, Field, Waived
from asrun_schema.values import pack
from asrun_verify.checks import is_built_in, resolve
from asrun_verify.checks.base import Check, Judged, Outcome
from asrun_verify.context.meaning import meant_by
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import CannotJudge, NeverReached, NotApplicable, Unobserved, Unreadable
from asrun_verify.fields.pairing import saved_checks
from asrun_verify.judging.crashes import cause_of, raise_if_asked
from asrun_verify.record.launches import stop_of
from asrun_verify.topics.data.cache import CacheStamp
from asrun_verify.topics.experiments.spelling import KeySpelling
from asrun_verify.topics.generic.combined import AnyOf, Means, SameAs
from asrun_verify.topics.generic.resolved import RanksAsked, ResolvedValue
from asrun_verify.values.plain_data import is_hidden
from asrun_verify.verdicts import GAPS, WORST_FIRST, FieldReport, PairReport, Verdict

_ON_EVERY_FIELD: tuple[Check[Any], ...] = (ResolvedValue(), RanksAsked(), CacheStamp(), KeySpelling())
_LONGEST_CHAIN = 10


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=WORST_FIRST.index)


def judge_field(asked: Field, context: LaunchContext, chain: tuple[str, ...] = ()) -> FieldReport | None:
    """Judge a field by all of its pairs. Return None when none of them applies to this launch."""
    refs = [inner for ref in getattr(asked.pairing, "checks", []) for inner in _unfolded(ref)]
    judged = [_judge_ref(ref, asked, context, chain) for ref in refs]
    pairs = _in_order(judged)
    verdicts = [verdict for verdict, _ in judged if verdict]
    done = {pair.check for pair in pairs}
    for check in [*_ON_EVERY_FIELD, *saved_checks(asked.setting if context.files else None)]:
        if check.id not in done and (pair := judge_pair(check, asked, context)):
            pair.guard = True
            pairs.append(pair)
    if any(pair.verdict == "contradicted" for pair in pairs):
        verdicts = ["contradicted"]
    waiver = asked.pairing.reason if isinstance(asked.pairing, Waived) else None
    if not verdicts and refs:
        only_guards = all(reports for _, reports in judged)
        if context.files is None and not only_guards and not any(pair.crashed for pair in pairs):
            return None
        if asked.origin != "declared" and _asks_nothing(meant_by(asked)):
            waiver = "this value turns nothing on, so there is nothing to check"
        elif not only_guards:
            verdicts = ["unobserved"]
    verdict = worst(verdicts or ["waived" if waiver else "unpaired"])
    report = FieldReport(
        asked.name, verdict, asked.origin, asked.value, asked.source.where, asked.setting, pairs, waiver
    )
    gaps = [_never_reached(reports) for counted, reports in judged if counted in GAPS]
    report.never_reached = verdict == "unobserved" and bool(gaps) and all(gaps)
    return report


def _in_order(judged: list[tuple[Verdict | None, list[PairReport]]]) -> list[PairReport]:
    """Put the reports of a field's checks in order.

    Reports give the first gap as the reason, which must not be one that an alternative has closed.
    """
    has_gap = any(verdict in GAPS for verdict, _ in judged)
    marked = [(pair, verdict == "confirmed") for verdict, reports in judged for pair in reports]
    marked.sort(key=lambda each: has_gap and each[1] and each[0].verdict in GAPS)
    return [pair for pair, _ in marked]


def _unfolded(ref: CheckRef) -> list[CheckRef]:
    with suppress(Unobserved):
        if ref.id == Means.id and isinstance(check := resolve(ref), Means):
            return check.checks
    return [ref]


def checks_on(asked: Field) -> list[Check[Any]]:
    """List the checks that judge a field while its launch is under way, alternatives included."""
    return [*_parts(getattr(asked.pairing, "checks", [])), *_ON_EVERY_FIELD]


def _parts(refs: list[CheckRef]) -> Iterator[Check[Any]]:
    for ref in refs:
        with suppress(Unobserved):
            check = resolve(ref)
            yield from _parts(check.checks) if isinstance(check, (AnyOf, Means)) else [check]


def _never_reached(alternatives: list[PairReport]) -> bool:
    return any(pair.never_reached and not pair.guard for pair in alternatives)


def _asks_nothing(value: Any) -> bool:
    return not value or value in (-1, "no", "auto")


def _judge_ref(
    ref: CheckRef, asked: Field, context: LaunchContext, chain: tuple[str, ...]
) -> tuple[Verdict | None, list[PairReport]]:
    """Return the verdict that a pair counts with, if any, and the reports of the checks
    that it is made of.
    """
    try:
        check = resolve(ref)
    except Unobserved as reason:
        return "unobserved", [PairReport(ref.id, "unobserved", str(reason), launch=asked.launch)]
    if isinstance(check, AnyOf):
        judged = [_judge_ref(inner, asked, context, chain) for inner in check.checks]
        verdicts = [verdict for verdict, _ in judged if verdict]
        pairs = [pair for _, reports in judged for pair in reports]
        return _best(verdicts, pairs), pairs
    pair = judge_pair(check, asked, context)
    if pair is None:
        return None, []
    if isinstance(check, SameAs) and pair.verdict == "confirmed":
        _follow(pair, context.by_name[check.field], context, (*chain, asked.name))
    return None if pair.guard else pair.verdict, [pair]


def _best(verdicts: list[Verdict], pairs: list[PairReport]) -> Verdict | None:
    """Choose the verdict of a set of alternatives. One confirmation is enough; failing that, the most
    informative gap is reported.
    """
    if "confirmed" in verdicts:
        return "confirmed"
    if _never_reached(pairs):
        return "unobserved"
    return worst(verdicts) if verdicts else None


def _follow(pair: PairReport, other: Field, context: LaunchContext, chain: tuple[str, ...]) -> None:
    circular = other.name in chain or len(chain) > _LONGEST_CHAIN
    report = None if circular else judge_field(other, context, chain)
    if circular or (report and report.verdict in ("self-comparing", "unpaired", "waived")):
        pair.verdict, pair.observed = (
            "self-comparing",
            f"it depends on {other.name}, which is only another configured value",
        )
    elif report is None or report.verdict != "confirmed":
        pair.verdict = report.verdict if report else "unobserved"
        pair.observed = f"it depends on {other.name}, which is {pair.verdict}"
        pair.never_reached = report is not None and report.never_reached


def judge_pair(check: Check[Any], asked: Field, context: LaunchContext) -> PairReport | None:
    """Gather and judge, then try the check's reasons to abstain and the faults that it is there for."""
    sources = Sources(context, asked)
    guard = check.is_guard() and not (check.id == "step_time" and context.elsewhere.baseline)
    figures: dict[str, Any] = {}
    try:
        evidence = check.gather(sources)
        outcome = check.judge(sources.request, evidence)
        figures = pack(outcome.figures) if check.shows_figures_in_doubt else {}
        for reason in check.doubts if outcome.agrees else check.excuses:
            reason(Judged(check, sources, evidence, outcome))
        verdict, observed = _verdict(check, sources, evidence, outcome, guard)
        figures = pack(outcome.figures)
        advice = check.advice(evidence) if verdict == "contradicted" else None
    except NotApplicable:
        return None
    except CannotJudge:
        raise
    except Exception as error:
        pair = PairReport(check.id, "unobserved", str(error), "; ".join(sources.cited), asked.launch, guard)
        pair.figures = figures
        pair.never_reached = isinstance(error, NeverReached) and not sources.gap
        if not isinstance(error, (Unobserved, Unreadable, OSError)):
            _crashed(pair, check, error)
        return pair
    cited = "; ".join(sources.cited)
    return PairReport(
        check.id, verdict, observed, cited, asked.launch, guard, outcome.warning, figures, next_step=advice
    )


def _crashed(pair: PairReport, check: Check[Any], error: Exception) -> None:
    """Mark a pair whose check crashed.

    Another package's check costs only its own pair. A bug of ours may hide a fault, so nothing passes.
    """
    pair.crashed = is_built_in(check)
    if pair.crashed:
        raise_if_asked(error)
    pair.observed = f"the check {check.id} crashed: {cause_of(error)}"


def _verdict(
    check: Check[Any], sources: Sources, evidence: Any, outcome: Outcome, guard: bool
) -> tuple[Verdict, str]:
    if not outcome.agrees and is_hidden(sources.request) and check.id != KeySpelling.id:
        return "unobserved", "its value may be private and is not recorded, so it cannot be compared"
    if not outcome.agrees and _may_be_due_to_a_stop(check, sources):
        return "unobserved", f"{outcome.observed}, but --fail-fast stopped the run"
    if not outcome.agrees:
        return "contradicted", outcome.observed
    if sources.echo:
        return "self-comparing", sources.echo
    if not guard:
        failures = list(check.failures(sources.request, evidence))
        if not failures:
            return "inert", f"{outcome.observed}; the check names no failure that it would reject"
        for failure in failures:
            if check.judge(failure.request, failure.evidence).agrees:
                return "inert", f"{outcome.observed}; the check would also pass {failure.name}"
    if sources.gap:
        return "unobserved", f"{outcome.observed}, but {sources.gap}"
    return "confirmed", outcome.observed


def _may_be_due_to_a_stop(check: Check[Any], sources: Sources) -> bool:
    """Tell whether `--fail-fast` cut off the steps that could have cleared this check's contradiction."""
    context = sources.context
    stop = None if context.later else stop_of(context.launch, context.record)
    return stop is not None and check.id not in stop.checks and not check.is_final(sources)


def merged(reports: list[FieldReport]) -> list[FieldReport]:
    """Join each field's reports over launches that are given oldest first. The worst counts, and among equals
    the latest.
    """
    by_name: dict[str, FieldReport] = {}
    for report in reports:
        if earlier := by_name.get(report.name):
            pairs = earlier.pairs + report.pairs
            report = _of_two_launches(report, earlier)
            report.pairs = pairs
        by_name[report.name] = report
    return list(by_name.values())


def _of_two_launches(later: FieldReport, earlier: FieldReport) -> FieldReport:
    """Choose between two launches' reports of a field. A limit counts as reached if either reached it, and a
    default's gap never hides what the user set.
    """
    for one, other in ((later, earlier), (earlier, later)):
        if one.verdict == "confirmed" and other.never_reached and one.asked == other.asked:
            return one
    return min(later, earlier, key=_precedence)


def _precedence(report: FieldReport) -> tuple[bool, bool, int, bool]:
    is_untyped = report.origin == "default"
    return (
        report.verdict != "contradicted",
        is_untyped,
        WORST_FIRST.index(report.verdict),
        report.never_reached,
    )
