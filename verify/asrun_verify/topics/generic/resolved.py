"""Guards that compare a configured value with other copies of it. Every field gets them."""

import re
from typing import Any

from asrun_schema.manifest import Field
from asrun_schema.values import unpack
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.context.meaning import meant_by
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable
from asrun_verify.settings.rewrites import is_rewrite
from asrun_verify.topics.learning_rate.rate_scaling import is_scaled
from asrun_verify.values.compare import same
from asrun_verify.values.wording import shown

_PLACE = re.compile(r"((local|node|machine|global)_)?rank|device|gpu(_id)?|argument \d+")
Statements = tuple[str, list[tuple[Any, str]]]


def _is_framework_made(asked: Field, resolved: dict[str, list[tuple[Any, str]]]) -> bool:
    """A field that was taken from the directory: a default, or out of one of the frameworks' own files."""
    if asked.launch is not None or asked.source.sha256 or asked.origin == "declared":
        return False
    files = {where for statements in resolved.values() for _, where in statements}
    return asked.origin == "default" or asked.source.where in files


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
        asked, resolved = sources.field, sources.subject.resolved
        names = dict.fromkeys([asked.name, asked.setting or asked.name])
        found = [statement for name in names for statement in resolved.get(name, [])]
        if not found:
            raise NotApplicable("no framework recorded the value that it resolved this setting to")
        if asked.setting in ("learning_rate", "min_lr") and is_scaled(sources):
            raise NotApplicable("the script was asked to scale the learning rate")
        if _is_framework_made(asked, resolved):
            raise NotApplicable("a framework wrote this value, so it is no claim of the user's")
        if not same(typed := unpack(asked.value), sources.request):
            found = [(sources.request if same(value, typed) else value, where) for value, where in found]
        for _, where in found:
            sources.cite(f"resolved in {where}")
        return asked.setting or asked.name, found

    def judge(self, request: Any, evidence: Statements) -> Outcome:
        setting, statements = evidence
        wrong = [(value, where) for value, where in statements if not is_rewrite(setting, request, value)]
        value, where = (wrong or statements)[0]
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
        ranks = [p for p in sources.subject.record.processes if name in p.requests and not p.stamp.worker]
        by_rank = any(
            word in (setting or name).lower() for word in ("seed", "device_map", "_dir", "run_name")
        )
        if len(ranks) < 2 or by_rank or _PLACE.fullmatch((setting or name).rpartition(".")[2]):
            raise NotApplicable("only one process configured it")
        sources.cite("each rank's configuration")
        return setting or name, [(meant_by(p.requests[name]), f"rank {p.stamp.rank}") for p in ranks]

    def judge(self, request: Any, evidence: Statements) -> Outcome:
        for value, rank in evidence[1]:
            if not is_rewrite(evidence[0], request, value):
                return Outcome(False, f"{rank} was configured with {shown(value)}")
        return Outcome(True, f"the same on {len(evidence[1])} ranks")
