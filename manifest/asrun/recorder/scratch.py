"""Tells caches, temporary files and the spool from the files that a user keeps."""

import os
import tempfile
from pathlib import Path


def holds_much_else(folder: Path) -> bool:
    """Tell whether a resolved folder is, or holds, the working, the home or the temporary directory."""
    shared = Path.cwd(), Path(os.path.expanduser("~")), Path(tempfile.gettempdir()).resolve()
    return any(each.is_relative_to(folder) for each in shared)


def is_scratch(path: Path) -> bool:
    """Tell whether a resolved path is a cache or a temporary file. The working directory may itself lie in a
    hidden or a temporary folder.
    """
    is_here = path.is_relative_to(Path.cwd())
    own = path.relative_to(Path.cwd()) if is_here else path
    is_hidden = path.suffix == ".asrun" or any(part.startswith((".", "__")) for part in own.parent.parts)
    return is_hidden or (not is_here and path.is_relative_to(Path(tempfile.gettempdir()).resolve()))
