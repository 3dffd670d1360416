"""Shows every call of a module to the observers, which may change its arguments or its result."""

import functools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from asrun.instrument.session import Watcher


class Place(NamedTuple):
    """Names one tensor in a call of the model, so that it is found again when the call is repeated."""

    module: Any
    turn: int
    """How often the module had been called before, in the same call of the model."""
    part: int = 0
    """Which of the tensors in its result."""


@dataclass(slots=True, eq=False)
class ModuleCall:
    """One call of a module."""

    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_outermost: bool
    in_backward: bool
    turn: int = 0
    output: Any = None
    has_inner_calls: bool = False
    notes: dict[object, Any] = field(default_factory=dict)
    """What an observer keeps from the call's start to its end."""

    @property
    def is_layer(self) -> bool:
        """Tell, once the call has ended, whether the module has weights and did the work itself."""
        return not self.has_inner_calls and next(self.module.parameters(), None) is not None

    def place(self, part: int = 0) -> Place:
        return Place(self.module, self.turn, part)


class Observer:
    """Sees the calls of modules. Override what it needs."""

    failure: Exception | None = None
    """What it raised in the script's own pass, after which it saw no more."""

    def entering(self, call: ModuleCall) -> None:
        """The module is about to run."""

    def leaving(self, call: ModuleCall) -> None:
        """The module has given `call.output`."""

    def require_whole(self) -> None:
        if self.failure:
            raise self.failure


class ModuleCalls(Watcher):
    """Stands between all modules and their callers."""

    def __init__(self) -> None:
        self.observers: list[Observer] = []
        self._is_replay = False
        self._stack: list[ModuleCall] = []
        self._turns: Counter[int] = Counter()
        self._home = os.getpid(), threading.get_ident()

    def install(self) -> None:
        original = torch.nn.Module._call_impl

        @functools.wraps(original)
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            return self._through(module, functools.partial(original, module), args, kwargs)

        torch.nn.Module._call_impl = call

    def see_forward_of(self, module: Any) -> None:
        """See a module's calls even if the script writes `module.forward(...)`."""
        forward = module.forward

        @functools.wraps(forward)
        def seen(*args: Any, **kwargs: Any) -> Any:
            return forward(*args, **kwargs) if self._stack else self._through(module, forward, args, kwargs)

        # A wrapper such as Fabric's would pass an assignment on to the model inside it.
        vars(module)["forward"] = seen

    def _through(
        self, module: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        in_backward = torch._C._current_graph_task_id() != -1
        is_elsewhere = os.getpid() != self._home[0] or not (
            in_backward or threading.get_ident() == self._home[1]
        )
        if is_elsewhere or not self.observers or _only_passes_on(module):
            return run(*args, **kwargs)
        call = ModuleCall(module, args, kwargs, not self._stack and not in_backward, in_backward)
        if call.is_outermost:
            self._turns.clear()
        elif self._stack:
            self._stack[-1].has_inner_calls = True
        call.turn = self._turns[id(module)]
        self._turns[id(module)] += 1
        self._tell("entering", call)
        self._stack.append(call)
        try:
            call.output = run(*call.args, **call.kwargs)
        finally:
            self._stack.pop()
        self._tell("leaving", call)
        return call.output

    def _tell(self, event: str, call: ModuleCall) -> None:
        for observer in self.observers:
            try:
                if observer.failure is None:
                    getattr(observer, event)(call)
            except Exception as error:
                if self._is_replay:
                    raise
                observer.failure = error

    @contextmanager
    def seen_only_by(self, observer: Observer) -> Iterator[None]:
        """Hide the block's calls from the observers of the script's own."""
        before = self.observers, self._stack, self._is_replay
        self.observers, self._stack, self._is_replay = [observer], [], True
        try:
            yield
        finally:
            self.observers, self._stack, self._is_replay = before


def _only_passes_on(module: Any) -> bool:
    """Tell whether a module is a wrapper for several devices, or Lightning's detour through `forward`."""
    if isinstance(module, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
        return True
    return getattr(vars(module).get("forward"), "__qualname__", "").startswith("_ForwardRedirection")
