"""Joins a launch and those that it continues into one training: its steps, its epochs and its checkpoints."""

from typing import Any, NamedTuple

from asrun_schema.probe_evidence.data import Loader, Samples
from asrun_schema.probe_evidence.resuming import SavedState
from asrun_schema.probe_evidence.training import Ability, Plan
from asrun_schema.values import unpack
from asrun_verify.context.sources import LaunchContext
from asrun_verify.record.states import counted_from, of_lowest_rank
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import finite


def launches(context: LaunchContext) -> list[LaunchContext]:
    """List the launches of the training up to this one, oldest first."""
    found = [context]
    while earlier := found[-1].earlier:
        found.append(earlier)
    return found[::-1]


def steps_before(context: LaunchContext) -> int:
    return context.launch.first_step if context.launch else 0


def is_recorded_whole(context: LaunchContext) -> bool:
    """Tell whether the training has a record from its first step on."""
    return not steps_before(launches(context)[0])


def uncounted_steps(context: LaunchContext) -> int:
    """Return what must be added to a launch's own step numbers to give those of the whole training."""
    return steps_before(context) - counted_from(context.record) if context.earlier else 0


def checkpoint_of(context: LaunchContext) -> SavedState | None:
    """Return the state that this launch was to go on from, if the earlier launch was seen to save it."""
    if (earlier := context.earlier) is None:
        return None
    step = steps_before(context) - uncounted_steps(earlier)
    return next((each for each in of_lowest_rank(earlier.record, SavedState) if each.step == step), None)


def value_of(context: LaunchContext, setting: str) -> Any:
    return unpack(asked.value) if (asked := context.by_setting.get(setting)) else None


def has_same(context: LaunchContext, other: LaunchContext, *settings: str) -> bool:
    """Tell whether two launches configured these settings alike."""
    values = ([value_of(each, name) for each in (context, other)] for name in settings)
    return all(same(first, second) for first, second in values)


class Position(NamedTuple):
    """A place in the data: the epochs that are complete, and the examples of the next that all ranks had."""

    epochs: int
    examples: int


def epoch_size(context: LaunchContext) -> int | None:
    """Count the examples of an epoch on all ranks, from the passes that were seen from end to end.

    A resumed launch's first pass may be the rest of an epoch, and so does not count.
    """
    counts = [
        one.count * each.record.world_size
        for each in launches(context)
        for one in of_lowest_rank(each.record, Samples)
        if one.whole and (one.epoch > 1 or not steps_before(each))
    ]
    return max(counts, default=None)


def loader_of(context: LaunchContext) -> Loader | None:
    return next(reversed(of_lowest_rank(context.record, Loader)), None)


def largest_batch(context: LaunchContext) -> int:
    """Return the examples of one batch on all ranks. An epoch may drop or repeat up to that many."""
    loader = loader_of(context)
    return max(loader.fed_sizes if loader else (), default=1) * context.record.world_size


def position_after(earlier: LaunchContext, saved: SavedState | None, size: int | None) -> Position | None:
    """Work out where in the data a launch was at a checkpoint, or None if that was not seen.

    `size` is that of an epoch, if one was seen whole. Otherwise the loader's length stands for it.
    """
    began, loader = starting_position(earlier, size), loader_of(earlier)
    if began is None or saved is None or loader is None or not saved.epochs:
        return None
    examples = saved.examples * earlier.record.world_size + (began.examples if saved.epochs == 1 else 0)
    size = size or next((each.rows for each in map(loader_of, launches(earlier)) if each), None)
    if saved.ran_out or (size and examples > size - largest_batch(earlier)):
        return Position(began.epochs + saved.epochs, 0)
    return Position(began.epochs + saved.epochs - 1, examples)


def starting_position(context: LaunchContext, size: int | None = None) -> Position | None:
    """Work out where in the data a launch should have begun, or None if that was not seen."""
    if context.earlier is None:
        return None if steps_before(context) else Position(0, 0)
    return position_after(context.earlier, checkpoint_of(context), size or epoch_size(context))


def epochs_before(context: LaunchContext) -> int | None:
    """Count the epochs of earlier launches that this one's own count lacks, or None if that is not known."""
    plans = of_lowest_rank(context.record, Plan)
    framework_counts = plans and plans[0].can(Ability.REPORTS_EARLY_STOP) and counted_from(context.record)
    if framework_counts or not steps_before(context):
        return 0
    return None if (position := starting_position(context)) is None else position.epochs


def reached_its_limit(context: LaunchContext, steps: int, position: Position | None) -> bool | None:
    """Tell whether a launch had done the steps or the epochs that it configured, or None if it set none."""
    done = {"max_steps": steps, "num_train_epochs": position and position.epochs}
    limits = {name: finite(value_of(context, name)) or 0 for name in done}
    reached = [
        count >= limits[name] for name, count in done.items() if limits[name] > 0 and count is not None
    ]
    return any(reached) if reached else None


def extends_a_finished_run(context: LaunchContext) -> bool:
    earlier = context.earlier
    return bool(earlier and reached_its_limit(earlier, steps_before(context), starting_position(context)))
