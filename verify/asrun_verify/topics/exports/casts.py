"""Checks a recorded step that saved a model again: in another dtype, in other shards or in another format."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.merges import Comparison
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.tensors import comparison_verdicts as verdicts
from asrun_verify.topics.weights.against_base import has_gaps, is_quantised


class WeightsKept(Check[Comparison], frozen=True):
    """When the step was sealed, every element of the saved model was that of the model that it read, to
    within rounding, with no tensor lost or added. Where the base of a fine-tune is at hand, it says how much
    of the update a cast kept, and warns if that is less than half."""

    id = "weights_kept"
    rules_out = "A cast, a resharding or a new save that damages, loses or swaps a tensor."
    cannot_see = "Quantised weights, and a model that was made from several."
    next_step = "Load the model with the class that trained it, and save it without changing its weights."
    excuses = (is_quantised,)
    doubts = (has_gaps,)

    def gather(self, sources: Sources) -> Comparison:
        return probes.latest(sources, Comparison)

    def judge(self, request: Any, evidence: Comparison) -> Outcome:
        if fault := verdicts.fault_in(evidence, "the values that were read"):
            return Outcome(False, fault)
        kept, warning = verdicts.survival_in(evidence)
        observed = (
            f"the values that were read, in every element of {verdicts.tensors_compared(evidence)}{kept}"
        )
        return Outcome(True, observed, warning, verdicts.figures_of(evidence))

    def failures(self, request: Any, evidence: Comparison) -> Iterable[Failure]:
        return [Failure(name, request, damaged) for name, damaged in verdicts.with_damage(evidence)]
