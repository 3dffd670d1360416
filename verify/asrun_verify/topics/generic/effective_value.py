"""A setting, compared with the value that the object doing the work had while it worked."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import unless_replaced
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.settings.table import row_of
from asrun_verify.values.wording import listed, shown


class InForce(Check[tuple[str, list[Any]]], frozen=True):
    """The object that does the work had the configured value while it worked.

    The probes read it where it is used: from the loader's sampler, the evaluation loop, the label smoother,
    the autograd graph, the DDP wrapper, the live parameters. `of` names the observation, when that is not
    the field's own setting.
    """

    id = "in_force"
    rules_out = "A value that was replaced or dropped on its way to the object that acts on it."
    cannot_see = "A fault inside that object."
    next_step = "Find what builds that object, and why it did not get this value."
    is_final = finality.if_built_once

    of: str | None = None

    def gather(self, sources: Sources) -> tuple[str, list[Any]]:
        setting, request = sources.field.setting or sources.field.name, sources.request
        if request in (None, "auto", row_of(setting).in_use.left_to_choose):
            raise NotApplicable("the choice is left to the framework")
        name = IN_FORCE + (self.of or setting)
        if name not in sources.subject.record.seen:
            trouble, unneeded = sources.subject.record.trouble(name), row_of(setting).in_use.unneeded
            if unneeded and not trouble and IN_FORCE + "trained" in sources.subject.record.seen:
                raise NeverReached(unneeded)
            raise Unobserved(trouble or "the run was not seen to use this setting")
        evidence = setting, [one.value for one in sources.observations(name)]
        outcome = self.judge(request, evidence)
        if not outcome.agrees and row_of(setting).in_use.may_differ(request):
            raise Unobserved(f"{outcome.observed}, which may have another cause")
        return unless_replaced(self, sources, evidence)

    def judge(self, request: Any, evidence: tuple[str, list[Any]]) -> Outcome:
        """A run may use several objects of a kind, as with two models: one of them must have the value."""
        setting, values = evidence
        agrees = any(row_of(setting).in_use.matches(request, value) for value in values)
        return Outcome(agrees, "the run used " + listed(dict.fromkeys(map(shown, values))))

    def failures(self, request: Any, evidence: tuple[str, list[Any]]) -> Iterable[Failure]:
        other = row_of(evidence[0]).in_use.other(request)
        yield Failure(f"a configured value of {shown(other)}", other, evidence)
