"""Describes installed callables and classes.

It is also sent as a script to interpreters that have no asrun, so it uses only the standard library.
"""

from __future__ import annotations

import dis
import inspect
import json
import os
import pkgutil
import sys
from typing import Any


def _name(thing: Any) -> str:
    return str(getattr(thing, "__qualname__", type(thing).__qualname__))


def _with_release(thing: Any) -> str:
    package = str(getattr(thing, "__module__", "")).partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", None)
    return _name(thing) + (f" of {package} {version}" if isinstance(version, str) else "")


def parameters(*callables: Any) -> dict[str, Any]:
    """List the parameters of these callables. Each one's `**kwargs` is taken to go to the next, so only the
    last can swallow a name.
    """
    names: dict[str, None] = {}
    swallows = None
    for each in callables:
        found = inspect.signature(each).parameters.values()
        names.update((p.name, None) for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        swallows = next((p.name for p in found if p.kind is p.VAR_KEYWORD), None)
    return {"of": " with ".join(map(_with_release, callables)), "names": list(names), "swallows": swallows}


def members(kind: Any) -> dict[str, Any]:
    if not isinstance(kind, type):
        raise TypeError(f"{_name(kind)} is not a class")
    provided: dict[str, int] = {}
    hollow: dict[str, str] = {}
    for index, owner in enumerate(kind.__mro__):
        for name, value in vars(owner).items():
            if name in provided or name in hollow:
                continue
            if why := _hollow(owner, value):
                hollow[name] = f"{why} in {_name(owner)}"
            else:
                provided[name] = index
    ancestry = list(map(_name, kind.__mro__))
    return {"of": _with_release(kind), "ancestry": ancestry, "provided": provided, "hollow": hollow}


def _hollow(owner: type, value: Any) -> str | None:
    if value is None or value is False:
        return f"it is {value}"
    function = value.fget if isinstance(value, property) else value
    function = function.__func__ if isinstance(function, (classmethod, staticmethod)) else function
    if not inspect.isfunction(function):
        return None
    if getattr(function, "__isabstractmethod__", False):
        return "it is abstract"
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("RESUME", "NOP")]
    names = {step.opname for step in steps}
    if "RAISE_VARARGS" in names and not names & {"RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE"}:
        return "it only raises"
    empty = len(steps) <= 2 and all(step.argval is None for step in steps)
    return "it is a protocol's stub" if empty and vars(owner).get("_is_protocol") else None


def answer(question: str, targets: list[Any]) -> dict[str, Any]:
    try:
        found = [pkgutil.resolve_name(target) if isinstance(target, str) else target for target in targets]
        return parameters(*found) if question == "parameters" else members(*found)
    except (Exception, SystemExit) as error:
        names = ", ".join(target if isinstance(target, str) else _name(target) for target in targets)
        return {"problem": f"{names} could not be inspected: {type(error).__name__}: {error}"}


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # Whatever an import prints stays out of the answers.
        json.dump([answer(*asked) for asked in json.loads(sys.argv[1])], answers)
    os._exit(0)  # An engine's threads may outlive its import.
