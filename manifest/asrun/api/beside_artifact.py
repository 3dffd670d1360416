"""Writes beside an artifact, on a disk or in a bucket, and never inside it."""

import os
from pathlib import Path

from asrun.recorder.atomic import write_whole
from asrun_verify.errors import CannotJudge
from asrun_verify.notes.store import Location
from asrun_verify.storage.tree import is_url


def refuse_inside(target: Location, artifact: Location, what: str) -> None:
    inner, outer = (_normal(os.fspath(place)) for place in (target, artifact))
    if inner.startswith(outer):
        raise CannotJudge(f"{target}: {what} kept outside the artifact, so that it stays unchanged")


def _normal(location: str) -> str:
    if not is_url(location) or location.startswith("file://"):
        location = Path(location.removeprefix("file://")).resolve().as_posix()
    return location.rstrip("/") + "/"


def write_file(target: Location, data: bytes) -> None:
    """Write a file so that it appears whole or not at all."""
    target = os.fspath(target).removeprefix("file://")
    if is_url(target):
        from asrun_verify.storage.remote import Storage

        Storage(target).put("", data)
        return
    try:
        write_whole(Path(target), data)
    except OSError as error:
        raise CannotJudge(f"{target}: {error.strerror}") from None
