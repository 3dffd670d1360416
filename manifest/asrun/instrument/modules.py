"""Finds the torch modules that the process holds, and which of them is the model.

A search for them passes some 400,000 objects, in 50 ms or more. So they are noted as they are built, where
asrun was there before torch, and until something is compiled: Dynamo would trace the noting.

The notes are not on the session, which lies above this module: `Training` reads them as it starts.
"""

import functools
import gc
from itertools import compress
from types import ModuleType
from typing import Any
from weakref import ref

from asrun.instrument import compiling
from asrun.instrument.registry import Hook
from asrun_schema.probe_evidence.adapter import FrozenState

_built: dict[int, ref[Any]] = {}
"""The noted modules by address, so that a new one takes the place of a freed one."""
_notes = False
"""Whether modules are being noted, so that `_built` has them all."""


def _install(module: ModuleType) -> None:
    global _notes
    if not module.Module.__subclasses__():
        _notes = True
        _note_in(module.Module, "__init__")
        _note_in(module.Module, "__setstate__")


def _note_in(base: type, method: str) -> None:
    original = getattr(base, method)

    @functools.wraps(original)
    def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _notes:
            _built[id(self)] = ref(self)
        return original(self, *args, **kwargs)

    def stop() -> None:
        global _notes
        _notes = False
        if getattr(base, method) is noted:
            setattr(base, method, original)

    setattr(base, method, noted)
    compiling.before_first(stop)


def live_modules() -> list[Any]:
    return _noted() if _notes else _search()


def modules_built_so_far() -> list[Any]:
    """List the modules that were noted as they were built. It never searches, so there may be none."""
    return _noted()


def model_among_modules(parameters: list[Any]) -> tuple[Any, list[Any]]:
    """Return the model that holds a plain loop's parameters, if any, and all of the process's modules.

    A class that restores itself in its own way is not noted. So the process is searched too, unless one of
    the noted modules holds them all.
    """
    if _notes and _holds(model := _owner_of(parameters, modules := _noted()), parameters):
        return model, modules
    return _owner_of(parameters, modules := _search()), modules


def _noted() -> list[Any]:
    noted = [held() for held in list(_built.values())]
    return [module for module in noted if module is not None and "_modules" in vars(module)]


def _search() -> list[Any]:
    """Search all objects of the process for modules, without running any Python for each object."""
    import torch

    objects = gc.get_objects()
    is_module = map(type.__subclasscheck__.__get__(torch.nn.Module), map(type, objects))
    return [module for module in compress(objects, is_module) if "_modules" in vars(module)]


def _holds(model: Any, parameters: list[Any]) -> bool:
    return model is not None and set(map(id, model.parameters())).issuperset(map(id, parameters))


def _owner_of(parameters: list[Any], modules: list[Any]) -> Any:
    """Return the outermost of the modules that holds most of these parameters."""
    wanted = set(map(id, parameters))
    inner = {id(child) for module in modules for child in module._modules.values()}
    roots = [(len(wanted & set(map(id, m.parameters()))), m) for m in modules if id(m) not in inner]
    return max(roots, key=lambda root: root[0])[1] if any(count for count, _ in roots) else None


HOOKS = [Hook("torch.nn.modules.module", _install, [FrozenState])]
