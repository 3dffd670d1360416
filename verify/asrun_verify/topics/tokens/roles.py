"""Checks that only what the assistant says carries loss."""

from collections import Counter
from collections.abc import Iterable

from asrun_schema.probe_evidence.tokens import OtherRoles
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.wording import listed

_TURNS = {"user": "user turn", "system": "system prompt", "tool": "tool result"}
_BY_CHANCE = 0.1
"""Up to this share of a role's turns may be answers that quote the template, and so rightly carry loss."""


def _turns_of(roles: str, total: int) -> str:
    """Name some turns, as in "8 tool results". Roles that the template sets off alike are joined by `|`."""
    kinds = (_TURNS.get(role, f"`{role}` turn") + "s" * (total != 1) for role in roles.split("|"))
    return f"{total:,} " + " or ".join(kinds)


def _named(roles: Iterable[str]) -> str:
    return listed(f"`{role}`" for role in roles)


def _may_be_the_assistants(roles: str, evidence: OtherRoles) -> bool:
    return not set(roles.split("|")).isdisjoint(evidence.unsure)


def _a_role_cannot_be_told(judged: Judged[OtherRoles]) -> None:
    evidence, sources = judged.evidence, judged.sources
    if unsure := [role for role in evidence.with_loss if _may_be_the_assistants(role, evidence)]:
        sources.gap = f"{_named(unsure)} may be the assistant's own thought or call"
    elif evidence.untold:
        sources.gap = f"the turns of {_named(evidence.untold)} cannot be told from the assistant's"
    elif evidence.roles_unknown:
        sources.gap = "the conversations were not seen before they were encoded, and may have other roles"


def _some_turns_carry_loss(judged: Judged[OtherRoles]) -> None:
    if any(judged.evidence.with_loss.values()):
        judged.sources.gap = "so few may be answers that quote the template"


class OtherRolesMasked(Check[OtherRoles], frozen=True):
    """What others than the assistant say carries no loss, in any conversation that was fed.

    The roles are those that the training's data has, under whatever names. Their turns are found by the text
    that the chat template puts around them, not by its `generation` blocks.
    """

    id = "other_roles_masked"
    rules_out = (
        "Loss on tool results, system prompts or later questions, behind a first prompt that is masked."
    )
    cannot_see = (
        "A role that the template sets off like the assistant, or that may be its thought or its call of a "
        "tool, and whether all that the assistant says carries loss."
    )
    next_step = (
        "Put only the assistant's turns inside the template's `{% generation %}` blocks, and look at the "
        "labels of a collated batch that has every role."
    )
    doubts = (_some_turns_carry_loss, _a_role_cannot_be_told)

    def gather(self, sources: Sources) -> OtherRoles:
        if sources.request is not True:
            raise NotApplicable("the other roles are not to be masked")
        turns, with_loss = Counter[str](), Counter[str]()
        reports = probes.every(sources, OtherRoles)
        for report in reports:
            turns.update(report.turns)
            with_loss.update(report.with_loss)
        if not +turns:
            raise Unobserved("the turns of the texts that were fed could not be told apart")
        return OtherRoles(
            dict(+turns),
            dict(+with_loss),
            untold=sorted({role for report in reports for role in report.untold}),
            unsure=sorted({role for report in reports for role in report.unsure}),
            roles_unknown=any(report.roles_unknown for report in reports),
        )

    def judge(self, request: object, evidence: OtherRoles) -> Outcome:
        turns, with_loss = evidence.turns, evidence.with_loss
        named = {role: _turns_of(role, total) for role, total in turns.items()}
        wrong = [role for role in turns if with_loss.get(role)]
        if not wrong:
            return Outcome(True, f"no loss on {listed(named.values())}")
        observed = "loss on " + listed(f"{with_loss[role]:,} of {named[role]}" for role in wrong)
        sure = [role for role in wrong if not _may_be_the_assistants(role, evidence)]
        agrees = all(with_loss[role] <= _BY_CHANCE * turns[role] for role in sure)
        return Outcome(agrees, observed, observed if agrees else None)

    def failures(self, request: object, evidence: OtherRoles) -> Iterable[Failure]:
        for role, total in evidence.turns.items():
            faulty = OtherRoles(evidence.turns, {role: total})
            yield Failure(f"loss on all {_turns_of(role, total)}", request, faulty)
