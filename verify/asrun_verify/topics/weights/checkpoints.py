"""The saved weights, compared with the checkpoint that they should be."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from asrun_verify.artifacts.run_directory import Directory, begins
from asrun_verify.artifacts.weights import NAMES, Stored, entry_of, has_weights, stored
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.directory import directory_of, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.readers.logs import Log
from asrun_verify.topics.weights.best_step import Scores, scores_of
from asrun_verify.values.wording import counted, listed

SAMPLE = 8 << 10
MOST_TENSORS = 400
_LATE = 0.8
"""Past this share of a run, a decayed learning rate may correctly leave 16-bit weights as they are."""


class CheckpointMatch(NamedTuple):
    folder: str
    role: str
    compared: int
    different: list[str]
    lost: list[str]
    """An adapter's tensors that only the checkpoint has."""


def _sample(directory: Directory, tensors: list[Stored]) -> list[int]:
    """A training step changes a tensor throughout, so its start, middle and end tell steps apart."""
    samples = {}
    for path in {one.path for one in tensors}:
        with directory.files.tree.open(path) as file:
            for tensor in (one.tensor for one in tensors if one.path == path):
                size, parts = min(SAMPLE, tensor.end - tensor.start), []
                for start in sorted(
                    {tensor.start, (tensor.start + tensor.end - size) // 2, tensor.end - size}
                ):
                    file.seek(start)
                    parts.append(file.read(size))
                samples[tensor.name] = hash(b"".join(parts))
    return [samples[one.tensor.name] for one in tensors]


def _compare(directory: Directory, folder: str, role: str) -> CheckpointMatch:
    files, home = directory.files, directory.home
    kind = next((k for k in NAMES if entry_of(files, home, k) and entry_of(files, folder, k)), None)
    if kind is None:
        raise Unobserved(f"{folder} has no weights of the same kind as the saved model")
    ours, theirs = stored(files, home, kind), stored(files, folder, kind)
    names = [name for name in ours if name in theirs and _form(ours[name]) == _form(theirs[name])]
    if 2 * len(names) <= len(ours):
        raise Unobserved(f"the tensors of {folder} have other names, shapes or dtypes")
    names = names[:: 1 + len(names) // MOST_TENSORS]
    samples = (_sample(directory, [side[name] for name in names]) for side in (ours, theirs))
    different = [name for name, left, right in zip(names, *samples, strict=True) if left != right]
    lost = [name for name in theirs if name not in ours and ".lora_" in name]
    return CheckpointMatch(folder, role, len(names), different, lost)


def _form(one: Stored) -> tuple[str, tuple[int, ...]]:
    return one.tensor.dtype, one.tensor.shape


def _best(directory: Directory, log: Log) -> str:
    folder = next((f for f in directory.all_checkpoints if f"/{f}".endswith(f"/{log.best}/")), None)
    if folder is None:
        raise Unobserved(
            f"the best checkpoint, {log.best}, is gone" if log.best else "the log names no best checkpoint"
        )
    return folder


def _exported(sources: Sources) -> tuple[Directory, Log]:
    directory = directory_of(sources)
    if not directory.all_checkpoints or directory.home in directory.all_checkpoints:
        raise Unobserved("the directory does not have both a saved model and a checkpoint")
    log = log_of(sources)
    if not log.ended and not directory.argument("load_best_model_at_end"):
        raise Unobserved("the log does not reach the end of the run")
    if "schedule_free" in str(directory.argument("optim")):
        raise Unobserved(
            "a schedule-free optimizer saves different weights in the final model than in its checkpoints"
        )
    return directory, log


def _outcome(evidence: CheckpointMatch) -> Outcome:
    folder, role, compared, different, lost = evidence
    name = f"{folder.rstrip('/')}, the {role} checkpoint"
    if lost:
        return Outcome(
            False, f"weights that lack {counted(len(lost), 'tensor')} of {name}: {listed(lost, 2)}"
        )
    if different:
        return Outcome(
            False, f"weights that differ from {name}, in {len(different):,} of {counted(compared, 'tensor')}"
        )
    return Outcome(True, f"the weights of {name}")


def _step_of(directory: Directory, folder: str) -> int:
    """Read a checkpoint's step from its name or, for the Hub's `last-checkpoint`, from its log."""
    if step := directory.all_checkpoints[folder]:
        return step
    return state.fact.step if (state := directory.state_in([folder])) else 0


class LastCheckpoint(Check[CheckpointMatch], frozen=True):
    """The saved weights are those of the checkpoint of the run's last step, and not of a much earlier one.

    Up to 400 tensors are compared, each by 8 KiB from its start, middle and end.
    """

    id = "last_checkpoint"
    guard = True
    rules_out = "Saving a fresh model, an earlier step or another run's weights."
    cannot_see = "An edit to a few elements, and weights that were cast or merged before they were saved."
    next_step = "Save the model that was trained, or use the checkpoint itself."

    def gather(self, sources: Sources) -> CheckpointMatch:
        if sources.setting("load_best_model_at_end") or not directory_of(sources).all_checkpoints:
            raise NotApplicable("the saved model is the best checkpoint, or there is no checkpoint")
        directory, log = _exported(sources)
        steps = {folder: _step_of(directory, folder) for folder in directory.checkpoints()}
        folder = max(steps, key=steps.__getitem__, default="")
        own = directory.state_in([folder])
        if not folder or (own and own.fact.column("loss") and not begins(own.fact, log)):
            raise Unobserved("no checkpoint has this run's log")
        sources.cite(f"folder {folder}")
        comparison = _compare(directory, folder, "last")
        if log.best and (comparison.different or steps[folder] != log.step):
            raise Unobserved(f"the log names {log.best} as the best, which may have been saved instead")
        if steps[folder] == log.step:
            return comparison
        if comparison.different or steps[folder] > _LATE * log.step:
            raise Unobserved(f"there is no checkpoint of the last step, {log.step:,}")
        return comparison._replace(role="stale")

    def judge(self, request: Any, evidence: CheckpointMatch) -> Outcome:
        if evidence.role == "stale":
            return Outcome(False, f"the weights of {evidence.folder.rstrip('/')}, although the run went on")
        return _outcome(evidence)


class BestCheckpoint(Check[CheckpointMatch | str], frozen=True):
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

    def gather(self, sources: Sources) -> CheckpointMatch | str:
        if sources.request is not True:
            raise NotApplicable("the last step's weights are the ones to be saved")
        scores = scores_of(directory_of(sources), log_of(sources))
        if scores and (sign := _sign_of_the_last(directory_of(sources), log_of(sources), scores)):
            return f"{sign}; {scores}"
        directory, log = _exported(sources)
        folder = _best(directory, log)
        sources.cite(f"folder {folder}")
        comparison = _compare(directory, folder, "best")
        if comparison.different and not log.summary and (not log.ended or directory.argument("push_to_hub")):
            raise Unobserved(
                "the weights at the top of the directory may have been copied there while the run went on"
            )
        if scores and scores.beats(directory.all_checkpoints[folder] or 0):
            sources.gap = str(scores)
        elif directory.all_checkpoints[folder] == log.step and not comparison.different + comparison.lost:
            raise NeverReached("the last step was the best, so nothing had to be loaded")
        return comparison

    def judge(self, request: Any, evidence: CheckpointMatch | str) -> Outcome:
        return Outcome(False, evidence) if isinstance(evidence, str) else _outcome(evidence)

    def failures(self, request: Any, evidence: CheckpointMatch | str) -> Iterable[Failure]:
        assert isinstance(evidence, CheckpointMatch)
        yield Failure("another step's weights", request, evidence._replace(different=["any"]))


def _sign_of_the_last(directory: Directory, log: Log, scores: Scores) -> str | None:
    """What shows that a finished run kept its last weights, although an earlier step had scored better."""
    is_exported = directory.home not in directory.all_checkpoints and has_weights(
        directory.files, directory.home
    )
    if not (is_exported and log.summary and log.ended and scores.beats(scores.last)):
        return None
    if last := next((f for f in directory.checkpoints() if directory.all_checkpoints[f] == log.step), None):
        with suppress(Unobserved):
            differs = _compare(directory, last, "last").different
            return None if differs else f"the weights of {last.rstrip('/')}, the last checkpoint"
    if log.best is None and directory.log and directory.log.path.endswith("trainer_state.json"):
        return "no best checkpoint in the log, so that none was loaded"
    if log.best == f"checkpoint-{log.step}":
        return f"the last checkpoint, {log.best}, as the one that was loaded"
    if scores.last == log.step and scores.afterwards == scores.by_step[log.step]:
        unique = list(scores.by_step.values()).count(scores.afterwards) == 1
        return f"the last step's {scores.metric} in the evaluation after the training" if unique else None
    return None
