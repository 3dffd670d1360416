"""Finds the random generators that some code may draw from, and saves and restores their states."""

import gc
import pickle
import random
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from asrun.recorder.user_code import is_users_file

_DEEPEST = 10
_LONGEST_SEARCHED = 1000
"""A longer container holds examples, and no generator."""
_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


def shared() -> list[Any]:
    """List the generators that the whole process shares."""
    of_devices = [torch.cuda.default_generators[torch.cuda.current_device()]] if _has_a_device() else []
    return [vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator, *of_devices]


def _has_a_device() -> bool:
    return bool(torch.cuda.is_initialized())


def used_by(*owners: Any) -> list[Any]:
    """List the shared generators, and those that these objects or their code can reach."""
    own = (each for each in reachable(owners, _LONGEST_SEARCHED) if issubclass(type(each), _KINDS))
    found = {id(each): each for each in (*shared(), *own) if not isinstance(each, random.SystemRandom)}
    return list(found.values())


def reachable(owners: Iterable[Any], longest: float) -> Iterator[Any]:
    """Yield the objects that these hold, with the globals of the user's own code, nearest first."""
    level, seen = list(owners), set[int]()
    for _ in range(_DEEPEST):
        level = [each for each in level if id(each) not in seen and not seen.add(id(each))]  # type: ignore[func-returns-value]
        yield from level
        level = [inner for each in level for inner in _held_by(each, longest)]


def _held_by(value: Any, longest: float) -> list[Any]:
    kind = type(value)
    if issubclass(kind, (torch.Tensor, *_KINDS)):
        return []
    if kind is FunctionType:
        names = value.__code__.co_names if is_users_file(value.__code__.co_filename) else ()
        return [value.__closure__, value.__defaults__, *map(value.__globals__.get, names)]
    if issubclass(kind, (ModuleType, type)):
        home = sys.modules.get(value.__module__) if issubclass(kind, type) else value
        is_own = is_users_file(getattr(home, "__dict__", {}).get("__file__") or "")
        return [*vars(value).values(), *getattr(value, "__bases__", ())] if is_own else []
    if issubclass(kind, (list, tuple, dict, set)) and len(value) > longest:
        return []
    return (
        [kind, *gc.get_referents(value)] if kind is not partial else [value.func, value.args, value.keywords]
    )


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def digest_of(*generators: Any) -> str:
    states = (each.numpy() if isinstance(each, torch.Tensor) else each for each in map(state_of, generators))
    return f"{zlib.crc32(b''.join(map(pickle.dumps, states))):08x}"


class Saved:
    """Holds the states that some generators had at one moment."""

    def __init__(self, generators: list[Any]) -> None:
        self._states = [(generator, state_of(generator)) for generator in generators]

    def restore(self) -> None:
        for generator, state in self._states:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


@contextmanager
def put_back(generators: list[Any]) -> Iterator[Saved]:
    """Leave the generators after the block as they were before it."""
    saved = Saved(generators)
    try:
        yield saved
    finally:
        saved.restore()
