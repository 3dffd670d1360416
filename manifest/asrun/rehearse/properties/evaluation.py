"""Tests that evaluation repeats.

It applies where a loader is not trained on. It makes that loader's first batch twice, and runs the script's
own evaluation call of the model again, with fresh random draws.
"""

from typing import Any, NamedTuple

import torch

from asrun.instrument.session import SESSION
from asrun.recorder.exits import stack
from asrun.rehearse.results import DoesNotApply
from asrun.rehearse.trial.loading import Round, Rounds, is_a_split, is_streamed, read
from asrun.rehearse.trial.model_calls import ModelCall, begun
from asrun.rehearse.trial.module_calls import ModuleCall, Place
from asrun.rehearse.trial.replays import Setup, first_to_differ, replay
from asrun.rehearse.trial.run import Run, Watch
from asrun.rehearse.trial.tensors import digest, distance, rounding_of, tensors_in
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "evaluation_repeats"
_READS = 4
_MOST_RESULTS = 4
_NOISE = 1e-4


class _Found(NamedTuple):
    held: str
    broken: str | None = None
    module: Any = None


class Evaluations(Watch):
    """Keeps the first call of the model in each round that is not trained on, and cuts such a round short."""

    def __init__(self) -> None:
        self.calls: dict[Round, ModelCall] = {}
        self.trainer: Any = None
        self._has_trained = False

    def entering(self, call: ModuleCall) -> None:
        current = SESSION.watcher(Rounds).latest
        if not call.is_outermost or current is None or current in self.calls or current.is_trained_on:
            return
        has_trained_weights = any(parameter.requires_grad for parameter in call.module.parameters())
        if has_trained_weights and not torch.is_grad_enabled():
            self.calls[current] = begun(call)

    def leaving(self, call: ModuleCall) -> None:
        rounds = SESSION.watcher(Rounds)
        if call.is_outermost and (current := rounds.latest) in self.calls:
            assert current
            # A pass over a loader before the training may prepare it, as with a reference's scores.
            is_ending = any(each.is_cut for each in rounds.trained_on)
            current.is_cut |= is_ending and not rounds.is_for_training(current.loader)

    def after_step(self, run: Run) -> None:
        owners = (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == "train")
        self.trainer = self.trainer or next(
            (each for each in owners if hasattr(each, "get_eval_dataloader")), None
        )


def run(run: Run) -> Rehearsed:
    watch, rounds = run.watch(Evaluations), run.rounds
    calls = {each: call for each, call in watch.calls.items() if _holds_other_rows(each.loader, rounds)}
    if not calls and getattr(watch.trainer, "eval_dataset", None) is not None:
        sets = watch.trainer.eval_dataset
        watch.trainer.get_eval_dataloader(*list(sets)[:1] if isinstance(sets, dict) else ())
    unused = [each for each in rounds.loaders if _holds_other_rows(each, rounds) and not _shuffles(each)]
    loaders = [each for each in ([each.loader for each in calls] or unused) if not is_streamed(each)]
    found = [each for loader in loaders[:1] if (each := _of_the_batch(loader))]
    found += [each for call in list(calls.values())[-1:] if (each := _of_the_call(call))]
    if not found:
        raise DoesNotApply(
            "the evaluation draws its targets too" if loaders else "no evaluation loader was seen"
        )
    broken = [each for each in found if each.broken]
    held, said = " and ".join(each.held for each in found), "; ".join(each.broken or "" for each in broken)
    module = next((each.module for each in broken if each.module is not None), None)
    model = run.training.model()
    name = run.name_of(module, module if model is None else model)
    # Noise in either the batch or the call would count.
    return Rehearsed(ID, [Measure(held, said, len(broken), 0, len(found))], module=name)


def _holds_other_rows(loader: Any, rounds: Rounds) -> bool:
    """Tell whether a loader has another dataset than the training's, or its own part of that."""
    trained = [each.loader for each in rounds.trained_on]
    if all(loader.dataset is not each.dataset for each in trained):
        return True
    return is_a_split(loader) and all(loader.sampler is not each.sampler for each in trained)


def _shuffles(loader: Any) -> bool:
    return isinstance(loader.sampler, torch.utils.data.RandomSampler) or getattr(
        loader.sampler, "shuffle", False
    )


def _of_the_batch(loader: Any) -> _Found | None:
    indices = next(iter(loader._index_sampler), None)
    if indices is None:
        return None
    reads = [[*map(digest, tensors_in(read(loader, indices)))] for _ in range(_READS)]
    varying = sum(len(set(each)) > 1 for each in zip(*reads, strict=False))
    held = "the same evaluation examples made the same batch"
    if varying == 1 and len(reads[0]) > 1:
        return _Found(
            held, "reading the same evaluation examples again changed the inputs, and not the targets"
        )
    return None if varying or not reads[0] else _Found(held)


def _of_the_call(call: ModelCall) -> _Found | None:
    held = "an evaluation batch gave the same result twice"
    again = Setup(draws_again=True)
    if changed := _changes_buffers(call):
        return _Found(held, "an evaluation batch changed the model's running statistics", changed)
    if not _varies(call, again):
        return _Found(held)
    if _varies(call, again.but(in_evaluation_mode=list(call.module.modules()), has_dropout=False)):
        return None
    module = first_to_differ(call, (again, again), lambda output: output, _NOISE)
    cause = "the model is in training mode" if module in call.in_training_mode else "dropout is on"
    return _Found(held, f"the same evaluation batch gave another result the second time: {cause}", module)


def _varies(call: ModelCall, setup: Setup) -> bool:
    places = [Place(call.module, 0, part) for part in range(_MOST_RESULTS)]
    first, second = (replay(call, setup, places) for _ in range(2))
    alike = [(each, second[place]) for place, each in first.items() if each.shape == second[place].shape]
    return any(distance(a, b) > max(_NOISE, 2 * rounding_of(a)) for a, b in alike if a.is_floating_point())


def _changes_buffers(call: ModelCall) -> Any:
    """Find a module in training mode whose running statistics the call updates."""
    before = {m: digest(list(m.buffers(recurse=False))) for m in call.in_training_mode if m._buffers}
    changed = []

    def look(ended: ModuleCall) -> None:
        if (
            ended.module in before
            and digest(list(ended.module.buffers(recurse=False))) != before[ended.module]
        ):
            changed.append(ended.module)

    if before:
        replay(call, Setup(results=look), ())
    return changed[0] if changed else None
