"""Watches how torch is seeded, and lets asrun work without disturbing the run's random numbers."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from asrun.instrument.patch import wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.probe_evidence.training import Seed


class Seeding(Watcher):
    """Notes whether torch's generator was used before the script first seeded it."""

    def __init__(self) -> None:
        self.was_seeded = self.drew_before_seeding = False

    def hooks(self) -> list[Hook]:
        return [Hook("torch", _install, [Seed])]


def _install(torch: ModuleType) -> None:
    """Wrap `torch.manual_seed` so that pickling the wrapper does not reach the session.

    dill pickles this wrapper by value, with the watcher of any method and the globals of any function that it
    holds. It does not look into a `partial`, whose function it pickles by name.
    """
    wrap(torch, "manual_seed", partial(_seeding), Seed)


def _seeding(*_: Any, **__: Any) -> None:
    """Compare the generator with a fresh one, before the first call of `torch.manual_seed`."""
    seeding = SESSION.watcher(Seeding)
    if not seeding.was_seeded:
        import torch

        fresh = torch.Generator().manual_seed(torch.initial_seed())
        seeding.drew_before_seeding = not torch.equal(fresh.get_state(), torch.get_rng_state())
        seeding.was_seeded = True


@contextmanager
def undisturbed() -> Iterator[None]:
    """Restore the generators of Python, NumPy and torch when the block ends."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy.random")
    restorers: list[tuple[Callable[[Any], None], Any]] = [(random.setstate, random.getstate())]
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
