"""Device meshes, whose axes tell which ranks are meant to see the same examples."""

import re
import sys
from types import ModuleType
from typing import Any

from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun_schema.probe_evidence.shards import Layout

_SHARES_EXAMPLES = re.compile(r"tp|cp|sp|pp|mp|(tensor|context|sequence|pipeline|model)(_parallel)?")
_axes: dict[str, tuple[int, int]] = {}
"""Of the latest device mesh, by name: its size, and this rank's place on it."""


def _install(module: ModuleType) -> None:
    wrap(module.DeviceMesh, "__init__", _making_a_mesh, Layout)


def _making_a_mesh(mesh: Any, *_: Any, **options: Any) -> Watch:
    yield
    if not options.get("_init_backend", True):  # A slice, or another view, of a mesh that exists.
        return
    if mesh.mesh_dim_names and mesh.size() == sys.modules["torch.distributed"].get_world_size():
        named = dict(
            zip(mesh.mesh_dim_names, zip(mesh.shape, mesh.get_coordinate(), strict=True), strict=True)
        )
        if any(map(_SHARES_EXAMPLES.fullmatch, named)):
            _axes.clear()
            _axes.update(named)


def replica_on_the_mesh() -> tuple[int, int] | None:
    """This rank's replica, and the number of them, if a device mesh has an axis that shares examples."""
    replica, replicas = 0, 1
    for name, (size, place) in _axes.items():
        if not _SHARES_EXAMPLES.fullmatch(name):
            replica, replicas = replica * size + place, replicas * size
    return (replica, replicas) if _axes else None


HOOKS = [Hook("torch.distributed.device_mesh", _install, [Layout])]
