"""Whether the config's keys will be checked, judged before the launch."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from asrun_schema.manifest import Field, Paired, Unpaired, Waived
from asrun_verify.checks import resolve
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.values.wording import counted, listed


def can_be_confirmed(field: Field) -> bool:
    """Tell whether a field is paired with a check that is more than a guard."""
    refs = field.pairing.checks if isinstance(field.pairing, Paired) else []
    return any(not resolve(ref).is_guard() for ref in refs)


def _nothing_is_required(judged: Judged[list[Field]]) -> None:
    """Abstain on a config with no pair, which is a fault only if the policy requires one of its keys."""
    if isinstance(judged.check, PairingAudit) and not judged.check.unmet(judged.evidence):
        raise Unobserved("no key of the config has a pair, so the run would confirm none")


class PairingAudit(Check[list[Field]], frozen=True):
    """The run will observe some of the config's keys, and every one of them that the policy requires.

    The config's keys are the fields that come from the same file as this one.
    """

    id = "pairing_audit"
    rules_out = "Learning only after the run that nothing was put in place to see a required setting."
    cannot_see = "Whether the probes will fire, and pairs that the script itself declares."
    next_step = "Give the key its conventional name, or pair it in the policy."
    excuses = (_nothing_is_required,)

    require: list[str] = []

    def gather(self, sources: Sources) -> list[Field]:
        own = sources.field
        return [key for key in sources.context.fields if key.name != own.name and key.source == own.source]

    def unmet(self, keys: list[Field]) -> list[str]:
        """Name the required keys that no check could confirm, those with a waiver last."""
        required = [key for key in keys if {key.name, key.setting} & set(self.require)]
        required.sort(key=lambda key: isinstance(key.pairing, Waived))
        return [key.name for key in required if not can_be_confirmed(key)]

    def judge(self, request: Any, evidence: list[Field]) -> Outcome:
        if unmet := self.unmet(evidence):
            return Outcome(False, f"the policy requires {listed(unmet)}, which no check could confirm")
        paired = sum(map(can_be_confirmed, evidence))
        waived = sum(isinstance(key.pairing, Waived) for key in evidence)
        total, bare = counted(len(evidence), "key"), len(evidence) - paired - waived
        return Outcome(paired > 0, f"of {total}, {paired} paired, {waived} waived, {bare} with no pair")

    def failures(self, request: Any, evidence: list[Field]) -> Iterable[Failure]:
        yield Failure(
            "a config with no pair", request, [replace(key, pairing=Unpaired()) for key in evidence]
        )
