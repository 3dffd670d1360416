"""Tests that the rows of a batch do not mix.

It applies where the model's inputs and last layers have an axis of rows. It changes the first row, and
compares what the last layers give for the others. Scores of rows against rows come after those layers.
"""

from typing import Any

import torch

from asrun.rehearse.results import DoesNotApply, differs
from asrun.rehearse.trial.leaks import Baseline, Leak, Region
from asrun.rehearse.trial.module_calls import Place
from asrun.rehearse.trial.predictions import Prediction, Scene
from asrun.rehearse.trial.replays import Setup
from asrun.rehearse.trial.run import Run
from asrun_schema.probe_evidence.rehearsal import Rehearsed

ID = "rows_apart"


def run(run: Run) -> Rehearsed:
    latest: dict[Any, Scene] = {}
    for scene in run.scenes():
        latest.setdefault(scene.call.module, scene)
    results = []
    for scene in latest.values():
        of_axes = []
        for leak, count in _experiments(run, scene):
            of_axes.append(_measured(run, leak, count))
            if not of_axes[-1].module:
                break
        # If either axis may be that of the rows, it is the one along which nothing mixes.
        results += [each for each in of_axes if not each.module] or of_axes[:1]
    if not results:
        raise DoesNotApply("the model's inputs and results share no axis of several rows")
    return max(results, key=lambda result: (bool(result.module), result.measures[0].control))


def _experiments(run: Run, scene: Scene) -> list[tuple[Leak, int]]:
    """Plan a change of the first row, for each axis that may be that of the rows."""
    call = scene.call
    feeds: dict[Place | int, Any] = {stream.place: stream.ids for stream in call.token_streams}
    feeds |= {number: each for number, each in enumerate(call.inputs) if _is_data(each)}
    if not feeds:
        return []
    main = max(feeds.values(), key=torch.Tensor.numel)
    drawn = {size for each in run.rounds.trained_on for size in each.use.sizes}
    sizes = drawn | {2 * size for size in drawn} | {*run.training.batch_sizes} if drawn else {*main.shape[:2]}
    axes = [axis for axis, size in enumerate(main.shape[:2]) if size in sizes and size > 1]
    if drawn and main.shape[0] not in drawn and len(axes) == 1 and not call.token_streams:
        return []  # The first axis counts something else, such as the nodes of several graphs.
    if drawn and len(axes) == 2 and main.shape[0] in drawn:
        axes = axes[: 1 + (main.shape[1] in drawn and bool(call.token_streams) and _predicts_tokens(scene))]
    planned = []
    for axis in axes:
        count = main.shape[axis]
        changed = {
            feed: _first_row(each.shape, at, each.device)
            for feed, each in feeds.items()
            for at in [_axis_of(each.shape, count, axis)]
            if at is not None
        }
        regions = {
            each.place: region for each in _by_row(scene, count) if (region := _region(each, main, axis))
        }
        planned += [(Leak(Baseline(call, Setup(), list(regions)), changed, regions), count)] * bool(regions)
    return planned


def _by_row(scene: Scene, count: int) -> list[Prediction]:
    """List the last layers' results, and what the model returns unless that may score rows against rows."""
    returned = [each for each in scene.predictions if each.is_returned and len(each.shape) > 1]
    return [
        *scene.of_last_layers,
        *(each for each in returned if all(size % count for size in each.shape[1:])),
    ]


def _predicts_tokens(scene: Scene) -> bool:
    return any(each.targets and each.targets.is_aligned for each in scene.predictions)


def _is_data(tensor: Any) -> bool:
    """Tell whether an input holds real values, and is no mask."""
    if not (tensor.is_floating_point() and tensor.ndim > 1 and tensor.numel()):
        return False
    return bool(tensor.isfinite().all() and ((tensor != tensor.max()) & (tensor != tensor.min())).any())


def _axis_of(shape: Any, count: int, preferred: int) -> int | None:
    return next((axis for axis in (preferred, 0, 1) if axis < len(shape) and shape[axis] == count), None)


def _first_row(shape: Any, axis: int, device: Any) -> Any:
    marked = torch.arange(shape[axis], device=device) == 0
    return marked.view([-1 if each == axis else 1 for each in range(len(shape))])


def _region(prediction: Prediction, main: Any, axis: int) -> Region | None:
    shape, device, count = prediction.shape, prediction.scored.device, main.shape[axis]
    if len(shape) == 2 and shape[0] == main.shape[0] * main.shape[1] != count:
        own = _first_row(main.shape[:2], axis, device).expand(main.shape[:2]).reshape(-1, 1)
    elif (at := _axis_of(shape[: max(1, len(shape) - 1)], count, axis)) is not None:
        own = _first_row(shape, at, device)
    else:
        return None
    return Region(prediction.scored & ~own, own) if (prediction.scored & ~own).any() else None


def _measured(run: Run, leak: Leak, count: int) -> Rehearsed:
    held = "changing the first row of a batch left the results of the others as they were"
    measures = [leak.sizes().saying(held, "changing the first row of a batch changed the result of another")]
    model = leak.baseline.call.module
    if differs(ID, measures[-1]):
        leak = leak.under(in_evaluation_mode=list(model.modules()))
        held = "the rows of a batch mix only in training mode, as under batch norm or mixup"
        measures.append(leak.sizes().saying(held, ""))
        run.design.rows_mix_in_training |= not differs(ID, measures[-1])
    if differs(ID, measures[-1]):
        held = "the rows of a batch reach each other only by rounding or a discrete choice"
        measures.append(leak.by_gradient().saying(held, ""))
    if not differs(ID, measures[-1]):
        return Rehearsed(ID, measures)

    def others(output: Any) -> Any:
        axis = _axis_of(output.shape[:-1], count, 0)
        return None if axis is None else output.narrow(axis, 1, count - 1)

    return Rehearsed(ID, measures, module=run.name_of(leak.first_module(others) or model, model))
