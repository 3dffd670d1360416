"""Which contradictions of a launch that is under way no later step can clear.

A check that is not listed here is judged only when the launch has ended.
"""

from collections.abc import Callable
from typing import Any

from asrun_schema.probe_evidence.data import Loader
from asrun_schema.probe_evidence.optimizer import Gradient, Rates
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks import find
from asrun_verify.checks.fraction import Fraction
from asrun_verify.context import probes
from asrun_verify.context.examples import tokens_fed
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.learning_rate.rate_scaling import is_scaled
from asrun_verify.values.numbers import finite
from asrun_verify.verdicts import Finding

Rule = Callable[[Sources, str], bool]
_ENOUGH_EXAMPLES = 12


def _always(*_: Any) -> bool:
    """The fault is in what was set up, or one wrong observation is enough whatever follows."""
    return True


def _built_once(sources: Sources, _: str) -> bool:
    """Trainer keeps the optimizer and the loader that it began with."""
    return probes.plan(sources).can(Ability.APPLIES_DEFAULTS)


def _no_later_phase(sources: Sources, check: str) -> bool:
    """A loop may go on to unfreeze a part of the model, or to step another optimizer."""
    return _built_once(sources, check) or probes.latest(sources, Rates).complete


def _trainers_scheduler(sources: Sources, _: str) -> bool:
    plan = probes.plan(sources)
    return plan.can(Ability.OWNS_SCHEDULE) and not plan.own_scheduler


def _rate_exceeded(sources: Sources, check: str) -> bool:
    """A lower learning rate may be that of a warmup, even where it has not moved yet."""
    lowest = min(high for _, _, high in probes.latest(sources, Rates).groups)
    exceeded = lowest > (finite(sources.request) or lowest) and not is_scaled(sources)
    return exceeded and _no_later_phase(sources, check)


def _norm_exceeded(sources: Sources, check: str) -> bool:
    largest = max(gradient.norm for gradient in probes.every(sources, Gradient))
    return largest > (finite(sources.request) or largest) and _no_later_phase(sources, check)


def _length_exceeded(sources: Sources, _: str) -> bool:
    longest = max(tokens_fed(sources).lengths, default=0)
    return longest > (finite(sources.request) or longest)


def _is_fair_sample(sources: Sources) -> bool:
    """In data that is not shuffled, the first examples say nothing about the rest."""
    return probes.latest(sources, Loader).shuffles and tokens_fed(sources).texts >= _ENOUGH_EXAMPLES


def _all_flawed(sources: Sources, check: str) -> bool:
    evidence = find(check)().gather(sources)
    return isinstance(evidence, Fraction) and evidence.flawed == evidence.total


def _whole_sample_flawed(sources: Sources, check: str) -> bool:
    return _is_fair_sample(sources) and _all_flawed(sources, check)


def _whole_sample_masked_alike(sources: Sources, _: str) -> bool:
    tokens = tokens_fed(sources)
    return _is_fair_sample(sources) and tokens.prompt_masked in (0, tokens.causal)


_RULES: dict[Rule, str] = {
    _always: """resolved_value ranks_asked clean_tree imported_code equal close bounds unchanged cache_stamp
        cache_fresh template_rendered seed_in_force data_seed state_kept base_loaded attention_kernel
        loss_form boundaries_fed model_length prepared_fresh datasets_loaded""",
    _built_once: "in_force batch_size loader_workers step_schedule adapter_targets adapter_layers",
    _no_later_phase: """step_optimizer step_option step_arguments loss_weight compiled recomputed reentrant
        autocast dropout_active dropout_off""",
    _trainers_scheduler: "step_rate_curve step_warmup",
    _rate_exceeded: "step_rate",
    _norm_exceeded: "clipping",
    _length_exceeded: "length_limit",
    _all_flawed: "ranks_disjoint",
    _whole_sample_flawed: "template_in_rows padding_masked end_supervised single_prefix rows_kept",
    _whole_sample_masked_alike: "mask_fed",
}
RULE_OF = {check: rule for rule, checks in _RULES.items() for check in checks.split()}


def is_final(fault: Finding, subject: LaunchContext) -> bool:
    rule, asked = RULE_OF.get(fault.code), subject.by_name.get(fault.field or "")
    try:
        return bool(rule and asked and rule(Sources(subject, asked), fault.code))
    except (Unobserved, NotApplicable):
        return False
