"""Applies the experiments of `manifest ablate` to the verdicts: those in the record, and those in notes."""

from collections.abc import Collection, Iterable

from asrun_schema.probe_evidence.experiments import Experiment
from asrun_verify.context.sources import LaunchContext
from asrun_verify.judging import judge
from asrun_verify.topics.experiments.key_acts import KeyActs, label_reason
from asrun_verify.topics.experiments.reads import BY_KEY
from asrun_verify.topics.experiments.trials import in_notes, in_record, strongest
from asrun_verify.verdicts import GAPS, FieldReport, PairReport, Results

Cited = tuple[Experiment, str]


def apply_experiments(
    report: Results, launch: LaunchContext, strict: bool, required: Collection[str]
) -> None:
    """Add the verdicts of the experiments to a report.

    A note is not sealed, so it can add an error and take none away: not --strict's, nor a policy's.
    """
    recorded = [(each, "an experiment before the launch") for each in in_record(launch, Experiment)]
    noted = [(each, f"an experiment in {note}") for each, note in in_notes(report, Experiment)]
    judge_experiments(report.fields, launch, recorded)
    is_bare = all(field.verdict != "confirmed" or field.name == "code.commit" for field in report.fields)
    kept = {f.name for f in report.fields if strict or is_bare or f.name in required or f.setting in required}
    judge_experiments(report.fields, launch, noted, kept)


def judge_experiments(
    fields: Iterable[FieldReport], launch: LaunchContext, cited: list[Cited], kept_open: Collection[str] = ()
) -> None:
    sources = {id(experiment): source for experiment, source in cited}
    chosen = strongest(experiment for experiment, _ in cited)
    launch.facts.setdefault(BY_KEY, {}).update(
        {key: (each, sources[id(each)]) for key, each in chosen.items()}
    )
    for field in fields:
        asked = launch.by_name.get(field.name) if field.name in chosen else None
        if asked and (pair := judge.judge_pair(KeyActs(), asked, launch)):
            _temper(pair, field, chosen[field.name])
            field.pairs.append(pair)
            _count(pair, field, field.name not in kept_open)


def _temper(pair: PairReport, field: FieldReport, experiment: Experiment) -> None:
    """Excuse a key that changed nothing if it is a label, or a limit that the run was seen not to reach."""
    if pair.verdict == "contradicted" and (reason := field.waiver or label_reason(experiment)):
        pair.verdict, pair.observed = "waived", reason
    elif pair.verdict == "contradicted" and field.never_reached:
        pair.verdict, pair.never_reached = "unobserved", True


def _count(pair: PairReport, field: FieldReport, may_clear: bool) -> None:
    """Let an experiment decide a field where no check could see, unless the user declared
    the field's pair.
    """
    is_open = field.verdict == "unpaired" or (field.verdict in GAPS and field.origin != "declared")
    if pair.verdict == "contradicted":
        field.verdict, field.never_reached = "contradicted", False
    elif is_open and may_clear and pair.verdict in ("confirmed", "waived"):
        field.verdict, field.never_reached = pair.verdict, False
        field.waiver = pair.observed if pair.verdict == "waived" else None
    elif field.verdict == "unpaired" and pair.verdict == "unobserved":
        field.verdict = "unobserved"
