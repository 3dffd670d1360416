"""Adapts transformers' Trainer, and whatever builds on it.

It adds no callback, which would show in the saved state. It watches the handler that calls them.
"""

import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from asrun.frameworks.plain import steps
from asrun.frameworks.transformers.evaluation import Evaluations
from asrun.frameworks.transformers.follower import TrainerFollower
from asrun.frameworks.transformers.methods import watching
from asrun.instrument.evidence import log, record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.optimizer.schedulers import unwrapped
from asrun.probes.tokens.templates import TemplateRenderer
from asrun_schema.probe_evidence.base import STEPS, effective
from asrun_schema.probe_evidence.evaluation import Evaluation
from asrun_schema.probe_evidence.training import Plan

if TYPE_CHECKING:
    from asrun.instrument.training import Training

_FOLLOWED = frozenset(name for name in vars(TrainerFollower) if name.startswith("on_"))


class Trainers(Watcher):
    """Gives each call of `Trainer.train` a follower, and passes Trainer's events on to it."""

    def __init__(self) -> None:
        self._followers: weakref.WeakKeyDictionary[Any, TrainerFollower] = weakref.WeakKeyDictionary()
        """Each is kept by its Trainer's callback handler, while `train` runs."""
        self._last_trainings: weakref.WeakKeyDictionary[Any, weakref.ref[Training]] = (
            weakref.WeakKeyDictionary()
        )
        self._built: weakref.WeakSet[Any] = weakref.WeakSet()
        """These are the optimizers and schedulers that a Trainer made from its arguments."""

    def hooks(self) -> list[Hook]:
        return [Hook("transformers.trainer", self._install, [STEPS])]

    def _install(self, module: ModuleType) -> None:
        trainer, handler = module.Trainer, module.CallbackHandler
        wrap(trainer, "train", self._training, STEPS)
        wrap(trainer, "create_optimizer", self._creating_optimizer, Plan)
        wrap(trainer, "create_scheduler", self._creating_scheduler, Plan)
        wrap(trainer, "evaluation_loop", self._evaluation_loop, Evaluation)
        wrap(handler, "call_event", self._event, STEPS)
        handler.on_step_begin = _stoppable(handler.on_step_begin)
        smoother = sys.modules["transformers.trainer_pt_utils"].LabelSmoother
        wrap(smoother, "__call__", _smoothing, *effective("label_smoothing_factor"))

    def _creating_optimizer(self, trainer: Any, *_: Any, **__: Any) -> Watch:
        if trainer.optimizer is None and getattr(trainer, "optimizer_cls_and_kwargs", None) is None:
            yield
            self._built.add(unwrapped(trainer.optimizer))

    def _creating_scheduler(self, trainer: Any, *_: Any, **__: Any) -> Watch:
        if trainer.lr_scheduler is None:
            yield
            self._built.add(trainer.lr_scheduler)

    def _training(self, trainer: Any, resume_from_checkpoint: Any = None, *_: Any, **__: Any) -> Watch:
        steps.hook()
        follower = TrainerFollower(trainer, resume_from_checkpoint, self._built)
        self._followers[trainer.callback_handler] = follower
        try:
            with watching(trainer, follower.method_probes()):
                yield
        finally:
            del self._followers[trainer.callback_handler]
            if follower.has_begun:
                follower.training.end(None)
                self._last_trainings[trainer] = weakref.ref(follower.training)

    def _event(self, handler: Any, event: str, _args: Any, state: Any, control: Any, **details: Any) -> None:
        if event in _FOLLOWED and (follower := self._followers.get(handler)):
            given = details and {key: details[key] for key in ("logs", "metrics") if key in details}
            getattr(follower, event)(state, control, **given)

    def _evaluation_loop(self, trainer: Any, dataloader: Any, *args: Any, **options: Any) -> Watch:
        """Watch an evaluation that runs inside `train`, or after it on the trainer that trained last."""
        label, latest = options.get("metric_key_prefix", "eval"), SESSION.latest
        follower, renderer = self._followers.get(trainer.callback_handler), SESSION.watcher(TemplateRenderer)
        was_paused, renderer.paused = renderer.paused, True
        try:
            if follower and follower.has_begun:
                yield from follower.evaluations.loop(follower.training, label)
            elif latest:
                record_effective("evaluated_afterwards", label, "Trainer.evaluation_loop")
                last = self._last_trainings.get(trainer)
                if last and last() is latest and latest.log is log():
                    yield from Evaluations(trainer).afterwards(latest, label, dataloader)
        finally:
            renderer.paused = was_paused


def _stoppable(on_step_begin: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the start of a step so that `--fail-fast` can stop the run there, outside any guard."""

    def begin(*args: Any, **kwargs: Any) -> Any:
        if (current := SESSION.active()) and current.steps:
            current.between_steps()
        return on_step_begin(*args, **kwargs)

    return begin


def _smoothing(smoother: Any, *_: Any, **__: Any) -> None:
    if (current := SESSION.active()) and log().step:
        current.smooths_labels = True
        record_effective("label_smoothing_factor", smoother.epsilon, "the label smoother")
