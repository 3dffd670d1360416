"""Checks that each reward function could have had an effect."""

import math
from collections.abc import Iterable, Sequence
from operator import mul
from statistics import fmean
from typing import Any

from asrun_schema.probe_evidence.compute import Advantages, Rewards
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.loss.learning_signal import flat_rewards
from asrun_verify.values.compare import another
from asrun_verify.values.wording import counted, listed, shown


class RewardsVary(Check[Rewards], frozen=True):
    """As many reward functions scored the completions as were configured, and each told some completions of
    one prompt apart. One that never did is not confirmed: it gave no gradient.
    """

    id = "rewards_vary"
    rules_out = "A reward function that was dropped."
    cannot_see = (
        "Whether a function rewards the right thing, the weights of the functions, and a dropped function "
        "beside one that the trainer added."
    )
    next_step = "Check the list that reaches the trainer's `reward_funcs`."

    def gather(self, sources: Sources) -> Rewards:
        if not sources.request:
            raise NotApplicable("no reward function is configured")
        probes.ending(sources)
        if not probes.maybe(sources, Rewards):
            trouble = sources.context.record.trouble(Rewards.name)
            raise Unobserved(trouble or "no trainer that asrun knows scored any completions")
        rewards = probes.latest(sources, Rewards)
        if flat := flat_rewards(sources):
            sources.gap = f"{listed(flat)} never differed between the completions of a prompt"
        return rewards

    def judge(self, request: Any, evidence: Rewards) -> Outcome:
        configured = len(request) if isinstance(request, list) else 1
        scored = f"{counted(evidence.groups, 'prompt')} scored by {listed(evidence.functions)}"
        return Outcome(len(evidence.functions) >= configured, scored)

    def failures(self, request: Any, evidence: Rewards) -> Iterable[Failure]:
        fewer = Rewards(evidence.functions[1:], evidence.groups, evidence.varied[1:])
        yield Failure("a run that dropped one of them", request, fewer)


class RewardWeights(Check[list[Advantages]], frozen=True):
    """A prompt's advantages follow the sum of its completions' rewards under the configured weights.

    The rewards may be standardised before they are summed. Each function's weight is read from the first 16
    prompts in which it shows.
    """

    id = "reward_weights"
    rules_out = "Weights that were ignored, or given in another order than the functions."
    cannot_see = (
        "A factor common to all weights, which standardising the advantages removes, and weights that the "
        "script changes later."
    )
    next_step = "Check the list that reaches the trainer's `reward_weights`."

    def gather(self, sources: Sources) -> list[Advantages]:
        if not isinstance(sources.request, list) or len(sources.request) < 2:
            raise NotApplicable("there is nothing to weigh")
        if not probes.maybe(sources, Advantages):
            trouble = sources.context.record.trouble(Advantages.name)
            raise Unobserved(trouble or "no two rewards both differed between the completions of a prompt")
        groups = probes.every(sources, Advantages)
        if len(groups[0].rewards[0]) != len(sources.request):
            raise Unobserved("the trainer added rewards of its own")
        return groups

    def judge(self, request: Any, evidence: list[Advantages]) -> Outcome:
        weights = [float(weight) for weight in request]
        fitting = max(sum(_follows(each, weights, scaled) for each in evidence) for scaled in (False, True))
        observed = f"advantages that follow these weights for {fitting} of {counted(len(evidence), 'prompt')}"
        return Outcome(fitting == len(evidence), observed)

    def failures(self, request: Any, evidence: list[Advantages]) -> Iterable[Failure]:
        for index, weight in enumerate(request):
            other = [*request[:index], another(float(weight)), *request[index + 1 :]]
            yield Failure(f"weights of {shown(other)}", other, evidence)


def _direction(values: Sequence[float]) -> list[float]:
    """Centre the values and scale them to length 1. Equal values give zeros."""
    centred = [value - fmean(values) for value in values]
    length = math.hypot(*centred)
    return [value / length if length > 1e-6 else 0.0 for value in centred]


def _follows(group: Advantages, weights: list[float], scaled: bool) -> bool:
    """Tell whether the advantages follow the weighted rewards, which are standardised first if `scaled`."""
    columns = [_direction(column) if scaled else column for column in zip(*group.rewards, strict=True)]
    sums = [sum(map(mul, weights, row)) for row in zip(*columns, strict=True)]
    return math.dist(_direction(sums), _direction(group.advantages)) < 0.005
