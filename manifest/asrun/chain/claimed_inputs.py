"""Gives a step the history of the models that its command names, whether or not it read them.

A model that was not read is no ancestor. It is still what the result claims to be, and is compared with it.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asrun.chain.inputs import Inputs
from asrun.chain.lineage import Maker, lineage
from asrun.chain.step_sources import kind_of
from asrun_verify.errors import CannotJudge
from asrun_verify.record.later_steps import later_steps
from asrun_verify.record.launches import read_manifest
from asrun_verify.storage.tree import LocalTree


class ClaimedInputs(Inputs):
    """A step's inputs. One whose record was not carried has it read from where it lies."""

    def __init__(self, inputs: Inputs) -> None:
        vars(self).update(vars(inputs))

    def lineage_of(self, path: Path) -> Iterator[Maker]:
        carried = list(super().lineage_of(path))
        return iter(carried) if carried else lineage(self._makers_of(path), self.touched.here)

    def _makers_of(self, path: Path) -> list[Maker]:
        if not (place := self.touched.recorded_place(path)):
            return []
        folder, inside = place[0], place[1].relative_to(place[0]).as_posix()
        with suppress(CannotJudge):
            if found := read_manifest(tree := LocalTree(folder)):
                steps = later_steps(tree, found[0].seal)[0] if found[0].seal else []
                later = [
                    Maker(folder, s.tree, s.manifest, s.digest) for s in steps if inside in s.tree.places
                ]
                return later[-1:] or [Maker(folder, tree, *found)]
        return []

    def unread_models(self) -> list[Path]:
        """List the models that a bare argument names, and that are no inputs because another was read."""
        touched = self.touched
        return [
            path
            for path in touched.named
            if path not in self.by_path and path.is_dir() and not touched.here.is_relative_to(path)
            if any(key.startswith("argument ") for key in touched.keys_naming(path))
            if kind_of(path) == "model" and not touched.new_files(path)
        ]
