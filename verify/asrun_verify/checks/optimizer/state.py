"""The optimizer's state: whether it has any, and whether a resume kept it."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.optimizer import Optimizer
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.facts import probes
from asrun_verify.facts.context import Sources
from asrun_verify.facts.optimizer import SavedOptimizer, is_idle, optimizer_of
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import counted


class OptimizerStepped(Check[SavedOptimizer], frozen=True):
    """The saved optimizer has state for at least one parameter."""

    id = "optimizer_stepped"
    guard = True
    rules_out = "An optimizer that holds only frozen or discarded parameters."
    cannot_see = "Trainable parameters that it lacks, and optimizers that keep no state."
    next_step = "Build the optimizer after the model is wrapped, frozen and moved."

    def gather(self, sources: Sources) -> SavedOptimizer:
        optimizer = optimizer_of(sources)
        sources.gap = None
        if not optimizer.states and not dig(optimizer.scheduler, "last_epoch"):
            raise NotApplicable("it may have been saved before the first update")
        return optimizer

    def judge(self, request: Any, evidence: SavedOptimizer) -> Outcome:
        held = sum(len(group["params"]) for group in evidence.groups)
        return Outcome(
            not is_idle(evidence),
            f"optimizer state for {len(evidence.states):,} of {counted(held, 'parameter')}",
        )


class StateKept(Check[tuple[int, bool]], frozen=True):
    """A launch that was configured to resume began after step 0, with the optimizer's state restored."""

    id = "state_kept"
    rules_out = "A resume that started over, or that lost the optimizer's moments."
    cannot_see = "Whether the state is that of the same checkpoint as the weights."
    next_step = "Pass the checkpoint to `train(resume_from_checkpoint=...)`, and save it with the optimizer."

    def gather(self, sources: Sources) -> tuple[int, bool]:
        launch = sources.subject.launch
        if not sources.request or launch is None:
            raise NotApplicable("no resume is configured")
        optimizer = probes.every(sources, Optimizer)[0]
        if not launch.first_step and not probes.plan(sources).can(Ability.COUNTS_STEPS):
            raise Unobserved("the loop does not number its steps, and its optimizer has none in its state")
        return launch.first_step, optimizer.has_state or not optimizer.keeps_state

    def judge(self, request: Any, evidence: tuple[int, bool]) -> Outcome:
        step, kept = evidence
        state = "" if not step else " with the optimizer's state" if kept else " with a fresh optimizer"
        return Outcome(bool(step) and kept, f"a start after step {step:,}{state}")

    def failures(self, request: Any, evidence: tuple[int, bool]) -> Iterable[Failure]:
        yield Failure("a start from step 0", request, (0, True))
        yield Failure("a fresh optimizer", request, (evidence[0], False))
