"""Finds the contradictions of a launch that is under way that no later step can clear."""

from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.judging.judge import checks_on
from asrun_verify.verdicts import Finding


def is_final(fault: Finding, context: LaunchContext) -> bool:
    """Ask the check that found the fault whether it is final."""
    if not (asked := context.by_name.get(fault.field or "")):
        return False
    try:
        return any(
            each.id == fault.code and each.is_final(Sources(context, asked)) for each in checks_on(asked)
        )
    except (Unobserved, NotApplicable):
        return False
