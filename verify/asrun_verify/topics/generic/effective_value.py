"""A setting, compared with the value that the object doing the work had while it worked."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.settings.table import row_of
from asrun_verify.values.wording import listed, shown


class ValuesInUse(NamedTuple):
    """The values that the probes saw in use for a setting."""

    setting: str
    values: list[Any]


def _may_have_another_cause(judged: Judged[ValuesInUse]) -> None:
    if row_of(judged.evidence.setting).in_use.may_differ(judged.sources.request):
        raise Unobserved(f"{judged.outcome.observed}, which may have another cause")


class InForce(Check[ValuesInUse], frozen=True):
    """The object that does the work had the configured value while it worked.

    The probes read it where it is used: from the loader's sampler, the evaluation loop, the label smoother,
    the autograd graph, the DDP wrapper, the live parameters. `of` names the observation, when that is not
    the field's own setting.
    """

    id = "in_force"
    rules_out = "A value that was replaced or dropped on its way to the object that acts on it."
    cannot_see = "A fault inside that object."
    next_step = "Find what builds that object, and why it did not get this value."
    excuses = (_may_have_another_cause, default_was_replaced)

    of: str | None = None

    def gather(self, sources: Sources) -> ValuesInUse:
        setting, request = sources.field.setting or sources.field.name, sources.request
        if request in (None, "auto", row_of(setting).in_use.left_to_choose):
            raise NotApplicable("the choice is left to the framework")
        name = IN_FORCE + (self.of or setting)
        if name not in sources.context.record.seen:
            trouble, unneeded = sources.context.record.trouble(name), row_of(setting).in_use.unneeded
            if unneeded and not trouble and IN_FORCE + "trained" in sources.context.record.seen:
                raise NeverReached(unneeded)
            raise Unobserved(trouble or "the run was not seen to use this setting")
        return ValuesInUse(setting, [one.value for one in sources.observations(name)])

    def judge(self, request: Any, evidence: ValuesInUse) -> Outcome:
        """Agree if any of the values matches, since a run may use several objects of a kind."""
        setting, values = evidence
        agrees = any(row_of(setting).in_use.matches(request, value) for value in values)
        return Outcome(agrees, "the run used " + listed(dict.fromkeys(map(shown, values))))

    def failures(self, request: Any, evidence: ValuesInUse) -> Iterable[Failure]:
        other = row_of(evidence.setting).in_use.other(request)
        yield Failure(f"a configured value of {shown(other)}", other, evidence)

    def is_final(self, sources: Sources) -> bool:
        """Call only the set-up final. An object that is built later may be one of several of its kind."""
        return finality.if_built_once(self, sources) and finality.is_at_the_start(sources)
