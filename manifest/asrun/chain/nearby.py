"""Looks for the recorded folders near a command, from which a model may have been copied."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from asrun_schema.manifest import MANIFEST_PATH, PROVENANCE

_DEPTH = 4
"""As in `saves/llama/lora/sft`."""
_OF_A_DATASET = 1000
"""A folder with more files or folders than this is taken for a dataset's, and is not searched any deeper."""
_NO_RUNS = (PROVENANCE, "site-packages", "node_modules", "__pycache__")


def recorded_folders_near(here: Path, others: Iterable[Path]) -> list[Path]:
    """List the recorded folders around the working directory and below it, and those beside the others."""
    beside = (folder for parent in sorted({each.parent for each in others}) for folder in _below(parent, 1))
    found = dict.fromkeys([here, *here.parents, *_below(here, _DEPTH), *beside])
    return list(dict.fromkeys(each.resolve() for each in found if os.path.isfile(each / MANIFEST_PATH)))


def _below(folder: Path, depth: int) -> Iterator[Path]:
    inner, files = [], 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                if (files := files + 1) > _OF_A_DATASET:
                    break
            elif not entry.name.startswith(".") and entry.name not in _NO_RUNS:
                inner.append(folder / entry.name)
    yield from sorted(inner)
    for each in sorted(inner) if depth > 1 and len(inner) <= _OF_A_DATASET else []:
        yield from _below(each, depth - 1)
