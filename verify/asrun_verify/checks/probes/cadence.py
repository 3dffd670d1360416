"""When Trainer logged and evaluated, and which evaluation its final weights come from."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema import probe_evidence as seen
from asrun_verify import sightings as probes
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.readers.logs import finite
from asrun_verify.subject import Sources
from asrun_verify.wording import counted, listed

_MOST_STEPS = 100_000


def _steps_of(sources: Sources, kind: str) -> list[int]:
    runs = probes.latest(sources, seen.Event).steps.get(kind, [])
    return [
        first + stride * index for first, stride, count in runs for index in range(min(count, _MOST_STEPS))
    ]


class Timetable(NamedTuple):
    setting: str
    steps: list[int]
    first: int
    last: int
    planned: int
    epochs: float


class Cadence(Check[Timetable], frozen=True):
    """Trainer logged, or evaluated, at the steps that the request calls for. `kind` is `log` or `eval`.

    A callback may add further ones.
    """

    id = "cadence"
    rules_out = "An interval, a delay or a strategy that was ignored, as after a resume."
    cannot_see = "An interval that is longer than the run."
    next_step = "A resume keeps the checkpoint's intervals; check also that the strategy is `steps`."

    kind: str

    def gather(self, sources: Sources) -> Timetable:
        setting, request, plan = sources.field.setting or "", sources.request, probes.plan(sources)
        if not request or request == "no" or sources.field.origin == "default":
            raise NotApplicable("nothing is asked")
        if plan.framework != "transformers":
            raise Unobserved("only Trainer's logging and evaluation are watched")
        ending, numbers = probes.ending(sources), sources.steps()[0].numbers
        times = Timetable(
            setting,
            _steps_of(sources, self.kind),
            numbers[0],
            numbers[-1],
            plan.total_steps or 1,
            ending.epochs or 0,
        )
        strategy = sources.setting(f"{'eval' if self.kind == 'eval' else 'logging'}_strategy")
        if setting.endswith("_steps"):
            delay = finite(sources.setting("eval_delay")) or 0 if self.kind == "eval" else 0
            times = times._replace(first=max(times.first, math.ceil(delay)))
            if (
                not _due(request, times)
                or (strategy != "steps" and self.kind == "log")
                or strategy == "epoch"
            ):
                raise Unobserved("the run has no step at which it applies")
        elif not times.steps and setting not in ("eval_on_start", "logging_first_step"):
            raise Unobserved("the run has no step at which it applies")
        elif setting == "logging_first_step" and times.first > 1:
            raise NotApplicable("the launch resumed")
        return times

    def judge(self, request: Any, evidence: Timetable) -> Outcome:
        setting, steps = evidence.setting, evidence.steps
        if setting.endswith("_steps"):
            agrees = set(_due(request, evidence)) <= set(steps)
        elif setting in ("eval_on_start", "logging_first_step"):
            agrees = evidence.first - (setting == "eval_on_start") in steps
        elif setting == "eval_delay":
            agrees = bool(steps) and not any(0 < step < min(float(request), evidence.last) for step in steps)
        else:
            agrees = len(steps) >= (
                max(1, int(evidence.epochs) - 1) if request == "epoch" and evidence.first == 1 else 1
            )
        return Outcome(
            agrees, f"{counted(len(steps), self.kind)}, after steps {listed(map(str, steps)) or 'none'}"
        )

    def failures(self, request: Any, evidence: Timetable) -> Iterable[Failure]:
        yield Failure("a run that never did it", request, evidence._replace(steps=[]))


def _due(request: Any, times: Timetable) -> range:
    interval = math.ceil(float(request) * times.planned) if float(request) < 1 else int(float(request))
    return range(
        -(-times.first // interval) * interval, min(times.last, interval * _MOST_STEPS) + 1, interval
    )


class Choice(NamedTuple):
    candidates: list[seen.Metrics]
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
            raise NotApplicable("the best model is not asked for")
        probes.ending(sources)
        metric = "eval_" + str(sources.setting("metric_for_best_model", "loss")).removeprefix("eval_")
        greater = bool(sources.setting("greater_is_better", not metric.endswith("loss")))
        saved, evaluations = (
            _steps_of(sources, "save"),
            next(iter(probes.by_rank(sources, seen.Metrics).values())),
        )
        candidates = [
            m for m in evaluations if m.step in saved and math.isfinite(m.values.get(metric, math.nan))
        ]
        choice = Choice(candidates, probes.latest(sources, seen.Weights).digest, metric, greater)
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
