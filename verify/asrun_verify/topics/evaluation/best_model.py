"""Checks which evaluation was chosen as the best."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.evaluation import Metrics
from asrun_schema.probe_evidence.weights import Weights
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of, first_step, log_of
from asrun_verify.context.probes import event_steps
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.readers.logs import Log
from asrun_verify.tensors.saved_weights import exported_models
from asrun_verify.tensors.trained_model import Relation, relation, trained_model
from asrun_verify.values.numbers import finite

_MOST_RECORDED = 1000


class Ranking(NamedTuple):
    """The checkpoints that the log ranks, and the step that it names as the best."""

    values: dict[int, float]
    """The metric at each step that was evaluated and saved."""
    best: int
    greater_is_better: bool


def _saved_steps(sources: Sources, log: Log, values: dict[int, float], best: int) -> dict[int, float]:
    """Keep the values of the steps that were saved, since no other can be the best."""
    directory = directory_of(sources)
    interval = finite(directory.argument("save_steps")) or 0
    if directory.argument("save_strategy") != "steps":
        return {step: value for step, value in values.items() if step < log.step or step == best}
    return {s: value for s, value in values.items() if s == best or (interval >= 1 and s % interval == 0)}


def _arguments_are_missing(judged: Judged[Ranking]) -> None:
    if not directory_of(judged.sources).arguments:
        raise Unobserved("no arguments say which steps were saved, or which direction is better")


class BestByMetric(Check[Ranking], frozen=True):
    """The checkpoint that the log names as the best is the best by the configured metric."""

    id = "best_by_metric"
    rules_out = "Choosing by another metric, or in the wrong direction."
    cannot_see = "The difference between metrics that rank the checkpoints alike."
    next_step = "Check metric_for_best_model and greater_is_better. A resume keeps the earlier best."
    excuses = (_arguments_are_missing,)

    def gather(self, sources: Sources) -> Ranking:
        log, name = log_of(sources), sources.request
        named = re.fullmatch(r"checkpoint-(\d{1,12})", log.best or "")
        if not (isinstance(name, str) and named):
            raise NotApplicable("no checkpoint is named as the best")
        best, values = int(named[1]), log.column(name if name.startswith("eval_") else f"eval_{name}")
        if best not in values or None in map(finite, values.values()):
            raise Unobserved(f"the log has no finite {name} to rank the checkpoints by")
        directory = directory_of(sources)
        greater = directory.argument("greater_is_better")
        if not directory.arguments:
            greater = sources.setting("greater_is_better", not name.endswith("loss"))
        if not isinstance(greater, bool):
            raise Unobserved("the arguments do not say which direction is better")
        return Ranking(_saved_steps(sources, log, values, best), best, greater)

    def judge(self, request: Any, evidence: Ranking) -> Outcome:
        values, best, greater = evidence
        top = (max if greater else min)(values, key=values.__getitem__)
        better = "" if values[top] == values[best] else f", where step {top:,} has {values[top]:.6g}"
        return Outcome(not better, f"checkpoint-{best} as the best, at {values[best]:.6g}{better}")

    def failures(self, request: Any, evidence: Ranking) -> Iterable[Failure]:
        worst = (min if evidence.greater_is_better else max)(evidence.values, key=evidence.values.__getitem__)
        yield Failure("the other direction", request, evidence._replace(best=worst))


class ScoredWeights(NamedTuple):
    """The launch's evaluations, each with a digest of its weights, and the weights that it ended with."""

    evaluations: list[Metrics]
    """Those with a finite metric, in the order of their steps."""
    saved_steps: set[int]
    final: str
    metric: str
    greater_is_better: bool

    def best_of(self, evaluations: list[Metrics]) -> list[Metrics]:
        """Return all the evaluations that share the best value."""
        values = (one.values[self.metric] for one in evaluations)
        best = (max if self.greater_is_better else min)(values, default=None)
        return [one for one in evaluations if one.values[self.metric] == best]

    @property
    def best(self) -> list[Metrics]:
        return self.best_of(self.evaluations)

    @property
    def saved(self) -> list[Metrics]:
        return [one for one in self.evaluations if one.step in self.saved_steps]

    def ended_with(self, evaluations: list[Metrics]) -> bool:
        """Tell whether the final weights are those of any of these evaluations."""
        return any(one.weights == self.final for one in evaluations)

    def best_was_saved(self) -> bool:
        return any(one.step in self.saved_steps for one in self.best)

    def best_was_lost(self) -> bool:
        return not self.ended_with(self.best) and not self.best_was_saved()


def _best_may_be_in_an_earlier_launch(judged: Judged[ScoredWeights]) -> None:
    scored = judged.evidence
    if first_step(judged.sources) and not scored.ended_with(scored.evaluations):
        raise Unobserved(f"no step of this launch is the best by {scored.metric}")


def _saving_is_not_this_setting(judged: Judged[ScoredWeights]) -> None:
    """Abstain for the metric and its direction if the best step was not saved: that is not their fault."""
    if judged.evidence.best_was_lost() and judged.sources.field.setting != "load_best_model_at_end":
        raise Unobserved(judged.outcome.observed)


def _nothing_was_saved(judged: Judged[ScoredWeights]) -> None:
    scored = judged.evidence
    if not scored.saved and scored.evaluations[-1] in scored.best:
        raise NeverReached("no step was saved, and the last evaluation was the best")


def _only_a_saved_step_was_loaded(judged: Judged[ScoredWeights]) -> None:
    if judged.evidence.best_was_lost():
        raise Unobserved(f"{judged.outcome.observed}, but only the best of the saved steps could be loaded")


def _nothing_had_to_be_loaded(judged: Judged[ScoredWeights]) -> None:
    if judged.evidence.evaluations[-1] in judged.evidence.best:
        raise NeverReached("the last evaluation was the best, so nothing had to be loaded")


class BestWeights(Check[ScoredWeights], frozen=True):
    """The weights at the end of training are those of the evaluation with the best metric.

    Where that step was not saved, the last step's weights are contradicted, and those of the best saved step
    are not confirmed.
    """

    id = "best_weights"
    rules_out = "A best step that was not saved or not loaded, or was chosen by another metric or direction."
    cannot_see = "A run whose best evaluation is its last, or came in an earlier launch."
    next_step = "Save at every step that is evaluated, and check the metric's name and direction."
    excuses = (_best_may_be_in_an_earlier_launch, _saving_is_not_this_setting, _nothing_was_saved)
    doubts = (_saving_is_not_this_setting, _only_a_saved_step_was_loaded, _nothing_had_to_be_loaded)

    def gather(self, sources: Sources) -> ScoredWeights:
        if not sources.setting("load_best_model_at_end") or sources.request is None:
            raise NotApplicable("loading the best model is not configured")
        probes.ending(sources)
        scored = _scored_weights(sources)
        if not scored.evaluations:
            raise Unobserved(f"no step of this launch is the best by {scored.metric}")
        sources.gap = sources.gap or _other_weights_saved(sources)
        return scored

    def judge(self, request: Any, evidence: ScoredWeights) -> Outcome:
        best, last = evidence.best, evidence.evaluations[-1:]
        was_restored = evidence.ended_with(evidence.best_of(evidence.saved)) and not evidence.ended_with(last)
        steps = [one.step for one in evidence.evaluations if one.weights == evidence.final]
        whose = f"step {steps[0]:,}" if steps else "no evaluated step"
        unsaved = "" if evidence.best_was_saved() else ", which was not saved"
        return Outcome(
            evidence.ended_with(best) or was_restored,
            f"the weights of {whose}; the best {evidence.metric} was at step {best[0].step:,}{unsaved}",
        )

    def failures(self, request: Any, evidence: ScoredWeights) -> Iterable[Failure]:
        last = evidence.evaluations[-1]
        yield Failure("the last step's weights", request, evidence._replace(final=last.weights))


def _scored_weights(sources: Sources) -> ScoredWeights:
    """Read the evaluations that may be the best. One before the launch's first step may not."""
    metric = "eval_" + str(sources.setting("metric_for_best_model", "loss")).removeprefix("eval_")
    greater = bool(sources.setting("greater_is_better", not metric.endswith("loss")))
    saved_steps = set(event_steps(sources, "save"))
    evaluations = next(iter(probes.by_rank(sources, Metrics).values()))
    if len(evaluations) >= _MOST_RECORDED:
        raise Unobserved("the run had more evaluations than asrun records")
    scored = [
        one
        for one in sorted(evaluations, key=lambda one: one.step)
        if one.step > first_step(sources) and math.isfinite(one.values.get(metric, math.nan))
    ]
    return ScoredWeights(scored, saved_steps, probes.latest(sources, Weights).digest, metric, greater)


def _other_weights_saved(sources: Sources) -> str | None:
    """Say which saved model holds another step's weights, as when the best are loaded after the only save."""
    context = sources.context
    trained = trained_model(context.record, context.siblings)
    if trained is None or context.files is None:
        return None
    models = context.own_models or exported_models(context.files)
    paths = {relation(trained, model): model.path for model in models}
    if Relation.ON_PATH in paths and max(paths) is Relation.ON_PATH:
        return f"{paths[Relation.ON_PATH]} holds the weights of another step"
    return None
