"""Reads the records of the commands that led to an input, and says where their own inputs lay."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asrun_schema.manifest import Manifest
from asrun_schema.probe_evidence.chain import ChainStep, Input
from asrun_verify.record.evidence import LaunchRecord, typed
from asrun_verify.record.later_steps import carried_record
from asrun_verify.record.launches import last_record, read_manifest
from asrun_verify.storage.tree import LocalTree, Tree


class Maker(NamedTuple):
    """The record of a command that made a file which was read, or that led to one."""

    folder: Path
    """Where its output lies. For an earlier command that is where it lay, and it may be gone or replaced."""
    tree: Tree
    """Holds the record under `provenance/`."""
    manifest: Manifest
    digest: str

    @property
    def record(self) -> LaunchRecord:
        """The evidence of its last launch, which is read anew each time."""
        return last_record(self.manifest, self.tree)


def step_in(record: LaunchRecord) -> ChainStep | None:
    """Return what a record says of its step, or None if it is a training's."""
    return next((typed(one.value, ChainStep) for one in record.seen.get(ChainStep.name, [])), None)


def inputs_in(record: LaunchRecord) -> list[Input]:
    return [typed(one.value, Input) for one in record.seen.get(Input.name, [])]


def place_of(source: Input, output: Path, here: Path) -> Path:
    """Work out where an input of the command that wrote `output` lay. It may have moved or changed since."""
    start = here if source.path.startswith("./") else output
    return Path(os.path.normpath(start / os.path.expanduser(source.path)))


def lineage(makers: list[Maker], here: Path) -> Iterator[Maker]:
    """Yield these records, and then those of their ancestors, the nearest first."""
    waiting = [(maker, [maker.tree, *_whole(maker.folder)]) for maker in makers]
    known = {maker.digest for maker in makers}
    for maker, trees in waiting:  # The list grows.
        yield maker
        for source in inputs_in(maker.record):
            if source.record and source.record not in known and not source.kept:
                known.add(source.record)
                if found := _find(source.record, trees):
                    folder = place_of(source, maker.folder, here)
                    waiting.append((Maker(folder, *found, source.record), trees))


def _whole(folder: Path) -> list[Tree]:
    return [LocalTree(folder)] if folder.is_dir() else []


def _find(digest: str, trees: list[Tree]) -> tuple[Tree, Manifest] | None:
    """Find a record that is carried, or that is still the folder's own because a later step names it."""
    for tree in (*(carried_record(each, digest) for each in trees), *trees):
        if (found := read_manifest(tree)) and found[1] == digest:
            return tree, found[0]
    return None
