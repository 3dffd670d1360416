"""Records how the model is laid out over the ranks."""

import math
import re
from typing import Any

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Probe
from asrun.instrument.session import SESSION
from asrun.instrument.shards import Piece, is_distributed, pieces_of
from asrun.instrument.tensors import EngineOptimizer, parameters_of
from asrun.probes.compute.meshes import DeviceMeshes, Replica
from asrun.probes.compute.offloading import activations, placed
from asrun_schema.probe_evidence.shards import Layout, Offload

_OF_TENSORS = re.compile(r"tp|mp|(tensor|model)(_parallel)?")


def _engine(kinds: set[str]) -> str:
    """Name the version of FSDP that wraps the model, if any, from the names of its modules' classes."""
    return "fsdp1" if "FullyShardedDataParallel" in kinds else "fsdp2" if "FSDPModule" in kinds else ""


class LayoutProbe(Probe):
    """Records the layout at the first step. Under an engine such as DeepSpeed, its adapter does so."""

    evidence = (Layout,)
    _reported = False

    def on_optimizer(self, optimizer: Any) -> None:
        model, stamp = self.training.model(), self.training.log.stamp
        if self._reported or model is None or isinstance(optimizer, EngineOptimizer):
            return
        self._reported = True
        kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
        engine, spread = _engine(kinds), filter(is_distributed, model.parameters())
        cuts = max((_tensor_cuts(p, engine) for p in spread), default=1)
        replica = SESSION.watcher(DeviceMeshes).replica or Replica(
            stamp.rank // cuts, stamp.world_size // cuts
        )
        layout = Layout(engine, replica.number, replica.total, tensor_parallel=cuts)
        if layout.engine and (pieces := pieces_of(model)):
            trained = [piece for piece in pieces.values() if piece.parameter.requires_grad]
            held = sum(math.prod(each.size) * _tensor_cuts(each.parameter, layout.engine) for each in trained)
            whole = sum(math.prod(each.shape) for each in trained)
            layout.parameters = layout.optimizer_state = held / max(1, whole)
            layout.gradients_sharded = layout.parameters < 1
            layout.offloads = _offloads(model, list(pieces.values()), optimizer)
        layout.checkpoints = bool(layout.engine) and "CheckpointWrapper" in kinds
        emit(layout, "the model's parameters")


def _offloads(model: Any, pieces: list[Piece], optimizer: Any) -> dict[str, Offload]:
    """Say where FSDP keeps the parameters that it manages, their optimizer's state and the activations."""
    units = [state for module in model.modules() if (state := _state_of(module)) is not None]
    if not units:
        return {}
    first = units[0]
    device = getattr(first, "compute_device", None) or first._device
    is_set_up = any(
        getattr(getattr(unit, "cpu_offload", None), "offload_params", False)
        or any(each.offload_to_cpu for group in _groups_of(unit) for each in group.fsdp_params)
        for unit in units
    )
    managed = [each for each in pieces if is_distributed(each.parameter) or _is_flattened(each.parameter)]
    optimized = set(map(id, parameters_of(optimizer)))
    stepped = [each.local() for each in managed if id(each.parameter) in optimized]
    found = {
        "parameters": placed([each.local() for each in managed], device, is_set_up),
        "optimizer": placed(stepped, device, is_set_up),
        "activations": activations(device),
    }
    return {part: offload for part, offload in found.items() if offload}


def _state_of(module: Any) -> Any:
    """Return what holds the options of a unit of FSDP 1 or 2, or None if the module is not one."""
    engine = _engine({kind.__name__ for kind in type(module).__mro__})
    return module._get_fsdp_state() if engine == "fsdp2" else module if engine else None


def _groups_of(unit: Any) -> list[Any]:
    """List the groups of parameters of a unit of FSDP 2. Older versions of torch have at most one."""
    own = vars(unit)
    return list(filter(None, own.get("_fsdp_param_groups") or [own.get("_fsdp_param_group")]))


def _is_flattened(p: Any) -> bool:
    return hasattr(p, "_fsdp_flattened") or hasattr(p, "_is_flat_param")


def _tensor_cuts(p: Any, engine: str) -> int:
    """Count the parts into which tensor parallelism cuts a parameter. Without FSDP, every cut counts."""
    if not hasattr(p, "placements"):
        return 1
    names = p.device_mesh.mesh_dim_names or [""] * p.device_mesh.ndim
    return math.prod(
        p.device_mesh.size(axis)
        for axis, (name, how) in enumerate(zip(names, p.placements, strict=True))
        if not how.is_replicate() and (not engine or _OF_TENSORS.fullmatch(name))
    )
