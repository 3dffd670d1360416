"""Warns about flags and config keys that the program never read, and keeps them from being confirmed."""

from asrun_verify.context.sources import LaunchContext
from asrun_verify.topics.experiments.reads import BY_KEY, reading
from asrun_verify.verdicts import FieldReport, Finding


def doubt_unread(context: LaunchContext, fields: list[FieldReport]) -> None:
    """Make a confirmed key inert if it was never read: the run has that value whatever the key says."""
    seen = reading(context)
    names = {field.name for field in context.fields if seen.is_unread(field)}
    for field in fields:
        if field.verdict == "confirmed" and field.name in names:
            field.verdict = "inert"
            for pair in field.pairs:
                if pair.verdict == "confirmed" and not pair.guard:
                    pair.verdict = "inert"
                    pair.observed += ", but the program never read the key, so the value came from elsewhere"


def unread(context: LaunchContext, fields: list[FieldReport]) -> list[Finding]:
    """Make a warning for each key that was never read, unless it is waived or contradicted.

    A waiver says that the key need not act, and a contradicted key has a finding of its own. Nor is there a
    warning if `manifest ablate` found another script of the project that reads the key.
    """
    seen = reading(context)
    open_names = {field.name for field in fields if field.verdict not in ("waived", "contradicted")}
    experiments = context.facts.get(BY_KEY, {})
    open_names -= {key for key, (experiment, _) in experiments.items() if experiment.read_by}
    return [
        Finding("unread", "warning", f"{field.name}: never read by the program", field=field.name)
        for field in context.fields
        if field.name in open_names and seen.is_unread(field)
    ]
