"""Seeds every generator that the script leaves to chance.

A seed of the script's own comes later, and wins.
"""

import os
import random
import sys
import zlib
from collections import Counter
from types import ModuleType
from typing import Any

from asrun.instrument.session import SESSION, Watcher
from asrun.recorder import imports


class _SeedsDrawn(Watcher):
    """Counts the seeds that each place in the code has asked for."""

    def __init__(self) -> None:
        self.by_place: Counter[tuple[str, int]] = Counter()


def _of_the_rank() -> int:
    return zlib.crc32(os.environ.get("RANK", "0").encode())


def _of_the_caller(*_: Any) -> int:
    """Derive a seed from the place that asks, so that one more generator elsewhere does not change it."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in ("random", __name__):
        frame = frame.f_back
    place, drawn = (frame.f_code.co_name, frame.f_lineno), SESSION.watcher(_SeedsDrawn).by_place
    drawn[place] += 1
    return zlib.crc32(repr((place, drawn[place])).encode(), _of_the_rank())


def plant() -> None:
    """Seed Python's generators now, and those of numpy and torch once they are imported."""
    seed = random.Random.seed

    def seeding(generator: random.Random, a: Any = None, version: int = 2) -> None:
        seed(generator, _of_the_caller() if a is None else a, version)

    random.Random.seed = seeding  # type: ignore[method-assign, assignment]
    random.seed = seeding.__get__(vars(random)["_inst"])
    random.seed(_of_the_rank())
    imports.after_import("numpy.random", _plant_numpy)
    imports.after_import("torch", _plant_torch)


def _plant_numpy(module: ModuleType) -> None:
    module.bit_generator.randbits = _of_the_caller
    module.seed(_of_the_rank())


def _plant_torch(torch: ModuleType) -> None:
    def seed() -> int:
        return int(torch.manual_seed(_of_the_caller()).initial_seed())

    vars(torch)["seed"] = torch.random.seed = seed
    torch.manual_seed(_of_the_rank())
