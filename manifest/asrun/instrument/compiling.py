"""Keeps Dynamo from tracing asrun's hooks. That costs every call of a hook, so it waits for a first compile.

Its state is not on the session, which lies above it: `Training` imports it through `modules`.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from asrun.instrument.patch import wrap
from asrun.instrument.registry import Hook
from asrun_schema.probe_evidence.compute import Graph

_has_begun = "torch._dynamo" in sys.modules
"""Whether something may have been compiled. What happened before asrun was loaded is not known."""
_was_seen = False
"""Whether asrun has seen a compile being set up."""
_waiting: list[Callable[[], None]] = []
_before_any: list[Callable[[], None]] = []


def before_first(call: Callable[[], None]) -> None:
    """Make the call just before the first compile, or now if something may have been compiled already."""
    _waiting.append(call)
    if _has_begun:
        _begin()


def before_any(call: Callable[[], None]) -> bool:
    """Make the call just before the first compile, and return True, unless one is known to have begun."""
    if _was_seen or has_compiled():
        return False
    _before_any.append(call)
    return True


def has_compiled() -> bool:
    """Tell whether Dynamo has traced anything, which it has by the end of a compiled model's first step."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return any(counters.get(kind) for kind in ("frames", "stats"))


def hide(table: dict[Any, Callable[..., Any]], key: Any) -> None:
    """Keep Dynamo from tracing the function that the table has under this key."""
    before_first(lambda: table.update({key: sys.modules["torch._dynamo"].disable(table[key])}))


def _install(dynamo: ModuleType) -> None:
    """Wait for the first `OptimizeContext`, which every way to compile builds."""
    if hasattr(dynamo.eval_frame, "OptimizeContext"):
        wrap(dynamo.eval_frame.OptimizeContext, "__init__", _setting_up, Graph)
    else:
        _setting_up()


def _setting_up(*_: Any, **__: Any) -> None:
    global _was_seen
    _was_seen = True
    while _before_any:
        _before_any.pop()()
    _begin()


def _begin() -> None:
    global _has_begun
    _has_begun = True
    while _waiting:
        _waiting.pop()()


HOOKS = [Hook("torch._dynamo", _install, [Graph])]
