"""How the model is laid out over the ranks."""

import math
import re
from typing import Any

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Probe
from asrun.instrument.shards import is_distributed, pieces_of
from asrun.instrument.tensors import EngineOptimizer
from asrun.probes.compute.meshes import replica_on_the_mesh
from asrun_schema.probe_evidence.shards import Layout

_OF_TENSORS = re.compile(r"tp|mp|(tensor|model)(_parallel)?")


def _engine(kinds: set[str]) -> str:
    return "fsdp1" if "FullyShardedDataParallel" in kinds else "fsdp2" if "FSDPModule" in kinds else ""


class LayoutProbe(Probe):
    """An engine's adapter reports the layout itself."""

    evidence = (Layout,)
    _reported = False

    def on_optimizer(self, optimizer: Any) -> None:
        model, stamp = self.training.model(), self.training.log.stamp
        if self._reported or model is None or isinstance(optimizer, EngineOptimizer):
            return
        self._reported = True
        kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
        layout = Layout(_engine(kinds), *(replica_on_the_mesh() or (stamp.rank, stamp.world_size)))
        spread = [p for p in model.parameters() if is_distributed(p)]
        layout.tensor_parallel = max((_tensor_cuts(p, layout.engine) for p in spread), default=1)
        if not replica_on_the_mesh() and layout.tensor_parallel > 1:
            layout.replica, layout.replicas = (
                n // layout.tensor_parallel for n in (stamp.rank, stamp.world_size)
            )
        if layout.engine and (pieces := pieces_of(model)):
            trained = [piece for piece in pieces.values() if piece.parameter.requires_grad]
            held = sum(math.prod(each.size) * _tensor_cuts(each.parameter, layout.engine) for each in trained)
            layout.parameters = layout.optimizer_state = held / max(
                1, sum(math.prod(p.shape) for p in trained)
            )
            layout.gradients_sharded = layout.parameters < 1
        layout.checkpoints = bool(layout.engine) and "CheckpointWrapper" in kinds
        emit(layout, "the model's parameters")


def _tensor_cuts(p: Any, engine: str) -> int:
    """Without FSDP, every cut is tensor parallelism."""
    if not hasattr(p, "placements"):
        return 1
    names = p.device_mesh.mesh_dim_names or [""] * p.device_mesh.ndim
    return math.prod(
        p.device_mesh.size(axis)
        for axis, (name, how) in enumerate(zip(names, p.placements, strict=True))
        if not how.is_replicate() and (not engine or _OF_TENSORS.fullmatch(name))
    )
