"""Tells the user's own files from those of Python and of installed libraries."""

import hashlib
import os
import sys
from base64 import urlsafe_b64encode
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from glob import glob
from pathlib import Path, PurePosixPath

_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")


def is_in_site_packages(path: str) -> bool:
    return any(folder in path for folder in _INSTALLED)


@cache
def is_users_file(path: str) -> bool:
    if path.startswith(("<", _STANDARD)) or is_in_site_packages(path):
        return False
    return not path.startswith(_install_folders())


@cache
def _install_folders() -> tuple[str, ...]:
    """Those of PYTHONPATH that `pip install --target` has filled, unless the job itself lies there."""
    folders = (os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep))
    filled = (os.path.join(each, "") for each in folders if glob("*.dist-info", root_dir=each))
    own = [os.path.join(os.getcwd(), ""), *map(os.path.abspath, sys.argv[:1])]
    return tuple(each for each in filled if not any(path.startswith(each) for path in own))


def as_pip_installed(root: Path, paths: Collection[str]) -> set[str]:
    """Those of these files under `root` that have the hash which a package's list of files gives them."""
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
