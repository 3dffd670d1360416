"""Adapts Lightning, through the one function that calls its callbacks. Steps are the optimizer's."""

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
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.data import loaders
from asrun.probes.files.output_directory import learn_directory
from asrun.recorder.setting_request import SettingRequest, request
from asrun_schema.probe_evidence.base import ARGUMENTS, STEPS
from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_schema.probe_evidence.training import Ability, Ending

if TYPE_CHECKING:
    from asrun.instrument.batches import EvaluationBatches
    from asrun.instrument.training import Training


class Lightning(Watcher):
    """Keeps the arguments of each Trainer, and follows the `fit` that began last."""

    def __init__(self) -> None:
        self._arguments: weakref.WeakKeyDictionary[Any, list[SettingRequest]] = weakref.WeakKeyDictionary()
        self._fit: _Fit | None = None

    def hooks(self) -> list[Hook]:
        return [
            Hook("lightning.pytorch.trainer.trainer", self._install, [STEPS]),
            Hook("pytorch_lightning.trainer.trainer", self._install, [STEPS]),
        ]

    def _install(self, module: ModuleType) -> None:
        package = module.__name__.removesuffix(".trainer.trainer")
        wrap(module.Trainer, "__init__", self._building, ARGUMENTS)
        wrap(sys.modules[f"{package}.trainer.call"], "_call_callback_hooks", self._event, STEPS)
        precision = sys.modules[f"{package}.plugins.precision.precision"]
        wrap(precision.Precision, "_wrap_closure", _closure, Gradient)

    def _building(self, trainer: Any, **options: Any) -> Watch:
        """Keep a Trainer's plain arguments. Objects such as loggers or callbacks are not single settings."""
        origin = origin_of_call()
        yield
        self._arguments[trainer] = [
            request(name, value, "Lightning's Trainer", origin)
            for name, value in options.items()
            if isinstance(value, (bool, int, float, str, Path))
        ]

    def _event(self, trainer: Any, hook: str, *args: Any, **_: Any) -> None:
        if hook == "on_train_start":
            steps.hook()
            self._fit = _Fit(SESSION.begin("lightning"))
            self._fit.start(trainer, self._arguments.get(trainer, []))
        elif hook in _EVENTS and (fit := self._fit) and fit.training is SESSION.active():
            getattr(fit, hook)(trainer, *args)


class _Fit:
    """Follows one call of `fit`. Its `on_` methods are the callback events."""

    def __init__(self, training: "Training") -> None:
        self.training = training
        self._new_epoch = True
        self._batches = 0
        """This counts the training batches of the present epoch."""
        self._epochs_with_loader = 0
        """This counts the epochs in a row that the present training loader has fed."""
        self._validating: dict[int, EvaluationBatches] = {}
        self._validated_at: int | None = None
        """This is the number of epochs at the last validation."""

    def start(self, trainer: Any, arguments: list[SettingRequest]) -> None:
        """Start the training, with the Trainer's arguments and those of its first optimizer."""
        training = self.training
        if (folder := _output(trainer)) != Path.cwd():
            learn_directory(folder)
        if trainer.global_step:
            training.log.resume(trainer.global_step // max(1, len(trainer.optimizers)))
        training.requests = list(arguments)
        for optimizer in trainer.optimizers[:1]:
            training.requests += constructor_requests(optimizer)
        training.start(trainer.lightning_module)
        where, is_ddp = "Lightning's strategy", type(trainer.model).__name__ == "DistributedDataParallel"
        record_effective("devices", trainer.world_size // trainer.num_nodes, where)
        record_effective("num_nodes", trainer.num_nodes, where)
        record_effective("strategy", "ddp" if is_ddp else "other", where)

    def on_train_epoch_start(self, _trainer: Any) -> None:
        self._new_epoch, self._batches = True, 0

    def on_train_batch_start(self, _trainer: Any, batch: Any, *_: Any) -> None:
        self._batches += 1
        if self._new_epoch:
            self._new_epoch = False
            self._begin_epoch()
        self.training.feed(batch)

    def _begin_epoch(self) -> None:
        before, loader = self.training.loader, loaders.latest()
        if before not in (None, loader):
            record_effective(
                "reload_dataloaders_every_n_epochs", self._epochs_with_loader, "the training loader"
            )
        self._epochs_with_loader = self._epochs_with_loader + 1 if before is loader else 1
        self.training.begin_epoch(loader)

    def on_validation_batch_start(self, _trainer: Any, batch: Any, _index: int, loader: int = 0) -> None:
        evaluation = self._validating.setdefault(loader, self.training.new_evaluation(f"validation {loader}"))
        evaluation.add(batch, loaders.drawn_sizes())

    def on_validation_end(self, trainer: Any) -> None:
        where, epoch = "the validation loop", trainer.current_epoch + 1
        if self._validated_at is not None and epoch > self._validated_at:
            record_effective("check_val_every_n_epoch", epoch - self._validated_at, where)
        self._validated_at = epoch
        for evaluation in self._validating.values():
            self.training.evaluated(evaluation)
            record_effective("limit_val_batches", len(evaluation.batches), where)
            if len(evaluation.batches) > 1:
                record_effective("per_device_eval_batch_size", evaluation.batch_size, where)
        self._validating = {}

    def on_train_end(self, trainer: Any) -> None:
        record_effective("train_batches", self._batches, "Lightning's last epoch")
        cut_short = trainer.should_stop or (
            (trainer.max_steps or -1) > 0 and trainer.global_step >= trainer.max_steps
        )
        self.training.end(Ending(stopped_early=bool(cut_short), epochs=trainer.current_epoch))


_EVENTS = frozenset(name for name in vars(_Fit) if name.startswith("on_"))


def _closure(_precision: Any, _model: Any, optimizer: Any, *_: Any, **__: Any) -> Watch:
    """Measure the gradients after the closure, since Lightning runs backward and clips inside the step."""
    from asrun.probes.optimizer.optimizers import GradientProbe

    yield
    if (current := SESSION.active()) and (probe := current.find(GradientProbe)):
        began = time.perf_counter()
        probe.after_closure(optimizer)
        current.leave_out(time.perf_counter() - began)


def _output(trainer: Any) -> Path:
    """Find the folder that the Trainer saves in: its root folder if that was set, or else its logger's."""
    root = Path(trainer.default_root_dir).resolve()
    logger = trainer.logger
    if root != Path.cwd() or logger is None or not isinstance(getattr(logger, "save_dir", None), (str, Path)):
        return root
    saves = Path(logger.save_dir).resolve()
    return saves if saves != Path.cwd() else Path(getattr(logger, "log_dir", saves)).resolve()


FRAMEWORK = Framework(
    name="lightning",
    versions={"lightning": ">=2.4,<3", "pytorch_lightning": ">=2.4,<3"},
    hooks=SESSION.watcher(Lightning).hooks(),
    abilities=[Ability.REPORTS_EARLY_STOP],
)
