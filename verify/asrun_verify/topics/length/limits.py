"""When a run may correctly end before a limit."""

import re

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, Unobserved
from asrun_verify.readers.logs import Log
from asrun_verify.values.numbers import finite

_SHORTENS = re.compile(
    r"patience|early_stop|dry_run|fast_dev_run|start_(epoch|step|iter)|time_limit|max_time"
)


def unless_log_is_partial(check: Check[Log], request: float, log: Log) -> None:
    if log.format.may_end_early and not check.judge(request, log).agrees:
        raise Unobserved("the model card's table may stop before the last step")


def has_typed(sources: Sources, words: re.Pattern[str]) -> bool:
    """Whether a key with one of these words in its name is switched on."""
    return any(field.value and words.search(field.name.replace("-", "_")) for field in sources.subject.fields)


def unless_stopped_early(sources: Sources, other_limit: str, after: str) -> None:
    """For a run that ended before its limit."""
    ending, plan = probes.ending(sources), probes.plan(sources)
    limit = finite(sources.setting(other_limit)) or 0
    done = sources.steps()[0].numbers[-1] if other_limit == "max_steps" else ending.epochs or 0
    if plan.can(Ability.REPORTS_EARLY_STOP):
        certain = ending.stopped_early or (limit > 0 and not plan.can(Ability.STEPS_OVERRIDE_EPOCHS))
        possible = False
    else:
        certain = 0 < limit <= done or has_typed(sources, _SHORTENS)
        resumed = bool(sources.subject.launch and sources.subject.launch.first_step)
        # The trainings of one command may be the clients of a federated round, or trials that were pruned.
        several = bool(sources.subject.siblings) or ending.optimizers > 1
        possible = several or resumed or ending.evaluated or limit > 0
    if certain:
        raise NeverReached(f"another limit, or early stopping, ended the run after {after}")
    if possible:
        raise Unobserved(f"the run ended after {after}, perhaps by early stopping")
