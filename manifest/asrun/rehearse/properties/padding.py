"""Tests that padding changes nothing.

It applies where a row of an input is padded, as its mask or its one repeated value shows. It runs that row
with its padding and with the padding cut off, and compares what the loss reads.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from asrun.rehearse.results import CannotTest, DoesNotApply, differs
from asrun.rehearse.trial.leaks import Baseline, Leak, Region
from asrun.rehearse.trial.model_calls import ModelCall
from asrun.rehearse.trial.module_calls import ModuleCall, Place
from asrun.rehearse.trial.predictions import Prediction, Scene
from asrun.rehearse.trial.replays import Setup, first_to_differ, replay
from asrun.rehearse.trial.run import Run
from asrun.rehearse.trial.tensors import changes, is_whole_number, mapped, rounded_otherwise
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "padding_ignored"
_CHANCE = 1e-6
_COPIES = 2
"""The row is run twice over, since code that squeezes its axes fails on a batch of one."""


@dataclass
class Padded:
    """One padded row of a call's inputs."""

    scene: Scene
    size: tuple[int, int]
    row: int
    kept: slice
    is_masked: bool

    @property
    def cut(self) -> int:
        return int(self.size[1] - (self.kept.stop - self.kept.start))

    def alone(self, tensor: Any) -> Any:
        is_by_row = tensor.ndim and len(tensor) == self.size[0]
        return tensor[[self.row] * _COPIES] if is_by_row else tensor.clone()

    def without_padding(self, tensor: Any) -> Any:
        """Cut the padding off each axis of positions: both of a square mask, or else the first."""
        is_by_row, length = bool(tensor.ndim and len(tensor) == self.size[0]), self.size[1]
        tensor = self.alone(tensor)
        axes = [axis for axis in range(is_by_row, tensor.ndim) if tensor.shape[axis] == length]
        is_a_mask = len(axes) > 1 and len(tensor.unique()) <= 2
        for axis in axes[-2:] if is_a_mask else axes[:1]:
            tensor = tensor.narrow(axis, self.kept.start, length - self.cut)
        return tensor.contiguous()

    def real_part(self, padded: Any, shape: Any) -> Any:
        """Cut a result of the padded row to the shape that it has without padding."""
        for axis, (long, short) in enumerate(zip(padded.shape, shape, strict=True)):
            if long - short == self.cut:
                padded = padded.narrow(axis, self.kept.start, short)
        return padded if padded.shape == shape else None

    def setup(self, edit: Callable[[Any], Any]) -> Setup:
        call = self.scene.call
        inputs = dict.fromkeys(range(len(call.inputs)), edit)
        return Setup(inputs, in_evaluation_mode=list(call.module.modules()), has_dropout=False)


def run(run: Run) -> Rehearsed:
    found = [padded for scene in run.scenes() for padded in _padded_rows(scene)]
    if not found:
        raise DoesNotApply("no row of the latest batches is padded")
    padded = max(found, key=lambda each: each.cut)
    run.design.scores_padding = any(map(_scores_padding_before_it, found))
    try:
        measure, module = _cut_off(padded)
    except (RuntimeError, ValueError, IndexError, AssertionError, TypeError):
        measure, module = _filled_otherwise(padded)
    return Rehearsed(ID, [measure], module=run.name_of(module, padded.scene.call.module))


def _scores_padding_before_it(padded: Padded) -> bool:
    by_position = (each for each in padded.scene.predictions if len(each.shape) == 3)
    rows = (each.scored[padded.row] for each in by_position if each.shape[:2] == padded.size)
    return padded.is_masked and any(row[: padded.kept.start].any() for row in rows)


def _cut_off(padded: Padded) -> tuple[Measure, Any]:
    call, rows = padded.scene.call, padded.size[0]
    read = {each.place: each for each in padded.scene.predictions if each.shape[0] == rows}
    # An argument may ask for only the last few positions, which are others once the padding is gone.
    lengths = [each for each in (*call.arguments[0], *call.arguments[1].values()) if type(each) is int]
    read = {
        place: each for place, each in read.items() if len(each.shape) < 3 or each.shape[1] not in lengths
    }
    long, short = padded.setup(padded.alone), padded.setup(padded.without_padding)
    usual, unpadded = replay(call, long, read), replay(call, short, read)

    def moved(results: dict[Place, Any]) -> float:
        """Measure how far these results of the padded row lie from those without padding."""
        sizes = []
        for place, found in unpadded.items():
            real, scored = padded.real_part(results[place], found.shape), _scored(padded, read[place], found)
            if real is not None and scored is not None and len(found) == _COPIES:
                sizes.append(float(changes(found[:1], real[:1], scored).max()))
        return max(sizes)

    difference = moved(usual)
    noise = abs(moved(replay(call, long.but(results=_round), read)) - difference)
    control = moved(replay(call, long.but(results=_disturb), read))
    row = f"row {padded.row}, which has {padded.cut} of {padded.size[1]} positions of padding,"
    held = f"{row} gave the same result without them"
    measure = Measure(held, f"cutting the padding off {row} changed its result", difference, noise, control)
    if not differs(ID, measure):
        on_padding = max((_share_on_padding(padded, each) for each in read.values()), default=0.0)
        broken = f"the loss also reads the padding of {row} which changes the positions that count"
        return Measure(held, broken, on_padding, 0, 1) if on_padding else measure, None

    def real(output: Any) -> Any:
        if output.ndim < 3 or len(output) != _COPIES:
            return output if output.ndim and len(output) == _COPIES else None
        return output[:, padded.kept] if output.shape[1] == padded.size[1] else output

    return measure, first_to_differ(call, (long, short), real, max(1e-3, 5 * noise))


def _scored(padded: Padded, prediction: Prediction, unpadded: Any) -> Any:
    shape = [1, *unpadded.shape[1:]]
    shape[-1] = 1 if prediction.scored.shape[-1] == 1 else shape[-1]
    return padded.real_part(prediction.scored[padded.row : padded.row + 1], torch.Size(shape))


def _share_on_padding(padded: Padded, prediction: Prediction) -> float:
    """Return the share of a row's scored positions that are padding. The one beside its tokens predicts
    one."""
    if len(prediction.shape) != 3 or padded.size[1] - prediction.shape[1] not in (0, 1):
        return 0.0
    scored = prediction.scored[padded.row].any(-1)
    on_tokens = scored[max(0, padded.kept.start - 1) : padded.kept.stop + 1].sum()
    return float((scored.sum() - on_tokens) / scored.sum().clamp(min=1))


def _round(ended: ModuleCall) -> None:
    if ended.is_layer:
        ended.output = mapped(
            ended.output, lambda t: rounded_otherwise(t, ended.turn) if t.is_floating_point() else t
        )


def _disturb(ended: ModuleCall) -> None:
    """Break the property on purpose, by letting each position take in its neighbours."""

    def mixed(output: Any) -> Any:
        is_a_sequence = output.ndim > 2 and output.is_floating_point()
        return (output + output.roll(1, 1) + output.roll(-1, 1)) / 2 if is_a_sequence else output

    if ended.is_layer:
        ended.output = mapped(ended.output, mixed)


def _filled_otherwise(padded: Padded) -> tuple[Measure, Any]:
    """Put other tokens under the mask, for a model that takes only one length."""
    call = padded.scene.call
    streams = [stream for stream in call.token_streams if stream.ids.shape == padded.size]
    if not (padded.is_masked and streams):
        raise DoesNotApply("the model does not take the row alone with its padding cut off")
    marked = torch.zeros_like(streams[0].ids, dtype=torch.bool)
    marked[padded.row] = True
    real = marked.clone()
    marked[padded.row, padded.kept] = False
    regions = {}
    for each in padded.scene.predictions:
        if each.shape[0] == padded.size[0]:
            own = torch.zeros_like(each.scored)
            own[padded.row] = each.scored[padded.row]
            regions[each.place] = Region(own, own)
    if not regions:
        raise CannotTest("the model's results have no axis of rows")
    baseline = Baseline(call, Setup(in_evaluation_mode=list(call.module.modules())), list(regions))
    sizes = Leak(baseline, {streams[0].place: marked}, regions).sizes()
    control = Leak(baseline, {streams[0].place: real}, regions).sizes().difference
    change = f"changing the tokens under the padding of row {padded.row}"
    return sizes._replace(control=control).saying(
        f"{change} left its result as it was", f"{change} changed its result"
    ), None


def _padded_rows(scene: Scene) -> Iterator[Padded]:
    """Yield the most padded row that the loss reads, for each shape of the call's sequences."""
    call = scene.call
    by_size: dict[tuple[int, int], list[tuple[Any, bool]]] = {}
    for real, is_masked in _real_positions(call):
        by_size.setdefault((real.shape[0], real.shape[1]), []).append((real, is_masked))
    for size, found in by_size.items():
        real = torch.stack([each for each, _ in found]).any(0)
        by_row = [each.scored.reshape(size[0], -1) for each in scene.predictions if each.shape[0] == size[0]]
        counts = real.any(1) & (torch.cat(by_row, 1).any(1).to(real.device) if by_row else True)
        lengths = real.sum(1).masked_fill(~counts, size[1])
        positions = real[row := int(lengths.argmin())].nonzero()[:, 0].tolist()
        if counts[row] and positions[-1] + 1 - positions[0] < size[1]:
            yield Padded(
                scene,
                size,
                row,
                slice(positions[0], positions[-1] + 1),
                all(is_masked for _, is_masked in found),
            )


def _real_positions(call: ModelCall) -> Iterator[tuple[Any, bool]]:
    """Yield, for each sequence that the call is given, where it is not padded, and whether a mask says so."""
    inputs = call.inputs
    embedded = [stream.ids for stream in call.token_streams]
    tokens = [
        t for t in inputs if t.ndim == 2 and is_whole_number(t) and any(_is_part(ids, t) for ids in embedded)
    ]
    frames = [t for t in inputs if t.ndim == 3 and t.is_floating_point() and len(t.unique()) > 2]
    for sequence in (*tokens, *frames):
        filler = _filler(sequence)
        masks = [mask for each in inputs if (mask := _as_a_mask(each, sequence, filler)) is not None]
        if masks:
            yield masks[0], True
        elif filler is not None:
            # The first of the repeated values may be a real end token.
            yield (
                ~filler | (~filler).roll(1, 1) & (torch.arange(filler.shape[1], device=filler.device) > 0),
                False,
            )
        else:
            yield torch.ones(sequence.shape[:2], dtype=torch.bool, device=sequence.device), False


def _is_part(ids: Any, given: Any) -> bool:
    """Tell whether an embedding's ids are an input's, but for the last position."""
    return bool(0 <= given.shape[1] - ids.shape[1] <= 1 and torch.equal(given[:, : ids.shape[1]], ids))


def _filler(sequence: Any) -> Any:
    """Mark the runs of one value, or of zero vectors, that rows end or begin with and that are found nowhere
    else."""
    for flipped in (False, True):
        ordered = sequence.flip(1) if flipped else sequence
        if sequence.ndim == 3:
            same = (ordered == 0).all(-1)
        else:
            repeated = ordered[ordered[:, -1] == ordered[:, -2 % ordered.shape[1]], -1]
            same = (
                ordered == repeated.mode().values
                if len(repeated)
                else torch.zeros_like(ordered, dtype=torch.bool)
            )
        run = same.flip(1).int().cumprod(1).flip(1).bool()
        lengths = run.sum(1)
        if (
            1 < lengths.max() < sequence.shape[1]
            and not (same & ~run).any()
            and _is_beyond_chance(ordered, run)
        ):
            return run.flip(1) if flipped else run
    return None


def _is_beyond_chance(sequence: Any, run: Any) -> bool:
    """Tell whether runs at the ends of rows are too long for a sequence whose values repeat as these do."""
    if sequence.ndim == 3:
        return len(run.sum(1).unique()) > 1
    repeats = (sequence.diff() == 0)[~run[:, 1:]].float().mean() + 1 / len(sequence.unique())
    return bool(repeats ** (run.sum(1) - 1).clamp(min=0).sum() < _CHANCE)


def _as_a_mask(tensor: Any, sequence: Any, filler: Any) -> Any:
    """Return where an input says that a sequence is real, if it is a mask of its padding in either sense."""
    if tensor.shape != sequence.shape[:2] or not ((tensor == 0) | (tensor == 1)).all():
        return None
    for real in (tensor == 1, tensor == 0):
        is_one_run = (real.int().diff(dim=1) != 0).sum(1).le(1).all() and real.any(1).all() and not real.all()
        is_filled = len(sequence[~real].unique()) == 1
        if is_one_run and is_filled and (filler is None or not (filler & real).sum(1).gt(1).any()):
            return real
    return None
