"""Holds the common rules for when a contradiction in a launch that is under way is final. A check takes one
as its `is_final`.
"""

from typing import Any

from asrun_schema.probe_evidence.data import Loader
from asrun_schema.probe_evidence.optimizer import Rates
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check
from asrun_verify.checks.fraction import CountsFlaws
from asrun_verify.context import probes
from asrun_verify.context.examples import tokens_fed
from asrun_verify.context.sources import Sources

_ENOUGH_EXAMPLES = 12
_FIRST_STEPS = 3


def always(check: Check[Any], sources: Sources) -> bool:
    """Call every contradiction final: the fault is in the set-up, or one wrong observation is enough."""
    return True


def if_built_once(check: Check[Any], sources: Sources) -> bool:
    """Tell whether the framework keeps the optimizer and the loader that it began with, as Trainer does."""
    return probes.plan(sources).can(Ability.APPLIES_DEFAULTS)


def if_no_later_phase(check: Check[Any], sources: Sources) -> bool:
    """Tell whether the loop can no longer unfreeze a part of the model, or step another optimizer."""
    return if_built_once(check, sources) or probes.latest(sources, Rates).complete


def is_at_the_start(sources: Sources) -> bool:
    """Tell whether only the first steps have been seen, whose faults are those of the set-up."""
    return len(sources.aside().steps()[0]) <= _FIRST_STEPS


def if_trainer_schedules(check: Check[Any], sources: Sources) -> bool:
    """Tell whether the scheduler is one that Trainer built, whose whole course is known from its start."""
    plan = probes.plan(sources)
    return plan.can(Ability.OWNS_SCHEDULE) and not plan.own_scheduler


def is_fair_sample(sources: Sources) -> bool:
    """Tell whether the examples so far stand for the rest, which they do not in data that is not shuffled."""
    return probes.latest(sources, Loader).shuffles and tokens_fed(sources).texts >= _ENOUGH_EXAMPLES


def if_all_flawed(check: Check[Any], sources: Sources) -> bool:
    """Tell whether everything that the check has counted so far is flawed."""
    if not isinstance(check, CountsFlaws):
        return False
    counted = check.count(sources.request, check.gather(sources))
    return counted.flawed == counted.total


def if_fair_sample_all_flawed(check: Check[Any], sources: Sources) -> bool:
    """Tell whether every example of a fair sample is flawed."""
    return is_fair_sample(sources) and if_all_flawed(check, sources)
