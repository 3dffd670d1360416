"""Decides whose code a file is: the user's, Python's, a library's or asrun's own."""

import csv
import hashlib
import os
import re
import sys
from base64 import urlsafe_b64encode
from collections.abc import Collection
from contextlib import suppress
from enum import Enum
from functools import cache
from glob import escape, glob
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

OWN_PACKAGES = ("asrun", "asrun_verify", "asrun_schema")
_OWN_FOLDERS = tuple(
    os.path.join(folder, "")
    for spec in filter(None, map(find_spec, OWN_PACKAGES))
    for folder in spec.submodule_search_locations or ()
)
_SITE_FOLDERS = frozenset(["site-packages", "dist-packages"])
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")
_TRAINING_LIBRARIES = frozenset(
    """transformers trl peft accelerate lightning pytorch_lightning jsonargparse llamafactory axolotl swift
    unsloth unsloth_zoo""".split()  # noqa: SIM905
)
_SIGNED = re.compile(rb"^# *(\w+) auto[- ]?generated\b", re.MULTILINE | re.IGNORECASE)
"""A library that writes modules says so at their top, in a comment that begins with its name."""
_HEAD = 1024
_CACHE_OF = re.compile(r"([a-z\d]+)_\w*cache")


class Owner(Enum):
    """Whose a file is, and so why it is or is not the user's."""

    USER = "the user's own"
    NO_FILE = "compiled from a text, as with `python -c` or a dataclass's methods"
    ASRUN = "a part of asrun"
    SITE_PACKAGES = "installed in an environment"
    PYTHON = "a part of Python"
    PIP_TARGET = "installed by `pip install --target`"
    LIBRARY_CHECKOUT = "a training library that runs from a checkout"
    GENERATED = "written by an installed library, into a cache of its own"


LIBRARIES = (Owner.SITE_PACKAGES, Owner.PIP_TARGET, Owner.LIBRARY_CHECKOUT, Owner.GENERATED)


@cache
def owner_of(path: str) -> Owner:
    """Tell whose a file is, by where it lies and who wrote it."""
    if path.startswith("<"):
        return Owner.NO_FILE
    if path.startswith(_OWN_FOLDERS):
        return Owner.ASRUN
    folders = path.split(os.sep)[:-1]
    if not _SITE_FOLDERS.isdisjoint(folders):
        return Owner.SITE_PACKAGES
    if path.startswith(_STANDARD):
        return Owner.PYTHON
    if path.startswith(_installed_by_target()):
        return Owner.PIP_TARGET
    if _top_package(folders) in _TRAINING_LIBRARIES:
        return Owner.LIBRARY_CHECKOUT
    return Owner.GENERATED if path.endswith(".py") and _is_generated(path) else Owner.USER


def is_users_file(path: str) -> bool:
    return owner_of(path) is Owner.USER


def _is_generated(path: str) -> bool:
    """Tell whether a library wrote this module: it signed it, or copied it from its own files.

    A copy is looked for in the libraries that signed the modules beside it, and in the one whose name begins
    the name of its folder.
    """
    if _signer(path):
        return True
    folder, name = os.path.split(path)
    with suppress(OSError):
        for package in _writers_of(folder, os.stat(folder or ".").st_mtime_ns):
            originals = glob(os.path.join(f"{escape(package)}*", "**", escape(name)), recursive=True)
            if _content(path) in map(_content, originals):
                return True
    return False


def _content(path: str, size: int = -1) -> bytes:
    with open(path, "rb") as file:
        return file.read(size)


def _signer(path: str) -> str | None:
    """Return the folder of the installed library that says, at the top of this file, that it wrote it."""
    with suppress(OSError):
        if signed := _SIGNED.search(_content(path, _HEAD)):
            return _folder_of_library(signed[1].decode().lower())
    return None


def _folder_of_library(name: str) -> str | None:
    with suppress(ValueError, ImportError):
        spec = find_spec(name) if name.isidentifier() else None
        if spec and spec.origin and spec.submodule_search_locations:
            folder = os.path.dirname(spec.origin)
            return folder if owner_of(os.path.join(folder, "")) in LIBRARIES else None
    return None


@cache
def _writers_of(folder: str, _changed: int) -> set[str]:
    """Find the folders of the libraries that may keep a cache in this folder."""
    modules = [os.path.join(folder, name) for name in os.listdir(folder or ".") if name.endswith(".py")]
    named = _CACHE_OF.fullmatch(os.path.basename(folder))
    return set(filter(None, [*map(_signer, modules), named and _folder_of_library(named[1])]))


def _top_package(folders: list[str]) -> str | None:
    """Name the outermost package among these nested folders, if one of them has a training library's name."""
    if _TRAINING_LIBRARIES.isdisjoint(folders):
        return None
    paths = (os.sep.join([*folders[: at + 1], "__init__.py"]) for at in range(len(folders)))
    return next((name for name, path in zip(folders, paths, strict=True) if os.path.isfile(path)), None)


@cache
def _installed_by_target() -> tuple[str, ...]:
    """List the beginnings of the paths that `pip install --target` filled.

    That is a whole folder of PYTHONPATH. In the job's own folder, it is only what each package lists.
    """
    script = os.path.abspath(next(iter(sys.argv), ""))
    here = os.path.join(os.getcwd(), "")
    found: list[str] = []
    for each in {*os.environ.get("PYTHONPATH", "").split(os.pathsep), here, os.path.dirname(script)}:
        folder = os.path.join(os.path.abspath(each), "")
        packages = glob("*.dist-info", root_dir=folder)
        if packages and not (here.startswith(folder) or script.startswith(folder)):
            found.append(folder)
            continue
        for package in packages:
            tops = tuple(folder + name for name in _top_names(Path(folder, package)))
            found += () if script.startswith(tops) else tops
    return tuple(found)


def _top_names(package: Path) -> set[str]:
    """List the modules and the folders, each with its final slash, that a package put beside its metadata.

    It opens the list of files itself: the file log asks whose a file is at each open but for asrun's own.
    """
    with suppress(OSError, ValueError), open(package / "RECORD", encoding="utf-8", newline="") as record:
        paths = (row[0].partition("/") for row in csv.reader(record) if row and row[0].endswith(".py"))
        return {top + os.sep * bool(slash) for top, slash, _ in paths}
    return set()


def as_pip_installed(root: Path, paths: Collection[str]) -> set[str]:
    """Return those files under `root` that have the hash which a package's list of files gives them."""
    from importlib.metadata import Distribution

    found = set()
    for folder in {folder for path in paths for folder in PurePosixPath(path).parents}:
        for package in (root / folder).glob("*.dist-info"):
            with suppress(Exception):  # A damaged list vouches for nothing more.
                for file in Distribution.at(package).files or ():
                    if (path := str(folder / file)) in paths and file.hash:
                        digest = hashlib.new(file.hash.mode, file.read_binary()).digest()
                        if urlsafe_b64encode(digest).decode().rstrip("=") == file.hash.value:
                            found.add(path)
    return found
