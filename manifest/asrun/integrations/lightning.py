"""Lightning, through the one function that calls its callbacks. Its steps are the optimizer's."""

import sys
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

from asrun.integrations import plain
from asrun.probes import loaders, optimizers, saving, stepping, training
from asrun.probes.asked import ask
from asrun.probes.batches import Evaluating
from asrun.probes.patching import Watch, in_force, wrap
from asrun_schema.probe_evidence import Ending

_typed: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


class _Fit:
    def __init__(self) -> None:
        self.new_epoch = True
        self.validating: dict[int, Evaluating] = {}
        self.batches = 0
        self.validated: int | None = None
        """The number of epochs at the last validation."""
        self.same_loader = 0


_fit = _Fit()


def install(module: ModuleType) -> None:
    wrap(module.Trainer, "__init__", _building, "arguments")
    wrap(sys.modules[module.__name__.rpartition(".")[0] + ".call"], "_call_callback_hooks", _event, "steps")


def _building(trainer: Any, **options: Any) -> Watch:
    """Loggers, callbacks and strategies that are given as objects are no one setting."""
    yield
    _typed[trainer] = {k: v for k, v in options.items() if isinstance(v, (bool, int, float, str, Path))}


def _event(trainer: Any, hook: str, *args: Any, **_: Any) -> None:
    if hook == "on_train_start":
        _begin(trainer)
    elif (current := training.active()) and current.plan.framework == "lightning" and hook in _REACTIONS:
        _REACTIONS[hook](current, trainer, *args)


def _begin(trainer: Any) -> None:
    global _fit
    stepping.hook()
    current, _fit = plain.begin("lightning"), _Fit()
    if (folder := _output(trainer)) != Path.cwd():
        saving.learn_directory(folder)
    if trainer.global_step:
        current.log.resume(trainer.global_step // max(1, len(trainer.optimizers)))
    current.asks = [
        ask(name, value, "Lightning's Trainer") for name, value in _typed.get(trainer, {}).items()
    ]
    current.asks += [
        request for optimizer in trainer.optimizers[:1] for request in optimizers.constructor_asks(optimizer)
    ]
    current.start(trainer.lightning_module)
    where = "Lightning's strategy"
    in_force("devices", trainer.world_size // trainer.num_nodes, where)
    in_force("num_nodes", trainer.num_nodes, where)
    in_force(
        "strategy", "ddp" if type(trainer.model).__name__ == "DistributedDataParallel" else "other", where
    )


def _output(trainer: Any) -> Path:
    root = Path(trainer.default_root_dir).resolve()
    logger = trainer.logger
    if root != Path.cwd() or logger is None or not isinstance(getattr(logger, "save_dir", None), (str, Path)):
        return root
    saves = Path(logger.save_dir).resolve()
    return saves if saves != Path.cwd() else Path(getattr(logger, "log_dir", saves)).resolve()


def _epoch(_current: Any, _trainer: Any) -> None:
    _fit.new_epoch, _fit.batches = True, 0


def _batch(current: Any, _trainer: Any, batch: Any, *_: Any) -> None:
    _fit.batches += 1
    if _fit.new_epoch:
        _fit.new_epoch = False
        current.batches.epoch += 1
        if current.batches.feed not in (None, loaders.last):
            in_force("reload_dataloaders_every_n_epochs", _fit.same_loader, "the training loader")
        _fit.same_loader = 1 + _fit.same_loader * (current.batches.feed is loaders.last)
        current.batches.feed = loaders.last
    current.feed(batch)


def _validation_batch(_current: Any, _trainer: Any, batch: Any, _index: int, loader: int = 0) -> None:
    _fit.validating.setdefault(loader, Evaluating()).add(batch)


def _validated(current: Any, trainer: Any) -> None:
    epoch = trainer.current_epoch + 1
    if _fit.validated is not None and epoch > _fit.validated:
        in_force("check_val_every_n_epoch", epoch - _fit.validated, "the validation loop")
    _fit.validated = epoch
    for index, batches in _fit.validating.items():
        current.batches.evaluated(f"validation {index}", batches.copies, None, None)
        in_force("limit_val_batches", len(batches.copies), "the validation loop")
        if len(batches.copies) > 1:
            in_force("per_device_eval_batch_size", batches.size, "the validation loop")
    _fit.validating = {}


def _end(current: Any, trainer: Any) -> None:
    in_force("train_batches", _fit.batches, "Lightning's last epoch")
    cut_short = trainer.should_stop or (
        (trainer.max_steps or -1) > 0 and trainer.global_step >= trainer.max_steps
    )
    current.end(Ending(stopped_early=bool(cut_short), epochs=trainer.current_epoch))


_REACTIONS: dict[str, Any] = {
    "on_train_epoch_start": _epoch,
    "on_train_batch_start": _batch,
    "on_validation_batch_start": _validation_batch,
    "on_validation_end": _validated,
    "on_train_end": _end,
}
