"""Whether the config's keys will be checked, judged before the launch."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.manifest import Field, Paired, Waived
from asrun_verify.checks import resolve
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.values.wording import counted, listed


class Keys(NamedTuple):
    paired: list[Field]
    waived: list[Field]
    bare: list[Field]


def can_be_confirmed(asked: Field) -> bool:
    refs = asked.pairing.checks if isinstance(asked.pairing, Paired) else []
    return any(not resolve(ref).is_guard() for ref in refs)


class PairingAudit(Check[Keys], frozen=True):
    """The run will observe some of the config's keys, and every one of them that the policy requires.

    The config's keys are the fields that come from the same file as this one.
    """

    id = "pairing_audit"
    rules_out = "Learning only after the run that nothing was put in place to see a required setting."
    cannot_see = "Whether the probes will fire, and pairs that the script itself declares."
    next_step = "Give the key its conventional name, or pair it in the policy."

    require: list[str] = []

    def gather(self, sources: Sources) -> Keys:
        keys = Keys([], [], [])
        for asked in sources.subject.fields:
            if asked.name != sources.field.name and asked.source == sources.field.source:
                waived = isinstance(asked.pairing, Waived)
                (keys.paired if can_be_confirmed(asked) else keys.waived if waived else keys.bare).append(
                    asked
                )
        if not keys.paired and not self._unmet(keys):
            raise Unobserved("no key of the config has a pair, so the run would confirm none")
        return keys

    def _unmet(self, keys: Keys) -> list[str]:
        return [a.name for a in keys.bare + keys.waived if {a.name, a.setting} & set(self.require)]

    def judge(self, request: Any, evidence: Keys) -> Outcome:
        if unmet := self._unmet(evidence):
            return Outcome(False, f"the policy requires {listed(unmet)}, which no check could confirm")
        paired, waived, bare = map(len, evidence)
        total = counted(paired + waived + bare, "key")
        return Outcome(paired > 0, f"of {total}, {paired} paired, {waived} waived, {bare} with no pair")

    def failures(self, request: Any, evidence: Keys) -> Iterable[Failure]:
        yield Failure("a config with no pair", request, Keys([], [], evidence.paired))
