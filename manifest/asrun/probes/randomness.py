"""Watches how torch is seeded, and lets asrun work without disturbing the run's random numbers."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import dropwhile, pairwise, takewhile
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from asrun.instrument.modules import live_modules
from asrun.instrument.patch import wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.exits import stack
from asrun.recorder.user_code import Owner, owner_of
from asrun_schema.probe_evidence.training import Seed


class _Call(NamedTuple):
    """A call that is under way, which keeps no frame alive."""

    code: CodeType
    instruction: int


class Seeding(Watcher):
    """Notes the weights that were drawn before any seed, and the seeds that a framework itself replaced."""

    def __init__(self) -> None:
        self._seeds: list[int] = []
        """The latest seed, after those that only the framework has replaced."""
        self._calls: list[_Call] = []
        """The calls that led to the latest seeding, outermost first."""
        self._unseeded: WeakValueDictionary[int, Any] | None = None
        """The modules that were there at the first seeding, if numbers had been drawn by then."""

    def replaced_by_framework(self, in_force: int) -> list[int]:
        return self._seeds[:-1] if self._seeds[-1:] == [in_force] else []

    def may_be_unseeded(self, model: Any) -> bool:
        """Tell whether a layer that trains was made before the first seeding, from unseeded numbers."""
        if self._unseeded is None or model is None:
            return self._unseeded is not None
        early = (module for module in model.modules() if id(module) in self._unseeded)
        return any(p.requires_grad for module in early for p in module.parameters(recurse=False))

    def note(self, seed: int) -> None:
        """Note a seed that is about to be set."""
        if not self._seeds:
            self._look_for_draws()
        frames = list(stack(sys._getframe(1)))[::-1]  # Its own frame would make a cycle.
        calls = [_Call(frame.f_code, frame.f_lasti) for frame in frames]
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(calls, self._calls, strict=False))))
        kept = self._seeds if self._seeds and _is_frameworks_doing(frames, shared) else []
        self._seeds, self._calls = [*(each for each in kept if each != seed), seed], calls

    def _look_for_draws(self) -> None:
        """Compare the generator with a fresh one."""
        import torch

        fresh = torch.Generator().manual_seed(torch.initial_seed())
        if not torch.equal(fresh.get_state(), torch.get_rng_state()):
            self._unseeded = WeakValueDictionary({id(module): module for module in live_modules()})

    def hooks(self) -> list[Hook]:
        return [Hook("torch", _install, [Seed])]


def _install(torch: ModuleType) -> None:
    """Wrap `torch.manual_seed` so that pickling the wrapper does not reach the session.

    dill pickles this wrapper by value, with the watcher of any method and the globals of any function that it
    holds. It does not look into a `partial`, whose function it pickles by name.
    """
    wrap(torch, "manual_seed", partial(_seeding), Seed)


def _seeding(seed: Any) -> None:
    with suppress(TypeError, ValueError):  # torch will raise this itself.
        SESSION.watcher(Seeding).note(int(seed))


def _is_frameworks_doing(frames: list[FrameType], shared: int) -> bool:
    """Tell whether a library sets this seed at a point where the script had no say.

    That is so within the call that set the last seed, with which it shares so many outer frames, and within a
    framework's loop. It is not so in code that the script handed to the library, such as a callback.
    """
    own = frames[shared:]
    if (training := SESSION.active()) and training.runs_loop:
        own = list(dropwhile(_is_scripts, own))
    if not own or _is_scripts(own[0]):
        return False
    return all(
        _is_scripts(outer) or not _is_scripts(inner) or _calls_by_own_name(outer, inner)
        for outer, inner in pairwise(own)
    )


def _is_scripts(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return owner_of(path) in (Owner.USER, Owner.NO_FILE) and not path.startswith("<frozen")


def _calls_by_own_name(outer: FrameType, inner: FrameType) -> bool:
    """Tell whether a library found the code among its own globals, which makes it a part of the library."""
    named = (outer.f_globals.get(name) for name in outer.f_code.co_names)
    functions = (vars(each).get("__init__") if isinstance(each, type) else each for each in named)
    return any(isinstance(each, FunctionType) and each.__code__ is inner.f_code for each in functions)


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
