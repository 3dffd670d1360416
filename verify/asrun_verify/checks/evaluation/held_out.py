"""Whether the evaluation sets are held out, and differ from each other."""

from itertools import combinations

from asrun_schema.probe_evidence.evaluation import Evaluation
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.errors import NotApplicable
from asrun_verify.facts import probes
from asrun_verify.facts.context import Sources
from asrun_verify.facts.examples import examples_by_epoch


class HeldOut(FractionCheck, frozen=True):
    """Few examples of each evaluation set were also trained on. A set with "train" in its name is exempt."""

    id = "held_out"
    tolerated = 0.3
    noted = 0.02
    rules_out = "A split that was made after oversampling, or an evaluation on the training set."
    cannot_see = "Near duplicates, and examples past the first 2,000 of a set or 500,000 of the training."
    next_step = "Remove duplicates before the split, and oversample after it."

    def gather(self, sources: Sources) -> Fraction:
        sets = [one for one in probes.every(sources, Evaluation) if "train" not in one.label]
        if not sets:
            raise NotApplicable("only the training set was evaluated")
        worst = max(sets, key=lambda one: one.trained_on / max(1, one.rows))
        rows = next(iter(examples_by_epoch(sources).values()))[0].rows
        # Inputs from a small space, such as sums of two digits, meet again by chance.
        crowded = len(set(rows)) < len(rows) / 5
        return Fraction(
            worst.trained_on, worst.rows, f"examples of {worst.label} were also trained on", crowded
        )


class NamedSets(FractionCheck, frozen=True):
    """Evaluation sets with different names were evaluated on different examples."""

    id = "named_sets"
    guard = True
    tolerated = 0.0
    rules_out = "One loader being reused for every named set."
    cannot_see = "Sets that were swapped, and a single set."
    next_step = "Look for a cached evaluation loader, as with persistent workers."

    def gather(self, sources: Sources) -> Fraction:
        sets = [one for one in next(iter(probes.by_rank(sources, Evaluation).values())) if one.named]
        if len(sets) < 2:
            raise NotApplicable("there is one set")
        twins = [(a, b) for a, b in combinations(sets, 2) if a.digest == b.digest and a.named != b.named]
        names = list(dict.fromkeys(b.label for _, b in twins))
        return Fraction(len(names), len(sets), "sets got the examples of another", examples=names)
