"""Checks that the evaluation sets are held out, and differ from each other."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.evaluation import Evaluation
from asrun_verify.checks.base import Failure
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of
from asrun_verify.context.examples import epochs_fed, note_unidentified_data
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable
from asrun_verify.values.numbers import finite

_TIMING = re.compile(r".*(runtime|_per_second|_time|num_tokens)")


class EvaluatedSets(NamedTuple):
    """The evaluations of the sets that should be held out, and the examples of the first training epoch."""

    sets: list[Evaluation]
    trained: list[int]


class HeldOut(CountsFlaws[EvaluatedSets], frozen=True):
    """Few examples of each evaluation set were also trained on. A set with "train" in its name is exempt."""

    id = "held_out"
    tolerated = 0.3
    noted = 0.02
    rules_out = "A split that was made after oversampling, or an evaluation on the training set."
    cannot_see = (
        "Near duplicates. Past 2,000 examples of a set or 500,000 of the training, it cannot confirm."
    )
    next_step = "Remove duplicates before the split, and oversample after it."

    def gather(self, sources: Sources) -> EvaluatedSets:
        sets = [one for one in probes.every(sources, Evaluation) if "train" not in one.label]
        if not sets:
            raise NotApplicable("only the training set was evaluated")
        note_unidentified_data(sources)
        sources.gap = sources.gap or next((one.skipped for one in sets if one.skipped), None)
        return EvaluatedSets(sets, epochs_fed(sources)[0].rows)

    def count(self, request: Any, evidence: EvaluatedSets) -> Fraction:
        worst = max(evidence.sets, key=lambda one: one.trained_on / max(1, one.rows))
        # Inputs from a small space, such as sums of two digits, meet again by chance.
        crowded = len(set(evidence.trained)) < len(evidence.trained) / 5
        return Fraction(
            worst.trained_on, worst.rows, f"examples of {worst.label} were also trained on", crowded
        )

    def failures(self, request: Any, evidence: EvaluatedSets) -> Iterable[Failure]:
        leaked = [replace(one, trained_on=one.rows) for one in evidence.sets]
        yield Failure("an evaluation on the training set", request, evidence._replace(sets=leaked))


class SetFingerprint(NamedTuple):
    """What an evaluation of one set can be recognised by."""

    label: str
    set_id: str
    """The set that was named. Two labels with the same id are meant to be the same set."""
    fingerprint: str | None
    """A digest of its examples, or its results. None stands for results that distinct sets could share."""


class _DistinctSets(CountsFlaws[list[SetFingerprint]], frozen=True):
    """Counts the evaluation sets that have the fingerprint of an earlier, different set."""

    guard = True
    tolerated = 0.0
    rules_out = "One loader being reused for every named set."
    next_step = "Look for a cached evaluation loader, as with persistent workers."
    what: ClassVar[str]
    example: ClassVar[str]
    """How a message names a `copy` of an `original`."""

    def count(self, request: Any, evidence: list[SetFingerprint]) -> Fraction:
        originals: dict[str, str] = {}
        earlier: dict[str, list[SetFingerprint]] = {}
        for one in evidence:
            if one.fingerprint is None:
                continue
            alike = earlier.setdefault(one.fingerprint, [])
            if original := next((other for other in alike if other.set_id != one.set_id), None):
                originals.setdefault(one.label, original.label)
            alike.append(one)
        examples = [self.example.format(copy=copy, original=label) for copy, label in originals.items()]
        return Fraction(len(originals), len(evidence), self.what, examples=examples)


class NamedSets(_DistinctSets, frozen=True):
    """Evaluation sets with different names were evaluated on different examples."""

    id = "named_sets"
    cannot_see = "Sets that were swapped, and a single set."
    what = "sets got the examples of another"
    example = "{copy}"

    def gather(self, sources: Sources) -> list[SetFingerprint]:
        evaluations = next(iter(probes.by_rank(sources, Evaluation).values()))
        sets = [SetFingerprint(one.label, one.named, one.digest) for one in evaluations if one.named]
        if len(sets) < 2:
            raise NotApplicable("there is one set")
        return sets


class SetsDiffer(_DistinctSets, frozen=True):
    """Evaluation sets with different names did not log the same loss and other results every time."""

    id = "sets_differ"
    cannot_see = "Whether one set was given under two names on purpose."
    what = "sets have exactly the results of another"
    example = "{copy} as {original}"

    def gather(self, sources: Sources) -> list[SetFingerprint]:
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
        return [SetFingerprint(name, name, _fingerprint(found)) for name, found in results.items()]


def _fingerprint(results: list[dict[str, Any]]) -> str | None:
    """Spell out a set's results, unless a loss is missing, 0 or not finite, as that of any set may be."""
    return repr(results) if all(finite(each.get("loss")) for each in results) else None


def _results_by_set(rows: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Collect each set's logged results, without timings.

    A set is recognised by a runtime of its own, which the parts of one loss do not have.
    """
    results: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        for name in (match[1] for key in row if (match := re.fullmatch(r"eval_(.+)_runtime", key))):
            prefix = f"eval_{name}_"
            own = {key.removeprefix(prefix): row[key] for key in sorted(row) if key.startswith(prefix)}
            results.setdefault(name, []).append({k: v for k, v in own.items() if not _TIMING.fullmatch(k)})
    return results
