"""Makes the report of `manifest ablate`, before a launch or after one."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrun.api.annotate import read_history, write_note
from asrun.version import __version__
from asrun_schema.manifest import Field, Manifest
from asrun_schema.note import Measured
from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.experiments import Experiment
from asrun_schema.values import unpack
from asrun_verify.context.sources import LaunchContext
from asrun_verify.judging import findings
from asrun_verify.judging.acknowledgements import acknowledge, lines_to_paste
from asrun_verify.judging.experiments import judge_experiments
from asrun_verify.report import Report
from asrun_verify.topics.experiments.key_acts import KeyActs, doubt_about, label_reason
from asrun_verify.topics.experiments.trials import acting, typed_results
from asrun_verify.verdicts import GAPS, FieldReport
from asrun_verify.verify import Options, verify_or_explain

if TYPE_CHECKING:
    from asrun_verify.judging.policy import Policy


def open_keys(report: Report) -> set[str]:
    """Name the keys that a strict report leaves unconfirmed, and those that only a note contradicts.

    No note confirms a key in a strict report.
    """
    by_experiment = {
        field.name
        for field in report.fields
        if {pair.check for pair in field.pairs if pair.verdict == "contradicted"} == {KeyActs.id}
    }
    return by_experiment | {field.name for field in report.fields if field.verdict in GAPS}


def progress(experiment: Experiment) -> str:
    """Say in one line what a key's experiment has shown so far."""
    said = KeyActs().judge(None, experiment).observed
    if not acting(experiment):
        later = next((f"{said}, but {t.read_later}" for t in experiment.trials if t.read_later), None)
        said = doubt_about(experiment) or later or label_reason(experiment) or said
    return f"{experiment.key}: {said}"


def after_the_run(directory: Path, kind: type[ProbeEvidence], results: list[Any], options: Options) -> Report:
    """Verify a recorded run with these results as a note, which is written unless one says the same."""
    notes = read_history(directory, options.notes)[1].notes
    said = [entry.note.statement for entry in notes if entry.state == "standing"]
    known = [
        one for each in said if isinstance(each, Measured) for one in each.observations.get(kind.name, [])
    ]
    if new := [result for result in results if result not in known]:
        manifest = Manifest("asrun-manifest", 1, f"asrun {__version__}", [], [])
        write_note(directory, Measured(manifest, {kind.name: new}), options.notes)
    here = Path.cwd()
    return verify_or_explain(directory.relative_to(here) if here in directory.parents else directory, options)


def before_the_run(fields: list[Field], results: list[Any], policy: "Policy | None") -> Report:
    """Report on the keys that were tried. The others are for the launch's own checks."""
    experiments = typed_results(map(unpack, results), Experiment)
    tried = [field for field in fields if any(each.key == field.name for each in experiments)]
    reports = [FieldReport(f.name, "unpaired", f.origin, f.value, f.source.where, f.setting) for f in tried]
    judge_experiments(reports, LaunchContext(tried, None), [(each, "an experiment") for each in experiments])
    report = Report("error", "experiment", "before the launch", reports, findings.of_fields(reports, False))
    return concluded(
        report, policy, "Try more steps with --steps, or give another value with --key NAME=VALUE."
    )


def concluded(report: Report, policy: "Policy | None", if_nothing: str) -> Report:
    """Apply the policy to a report from before a launch. `if_nothing` is the advice if nothing was
    confirmed."""
    acknowledge(policy.acknowledge if policy else [], report)
    report.to_acknowledge = lines_to_paste(report.findings, policy is None or policy.is_toml)
    findings.conclude(report)
    for finding in report.findings:
        if finding.code == "nothing-checkable":
            finding.next_step = if_nothing
    return report
