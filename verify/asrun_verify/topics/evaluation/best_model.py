"""Which evaluation was chosen as the best."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.evaluation import Metrics
from asrun_schema.probe_evidence.weights import Weights
from asrun_verify.checks.base import Check, Failure, Outcome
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
    values: dict[int, float]
    """The metric at each step that was evaluated and saved."""
    best: int
    greater_is_better: bool


def _saved_steps(sources: Sources, log: Log, values: dict[int, float], best: int) -> dict[int, float]:
    """Only a step that was saved can be the best."""
    directory = directory_of(sources)
    interval = finite(directory.argument("save_steps")) or 0
    if directory.argument("save_strategy") != "steps":
        return {step: value for step, value in values.items() if step < log.step or step == best}
    return {s: value for s, value in values.items() if s == best or (interval >= 1 and s % interval == 0)}


class BestByMetric(Check[Ranking], frozen=True):
    """The checkpoint that the log names as the best is the best by the configured metric."""

    id = "best_by_metric"
    rules_out = "Choosing by another metric, or in the wrong direction."
    cannot_see = "The difference between metrics that rank the checkpoints alike."
    next_step = "Check metric_for_best_model and greater_is_better. A resume keeps the earlier best."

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
        ranking = Ranking(_saved_steps(sources, log, values, best), best, greater)
        if not directory.arguments and not self.judge(name, ranking).agrees:
            raise Unobserved("no arguments say which steps were saved, or which direction is better")
        return ranking

    def judge(self, request: Any, evidence: Ranking) -> Outcome:
        values, best, greater = evidence
        top = (max if greater else min)(values, key=values.__getitem__)
        better = "" if values[top] == values[best] else f", where step {top:,} has {values[top]:.6g}"
        return Outcome(not better, f"checkpoint-{best} as the best, at {values[best]:.6g}{better}")

    def failures(self, request: Any, evidence: Ranking) -> Iterable[Failure]:
        yield Failure("the other direction", request, evidence._replace(greater_is_better=not evidence[2]))


class Choice(NamedTuple):
    saved: list[Metrics]
    unsaved: list[Metrics]
    final: str
    metric: str
    greater: bool

    def best_of(self, evaluations: list[Metrics]) -> list[Metrics]:
        """All that share the best value."""
        best = (max if self.greater else min)((m.values[self.metric] for m in evaluations), default=None)
        return [m for m in evaluations if m.values[self.metric] == best]

    @property
    def evaluations(self) -> list[Metrics]:
        return sorted(self.saved + self.unsaved, key=lambda m: m.step)

    def holds(self, evaluations: list[Metrics]) -> bool:
        return any(m.weights == self.final for m in evaluations)


class BestWeights(Check[Choice], frozen=True):
    """The weights at the end of training are those of the evaluation with the best metric.

    Where that step was not saved, the last step's weights are contradicted, and those of the best saved step
    are not confirmed.
    """

    id = "best_weights"
    rules_out = "A best step that was not saved or not loaded, or was chosen by another metric or direction."
    cannot_see = "A run whose best evaluation is its last, or came in an earlier launch."
    next_step = "Save at every step that is evaluated, and check the metric's name and direction."

    def gather(self, sources: Sources) -> Choice:
        if not sources.setting("load_best_model_at_end") or sources.request is None:
            raise NotApplicable("loading the best model is not configured")
        probes.ending(sources)
        choice = _choice(sources)
        if not choice.evaluations or (first_step(sources) and not choice.holds(choice.evaluations)):
            raise Unobserved(f"no step of this launch is the best by {choice.metric}")
        best, outcome = choice.best_of(choice.evaluations), self.judge(sources.request, choice)
        if not choice.holds(best) and not any(m in choice.saved for m in best):
            if sources.field.setting != "load_best_model_at_end":
                raise Unobserved(outcome.observed)
            if not choice.saved and best[-1] is choice.evaluations[-1]:
                raise NeverReached("no step was saved, and the last evaluation was the best")
            if outcome.agrees:
                sources.gap = "only the best of the saved steps could be loaded"
        sources.gap = sources.gap or _other_weights_saved(sources)
        return choice

    def judge(self, request: Any, evidence: Choice) -> Outcome:
        best, held = (
            evidence.best_of(evidence.evaluations),
            [m for m in evidence.evaluations if m.weights == evidence.final],
        )
        was_restored = evidence.holds(evidence.best_of(evidence.saved)) and not evidence.holds(
            evidence.evaluations[-1:]
        )
        whose = f"step {held[0].step:,}" if held else "no evaluated step"
        unsaved = "" if any(m in evidence.saved for m in best) else ", which was not saved"
        return Outcome(
            evidence.holds(best) or was_restored,
            f"the weights of {whose}; the best {evidence.metric} was at step {best[0].step:,}{unsaved}",
        )

    def failures(self, request: Any, evidence: Choice) -> Iterable[Failure]:
        last = evidence.evaluations[-1]
        if last in evidence.best_of(evidence.evaluations):
            raise NeverReached("the last evaluation was the best, so nothing had to be loaded")
        yield Failure("the last step's weights", request, evidence._replace(final=last.weights))


def _choice(sources: Sources) -> Choice:
    """An evaluation before the launch's first step is no candidate."""
    metric = "eval_" + str(sources.setting("metric_for_best_model", "loss")).removeprefix("eval_")
    greater = bool(sources.setting("greater_is_better", not metric.endswith("loss")))
    steps, evaluations = (
        set(event_steps(sources, "save")),
        next(iter(probes.by_rank(sources, Metrics).values())),
    )
    scored = [
        m
        for m in evaluations
        if m.step > first_step(sources) and math.isfinite(m.values.get(metric, math.nan))
    ]
    if len(evaluations) >= _MOST_RECORDED:
        raise Unobserved("the run had more evaluations than asrun records")
    saved, unsaved = [m for m in scored if m.step in steps], [m for m in scored if m.step not in steps]
    return Choice(saved, unsaved, probes.latest(sources, Weights).digest, metric, greater)


def _other_weights_saved(sources: Sources) -> str | None:
    """The best weights may be loaded after the only save."""
    launch = sources.subject
    trained = trained_model(launch.record, launch.siblings)
    if trained is None or launch.files is None:
        return None
    kinds = {
        relation(trained, model): model.path for model in launch.own_models or exported_models(launch.files)
    }
    if Relation.ON_PATH in kinds and max(kinds) is Relation.ON_PATH:
        return f"{kinds[Relation.ON_PATH]} holds the weights of another step"
    return None
