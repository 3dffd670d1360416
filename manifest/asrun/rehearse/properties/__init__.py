"""The tests that are made inside the first trial. Each file has an `ID`, and a `run` that measures."""

from typing import Protocol

from asrun.rehearse.properties import (
    causal,
    dataset,
    documents,
    draws,
    evaluation,
    gradients,
    padding,
    probabilities,
    ranks,
    recomputed,
    rows,
    shifted,
    terms,
    unfed,
    weights,
)
from asrun.rehearse.trial.run import Run, Watch
from asrun_schema.probe_evidence.rehearsal import Rehearsed


class Test(Protocol):
    """What each file of this folder defines."""

    ID: str

    def run(self, run: Run) -> Rehearsed: ...


class TestAcrossRanks(Test, Protocol):
    """A test to which every rank gives its share. `Run.of_ranks` then has them all."""

    def share(self, run: Run) -> object: ...


ACROSS_RANKS: list[TestAcrossRanks] = [ranks, weights, unfed]
AFTER_THE_STEPS: list[Test] = [
    *ACROSS_RANKS,
    recomputed,
    terms,
    gradients,
    probabilities,
    causal,
    shifted,
    documents,
    rows,
    padding,
]
AFTER_THE_EPOCH: list[Test] = [draws, evaluation, dataset]
"""The dataset comes last, since reading it may change it."""
WATCHES: list[type[Watch]] = [
    draws.Draws,
    evaluation.Evaluations,
    gradients.Gradients,
    probabilities.Probabilities,
    ranks.Inputs,
    recomputed.Recomputations,
    terms.Terms,
    weights.Weights,
]
