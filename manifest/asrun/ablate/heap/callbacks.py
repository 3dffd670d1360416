"""Finds the user's code that can run without being named: functions that something holds, and hooks."""

import ast
import gc
import inspect
import sys
from collections.abc import Mapping
from types import CodeType, FrameType, FunctionType, GeneratorType
from typing import Any

from asrun.analysis.frames import is_users_code, outwards
from asrun.analysis.program import Program
from asrun.instrument.patch import package_of
from asrun.recorder.user_code import OWN_PACKAGES

_STARTERS = ("absl", "click", "fire", "hydra", "jsonargparse", "runpy", "typer", "tyro", "multiprocessing")
"""These call the user's function once, and do nothing with its settings afterwards."""
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "model_post_init")


def program_frames(frame: FrameType) -> list[FrameType]:
    """List the stack, innermost first, without asrun and the libraries that only start the program."""
    return [each for each in outwards(frame) if package_of(each) not in (*OWN_PACKAGES, *_STARTERS)]


def callbacks(program: Program, frame: FrameType) -> list[CodeType]:
    """List the code of unfinished generators, of other threads, and of functions that a library may call."""
    objects = gc.get_objects()
    alive = {type(each) for each in objects}
    codes = [each.gi_code for each in objects if type(each) is GeneratorType and each.gi_frame]
    functions = {id(f): f.__code__ for f in objects if type(f) is FunctionType and is_users_code(f.__code__)}
    del objects  # It holds a reference to every function.
    running = [each.f_code for each in outwards(frame)]
    for thread in sys._current_frames().values():
        codes += [each.f_code for each in program_frames(thread) if each.f_code not in running]
    by_name = _called_only_by_name(program, alive, running)
    codes += [code for address, code in functions.items() if address not in by_name]
    # A running module has a function too.
    return [code for code in codes if is_users_code(code) and code.co_name != "<module>"]


def _called_only_by_name(program: Program, alive: set[type], running: list[CodeType]) -> set[int]:
    """Return the ids of the functions and methods that run only if the user's code names them."""
    attributes = {node.attr for node in program.nodes() if isinstance(node, ast.Attribute)}
    found = set()
    for names in (file.globals for file in program.files):
        for name in list(names):
            if isinstance(names[name], type) and names[name].__module__ == names["__name__"]:
                has_instances = any(names[name] in kind.__mro__ for kind in alive)
                hooks = _hooks(program, names[name], attributes) if has_instances else set()
                found |= _methods_held_only_by(names[name], hooks, running)
            elif _is_held_only_by(names, name, running):
                found.add(id(inspect.unwrap(names[name])))
    return found


def _hooks(program: Program, kind: type, attributes: set[str]) -> set[str]:
    """Name the methods that Python or a library may call on an instance.

    Those are special methods, those that the source never names, and those that override a library's.
    """
    bases = [base for base in kind.__mro__[1:] if not program.has_module(base.__module__)]
    return {
        name
        for name in list(vars(kind))
        if name not in _CONSTRUCTORS
        and (name.startswith("__") or name not in attributes or any(hasattr(base, name) for base in bases))
    }


def _methods_held_only_by(kind: type, hooks: set[str], running: list[CodeType]) -> set[int]:
    """Return the ids of the methods that are no hooks, and that nothing but their class holds."""
    found = set()
    for name in vars(kind).keys() - hooks:
        is_wrapped = isinstance(vars(kind)[name], (classmethod, staticmethod))
        names = {name: vars(kind)[name].__func__} if is_wrapped else vars(kind)
        if _is_held_only_by(names, name, running, int(is_wrapped)):
            found.add(id(inspect.unwrap(names[name])))
    return found


def _is_held_only_by(names: Mapping[str, Any], name: str, running: list[CodeType], wrappers: int = 0) -> bool:
    """Tell whether `names[name]` is a function that nothing else holds.

    Its reference count decides, since a library can keep a callback where no walk would find it.
    """
    if type(names[name]) is not FunctionType:
        return False
    control = {name: lambda: None}
    in_frames = running.count(names[name].__code__) * (sys.version_info >= (3, 11))
    return sys.getrefcount(names[name]) - in_frames - wrappers <= sys.getrefcount(control[name])
