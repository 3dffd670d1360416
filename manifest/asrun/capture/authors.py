"""Tells whether a value comes from the user, or from a library that acts on the user's behalf.

A value is the user's if the user's code passed it, however many of a library's functions then handed it on.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

from asrun.capture.users_call import UsersCall, is_among
from asrun.recorder.spool import SpoolFolder
from asrun.recorder.user_code import LIBRARIES, Owner, owner_of
from asrun_schema.manifest import Origin

_HOSTS = re.compile(
    r"(ipykernel\w*|IPython|colab_kernel_launcher|marimo|_?pytest|unittest|ray|distributed|submitit|joblib"
    r"|jupyter\w*|nbconvert|nbclient|papermill)(\..*)?"
)
"""These programs run the user's code, on a command line that is all their own."""
_HOST_COMMANDS = re.compile(r"pytest|ipython3?|marimo|papermill|jupyter(-\w+)?")
_LAUNCHERS = re.compile(
    r"(torch\.distributed|accelerate\.commands|deepspeed\.launcher|trl\.cli|lightning(\.|_)fabric\.cli"
    r"|cProfile|profile|pdb|ipdb|trace|coverage|debugpy|memray|scalene|traitlets)(\..*)?"
)
"""These programs take some arguments, and hand the others to the script."""
_PARSERS = re.compile(r"(asrun|argparse|click|typer|absl|contextlib|gettext)(\..*)?")
_BUILDERS = re.compile(
    r"(hydra|omegaconf|tyro|simple_parsing|pydantic|dacite|draccus"
    r"|transformers\.hf_argparser|trl\.scripts\.(utils|_hf_argparser)|.*\.utilities\.argparse)(\..*)?"
)
"""These parsers call a constructor with values from a command line or a file, which no call shows."""


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and then its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def _frames() -> Iterator[FrameType]:
    return frames_from(sys._getframe(1))


def _module(frame: FrameType) -> str:
    return _name_of(frame.f_globals)


def _name_of(module: Mapping[str, Any]) -> str:
    """Name a module as it would be imported, though it runs as `__main__`, by `python -m` or by its path."""
    name = str(getattr(module.get("__spec__"), "name", None) or module.get("__name__"))
    installed = _installed_name(str(module.get("__file__"))) if name == "__main__" else None
    return installed or name


@cache
def _installed_name(file: str) -> str | None:
    """Name the module in a file that pip installed, into an environment or with `--target`."""
    path = Path(file.removesuffix(".py"))
    for top in (path, *path.parents):
        is_in_site = top.parent.name in ("site-packages", "dist-packages")
        if is_in_site or (_HOSTS.fullmatch(top.name) and any(top.parent.glob(f"{top.name}-*.dist-info"))):
            return ".".join(path.relative_to(top.parent).parts)
    return None


def _owner(frame: FrameType) -> Owner:
    """Tell whose code runs in a frame. Code with no file, as a notebook's cell has, belongs to its module."""
    owner, module = owner_of(frame.f_code.co_filename), frame.f_globals
    if owner is not Owner.NO_FILE:
        return owner
    if isinstance(file := module.get("__file__"), str) and file != "<stdin>":
        return owner_of(file)
    return Owner.USER if module.get("__name__") == "__main__" else owner


def _author(frames: Iterator[FrameType], *skipped: re.Pattern[str]) -> FrameType | None:
    """Find the nearest frame of the user's or of a library's, outside the modules of these patterns."""
    for frame in frames:
        owner = _owner(frame)
        if owner is Owner.USER or (
            owner in LIBRARIES and not any(each.fullmatch(_module(frame)) for each in skipped)
        ):
            return frame
    return None


def _is_a_librarys(frame: FrameType | None) -> bool:
    return bool(frame and _owner(frame) in LIBRARIES)


def is_users(frame: FrameType) -> bool:
    return _owner(frame) is Owner.USER


def users_call(start: FrameType | None = None) -> UsersCall | None:
    """Find the user's innermost call that is under way, at this frame or here."""
    frames = frames_from(start) if start else _frames()
    return next((UsersCall(f.f_back, f) for f in frames if f.f_back and is_users(f.f_back)), None)


def origin_of_call(start: FrameType | None = None) -> Origin:
    """Return the origin of the watched call itself, which is `default` if a library made it."""
    frames = frames_from(start) if start else _frames()
    return "default" if _is_a_librarys(_author(frames, _BUILDERS)) else "captured"


def origins(arguments: Mapping[str, Any], start: FrameType | None = None) -> dict[str, Origin]:
    """Return the origin of each argument of the watched call, or of the call that the frame `start` makes.

    If a library made the call, the arguments that it hands on from the user's own call are the user's.
    """
    if origin_of_call(start) == "captured":
        return dict.fromkeys(arguments, "captured")
    passed = call.passed() if (call := users_call(start)) else {}
    return {
        name: "captured" if is_among(passed, name, value) else "default" for name, value in arguments.items()
    }


def is_hosted() -> bool:
    """Tell whether this process is a notebook, a test runner or another host of the user's code.

    A host may replace `__main__`, which is also empty while Python starts, so the command is asked as well.
    """
    if getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        return True
    started = next(iter(sys.argv), "")
    if started == "-m" and len(sys.orig_argv) >= len(sys.argv):
        return bool(_HOSTS.fullmatch(sys.orig_argv[-len(sys.argv)]))
    main = vars(sys.modules["__main__"]) if "__main__" in sys.modules else {}
    names = [_name_of(main), _name_of({"__name__": "__main__", "__file__": started})]
    return any(map(_HOSTS.fullmatch, names)) or bool(_HOST_COMMANDS.fullmatch(os.path.basename(started)))


def parses_for_itself(given: Sequence[str]) -> bool:
    """Tell whether a parser is at work on arguments that are not the user's.

    They are a launcher's, a host's, or ones that a library made up.
    """
    frame = next((each for each in _frames() if not _PARSERS.fullmatch(_module(each))), None)
    module = _module(frame) if frame else ""
    if _LAUNCHERS.fullmatch(module) or (_HOSTS.fullmatch(module) and _is_a_librarys(frame)):
        return True
    return _is_a_librarys(_author(_frames(), _PARSERS, _BUILDERS)) and {*given}.isdisjoint(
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
