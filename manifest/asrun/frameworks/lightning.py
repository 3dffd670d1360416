"""Lightning, through the one function that calls its callbacks. Its steps are the optimizer's."""

import sys
import time
import weakref
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from asrun.capture.authors import origin_of_call
from asrun.capture.optimizer_arguments import constructor_requests
from asrun.frameworks.plain import steps
from asrun.instrument.evidence import record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Framework, Hook
from asrun.instrument.session import SESSION
from asrun.probes.data import loaders
from asrun.probes.files.output_directory import learn_directory
from asrun.recorder.setting_request import SettingRequest, request
from asrun_schema.probe_evidence.base import ARGUMENTS, STEPS
from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_schema.probe_evidence.training import Ability, Ending

if TYPE_CHECKING:
    from asrun.instrument.batches import EvaluationBatches
    from asrun.instrument.training import Training

_typed: weakref.WeakKeyDictionary[Any, list[SettingRequest]] = weakref.WeakKeyDictionary()


class _Fit:
    def __init__(self, training: "Training | None") -> None:
        self.training = training
        self.new_epoch = True
        self.validating: dict[int, EvaluationBatches] = {}
        self.batches = 0
        self.validated: int | None = None
        """The number of epochs at the last validation."""
        self.same_loader = 0


_fit = _Fit(None)


def _install(module: ModuleType) -> None:
    wrap(module.Trainer, "__init__", _building, ARGUMENTS)
    wrap(sys.modules[module.__name__.rpartition(".")[0] + ".call"], "_call_callback_hooks", _event, STEPS)
    precision = sys.modules[module.__name__.removesuffix("trainer.trainer") + "plugins.precision.precision"]
    wrap(precision.Precision, "_wrap_closure", _closure, Gradient)


def _closure(_precision: Any, _model: Any, optimizer: Any, *_: Any, **__: Any) -> Watch:
    """Lightning runs backward and clips inside the optimizer's step."""
    from asrun.probes.optimizer.optimizers import GradientProbe

    yield
    if (current := SESSION.active()) and (probe := current.find(GradientProbe)):
        began = time.perf_counter()
        probe.after_closure(optimizer)
        current.leave_out(time.perf_counter() - began)


def _building(trainer: Any, **options: Any) -> Watch:
    """Loggers, callbacks and strategies that are given as objects are not single settings."""
    origin = origin_of_call()
    yield
    _typed[trainer] = [
        request(name, value, "Lightning's Trainer", origin)
        for name, value in options.items()
        if isinstance(value, (bool, int, float, str, Path))
    ]


def _event(trainer: Any, hook: str, *args: Any, **_: Any) -> None:
    if hook == "on_train_start":
        _begin(trainer)
    elif hook in _REACTIONS and (current := SESSION.active()) and current is _fit.training:
        _REACTIONS[hook](current, trainer, *args)


def _begin(trainer: Any) -> None:
    global _fit
    steps.hook()
    current = SESSION.begin("lightning")
    _fit = _Fit(current)
    if (folder := _output(trainer)) != Path.cwd():
        learn_directory(folder)
    if trainer.global_step:
        current.log.resume(trainer.global_step // max(1, len(trainer.optimizers)))
    current.requests = list(_typed.get(trainer, ()))
    current.requests += [
        each for optimizer in trainer.optimizers[:1] for each in constructor_requests(optimizer)
    ]
    current.start(trainer.lightning_module)
    where = "Lightning's strategy"
    record_effective("devices", trainer.world_size // trainer.num_nodes, where)
    record_effective("num_nodes", trainer.num_nodes, where)
    record_effective(
        "strategy", "ddp" if type(trainer.model).__name__ == "DistributedDataParallel" else "other", where
    )


def _output(trainer: Any) -> Path:
    root = Path(trainer.default_root_dir).resolve()
    logger = trainer.logger
    if root != Path.cwd() or logger is None or not isinstance(getattr(logger, "save_dir", None), (str, Path)):
        return root
    saves = Path(logger.save_dir).resolve()
    return saves if saves != Path.cwd() else Path(getattr(logger, "log_dir", saves)).resolve()


def _epoch(_current: "Training", _trainer: Any) -> None:
    _fit.new_epoch, _fit.batches = True, 0


def _batch(current: "Training", _trainer: Any, batch: Any, *_: Any) -> None:
    _fit.batches += 1
    if _fit.new_epoch:
        _fit.new_epoch = False
        if current.loader not in (None, loaders.latest()):
            record_effective("reload_dataloaders_every_n_epochs", _fit.same_loader, "the training loader")
        _fit.same_loader = 1 + _fit.same_loader * (current.loader is loaders.latest())
        current.begin_epoch(loaders.latest())
    current.feed(batch)


def _validation_batch(current: "Training", _trainer: Any, batch: Any, _index: int, loader: int = 0) -> None:
    evaluation = _fit.validating.setdefault(loader, current.new_evaluation(f"validation {loader}"))
    evaluation.add(batch, loaders.drawn_sizes())


def _validated(current: "Training", trainer: Any) -> None:
    epoch = trainer.current_epoch + 1
    if _fit.validated is not None and epoch > _fit.validated:
        record_effective("check_val_every_n_epoch", epoch - _fit.validated, "the validation loop")
    _fit.validated = epoch
    for evaluation in _fit.validating.values():
        current.evaluated(evaluation)
        record_effective("limit_val_batches", len(evaluation.batches), "the validation loop")
        if len(evaluation.batches) > 1:
            record_effective("per_device_eval_batch_size", evaluation.batch_size, "the validation loop")
    _fit.validating = {}


def _end(current: "Training", trainer: Any) -> None:
    record_effective("train_batches", _fit.batches, "Lightning's last epoch")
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

FRAMEWORK = Framework(
    name="lightning",
    versions={"lightning": ">=2.4,<3", "pytorch_lightning": ">=2.4,<3"},
    hooks=[
        Hook("lightning.pytorch.trainer.trainer", _install, [STEPS]),
        Hook("pytorch_lightning.trainer.trainer", _install, [STEPS]),
    ],
    abilities=[Ability.REPORTS_EARLY_STOP],
)
