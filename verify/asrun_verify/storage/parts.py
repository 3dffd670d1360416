"""Presents a part of a tree as a tree of its own: one step's files, or a record that is carried along."""

from typing import BinaryIO

from asrun_verify.storage.tree import Tree


class Part(Tree):
    def __init__(self, whole: Tree, paths: dict[str, str]) -> None:
        """Take the files in `paths`, which gives the place in the whole tree for each path of the part."""
        super().__init__(whole.name)
        self._whole, self._paths = whole, paths
        self.location, self.latent, self.quick = whole.location, whole.latent, whole.quick

    @classmethod
    def under(cls, whole: Tree, folder: str, shown_as: str = "") -> "Part":
        inside = (path for path in whole.sizes if path.startswith(folder))
        return cls(whole, {shown_as + path.removeprefix(folder): path for path in inside})

    @classmethod
    def without(cls, whole: Tree, paths: set[str]) -> "Part":
        part = cls(whole, {path: path for path in whole.sizes if path not in paths})
        part.refused, part.left_out = whole.refused, whole.left_out
        return part

    def with_files(self, paths: list[str]) -> "Part":
        return Part(self._whole, self._paths | {path: path for path in paths if path in self._whole.sizes})

    @property
    def places(self) -> set[str]:
        return set(self._paths.values())

    def _list(self) -> dict[str, int]:
        return {path: self._whole.sizes[place] for path, place in self._paths.items()}

    def _open(self, path: str) -> BinaryIO:
        return self._whole._open(self._paths[path])

    def version(self, path: str) -> object:
        return self._whole.version(self._paths[path])

    def changed(self, path: str, version: object) -> bool:
        return self._whole.changed(self._paths[path], version)
