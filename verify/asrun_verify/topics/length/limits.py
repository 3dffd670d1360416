"""Gives the reasons why a run may correctly end before its limit on steps or on epochs."""

from typing import Any

from asrun_schema.probe_evidence.optimizer import Optimizer
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Judged
from asrun_verify.context import probes, resumes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, Unobserved
from asrun_verify.record.states import of_lowest_rank
from asrun_verify.settings.naming.related import RESUMES, SHORTENS_THE_RUN
from asrun_verify.topics.length.progress import all_steps, logged_progress
from asrun_verify.values.numbers import finite
from asrun_verify.values.patterns import Pattern


def log_may_be_partial(judged: Judged[Any]) -> None:
    if logged_progress(judged.sources).format.may_end_early:
        raise Unobserved("the model card's table may stop before the last step")


def may_count_own_launch(sources: Sources) -> bool:
    """Tell whether a limit may mean what this launch is to add: it is new, or the earlier one was reached."""
    context = sources.context
    if context.earlier is None or probes.plan(sources).can(Ability.REPORTS_EARLY_STOP):
        return False
    is_new = not resumes.has_same(context, context.earlier, sources.field.setting or "")
    return is_new or resumes.extends_a_finished_run(context)


def has_key_switched_on(sources: Sources, pattern: Pattern) -> bool:
    return any(
        field.value and pattern.search(field.name.replace("-", "_")) for field in sources.context.fields
    )


def _may_continue_unrecorded(sources: Sources) -> bool:
    """Tell whether the training may have begun in a launch that has no record."""
    first = resumes.launches(sources.context)[0]
    optimizers = of_lowest_rank(first.record, Optimizer)[:1]
    # Adagrad is built with a state.
    took_state = any(each.has_state and "Adagrad" not in each.classes for each in optimizers)
    is_asked = first is sources.context and has_key_switched_on(sources, RESUMES)
    return resumes.steps_before(first) > 0 or took_state or is_asked


def raise_if_stopped_early(sources: Sources, other_limit: str, after: str) -> None:
    """Abstain on a run that ended before its limit, if early stopping or the other limit may have ended it.

    `other_limit` names that setting, and `after` says how far the run got.
    """
    ending, plan = probes.ending(sources), probes.plan(sources)
    limit = finite(sources.setting(other_limit)) or 0
    before = resumes.epochs_before(sources.context)
    done = all_steps(sources) if other_limit == "max_steps" else (ending.epochs or 0) + (before or 0)
    if plan.can(Ability.REPORTS_EARLY_STOP):
        certain = ending.stopped_early or (limit > 0 and not plan.can(Ability.STEPS_OVERRIDE_EPOCHS))
        possible = False
    else:
        certain = 0 < limit <= done or has_key_switched_on(sources, SHORTENS_THE_RUN)
        # The trainings of one command may be the clients of a federated round, or trials that were pruned.
        several = bool(sources.context.siblings) or ending.optimizers > 1
        possible = several or _may_continue_unrecorded(sources) or ending.evaluated or limit > 0
    if certain:
        raise NeverReached(f"another limit, or early stopping, ended the run after {after}")
    if possible:
        raise Unobserved(f"the run ended after {after}, perhaps by early stopping")
