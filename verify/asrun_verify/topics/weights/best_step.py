"""Which of the logged evaluations was the best, whether or not its step was saved."""

from typing import Any, NamedTuple

from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.readers.logs import TRAINER_STATE, Log
from asrun_verify.values.numbers import finite


class Scores(NamedTuple):
    metric: str
    by_step: dict[int, float]
    """Of the evaluations during the training."""
    best: int
    afterwards: float | None
    """Of an evaluation after it."""

    @property
    def last(self) -> int:
        return max(self.by_step)

    def beats(self, step: int) -> bool:
        return step in self.by_step and self.by_step[step] != self.by_step[self.best]

    def __str__(self) -> str:
        return f"the best {self.metric} was at step {self.best:,}"


def scores_of(directory: Directory, log: Log) -> Scores | None:
    """None unless the Trainer's own arguments and state tell."""
    name, greater = directory.argument("metric_for_best_model"), directory.argument("greater_is_better")
    if not isinstance(name, str) or not isinstance(greater, bool) or log.format != TRAINER_STATE:
        return None
    metric = "eval_" + name.removeprefix("eval_")
    end = next((index for index, row in enumerate(log.rows) if row is log.summary), len(log.rows))
    during = {row["step"]: finite(row[metric]) for row in log.rows[:end] if metric in row and row["step"]}
    values = {step: value for step, value in during.items() if value is not None}
    if not values or len(values) < len(during):
        return None
    later: list[dict[str, Any]] = [*log.rows[end:], directory.mapping("eval_results.json")]
    afterwards = next((finite(row[metric]) for row in later if metric in row), None)
    return Scores(metric, values, (max if greater else min)(values, key=values.__getitem__), afterwards)
