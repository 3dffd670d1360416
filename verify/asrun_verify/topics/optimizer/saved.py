"""Reads the optimizer and the scheduler from the run's last checkpoint."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from asrun_verify.artifacts.run_directory import Directory, Found
from asrun_verify.context.directory import directory_of, first_step
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.safetensors import Tensor
from asrun_verify.values.numbers import finite
from asrun_verify.values.plain_data import dig


class SavedOptimizer(NamedTuple):
    """The parameter groups and the state that a checkpoint holds."""

    path: str
    all_groups: list[dict[str, Any]]
    states: list[dict[str, Any]]
    """The state of each parameter that has been updated."""
    scheduler: Any
    """The state of the scheduler that was saved with it."""
    bundled: bool = False
    """Whether it comes from one checkpoint file with all of a run's optimizers and schedulers."""

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The groups that hold parameters."""
        return [group for group in self.all_groups if group.get("params")]

    @property
    def step(self) -> float:
        return max((finite(state.get("step")) or 0 for state in self.states), default=0)


def _in_last_checkpoint(directory: Directory, name: str) -> Found[Any] | None:
    having = (folder for folder in directory.checkpoints() if folder + name in directory.files)
    return directory.saved([name]) or directory.saved([next(having, "") + name])


def saved_scheduler(directory: Directory) -> Found[Any] | None:
    return _in_last_checkpoint(directory, "scheduler.pt")


def saved_optimizer(directory: Directory) -> SavedOptimizer | None:
    if found := _in_last_checkpoint(directory, "optimizer.pt"):
        scheduler = directory.saved([found.path.removesuffix("optimizer.pt") + "scheduler.pt"])
        return _optimizer(found.path, [found.fact], scheduler and scheduler.fact, False)
    if found := directory.lightning_checkpoint:
        return _optimizer(
            found.path, found.fact.get("optimizer_states"), found.fact.get("lr_schedulers"), True
        )
    return None


def _dicts(values: Any) -> list[dict[str, Any]]:
    values = list(values.values()) if isinstance(values, dict) else values
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def _optimizer(path: str, saved: Any, scheduler: Any, bundled: bool) -> SavedOptimizer | None:
    groups = [group for one in _dicts(saved) for group in _dicts(one.get("param_groups"))]
    states = [state for one in _dicts(saved) for state in _dicts(one.get("state"))]
    optimizer = SavedOptimizer(path, groups, states, scheduler, bundled)
    return optimizer if any(isinstance(group.get("params"), list) for group in groups) else None


def optimizer_of(sources: Sources) -> SavedOptimizer:
    """Return this launch's saved optimizer, if its groups show how the run was trained."""
    optimizer = any_optimizer_of(sources)
    if not optimizer.groups:
        raise Unobserved(f"the optimizer in {optimizer.path} holds no parameter")
    if is_idle(optimizer):
        sources.gap = "this optimizer never updated a parameter"
    return optimizer


def any_optimizer_of(sources: Sources) -> SavedOptimizer:
    """Return this launch's saved optimizer, even one that holds no parameter."""
    directory = directory_of(sources)
    optimizer = saved_optimizer(directory)
    if optimizer is None:
        raise directory.absence("optimizer.pt", ".ckpt")
    if first_step(sources) and optimizer.step <= first_step(sources):
        raise Unobserved(f"{optimizer.path} was saved by an earlier launch")
    sources.cite(f"file {optimizer.path}")
    return optimizer


def is_idle(optimizer: SavedOptimizer) -> bool:
    """Tell whether an Adam, or a variant of it, has no state and so updated nothing. SGD may keep none."""
    return not optimizer.states and all("betas" in group for group in optimizer.groups)


def second_moments(optimizer: SavedOptimizer) -> list[Tensor]:
    """List the float32 second moments of torch's Adam or AdamW.

    Only their groups have `amsgrad`. Other optimizers keep other things under `exp_avg_sq`.
    """
    if not all("amsgrad" in group for group in optimizer.groups):
        return []
    found = (state.get("exp_avg_sq") for state in optimizer.states)
    return [moment for moment in found if isinstance(moment, Tensor) and moment.dtype == "F32"]


def block_sums(tensors: list[Tensor], sources: Sources, path: str) -> Iterator[float]:
    """Add up the elements of tensors in a file, and yield the sum of each block as it is read."""
    from asrun_verify.readers.tensors.elements import blocks

    with sources.files.tree.open(path) as file:
        yield from (float(block.sum()) for tensor in tensors for block in blocks(file, tensor))


class RatePair(NamedTuple):
    """A saved group's learning rate, and the one that the saved scheduler last set for it."""

    held: float
    given: float

    @property
    def is_apart(self) -> bool:
        return not math.isclose(self.held, self.given, rel_tol=1e-6, abs_tol=1e-15)


def rate_pairs(optimizer: SavedOptimizer) -> list[RatePair]:
    last = None if optimizer.bundled else dig(optimizer.scheduler, "_last_lr")
    if not isinstance(last, list):
        return []
    rates = (
        (finite(group.get("lr")), finite(rate))
        for group, rate in zip(optimizer.all_groups, last, strict=False)
    )
    return [RatePair(held, given) for held, given in rates if held is not None and given is not None]


def is_detached(directory: Directory) -> bool:
    """Tell whether the saved scheduler set learning rates that the saved optimizer does not have."""
    optimizer = saved_optimizer(directory)
    return optimizer is not None and any(pair.is_apart for pair in rate_pairs(optimizer))
