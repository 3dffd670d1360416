"""Finds the files of a directory that are still being written, whatever their names: they are logs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asrun_verify.record.launch_logs import begins_a_launch
from asrun_verify.storage.tree import Tree

_HEAD = 1 << 14


def open_logs(directory: Path, tree: Tree) -> set[str]:
    inside = (path for path in _open_for_writing(directory) if directory in path.parents)
    return {path.relative_to(directory).as_posix() for path in inside} | set(_with_own_output(tree))


def _open_for_writing(directory: Path) -> Iterator[Path]:
    """Yield the files that any process in sight, such as a `tee`, has open for writing.

    A descriptor's link has the mode that it was opened with.
    """
    yield from (Path(f"/dev/fd/{stream}").resolve() for stream in (1, 2))
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError), os.scandir(process / "fd") as links:
            for link in links:
                with suppress(OSError):
                    target = os.readlink(link)
                    if target.startswith(str(directory)) and link.stat(follow_symlinks=False).st_mode & 0o200:
                        yield Path(target)


def _with_own_output(tree: Tree) -> Iterator[str]:
    """Yield the files that hold the launcher's output, whose writer may be on another node or lack /proc."""
    for path in tree.sizes:
        with suppress(OSError), open(Path(tree.location, path), "rb") as file:
            if begins_a_launch(file.read(_HEAD)):
                yield path
