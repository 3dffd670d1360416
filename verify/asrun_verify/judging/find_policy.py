"""Finds the policy that applies to a directory, without loading pydantic when there is none."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from asrun_verify.errors import CannotJudge

if TYPE_CHECKING:
    from asrun_verify.judging.policy import Policy

Place = str | os.PathLike[str] | None


def find_policy(given: Place, audited: Place, start: Place = None) -> "Policy | None":
    """Read the given file, or `[tool.asrun]` in the pyproject.toml nearest `start`; never one inside
    `audited`.
    """
    path = Path(given) if given is not None else nearest_policy(audited, start)
    if path is None:
        return None
    if _is_within(path, audited):
        raise CannotJudge(
            f"policy {path}: it lies in the directory under audit, which must not set its own rules"
        )
    from asrun_verify.judging.policy import read_policy

    return read_policy(path)


def nearest_policy(audited: Place, start: Place = None) -> Path | None:
    first = Path.cwd() if start is None else Path(start)
    for folder in [first, *first.parents]:
        path = folder / "pyproject.toml"
        if os.path.isfile(path) and os.access(path, os.R_OK) and not _is_within(path, audited):
            return path if re.search(rb"(?m)^\s*\[+tool\.asrun\b", path.read_bytes()) else None
    return None


def _is_within(path: Path, folder: Place) -> bool:
    places = (path.resolve(), path.parent.resolve())
    return folder is not None and any(place.is_relative_to(Path(folder).resolve()) for place in places)
