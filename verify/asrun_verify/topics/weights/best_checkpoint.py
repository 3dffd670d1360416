"""Checks that a run which was to keep its best weights saved those, and not the last step's."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import has_weights
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.directory import directory_of, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved, Unreadable
from asrun_verify.readers.logs import TRAINER_STATE, Log
from asrun_verify.topics.weights.checkpoints import (
    CheckpointDigests,
    Digests,
    digest_checkpoint,
    log_of_export,
)
from asrun_verify.values.numbers import finite

_NOT_READ = (Unobserved, Unreadable, OSError)


class Scores(NamedTuple):
    """The logged values of the metric that picks the best model, whether or not their steps were saved."""

    metric: str
    by_step: dict[int, float]
    """The scores of the evaluations during the training."""
    best: int
    """The step with the best score."""
    afterwards: float | None
    """The score of an evaluation after the training."""

    @property
    def last(self) -> int:
        return max(self.by_step)

    def beats(self, step: int) -> bool:
        """Tell whether this step was evaluated, and another one scored better."""
        return step in self.by_step and self.by_step[step] != self.by_step[self.best]

    def __str__(self) -> str:
        return f"the best {self.metric} was at step {self.best:,}"


def scores_of(directory: Directory, log: Log) -> Scores | None:
    """Read the scores from Trainer's own arguments and state. Return None if those do not give them all."""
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


class BestAndLast(NamedTuple):
    """The log of a run, and digests of its saved model beside those of its best and last checkpoints."""

    log: Log
    scores: Scores | None
    is_exported: bool
    """Whether the directory holds a model outside its checkpoints."""
    names_its_best: bool
    """Whether the log is a trainer_state.json, which names the best checkpoint if there is one."""
    best: CheckpointDigests | None
    last: CheckpointDigests | None
    why_no_best: str = ""

    def checkpoints_look_alike(self) -> bool:
        """Tell whether the best and the last are two checkpoints whose digests are all equal."""
        best, last = self.best, self.last
        return bool(best and last and best.folder != last.folder and best.checkpoint == last.checkpoint)


def _best_folder(directory: Directory, log: Log) -> str:
    folder = next((f for f in directory.all_checkpoints if f"/{f}".endswith(f"/{log.best}/")), None)
    if folder is None:
        raise Unobserved(
            f"the best checkpoint, {log.best}, is gone" if log.best else "the log names no best checkpoint"
        )
    return folder


def _digest_best_and_last(sources: Sources, evidence: BestAndLast) -> BestAndLast:
    """Add the digests of each checkpoint that can be read. The log may show a fault without them."""
    directory, log = directory_of(sources), evidence.log
    last = next((f for f in directory.checkpoints() if directory.all_checkpoints[f] == log.step), None)
    if last and evidence.is_exported:
        with suppress(*_NOT_READ):
            evidence = evidence._replace(last=digest_checkpoint(directory, last))
    try:
        best = _best_folder(directory, log_of_export(sources))
        sources.cite(f"folder {best}")
        if best == last and evidence.last:
            return evidence._replace(best=evidence.last)
        return evidence._replace(best=digest_checkpoint(directory, best))
    except _NOT_READ as reason:
        return evidence._replace(why_no_best=str(reason))


def _sign_of_the_last(evidence: BestAndLast) -> str | None:
    """Say what shows that a finished run kept its last weights, although an earlier step scored better."""
    log, scores, last = evidence.log, evidence.scores, evidence.last
    if not (scores and evidence.is_exported and log.summary and log.ended and scores.beats(scores.last)):
        return None
    if last:
        is_the_last = not last.different() and not evidence.checkpoints_look_alike()
        return f"the weights of {last.name}, the last checkpoint" if is_the_last else None
    if log.best is None and evidence.names_its_best:
        return "no best checkpoint in the log, so that none was loaded"
    if log.best == f"checkpoint-{log.step}":
        return f"the last checkpoint, {log.best}, as the one that was loaded"
    if scores.last == log.step and scores.afterwards == scores.by_step[log.step]:
        unique = list(scores.by_step.values()).count(scores.afterwards) == 1
        return f"the last step's {scores.metric} in the evaluation after the training" if unique else None
    return None


def _copied_during_the_run(judged: Judged[BestAndLast]) -> None:
    """Abstain if the run was not seen to finish: pushing to the Hub copies each checkpoint to the top."""
    best, log = judged.evidence.best, judged.evidence.log
    may_be_a_copy = not log.ended or directory_of(judged.sources).argument("push_to_hub")
    if best and best.different() and not log.summary and may_be_a_copy:
        raise Unobserved(
            "the weights at the top of the directory may have been copied there while the run went on"
        )


def _best_was_not_read(judged: Judged[BestAndLast]) -> None:
    if judged.evidence.best is None:
        raise Unobserved(judged.evidence.why_no_best)


def _step_of_best(judged: Judged[BestAndLast]) -> int | None:
    best = judged.evidence.best
    return directory_of(judged.sources).all_checkpoints[best.folder] if best else None


def _another_step_scored_better(judged: Judged[BestAndLast]) -> None:
    scores = judged.evidence.scores
    if scores and scores.beats(_step_of_best(judged) or 0):
        raise Unobserved(f"{judged.outcome.observed}, but {scores}")


def _last_step_was_the_best(judged: Judged[BestAndLast]) -> None:
    """Abstain if the last step was the best, or had the same score and the same weights as the best."""
    scores, step = judged.evidence.scores, judged.evidence.log.step
    is_tied = scores and step in scores.by_step and not scores.beats(step)
    if _step_of_best(judged) == step or (is_tied and judged.evidence.checkpoints_look_alike()):
        raise NeverReached("the last step was the best, so nothing had to be loaded")


class BestCheckpoint(Check[BestAndLast], frozen=True):
    """The saved weights are those of the checkpoint that the log names as the best.

    They are not the last step's where an earlier evaluation was better, even if that step was never saved.
    """

    id = "best_checkpoint"
    rules_out = "Saving the last step's weights although the best were configured."
    cannot_see = "Whether the metric is a good one, and a run whose best step is its last."
    next_step = (
        "Save at every step that is evaluated, and once more after `train()` has returned. See whether "
        "loading the best checkpoint failed."
    )
    excuses = (_copied_during_the_run,)
    doubts = (_best_was_not_read, _another_step_scored_better, _last_step_was_the_best)

    def gather(self, sources: Sources) -> BestAndLast:
        if sources.request is not True:
            raise NotApplicable("the last step's weights are the ones to be saved")
        directory, log = directory_of(sources), log_of(sources)
        home = directory.home
        is_exported = home not in directory.all_checkpoints and has_weights(directory.files, home)
        names_its_best = bool(directory.log and directory.log.path.endswith("trainer_state.json"))
        logged = BestAndLast(log, scores_of(directory, log), is_exported, names_its_best, None, None)
        return _digest_best_and_last(sources, logged)

    def judge(self, request: Any, evidence: BestAndLast) -> Outcome:
        if sign := _sign_of_the_last(evidence):
            return Outcome(False, f"{sign}; {evidence.scores}")
        if evidence.best is None:
            return Outcome(True, "no sign of the last step's weights")
        return evidence.best.outcome("best")

    def failures(self, request: Any, evidence: BestAndLast) -> Iterable[Failure]:
        best, last = evidence.best, evidence.last
        assert best
        saved = last.checkpoint if last else _after_more_steps(best.saved)
        faulty = evidence._replace(best=best._replace(saved=saved), last=last and last._replace(saved=saved))
        yield Failure("the last step's weights", request, faulty)


def _after_more_steps(digests: Digests) -> Digests:
    """Make up the last step's digests where no checkpoint has them, assuming that steps change them."""
    return {name: None if digest is None else digest + "+" for name, digest in digests.items()}
