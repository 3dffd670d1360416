"""Watches device meshes, whose axes tell which ranks are meant to see the same examples."""

import re
import sys
from types import ModuleType
from typing import Any, NamedTuple

from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import Watcher
from asrun_schema.probe_evidence.shards import Layout

_SHARES_EXAMPLES = re.compile(r"tp|cp|sp|pp|mp|(tensor|context|sequence|pipeline|model)(_parallel)?")


class Replica(NamedTuple):
    """Places a rank in data parallelism. The ranks of one replica are fed the same examples."""

    number: int
    total: int


class DeviceMeshes(Watcher):
    """Works out this rank's replica from each device mesh that spans all ranks."""

    def __init__(self) -> None:
        self.replica: Replica | None = None
        """This comes from the latest mesh that has an axis whose ranks share examples, if there is one."""

    def hooks(self) -> list[Hook]:
        return [Hook("torch.distributed.device_mesh", self._install, [Layout])]

    def _install(self, module: ModuleType) -> None:
        wrap(module.DeviceMesh, "__init__", self._making_a_mesh, Layout)

    def _making_a_mesh(self, mesh: Any, *_: Any, **options: Any) -> Watch:
        yield
        if not options.get("_init_backend", True):  # It is a slice, or another view, of a mesh that exists.
            return
        spans_all = mesh.mesh_dim_names and mesh.size() == sys.modules["torch.distributed"].get_world_size()
        if spans_all and any(map(_SHARES_EXAMPLES.fullmatch, mesh.mesh_dim_names)):
            self.replica = _replica_on(mesh)


def _replica_on(mesh: Any) -> Replica:
    number, total = 0, 1
    for name, size, place in zip(mesh.mesh_dim_names, mesh.shape, mesh.get_coordinate(), strict=True):
        if not _SHARES_EXAMPLES.fullmatch(name):
            number, total = number * size + place, total * size
    return Replica(number, total)
