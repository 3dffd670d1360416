"""Which evaluation was chosen as the best."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.evaluation import Metrics
from asrun_schema.probe_evidence.weights import Weights
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.facts import probes
from asrun_verify.facts.context import Sources
from asrun_verify.facts.directory import directory_of, log_of
from asrun_verify.facts.probes import event_steps
from asrun_verify.readers.logs import Log
from asrun_verify.values.numbers import finite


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
    candidates: list[Metrics]
    final: str
    metric: str
    greater: bool


class BestWeights(Check[Choice], frozen=True):
    """The weights at the end of training are those of the evaluation with the best metric, among the
    saved steps."""

    id = "best_weights"
    rules_out = "A best checkpoint that was not loaded, or was chosen by another metric or direction."
    cannot_see = "A run whose best evaluation is its last, or came in an earlier launch."
    next_step = "Save at every step that is evaluated, and check the metric's name and direction."

    def gather(self, sources: Sources) -> Choice:
        if not sources.setting("load_best_model_at_end") or sources.request is None:
            raise NotApplicable("loading the best model is not configured")
        probes.ending(sources)
        metric = "eval_" + str(sources.setting("metric_for_best_model", "loss")).removeprefix("eval_")
        greater = bool(sources.setting("greater_is_better", not metric.endswith("loss")))
        saved, evaluations = (
            event_steps(sources, "save"),
            next(iter(probes.by_rank(sources, Metrics).values())),
        )
        candidates = [
            m for m in evaluations if m.step in saved and math.isfinite(m.values.get(metric, math.nan))
        ]
        choice = Choice(candidates, probes.latest(sources, Weights).digest, metric, greater)
        resumed = sources.subject.launch and sources.subject.launch.first_step
        if not candidates or (resumed and choice.final not in [m.weights for m in candidates]):
            raise Unobserved(f"no saved step of this launch is the best by {metric}")
        return choice

    def judge(self, request: Any, evidence: Choice) -> Outcome:
        candidates, final, metric, greater = evidence
        best = (max if greater else min)(m.values[metric] for m in candidates)
        held = [m for m in candidates if m.weights == final]
        step = next(m.step for m in candidates if m.values[metric] == best)
        whose = f"step {held[0].step:,}" if held else "no saved step"
        return Outcome(
            any(m.values[metric] == best for m in held),
            f"the weights of {whose}; the best {metric} was at step {step:,}",
        )

    def failures(self, request: Any, evidence: Choice) -> Iterable[Failure]:
        yield Failure(
            "the last step's weights", request, evidence._replace(final=evidence.candidates[-1].weights)
        )
