"""Checks that a policy moved away from its reference."""

from typing import Any

from asrun_verify.checks.base import Check, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable
from asrun_verify.topics.loss.learning_signal import FEWEST_STEPS, ReferenceDistance, distance_from_reference
from asrun_verify.values.wording import counted

_ROUNDING = 5e-7
"""The rounding error of a float32 loss."""
_FOUR_DECIMALS = 5e-5
"""The rounding error of a loss that an older Trainer logged."""
_MANY_ENTRIES = 20


class LossStuck(Check[ReferenceDistance], frozen=True):
    """The loss left ln 2, and the logged reward margin left 0, in a run of five steps or more.

    DPO starts there, because the policy starts as its reference. A loss that only stays near ln 2 is not
    confirmed.
    """

    id = "loss_stuck"
    guard = True
    rules_out = "A reference model that is the policy itself, and pairs whose two answers are the same."
    cannot_see = "The same faults behind the noise of dropout."
    next_step = (
        "Score the reference with a frozen copy or with the adapter off, and compare chosen to rejected."
    )

    def gather(self, sources: Sources) -> ReferenceDistance:
        _ = sources.files  # While the run lasts, a later step may still leave ln 2.
        distance = distance_from_reference(sources)
        is_near_ln2 = min(distance.of_losses(), default=1.0) < _FOUR_DECIMALS
        is_preference = distance.logged_margin is not None or is_near_ln2
        if distance.steps < FEWEST_STEPS or not is_preference:
            raise NotApplicable("the run is too short, or its loss compares no answers")
        sources.cite("the logged losses" if distance.live_loss is None else "each backward pass")
        return distance

    def judge(self, request: Any, evidence: ReferenceDistance) -> Outcome:
        steps, live, logged, margin, entries = evidence
        if margin is not None and entries > 1 and margin < _ROUNDING:
            loss = "a loss of ln 2 and " * (logged is not None and logged < _FOUR_DECIMALS)
            return Outcome(False, f"{loss}a reward margin of 0 in all {counted(entries, 'logged step')}")
        if live is not None and live < _ROUNDING:
            return Outcome(False, f"a loss of ln 2 in every backward pass of {counted(steps, 'step')}")
        limit = _FOUR_DECIMALS if entries >= _MANY_ENTRIES else _ROUNDING
        if live is None and margin is None and entries > 1 and logged is not None and logged < limit:
            return Outcome(False, f"a loss of ln 2 in all {counted(entries, 'logged step')}")
        return Outcome(True, "a loss or a reward margin that moved")
