"""Tests that packed documents do not reach each other.

It applies where an input marks several documents in a row. It changes the tokens of one, and compares the
scored predictions of the others.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from asrun.capture import requests
from asrun.instrument.evidence import has_effective
from asrun.rehearse.results import DoesNotApply, differs
from asrun.rehearse.trial.leaks import Baseline, Leak, Region, with_running_statistics
from asrun.rehearse.trial.model_calls import ModelCall, Stream
from asrun.rehearse.trial.module_calls import Place
from asrun.rehearse.trial.next_tokens import heads_of
from asrun.rehearse.trial.predictions import Scene
from asrun.rehearse.trial.replays import Setup
from asrun.rehearse.trial.run import Run
from asrun.rehearse.trial.sequences import layouts, marks, part_of_row
from asrun.rehearse.trial.tensors import is_whole_number
from asrun_schema.probe_evidence.rehearsal import Rehearsed
from asrun_verify.settings.naming.kernels import speaks_of_packing

ID = "documents_apart"
_SHORTEST = 2
_LEAST_COUNTED = 3
"""Positions count up at least this far. Smaller numbers may be tags or the types of tokens."""


class Borders(NamedTuple):
    """Where the second and later documents of one row begin."""

    row: int
    starts: list[int]
    doubt: str | None = None
    """Why these may be no documents."""


def run(run: Run) -> Rehearsed:
    scenes = run.scenes()
    run.design.has_own_masks = any(_is_a_mask(each) for scene in scenes for each in scene.call.inputs)
    found = [
        (scene, stream, borders)
        for scene in scenes
        for stream in scene.call.token_streams[:1]
        for borders in _borders(scene.call, stream)
    ]
    for scene, stream, borders in sorted(found, key=lambda each: each[2].doubt is not None):
        run.design.has_own_masks = True
        if result := _of_a_row(run, scene, stream, borders):
            return result
    raise DoesNotApply("no positions, lengths or mask mark several documents in one row")


def _of_a_row(run: Run, scene: Scene, stream: Stream, borders: Borders) -> Rehearsed | None:
    size, row, start = (stream.ids.shape[0], stream.ids.shape[1]), borders.row, borders.starts[0]
    regions, by_place = {}, {}
    for prediction in scene.predictions:
        for layout in layouts(prediction, stream, 1):
            grid, device = (size[0], layout.length), prediction.scored.device
            kept = marks(grid, device, row, slice(start, None)) & layout.scored(prediction)
            if kept.any() and size[1] - layout.length in (0, 1):
                own = marks(grid, device, row, slice(start))
                regions[prediction.place] = Region(layout.marks_in_result(kept), layout.marks_in_result(own))
                by_place[prediction.place] = layout
    if not regions:
        return None
    changed: dict[Place | int, Any] = {stream.place: marks(size, stream.ids.device, row, slice(start))}
    leak = Leak(Baseline(scene.call, Setup(), list(regions)), changed, regions)
    place = max(leak.moved, key=lambda place: float(leak.moved[place].kept.max()))
    position = int(by_place[place].per_position(leak.moved[place].kept)[row].argmax())
    change = f"the first document of row {row}, which ends at token {start - 1},"
    first = leak.sizes().saying(
        f"changing {change} left the predictions of the others as they were",
        f"changing {change} changed another document's prediction at position {position}",
    )
    if not differs(ID, first):
        return Rehearsed(ID, [first])
    measures = [
        first,
        leak.by_gradient().saying(f"{change} reaches the others only by a discrete choice", ""),
    ]
    if statistics := with_running_statistics(scene.call.module):
        without = leak.under(in_evaluation_mode=statistics).sizes()
        measures.append(without.saying(f"{change} reaches the others only through batch statistics", ""))
    module = leak.first_module(lambda output: part_of_row(output, size, row, slice(start, None)))
    name = run.name_of(module, scene.call.module)
    return Rehearsed(ID, measures, module=name, may_be_meant=_design_behind(run, scene, borders))


def _design_behind(run: Run, scene: Scene, borders: Borders) -> str | None:
    """Say why the parts of the row may be meant to reach each other, unless the run says that it packs
    them."""
    if has_effective("packing_isolates"):
        return "the framework keeps documents apart only when it is asked to"
    typed = (
        each for each in requests.with_defaults(run.training.requests).requests if each.origin != "default"
    )
    if any(each.value and speaks_of_packing(each.setting or each.name) for each in typed):
        return None
    try:
        head = heads_of(run)[0]
    except DoesNotApply:
        return borders.doubt or "they may be the parts of one example, since the model is not causal"
    # Nobody would leave a part's first token untrained if it were to follow from the part before.
    scored, last = head.layout.scored(head.prediction), borders.starts[0] - 1
    is_parted = head.scene is scene and scored[borders.row, :last].any() and not scored[borders.row, last]
    return None if is_parted else borders.doubt


def _borders(call: ModelCall, stream: Stream) -> Iterator[Borders]:
    """Yield the borders that the call's inputs mark, in any of the usual ways."""
    rows, length = stream.ids.shape
    for tensor in call.inputs:
        if _is_a_mask(tensor) and tensor.shape[-1] == length and len(tensor) == rows:
            yield from _of_a_mask(tensor.reshape(rows, -1, length, length)[:, 0])
        elif not is_whole_number(tensor) or torch.equal(tensor, stream.ids):
            continue
        elif tensor.ndim in (2, 3) and tensor.shape[-2:] == (rows, length):
            is_embedded = any(torch.equal(tensor, each.ids) for each in call.streams)
            values = tensor.reshape(-1, rows, length)[0].tolist()
            yield from _of_positions(values)
            yield from () if is_embedded else _of_numbers(values)
        elif tensor.ndim == 1 and rows == 1 and len(ends := tensor.tolist()) > 2:
            is_rising = all(b - a >= 1 for a, b in pairwise(ends))
            if ends[0] == 0 and ends[-1] == length and is_rising and ends[1] >= _SHORTEST:
                yield Borders(0, ends[1:-1])


def _of_positions(rows: list[list[int]]) -> Iterator[Borders]:
    """Find positions that count up from one value, and go back to it. Padding may hold any small value."""
    first = min(map(min, rows))
    starts = []
    if max(map(max, rows)) < first + _LEAST_COUNTED:
        return
    for row in rows:
        steps = list(pairwise(row))
        if first > 2 or not all(b == a + 1 or b <= 2 for a, b in steps):
            return
        begins = [at for at, (a, b) in enumerate(steps) if b == a + 1 and (at == 0 or row[at - 1] + 1 != a)]
        starts.append([at for at in begins if row[at] == row[begins[0]]])
    lengths = {b - a for each in starts for a, b in pairwise(each)}
    is_periodic = len(lengths) == 1 and all(each == starts[0] for each in starts)
    doubt = "the positions restart at even distances, as the columns of a picture do" if is_periodic else None
    yield from (Borders(row, each[1:], doubt) for row, each in enumerate(starts) if len(each) > 1)


def _of_numbers(rows: list[list[int]]) -> Iterator[Borders]:
    """Find rows in which each token has the number of its document, with a lower one for padding at the
    end."""
    starts = []
    for row in rows:
        changes = [(at + 1, b - a) for at, (a, b) in enumerate(pairwise(row)) if a != b]
        rising = changes[:-1] if changes and changes[-1][1] < 0 else changes
        if row[0] < 0 or any(step != 1 for _, step in rising):
            return
        starts.append([at for at, _ in rising])
    longest = max(map(len, starts))
    if max(map(max, rows)) >= 2 and longest * _SHORTEST < len(rows[0]):
        doubt = "the numbers that mark them may stand for the parts of one example"
        yield from (Borders(row, each, doubt) for row, each in enumerate(starts) if each)


def _is_a_mask(tensor: Any) -> bool:
    is_square = tensor.ndim in (3, 4) and tensor.shape[-1] == tensor.shape[-2] > 2 * _SHORTEST
    return bool(is_square and ((tensor == tensor.max()) | (tensor == tensor.min())).all())


def _of_a_mask(masks: Any) -> Iterator[Borders]:
    """Find the blocks of an attention mask: no token from a border on may look at one before it."""
    for row, mask in enumerate(masks):
        allowed = (
            mask == mask.diagonal().mode().values if mask.dtype is not torch.bool else mask == mask[0, 0]
        )
        earliest = allowed.int().argmax(1).flip(0).cummin(0).values.flip(0).tolist()
        starts = [at for at in range(_SHORTEST, len(mask) - 1) if earliest[at] == earliest[at + 1] == at]
        if starts and earliest[1] == 0:
            yield Borders(
                row, starts, "the blocks of the mask may be windows that only attention is to keep to"
            )
