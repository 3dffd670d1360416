"""Adapts DeepSpeed's engine, under Trainer or in a plain loop.

ZeRO gives the optimizer flat float32 partitions in place of the parameters, and steps it once for each group.
"""

import sys
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from asrun.frameworks.plain import steps
from asrun.instrument.evidence import emit, evidence_missing, guarded, log
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Framework, Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.compute.meshes import DeviceMeshes, Replica
from asrun.probes.compute.offloading import activations, placed
from asrun.recorder.setting_request import Meaning
from asrun_schema.probe_evidence.base import STEPS
from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_schema.probe_evidence.shards import EngineSchedule, GradientPart, Layout, Offload
from asrun_verify.settings.naming.related import ZERO_STAGE
from asrun_verify.settings.row import use
from asrun_verify.values.numbers import count

if TYPE_CHECKING:
    from asrun.instrument.tensors import EngineOptimizer

_SCHEDULE_OPTIONS = ("warmup_type", "warmup_min_ratio", "cos_min_ratio")


@dataclass
class _SteppedEngine:
    """Holds what is known of an engine that has taken a step."""

    view: "EngineOptimizer"
    has_reported_layout: bool = False


class DeepSpeed(Watcher):
    """Turns each step of an engine into one step of the training, and records how ZeRO shards the model."""

    def __init__(self) -> None:
        self._engines: WeakKeyDictionary[Any, _SteppedEngine] = WeakKeyDictionary()

    def hooks(self) -> list[Hook]:
        return [Hook("deepspeed.runtime.engine", self._install, [STEPS])]

    def meanings(self, configured: dict[str, Any]) -> dict[str, Meaning]:
        """Find a script's own key for the ZeRO stage. A bare `stage` may also name a stage of training."""
        keys = [
            key
            for key, value in configured.items()
            if ZERO_STAGE.fullmatch(key) and count(value) in (0, 1, 2, 3)
        ]
        return {
            key: Meaning(
                value={"zero_optimization": {"stage": count(configured[key])}},
                checks=[use("sharding", of="deepspeed", may_be_other="zero" not in key)],
            )
            for key in (keys if self._engines else ())
        }

    def _install(self, module: ModuleType) -> None:
        wrap(module.DeepSpeedEngine, "__init__", _building, STEPS)
        wrap(module.DeepSpeedEngine, "_take_model_step", self._stepping, STEPS)

    def _stepping(self, engine: Any, *_: Any, **__: Any) -> Watch:
        """Count the engine's update as one step, and measure the gradients of the stepped partitions."""
        from asrun.probes.weights.shards import GradientSum

        if is_first := engine not in self._engines:
            self._engines[engine] = _SteppedEngine(_view_of(engine))
        known = self._engines[engine]
        gradients, stepped, holders = GradientSum(), list[Any](), log().stamp.world_size / _partitions(engine)

        def look(optimizer: Any, options: dict[str, Any]) -> None:
            parts = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            stepped.extend(parts)
            for p in parts if measures else ():
                gradients.add(p.grad, holders, options.get("grad_scale") or 1.0)

        with steps.as_one_step(known.view):
            training = SESSION.active()
            measures = training is not None and training.samples_gradients and _holds_one_gradient(engine)
            with steps.inside_engine(look):
                yield
            if training is None:
                return
            if engine.fp16_enabled() or not engine._step_applied:
                training.scaled_step(int(not engine._step_applied))
            if measures and stepped:
                with guarded(GradientPart):
                    gradients.report(training.steps)
            if is_first:
                _report_schedule(engine.lr_scheduler)
            if stepped and not known.has_reported_layout:
                known.has_reported_layout = True
                with guarded(Layout):
                    emit(_layout(engine, known.view, stepped), "DeepSpeed's engine")


def _building(*_: Any, **__: Any) -> Watch:
    """Ignore optimizer steps while an engine is built: some versions step once to create the state."""
    with steps.inside_engine(lambda *_: None):
        yield


def _view_of(engine: Any) -> "EngineOptimizer":
    """Return the engine's optimizer as the user gave it, with the model's own parameters in its groups."""
    from asrun.instrument.tensors import EngineOptimizer

    wrapper = engine.optimizer
    inner = vars(wrapper).get("optimizer", wrapper)
    kept = next(
        (vars(wrapper)[n] for n in ("bit16_groups", "bf16_groups", "fp16_groups") if n in vars(wrapper)), None
    )
    groups = [list(group["params"]) for group in inner.param_groups] if kept is None else kept
    if places := vars(wrapper).get("sub_group_to_group_id"):
        groups = [
            [p for part, place in places.items() if place == index for p in groups[part]]
            for index in range(len(inner.param_groups))
        ]
    return EngineOptimizer(inner, groups)


def _partitions(engine: Any) -> int:
    """Return the number of parts into which the optimizer's parameters are cut."""
    count = getattr(engine.optimizer, "partition_count", 1)
    return int(max(count) if isinstance(count, list) else count)


def _holds_one_gradient(engine: Any) -> bool:
    """Tell whether the ranks' partitions add up to the gradient that was clipped, with no element twice.

    If they do not, this records why the gradient was not measured.
    """
    split = (
        engine.mp_world_size > 1 or engine.has_moe_layers or getattr(engine, "pipeline_parallelism", False)
    )
    if split or getattr(engine.optimizer, "use_muon", False):
        evidence_missing([Gradient], "the ranks hold different parts of the model, and some parts twice")
        return False
    return True


def _report_schedule(scheduler: Any) -> None:
    """Record the options of a scheduler that is DeepSpeed's own."""
    if type(scheduler).__module__.startswith("deepspeed."):
        options = {name: vars(scheduler)[name] for name in _SCHEDULE_OPTIONS if name in vars(scheduler)}
        options |= {"warmup_min_lr": scheduler.min_lrs[0]} if hasattr(scheduler, "min_lrs") else {}
        emit(EngineSchedule(type(scheduler).__name__, options), "DeepSpeed's engine")


def _layout(engine: Any, view: "EngineOptimizer", stepped: list[Any]) -> Layout:
    """Work out what share of the parameters and of the optimizer's state this rank holds."""
    groups = sys.modules["deepspeed.utils.groups"]
    trained = [p for group in view.param_groups for p in group["params"]]
    whole = sum(getattr(p, "ds_numel", p.numel()) for p in trained)
    held = sum(p.ds_tensor.ds_numel if hasattr(p, "ds_id") else p.numel() for p in trained)
    is_cut = any(hasattr(p, "ds_is_replaced_module") for p in engine.module.parameters())
    of_groups = Replica(groups._get_data_parallel_rank(), groups._get_data_parallel_world_size())
    replica = SESSION.watcher(DeviceMeshes).replica or of_groups
    return Layout(
        "deepspeed",
        replica.number,
        replica.total,
        parameters=held / whole,
        optimizer_state=sum(p.numel() for p in stepped) / whole,
        gradients_sharded=held < whole or bool(getattr(engine.optimizer, "partition_gradients", False)),
        tensor_parallel=engine.mp_world_size if is_cut else 1,
        offloads=_offloads(engine, stepped),
    )


def _offloads(engine: Any, stepped: list[Any]) -> dict[str, Offload]:
    """Say where the engine keeps the parameters, the partitions that it steps, and the activations."""
    zero, device = vars(engine.optimizer), engine.device
    # ZeRO-3 keeps small frozen parameters on the device on purpose.
    movable = (
        p for p in engine.module.parameters() if p.requires_grad or not getattr(p, "ds_persist", False)
    )
    held = [getattr(p, "ds_tensor", p) for p in movable]
    checkpointing = sys.modules.get("deepspeed.runtime.activation_checkpointing.checkpointing")
    found = {
        "parameters": placed(held, device, bool(zero.get("offload_param"))),
        "optimizer": placed(stepped, device, bool(zero.get("offload_optimizer") or zero.get("cpu_offload"))),
        "activations": None if getattr(checkpointing, "CPU_CHECKPOINT", False) else activations(device),
    }
    return {part: offload for part, offload in found.items() if offload}


FRAMEWORK = Framework(
    name="deepspeed",
    versions={"deepspeed": ">=0.20,<0.21"},
    hooks=SESSION.watcher(DeepSpeed).hooks(),
    meanings=SESSION.watcher(DeepSpeed).meanings,
)
