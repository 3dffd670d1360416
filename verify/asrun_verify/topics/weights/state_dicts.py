"""Checks that a state dict which was kept for later did not go on changing with the model."""

from typing import Any

from asrun_schema.probe_evidence.weights import SaveCall, StaleStateDict
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable


class StateCopied(Check[list[StaleStateDict]], frozen=True):
    """Each state dict that was put aside, and loaded or saved after further steps, was a copy."""

    id = "state_copied"
    guard = True
    rules_out = "A best model that is kept as `model.state_dict()`, which goes on changing with the model."
    cannot_see = (
        "A best step that is the last one, and tensors that were taken out of the dict in another way."
    )
    next_step = "Keep `copy.deepcopy(model.state_dict())`."

    def gather(self, sources: Sources) -> list[StaleStateDict]:
        if not probes.maybe(sources, SaveCall) and not probes.maybe(sources, StaleStateDict):
            raise NotApplicable("nothing was saved or restored")
        sources.cite("seen in the state dict")
        return probes.maybe(sources, StaleStateDict)

    def judge(self, request: Any, evidence: list[StaleStateDict]) -> Outcome:
        if not evidence:
            return Outcome(True, "no state dict was used after the model had moved on")
        taken, used = evidence[0].taken, evidence[0].used
        return Outcome(False, f"a state dict from step {taken:,} that held the weights of step {used:,}")
