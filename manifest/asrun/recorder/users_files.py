"""Tells the user's own files from those of Python and of installed libraries."""

import os
import sys
from functools import cache
from glob import glob

INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")


@cache
def is_users_file(path: str) -> bool:
    if path.startswith(("<", _STANDARD)) or any(folder in path for folder in INSTALLED):
        return False
    return not path.startswith(_install_folders())


@cache
def _install_folders() -> tuple[str, ...]:
    """Those of PYTHONPATH that `pip install --target` has filled, unless the job itself lies there."""
    folders = (os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep))
    filled = (os.path.join(each, "") for each in folders if glob("*.dist-info", root_dir=each))
    own = [os.path.join(os.getcwd(), ""), *map(os.path.abspath, sys.argv[:1])]
    return tuple(each for each in filled if not any(path.startswith(each) for path in own))
