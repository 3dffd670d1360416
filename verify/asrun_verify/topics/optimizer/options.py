"""Weight decay, betas, epsilon, momentum and the optimizer's other options."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of, unless_library_default, unless_replaced
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.optimizer.described import OptimizerFacts, live_optimizers, saved_optimizers
from asrun_verify.values.compare import another, same
from asrun_verify.values.numbers import finite, number
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import counted, listed, shown

FLOAT32 = 1e-6
_OF_A_MOVING_AVERAGE = 0.99
BUILT_BY_HAND = (
    "Look for an optimizer that is built by hand, or restored from a checkpoint, with other values."
)


def in_groups(values: list[Any]) -> str:
    return f"{listed(dict.fromkeys(map(shown, values)))} in {counted(len(values), 'parameter group')}"


Values = list[tuple[Any, int | None]]
"""Each group's value, and how many matrices the group has."""


class _Option(Check[Values], frozen=True):
    next_step = BUILT_BY_HAND

    key: str
    index: int | None = None

    def values_in(self, optimizers: Callable[[Sources], list[OptimizerFacts]], sources: Sources) -> Values:
        request = sources.request
        if not isinstance(request, (bool, list)):
            amount_of(request)
        groups = [group for optimizer in optimizers(sources) for group in optimizer.groups]
        path = [self.key] if self.index is None else [self.key, self.index]
        values = [(dig(group.options, *path), group.matrices) for group in groups]
        values = [
            (v, n) for v, n in values if v is not None and isinstance(v, list) == isinstance(request, list)
        ]
        if not values:
            raise Unobserved(f"no parameter group of the optimizer has {self.key}")
        is_momentum = self.key in ("momentum", "betas") and self.index != 1
        if is_momentum and any("max_momentum" in group.options for group in groups):
            raise Unobserved("a cyclic scheduler varies the momentum")
        name = sources.field.name.lower()
        is_bare = name.rpartition(".")[2] == "momentum" and "optim" not in name
        is_high = is_bare and (finite(request) or 0) >= _OF_A_MOVING_AVERAGE
        if is_high and not self.judge(request, values).agrees:
            raise Unobserved(
                "a momentum this high may be that of a moving average of the weights, as in MoCo"
            )
        return values

    def judge(self, request: Any, evidence: Values) -> Outcome:
        having = [matrices for value, matrices in evidence if same(request, value, FLOAT32)]
        observed = in_groups([value for value, _ in evidence])
        if number(request) == 0:
            return Outcome(len(having) == len(evidence), observed)
        if self.key == "weight_decay" and set(having) == {0} and any(matrices for _, matrices in evidence):
            return Outcome(False, f"{observed}: only biases and norms decay at {shown(request)}")
        return Outcome(bool(having), observed)


class OptimizerGroup(_Option, frozen=True):
    """A parameter group of the saved optimizer has the configured value under `key`, or at `index` of it.

    Other groups may differ, as biases and norms do in weight decay. A value of 0 must hold in all.
    """

    id = "optimizer_group"
    rules_out = "A weight decay, beta, epsilon or momentum that never reached the optimizer."
    cannot_see = "Which parameters each group holds."

    def gather(self, sources: Sources) -> Values:
        return unless_replaced(self, sources, self.values_in(saved_optimizers, sources))


class StepOption(_Option, frozen=True):
    """A parameter group that had gradients stepped with the value under `key`, or at `index` of it.

    Other groups may differ. A value of 0 must hold in all, and weight decay must reach some matrix.
    """

    id = "step_option"
    rules_out = (
        "A weight decay, beta, epsilon or momentum that never reached the optimizer, or hit the wrong group."
    )
    cannot_see = "A value that is changed after the first step."
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> Values:
        return unless_library_default(self, sources, self.values_in(live_optimizers, sources))


class StepArguments(Check[list[dict[str, Any]]], frozen=True):
    """Each `name=value` of `optim_args` is an option of the optimizer's groups."""

    id = "step_arguments"
    rules_out = "Options that the chosen optimizer is never given."
    cannot_see = "Options that an optimizer keeps outside its groups."
    next_step = "transformers passes optim_args on for some optimizers only: build this one by hand."
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> list[dict[str, Any]]:
        if not sources.request:
            raise NotApplicable("no options")
        groups = [g.options for optimizer in live_optimizers(sources) for g in optimizer.groups]
        if unknown := [
            name for name in _options(sources.request) if not any(name in group for group in groups)
        ]:
            sources.gap = f"the groups do not show {listed(unknown)}"
        return groups

    def judge(self, request: Any, evidence: list[dict[str, Any]]) -> Outcome:
        held = {name: [group[name] for group in evidence if name in group] for name in _options(request)}
        wrong = [
            n
            for n, value in _options(request).items()
            if held[n] and not any(_spells(value, v) for v in held[n])
        ]
        return Outcome(
            not wrong, listed(f"{name} = {shown(held[name][0])}" for name in wrong or held if held[name])
        )

    def failures(self, request: Any, evidence: list[dict[str, Any]]) -> Iterable[Failure]:
        yield Failure(
            "other values", {name: another(value) for name, value in _options(request).items()}, evidence
        )


def _options(request: Any) -> dict[str, Any]:
    return request if isinstance(request, dict) else dict(re.findall(r"(\w+)\s*=\s*([^,\s]+)", str(request)))


def _spells(text: Any, value: Any) -> bool:
    return same(text, value, 1e-6) or str(text).lower() == str(value).lower()
