"""Keeps asrun out of Dynamo's sight. That costs every call of a hook, so it waits for a first compile."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from asrun.instrument.patch import wrap
from asrun.instrument.registry import Hook
from asrun_schema.probe_evidence.compute import Graph

_has_begun = "torch._dynamo" in sys.modules
"""What happened before asrun was loaded is not known."""
_waiting: list[Callable[[], None]] = []


def before_first(call: Callable[[], None]) -> None:
    """Call it before anything is compiled, and now if something may have been."""
    _waiting.append(call)
    if _has_begun:
        _begin()


def hide(table: dict[Any, Callable[..., Any]], key: Any) -> None:
    """Dynamo will not trace the function that the table has under this key."""
    before_first(lambda: table.update({key: sys.modules["torch._dynamo"].disable(table[key])}))


def _install(dynamo: ModuleType) -> None:
    """Every way to compile builds one of these."""
    if hasattr(dynamo.eval_frame, "OptimizeContext"):
        wrap(dynamo.eval_frame.OptimizeContext, "__init__", _begin, Graph)
    else:
        _begin()


def _begin(*_: Any, **__: Any) -> None:
    global _has_begun
    _has_begun = True
    while _waiting:
        _waiting.pop()()


HOOKS = [Hook("torch._dynamo", _install, [Graph])]
