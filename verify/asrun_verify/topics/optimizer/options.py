"""Checks weight decay, betas, epsilon, momentum and the optimizer's other options."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_is_not_applied, default_was_replaced
from asrun_verify.checks.requests import amount_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.optimizer.described import (
    BUILT_BY_HAND,
    FLOAT32,
    GroupFacts,
    OptimizerFacts,
    in_groups,
    live_optimizers,
    saved_optimizers,
)
from asrun_verify.values.compare import another, same
from asrun_verify.values.numbers import finite, number
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import listed, shown

_OF_A_MOVING_AVERAGE = 0.99


class GroupValue(NamedTuple):
    """One group's value for an option."""

    value: Any
    matrices: int | None
    """How many of the group's parameters are matrices, if the evidence says."""


def _may_be_a_moving_average(judged: Judged[list[GroupValue]]) -> None:
    name = judged.sources.field.name.lower()
    is_bare = name.rpartition(".")[2] == "momentum" and "optim" not in name
    if is_bare and (finite(judged.sources.request) or 0) >= _OF_A_MOVING_AVERAGE:
        raise Unobserved("a momentum this high may be that of a moving average of the weights, as in MoCo")


class _OptionCheck(Check[list[GroupValue]], frozen=True):
    """Compares a configured option with the groups of the live or the saved optimizers."""

    next_step = BUILT_BY_HAND

    key: str
    index: int | None = None

    def optimizers(self, sources: Sources) -> list[OptimizerFacts]:
        raise NotImplementedError

    def gather(self, sources: Sources) -> list[GroupValue]:
        is_list = isinstance(sources.request, list)
        if not (is_list or isinstance(sources.request, bool)):
            amount_of(sources.request)
        groups = [group for optimizer in self.optimizers(sources) for group in optimizer.groups]
        path = [self.key] if self.index is None else [self.key, self.index]
        held = (GroupValue(dig(group.options, *path), group.matrices) for group in groups)
        values = [one for one in held if one.value is not None and isinstance(one.value, list) == is_list]
        if not values:
            raise Unobserved(f"no parameter group of the optimizer has {self.key}")
        is_momentum = self.key in ("momentum", "betas") and self.index != 1
        if is_momentum and any("max_momentum" in group.options for group in groups):
            raise Unobserved("a cyclic scheduler varies the momentum")
        return values

    def judge(self, request: Any, evidence: list[GroupValue]) -> Outcome:
        having = [group for group in evidence if same(request, group.value, FLOAT32)]
        observed = in_groups([group.value for group in evidence])
        if number(request) == 0:
            return Outcome(len(having) == len(evidence), observed)
        only_vectors = {group.matrices for group in having} == {0}
        if self.key == "weight_decay" and only_vectors and any(group.matrices for group in evidence):
            return Outcome(False, f"{observed}: only biases and norms decay at {shown(request)}")
        return Outcome(bool(having), observed)

    def failures(self, request: Any, evidence: list[GroupValue]) -> Iterable[Failure]:
        """Change each item of a list such as `betas`. No optimizer could have one of another length."""
        other = list(map(another, request)) if isinstance(request, list) else another(request)
        yield Failure(f"a configured value of {shown(other)}", other, evidence)


class OptimizerGroup(_OptionCheck, frozen=True):
    """A parameter group of the saved optimizer has the configured value under `key`, or at `index` of it.

    Other groups may differ, as biases and norms do in weight decay. A value of 0 must hold in all.
    """

    id = "optimizer_group"
    rules_out = "A weight decay, beta, epsilon or momentum that never reached the optimizer."
    cannot_see = "Which parameters each group holds."
    excuses = (_may_be_a_moving_average, default_was_replaced)

    def optimizers(self, sources: Sources) -> list[OptimizerFacts]:
        return saved_optimizers(sources)


class StepOption(_OptionCheck, frozen=True):
    """A parameter group that had gradients stepped with the value under `key`, or at `index` of it.

    Other groups may differ. A value of 0 must hold in all, and weight decay must reach some matrix.
    """

    id = "step_option"
    rules_out = (
        "A weight decay, beta, epsilon or momentum that never reached the optimizer, or hit the wrong group."
    )
    cannot_see = "A value that is changed after the first step."
    is_final = finality.if_no_later_phase
    excuses = (_may_be_a_moving_average, default_is_not_applied)

    def optimizers(self, sources: Sources) -> list[OptimizerFacts]:
        return live_optimizers(sources)


class StepArguments(Check[list[GroupFacts]], frozen=True):
    """Each `name=value` of `optim_args` is an option of the optimizer's groups."""

    id = "step_arguments"
    rules_out = "Options that the chosen optimizer is never given."
    cannot_see = "Options that an optimizer keeps outside its groups."
    next_step = "transformers passes optim_args on for some optimizers only: build this one by hand."
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> list[GroupFacts]:
        if not sources.request:
            raise NotApplicable("no options")
        groups = [group for optimizer in live_optimizers(sources) for group in optimizer.groups]
        if unseen := [name for name in _options(sources.request) if not _values(name, groups)]:
            sources.gap = f"the groups do not show {listed(unseen)}"
        return groups

    def judge(self, request: Any, evidence: list[GroupFacts]) -> Outcome:
        configured = _options(request)
        held = {name: values for name in configured if (values := _values(name, evidence))}
        wrong = [name for name in held if not any(_spells(configured[name], value) for value in held[name])]
        return Outcome(not wrong, listed(f"{name} = {shown(held[name][0])}" for name in wrong or held))

    def failures(self, request: Any, evidence: list[GroupFacts]) -> Iterable[Failure]:
        yield Failure(
            "other values", {name: another(value) for name, value in _options(request).items()}, evidence
        )


def _values(name: str, groups: list[GroupFacts]) -> list[Any]:
    return [group.options[name] for group in groups if name in group.options]


def _options(request: Any) -> dict[str, Any]:
    """Read `optim_args` from a mapping, or from a text such as `a=1, b=2`."""
    return request if isinstance(request, dict) else dict(re.findall(r"(\w+)\s*=\s*([^,\s]+)", str(request)))


def _spells(text: Any, value: Any) -> bool:
    return same(text, value, FLOAT32) or str(text).lower() == str(value).lower()
