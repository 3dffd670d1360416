"""Checks that only what the assistant says carries loss."""

from collections import Counter
from collections.abc import Iterable

from asrun_schema.probe_evidence.tokens import OtherRoles
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.wording import counted, listed

_TURNS = {"user": "user turn", "system": "system prompt", "tool": "tool result"}
_BY_CHANCE = 0.1
"""Up to this share of a role's turns may be answers that quote the template, and so rightly carry loss."""


def _some_turns_carry_loss(judged: Judged[OtherRoles]) -> None:
    if any(judged.evidence.with_loss.values()):
        judged.sources.gap = "so few may be answers that quote the template"


class OtherRolesMasked(Check[OtherRoles], frozen=True):
    """What the user, the system and tools say carries no loss, in any conversation that was fed.

    Their turns are found by the text that the chat template puts around them, not by its `generation` blocks.
    """

    id = "other_roles_masked"
    rules_out = (
        "Loss on tool results, system prompts or later questions, behind a first prompt that is masked."
    )
    cannot_see = "Roles other than these three, and whether all that the assistant says carries loss."
    next_step = (
        "Put only the assistant's turns inside the template's `{% generation %}` blocks, and look at the "
        "labels of a collated batch that has every role."
    )
    doubts = (_some_turns_carry_loss,)

    def gather(self, sources: Sources) -> OtherRoles:
        if sources.request is not True:
            raise NotApplicable("the other roles are not to be masked")
        turns, with_loss = Counter[str](), Counter[str]()
        for report in probes.every(sources, OtherRoles):
            turns.update(report.turns)
            with_loss.update(report.with_loss)
        if not +turns:
            raise Unobserved("the turns of the texts that were fed could not be told apart")
        return OtherRoles(dict(+turns), dict(+with_loss))

    def judge(self, request: object, evidence: OtherRoles) -> Outcome:
        turns, with_loss = evidence.turns, evidence.with_loss
        named = {role: counted(total, _TURNS.get(role, "turn")) for role, total in turns.items()}
        wrong = [role for role in turns if with_loss.get(role)]
        if not wrong:
            return Outcome(True, f"no loss on {listed(named.values())}")
        observed = "loss on " + listed(f"{with_loss[role]:,} of {named[role]}" for role in wrong)
        agrees = all(with_loss[role] <= _BY_CHANCE * turns[role] for role in wrong)
        return Outcome(agrees, observed, observed if agrees else None)

    def failures(self, request: object, evidence: OtherRoles) -> Iterable[Failure]:
        for role, total in evidence.turns.items():
            faulty = OtherRoles(evidence.turns, {role: total})
            yield Failure(f"loss on every {_TURNS.get(role, 'turn')}", request, faulty)
