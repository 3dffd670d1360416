"""Whether the evaluation sets are held out, and differ from each other."""

import re
from itertools import combinations
from typing import Any

from asrun_schema.probe_evidence.evaluation import Evaluation
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of
from asrun_verify.context.examples import doubt_named_data, examples_by_epoch
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable
from asrun_verify.values.numbers import finite

_TIMING = re.compile(r".*(runtime|_per_second|_time|num_tokens)")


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
        doubt_named_data(sources)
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


class SetsDiffer(FractionCheck, frozen=True):
    """Evaluation sets with different names did not log the same loss and other results every time."""

    id = "sets_differ"
    guard = True
    tolerated = 0.0
    rules_out = "One loader being reused for every named set."
    cannot_see = "Whether one set was given under two names on purpose."
    next_step = NamedSets.next_step

    def gather(self, sources: Sources) -> Fraction:
        if any(one.named for one in probes.maybe(sources, Evaluation)):
            raise NotApplicable("the examples themselves were seen")
        directory = directory_of(sources)
        rows = directory.log.fact.rows if directory.log else []
        where = directory.log.path if directory.log else ""
        if len(results := _results_by_set(rows)) < 2:
            where = "eval_results.json"
            results = _results_by_set([directory.mapping(where)])
        if len(results) < 2:
            raise NotApplicable("there is one set")
        sources.cite(f"file {where}")
        first: dict[str, str] = {}
        copies = [
            f"{name} as {original}"
            for name, found in results.items()
            if all(finite(each.get("loss")) for each in found)
            and (original := first.setdefault(repr(found), name)) != name
        ]
        return Fraction(
            len(copies), len(results), "sets have exactly the results of another", examples=copies
        )


def _results_by_set(rows: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Each set has a runtime of its own, which the parts of one loss have not."""
    results: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        for name in (match[1] for key in row if (match := re.fullmatch(r"eval_(.+)_runtime", key))):
            prefix = f"eval_{name}_"
            own = {key.removeprefix(prefix): row[key] for key in sorted(row) if key.startswith(prefix)}
            results.setdefault(name, []).append({k: v for k, v in own.items() if not _TIMING.fullmatch(k)})
    return results
