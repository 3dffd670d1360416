"""Weight decay, betas, epsilon, momentum and the optimizer's other options."""

import re
from collections.abc import Iterable
from typing import Any

from asrun_schema import probe_evidence as seen
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of, unless_library_default, unless_replaced
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.facts import probes
from asrun_verify.facts.context import Sources
from asrun_verify.facts.optimizer import optimizer_of
from asrun_verify.values.compare import another, same
from asrun_verify.values.numbers import finite, number
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import counted, listed, shown

FLOAT32 = 1e-6
BUILT_BY_HAND = (
    "Look for an optimizer that is built by hand, or restored from a checkpoint, with other values."
)


def in_groups(values: list[Any]) -> str:
    return f"{listed(dict.fromkeys(map(shown, values)))} in {counted(len(values), 'parameter group')}"


class OptimizerGroup(Check[list[Any]], frozen=True):
    """A parameter group of the saved optimizer has the request under `key`, or at `index` of it.

    Other groups may differ, as biases and norms do in weight decay. A request of 0 must hold in all.
    """

    id = "optimizer_group"
    rules_out = "A weight decay, beta, epsilon or momentum that never reached the optimizer."
    cannot_see = "Which parameters each group holds."
    next_step = BUILT_BY_HAND

    key: str
    index: int | None = None

    def gather(self, sources: Sources) -> list[Any]:
        if not isinstance(sources.request, (bool, list)):
            amount_of(sources.request)
        groups = optimizer_of(sources).groups
        path = [self.key] if self.index is None else [self.key, self.index]
        values = [value for group in groups if (value := dig(group, *path)) is not None]
        if not values or isinstance(values[0], list) != isinstance(sources.request, list):
            raise Unobserved(f"the saved optimizer has no such {self.key}")
        if self.key in ("momentum", "betas") and self.index != 1 and "max_momentum" in groups[0]:
            raise Unobserved("a cyclic scheduler varies the momentum")
        if (
            sources.field.name == "momentum"
            and (finite(sources.request) or 0) >= 0.99
            and not self.judge(sources.request, values).agrees
        ):
            raise Unobserved("a momentum this high may be that of a moving average of the weights")
        return unless_replaced(self, sources, values)

    def judge(self, request: Any, evidence: list[Any]) -> Outcome:
        holds = all if number(request) == 0 else any
        return Outcome(holds(same(request, value, FLOAT32) for value in evidence), in_groups(evidence))


class StepOption(Check[list[tuple[Any, int]]], frozen=True):
    """A group that had gradients stepped with the request under `key`, or at `index` of it.

    Other groups may differ. A request of 0 must hold in all, and weight decay must reach some matrix.
    """

    id = "step_option"
    rules_out = (
        "A weight decay, beta, epsilon or momentum that never reached the optimizer, or hit the wrong group."
    )
    cannot_see = "A value that is changed after the first step."
    next_step = BUILT_BY_HAND

    key: str
    index: int | None = None

    def gather(self, sources: Sources) -> list[tuple[Any, int]]:
        if not isinstance(sources.request, (bool, list)):
            amount_of(sources.request)
        groups = [group for optimizer in probes.every(sources, seen.Optimizer) for group in optimizer.groups]
        if (
            self.key in ("momentum", "betas")
            and self.index != 1
            and any("max_momentum" in g.options for g in groups)
        ):
            raise Unobserved("a cyclic scheduler varies the momentum")
        values = [(self._value(g), g.matrices) for g in groups if self.key in g.options]
        values = [pair for pair in values if isinstance(pair[0], list) == isinstance(sources.request, list)]
        if not values:
            raise Unobserved(f"no group that had a gradient has such a {self.key}")
        result: list[tuple[Any, int]] = unless_library_default(self, sources, values)
        return result

    def _value(self, group: seen.ParameterGroup) -> Any:
        value = group.options[self.key]
        return value if self.index is None else value[self.index]

    def judge(self, request: Any, evidence: list[tuple[Any, int]]) -> Outcome:
        having = [matrices for value, matrices in evidence if same(request, value, 1e-6)]
        observed = (
            f"{listed(dict.fromkeys(shown(v) for v, _ in evidence))} in {counted(len(evidence), 'group')}"
        )
        if number(request) == 0:
            return Outcome(len(having) == len(evidence), observed)
        if having and self.key == "weight_decay" and not any(having) and any(m for _, m in evidence):
            return Outcome(False, f"{observed}: only biases and norms decay at {shown(request)}")
        return Outcome(bool(having), observed)


class StepArguments(Check[list[dict[str, Any]]], frozen=True):
    """Each `name=value` of `optim_args` is an option of the optimizer's groups."""

    id = "step_arguments"
    rules_out = "Options that the chosen optimizer is never given."
    cannot_see = "Options that an optimizer keeps outside its groups."
    next_step = "transformers passes optim_args on for some optimizers only: build this one by hand."

    def gather(self, sources: Sources) -> list[dict[str, Any]]:
        if not sources.request:
            raise NotApplicable("no options")
        groups = [g.options for optimizer in probes.every(sources, seen.Optimizer) for g in optimizer.groups]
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
