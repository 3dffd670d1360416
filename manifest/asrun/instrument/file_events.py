"""One audit hook for all that watch files. Each hook costs a call at every audited event, such as `id()`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from asrun.instrument.registry import Hook

Listener = Callable[[str, tuple[Any, ...], FrameType | None], None]
"""Given the event, its arguments and the frame that caused it."""
_EVENTS = frozenset(["open", "os.rename", "shutil.copyfile"])
_listeners: list[Listener] = []


def listen(listener: Listener) -> None:
    if not _listeners:
        sys.addaudithook(_audit)
    _listeners.append(listener)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        for listener in _listeners:
            with suppress(Exception):
                listener(event, args, sys._getframe().f_back)


HOOKS = [Hook("torch._dynamo.eval_frame", lambda module: module.skip_code(_audit.__code__), "input")]
