"""Guards that compare a configured value with other copies of it. Every field gets them."""

from typing import Any, NamedTuple

from asrun_schema.manifest import Field
from asrun_schema.values import unpack
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.context.meaning import meant_by
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable
from asrun_verify.settings.naming.purposes import may_differ_by_rank
from asrun_verify.settings.rewrites import is_rewrite
from asrun_verify.topics.learning_rate.rate_scaling import is_scaled
from asrun_verify.values.compare import same
from asrun_verify.values.wording import shown


class Statement(NamedTuple):
    """One more copy of a configured value, and who holds it."""

    value: Any
    where: str


class Statements(NamedTuple):
    """The other copies of one setting's value."""

    setting: str
    copies: list[Statement]

    def differing(self, request: Any) -> list[Statement]:
        return [copy for copy in self.copies if not is_rewrite(self.setting, request, copy.value)]


def _is_framework_made(field: Field, resolved: dict[str, list[tuple[Any, str]]]) -> bool:
    """Tell whether a field was taken from the directory: a default, or out of a framework's own file."""
    if field.launch is not None or field.source.sha256 or field.origin == "declared":
        return False
    files = {where for statements in resolved.values() for _, where in statements}
    return field.origin == "default" or field.source.where in files


class ResolvedValue(Check[Statements], frozen=True):
    """The value that the framework resolved the setting to is the configured value, or a documented rewriting
    of it.
    """

    id = "resolved_value"
    guard = True
    rules_out = "A key that was dropped, overridden or misspelt on its way to the framework."
    cannot_see = "Whether the framework acted on the value: a resolved value never confirms."
    next_step = "Check that the key has the name that this framework reads, and that nothing overrides it."
    is_final = finality.always

    def gather(self, sources: Sources) -> Statements:
        field, resolved = sources.field, sources.context.resolved
        names = dict.fromkeys([field.name, field.setting or field.name])
        found = [statement for name in names for statement in resolved.get(name, [])]
        if not found:
            raise NotApplicable("no framework recorded the value that it resolved this setting to")
        if field.setting in ("learning_rate", "min_lr") and is_scaled(sources):
            raise NotApplicable("the script is configured to scale the learning rate")
        if _is_framework_made(field, resolved):
            raise NotApplicable("a framework wrote this value, so it is no claim of the user's")
        if not same(written := unpack(field.value), sources.request):
            found = [(sources.request if same(value, written) else value, where) for value, where in found]
        for _, where in found:
            sources.cite(f"resolved in {where}")
        return Statements(field.setting or field.name, [Statement(*each) for each in found])

    def judge(self, request: Any, evidence: Statements) -> Outcome:
        wrong = evidence.differing(request)
        value, where = (wrong or evidence.copies)[0]
        return Outcome(not wrong, f"{where} has {shown(value)}")


class RanksAsked(Check[Statements], frozen=True):
    """Every rank was configured with the same value. Seeds, devices and paths of output may differ
    by rank.
    """

    id = "ranks_asked"
    guard = True
    rules_out = "Ranks or nodes that were launched with different configs."
    cannot_see = "A rank that left no record."
    next_step = "Give every node the same config, and look for a value that depends on the rank."
    is_final = finality.always

    def gather(self, sources: Sources) -> Statements:
        name, setting = sources.field.name, sources.field.setting
        ranks = [p for p in sources.context.record.processes if name in p.requests and not p.stamp.worker]
        if len(ranks) < 2 or may_differ_by_rank(setting or name):
            raise NotApplicable("only one process configured it")
        sources.cite("each rank's configuration")
        copies = [Statement(meant_by(p.requests[name]), f"rank {p.stamp.rank}") for p in ranks]
        return Statements(setting or name, copies)

    def judge(self, request: Any, evidence: Statements) -> Outcome:
        if wrong := evidence.differing(request):
            return Outcome(False, f"{wrong[0].where} was configured with {shown(wrong[0].value)}")
        return Outcome(True, f"the same on {len(evidence.copies)} ranks")
