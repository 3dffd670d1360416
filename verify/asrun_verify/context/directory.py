"""Finds the saved files that are evidence for a launch."""

from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import Stored, stored
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import Unobserved
from asrun_verify.readers.logs import Log


def _of_context(context: LaunchContext) -> Directory:
    assert context.files
    return Directory(context.files)


def directory_of(sources: Sources) -> Directory:
    """Return the launch's finished directory.

    Raises `NotApplicable` for a launch whose artifacts a later one replaced.
    """
    _ = sources.files
    return sources.once(_of_context)


def log_of(sources: Sources) -> Log:
    """Return the launch's training log. Raises `Unobserved` when the directory has none."""
    directory = directory_of(sources)
    if directory.log is None:
        raise directory.absence("trainer_state.json", "metrics.csv")
    if 0 < first_step(sources) >= directory.log.fact.step:
        raise Unobserved(f"{directory.log.path} was written by an earlier launch")
    sources.cite(f"file {directory.log.path}")
    return directory.log.fact


def first_step(sources: Sources) -> int:
    """Count the steps that earlier launches took, whose log entries and checkpoints are no evidence for this
    one.
    """
    return sources.context.launch.first_step if sources.context.launch else 0


def base_tensors(sources: Sources) -> dict[str, Stored] | None:
    """Return the tensors of the model that `--base` names, or None if it was not given."""
    base = sources.context.elsewhere.base
    if base is None:
        return None
    tensors = stored(base, Directory(base).home, "model")
    if not tensors:
        raise Unobserved(f"{base.tree.name} has no model weights")
    sources.cite("the base model")
    return tensors
