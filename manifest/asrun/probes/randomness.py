"""Seeds, and a way to work without disturbing the run's random numbers."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from asrun.instrument.patch import wrap
from asrun.instrument.registry import Hook
from asrun_schema.probe_evidence.training import Seed

_drew_before_seeding: bool | None = None


def drew_before_seeding() -> bool:
    return bool(_drew_before_seeding)


def _install(torch: ModuleType) -> None:
    wrap(torch, "manual_seed", _seeding, Seed)


def _seeding(*_: Any, **__: Any) -> None:
    global _drew_before_seeding
    if _drew_before_seeding is None:
        import torch

        fresh = torch.Generator().manual_seed(torch.initial_seed())
        _drew_before_seeding = not torch.equal(fresh.get_state(), torch.get_rng_state())


@contextmanager
def undisturbed() -> Iterator[None]:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy.random")
    restorers: list[tuple[Any, Any]] = [(random.setstate, random.getstate())]
    if numpy:
        restorers.append((numpy.set_state, numpy.get_state()))
    if torch:
        restorers.append((torch.set_rng_state, torch.get_rng_state()))
        if torch.cuda.is_initialized():
            restorers.append((torch.cuda.set_rng_state, torch.cuda.get_rng_state()))
    try:
        yield
    finally:
        for restore, state in restorers:
            restore(state)


HOOKS = [Hook("torch", _install, [Seed])]
