"""Tells whether an argument comes from the user, or from a library that acts on the user's behalf."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import PurePath
from types import FrameType

from asrun.recorder.spool import SpoolFolder
from asrun.recorder.user_code import LIBRARIES, owner_of
from asrun_schema.manifest import Origin

_HOSTS = re.compile(
    r"(ipykernel\w*|IPython|colab_kernel_launcher|marimo|_?pytest|unittest|ray|distributed|submitit|joblib)(\..*)?"
)
"""These programs run the user's code, on a command line that is all their own."""
_LAUNCHERS = re.compile(
    r"(torch\.distributed|accelerate\.commands|deepspeed\.launcher|trl\.cli|lightning(\.|_)fabric\.cli"
    r"|cProfile|profile|pdb|ipdb|trace|coverage|debugpy|memray|scalene|traitlets)(\..*)?"
)
"""These programs take some arguments, and hand the others to the script."""
_PARSERS = re.compile(r"(asrun|argparse|click|typer|absl|contextlib|gettext)(\..*)?")
_PASS_ON = re.compile(
    r"(asrun|dataclasses|functools|contextlib|hydra|omegaconf|tyro|simple_parsing|pydantic|dacite|draccus"
    r"|transformers\.hf_argparser|trl\.scripts\.(utils|_hf_argparser)|.*\.utilities\.argparse)(\..*)?"
)
"""These modules call a constructor with what their own caller gave them."""


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    """Name the module of a frame. Under `python -m a.b` that is `a.b`, whatever its `__name__` says."""
    names = frame.f_globals
    return str(getattr(names.get("__spec__"), "name", None) or names.get("__name__"))


def _first_outside(*modules: re.Pattern[str]) -> FrameType | None:
    """Find the nearest calling frame whose module matches none of these patterns."""
    return next((f for f in _frames() if not any(each.fullmatch(_module(f)) for each in modules)), None)


def _is_a_librarys(frame: FrameType | None) -> bool:
    return bool(frame and owner_of(frame.f_code.co_filename) in LIBRARIES)


def origin_of_call() -> Origin:
    """Return the origin of the watched call's arguments, which is `default` if a library made the call."""
    return "default" if _is_a_librarys(_first_outside(_PASS_ON)) else "captured"


def is_hosted() -> bool:
    """Tell whether this process is a notebook, a test runner or another host of the user's code."""
    main = sys.modules.get("__main__")
    name = getattr(getattr(main, "__spec__", None), "name", None)
    path = PurePath(getattr(main, "__file__", None) or "")
    folders = path.parts[path.parts.index("site-packages") + 1 :] if "site-packages" in path.parts else ()
    program = name or ".".join(folders)
    return bool(_HOSTS.fullmatch(program) or (not program and path.name in ("pytest", "ipython", "marimo")))


def parses_for_itself(given: Sequence[str]) -> bool:
    """Tell whether the parser at work is a launcher's, or a library's that reads arguments it made up."""
    frame = _first_outside(_PARSERS)
    module = _module(frame) if frame else ""
    if _LAUNCHERS.fullmatch(module) or (_HOSTS.fullmatch(module) and _is_a_librarys(frame)):
        return True
    return _is_a_librarys(_first_outside(_PARSERS, _PASS_ON)) and {*given}.isdisjoint(
        [*sys.orig_argv, *sys.argv]
    )


def running() -> set[str]:
    """Collect the names of the running functions, and the dotted parts of their classes and modules."""
    names: set[str] = set()
    for frame in _frames():
        if not _module(frame).startswith("asrun"):
            function = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
            names.update(f"{_module(frame)}.{function}".lower().split("."))
    return names


@cache
def _outer_command() -> list[str]:
    spool_folder = SpoolFolder.inherited()
    return spool_folder.launcher.identity.command if spool_folder else []


def outer_arguments() -> list[str]:
    """Return the user's arguments to a library's command, if this process is one of that library's scripts.

    A command such as `axolotl train` starts such a script with arguments of its own beside the user's.
    """
    if len(command := _outer_command()) < 2:
        return []
    started = sys.orig_argv[-len(sys.argv)] if len(sys.orig_argv) >= len(sys.argv) else ""
    library = command[0].partition("-")[0]
    folders = [folder for folder in PurePath(started).parents if folder.name == library]
    is_own = started.startswith(f"{library}.") or any(os.path.exists(f / "__init__.py") for f in folders)
    return command[1:] if is_own else []
