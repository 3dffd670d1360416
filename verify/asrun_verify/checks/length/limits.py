"""When a run may correctly end before a limit."""

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check
from asrun_verify.errors import Unobserved
from asrun_verify.facts import probes
from asrun_verify.facts.context import Sources
from asrun_verify.readers.logs import Log
from asrun_verify.values.numbers import finite


def unless_log_is_partial(check: Check[Log], request: float, log: Log) -> None:
    if log.format.may_end_early and not check.judge(request, log).agrees:
        raise Unobserved("the model card's table may stop before the last step")


def may_stop_early(sources: Sources, other_limit: str) -> bool:
    ending = probes.ending(sources)
    plan, limited = probes.plan(sources), (finite(sources.setting(other_limit)) or 0) > 0
    if plan.can(Ability.REPORTS_EARLY_STOP):
        return ending.stopped_early or (limited and not plan.can(Ability.STEPS_OVERRIDE_EPOCHS))
    resumed = bool(sources.subject.launch and sources.subject.launch.first_step)
    patient = any("patience" in name or "early_stop" in name for name in sources.subject.by_name)
    # The trainings of one command may be the clients of a federated round, or trials that were pruned.
    return (
        bool(sources.subject.siblings)
        or resumed
        or patient
        or ending.evaluated
        or ending.optimizers > 1
        or limited
    )
