"""Compares the saved weights with a checkpoint, and checks them against the last one."""

from typing import Any, NamedTuple

from asrun_verify.artifacts.run_directory import Directory, begins
from asrun_verify.artifacts.weights import NAMES, Stored, entry_of, scanned, stored
from asrun_verify.checks.base import Check, Judged, Outcome
from asrun_verify.context.directory import directory_of, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.readers.logs import Log
from asrun_verify.values.wording import counted, listed

_LATE = 0.8
"""Past this share of a run, a decayed learning rate may correctly leave 16-bit weights as they are."""

Digests = dict[str, str | None]
"""The digest of each tensor's bytes, by name. It is None for a tensor that cannot be compared."""


class CheckpointDigests(NamedTuple):
    """Digests of the same tensors in the saved model and in one checkpoint."""

    folder: str
    saved: Digests
    checkpoint: Digests

    @property
    def name(self) -> str:
        return self.folder.rstrip("/")

    def compared(self) -> list[str]:
        return [name for name, digest in self.checkpoint.items() if digest is not None]

    def different(self) -> list[str]:
        shared = (name for name, digest in self.saved.items() if digest is not None)
        return [name for name in shared if self.checkpoint.get(name) not in (None, self.saved[name])]

    def outcome(self, role: str) -> Outcome:
        """Judge whether the saved weights are this checkpoint's. `role` is "last" or "best"."""
        name = f"{self.name}, the {role} checkpoint"
        if lost := [tensor for tensor in self.checkpoint if tensor not in self.saved and ".lora_" in tensor]:
            return Outcome(
                False, f"weights that lack {counted(len(lost), 'tensor')} of {name}: {listed(lost, 2)}"
            )
        if different := self.different():
            compared = counted(len(self.compared()), "tensor")
            return Outcome(False, f"weights that differ from {name}, in {len(different):,} of {compared}")
        return Outcome(True, f"the weights of {name}")


def digest_checkpoint(directory: Directory, folder: str) -> CheckpointDigests:
    """Digest the tensors that the saved model and a checkpoint share. Raises `Unobserved` if few are."""
    files, home = directory.files, directory.home
    kind = next((k for k in NAMES if entry_of(files, home, k) and entry_of(files, folder, k)), None)
    if kind is None:
        raise Unobserved(f"{folder} has no weights of the same kind as the saved model")
    ours, theirs = stored(files, home, kind), stored(files, folder, kind)
    names = [name for name in ours if name in theirs and _form(ours[name]) == _form(theirs[name])]
    if 2 * len(names) <= len(ours):
        raise Unobserved(f"the tensors of {folder} have other names, shapes or dtypes")
    return CheckpointDigests(folder, _digests(directory, ours, names), _digests(directory, theirs, names))


def _form(one: Stored) -> tuple[str, tuple[int, ...]]:
    return one.tensor.dtype, one.tensor.shape


def _digests(directory: Directory, tensors: dict[str, Stored], names: list[str]) -> Digests:
    """Return the named tensors' digests, which the pass that hashes their files has taken."""
    scans = scanned(directory.files, sorted({tensors[name].path for name in names}))
    if not all(scans[name].digest or scans[name].tensor.start == scans[name].tensor.end for name in names):
        raise Unobserved("the files were sealed in chunks that do not end where their tensors do")
    return dict.fromkeys(tensors) | {name: scans[name].digest for name in names}


def log_of_export(sources: Sources) -> Log:
    """Return the run's log. Raises `Unobserved` unless the saved model should equal a checkpoint."""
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
    return log


def _step_of(directory: Directory, folder: str) -> int:
    """Read a checkpoint's step from its name or, for the Hub's `last-checkpoint`, from its log."""
    if step := directory.all_checkpoints[folder]:
        return step
    return state.fact.step if (state := directory.state_in([folder])) else 0


class NewestCheckpoint(NamedTuple):
    """The digests of a run's newest checkpoint, with its step and the run's log."""

    digests: CheckpointDigests
    step: int
    log: Log


def _best_may_be_saved(log: Log) -> Unobserved:
    return Unobserved(f"the log names {log.best} as the best, which may have been saved instead")


def _last_step_is_missing(log: Log) -> Unobserved:
    return Unobserved(f"there is no checkpoint of the last step, {log.step:,}")


def _best_was_saved_instead(judged: Judged[NewestCheckpoint]) -> None:
    if judged.evidence.log.best and judged.evidence.digests.different():
        raise _best_may_be_saved(judged.evidence.log)


def _checkpoint_is_an_earlier_steps(judged: Judged[NewestCheckpoint]) -> None:
    """Abstain if the weights only differ from an earlier step's, which does not make them the last step's."""
    if judged.evidence.step != judged.evidence.log.step:
        raise _last_step_is_missing(judged.evidence.log)


class LastCheckpoint(Check[NewestCheckpoint], frozen=True):
    """The saved weights are those of the checkpoint of the run's last step, and not of a much earlier one.

    Every byte of the tensors that both have is compared.
    """

    id = "last_checkpoint"
    guard = True
    rules_out = "Saving a fresh model, an earlier step or another run's weights."
    cannot_see = "Weights that were cast or merged before they were saved."
    next_step = "Save the model that was trained, or use the checkpoint itself."
    excuses = (_best_was_saved_instead,)
    doubts = (_checkpoint_is_an_earlier_steps,)

    def gather(self, sources: Sources) -> NewestCheckpoint:
        if sources.setting("load_best_model_at_end") or not directory_of(sources).all_checkpoints:
            raise NotApplicable("the saved model is the best checkpoint, or there is no checkpoint")
        directory, log = directory_of(sources), log_of_export(sources)
        steps = {folder: _step_of(directory, folder) for folder in directory.checkpoints()}
        folder = max(steps, key=steps.__getitem__, default="")
        own = directory.state_in([folder])
        if not folder or (own and own.fact.column("loss") and not begins(own.fact, log)):
            raise Unobserved("no checkpoint has this run's log")
        sources.cite(f"folder {folder}")
        digests, step = digest_checkpoint(directory, folder), steps[folder]
        if step != log.step and log.best:
            raise _best_may_be_saved(log)
        if step != log.step and step > _LATE * log.step:
            raise _last_step_is_missing(log)
        return NewestCheckpoint(digests, step, log)

    def judge(self, request: Any, evidence: NewestCheckpoint) -> Outcome:
        digests = evidence.digests
        if evidence.step == evidence.log.step:
            return digests.outcome("last")
        if digests.different():
            return Outcome(True, f"other weights than those of {digests.name}")
        return Outcome(False, f"the weights of {digests.name}, although the run went on")
