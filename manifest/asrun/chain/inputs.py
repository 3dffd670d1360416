"""Turns the files that a command read into artifacts, which are known by their content."""

import hashlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from asrun.chain.carrying import Carrier
from asrun.chain.lineage import Maker, lineage
from asrun.chain.origins import Origins
from asrun.chain.step_sources import StepSources, kind_of
from asrun.chain.touched import Touched
from asrun.publishing.unpublished import unpublished_directories
from asrun.recorder.content import content_of
from asrun_schema.manifest import MANIFEST_PATH
from asrun_schema.probe_evidence.chain import Input
from asrun_schema.values import Content
from asrun_verify.artifacts.tokenizer import token_ids
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.record.file_roles import artifact_id, role_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from asrun_verify.values.plain_data import publishable

_MAPPED = re.compile(r"(.*/)?cache-[^/]*\.arrow")


def files_of(path: Path) -> Files:
    return Files(LocalTree(path))


def vocabulary(folder: Path, size: int | None = None) -> tuple[str, int]:
    """Digest a tokenizer's first `size` tokens, and return that with the size.

    Tokens that are added later leave the digest alone.
    """
    ids = token_ids(Files(LocalTree(folder / "tokenizer.json")))
    tokens = sorted((number, token) for token, number in ids.items() if size is None or number < size)
    return hashlib.sha256(repr(tokens).encode()).hexdigest(), tokens[-1][0] + 1 if tokens else 0


def content_at(path: Path) -> Content:
    """Digest a file or a folder. Raises `OSError`.

    `datasets` keeps what it maps beside the dataset, which is no change to it.
    """
    if not path.is_dir():
        return content_of(path)
    try:
        sizes = LocalTree(path).sizes
    except CannotJudge as error:
        raise OSError(0, str(error)) from None
    names = [each for each in sizes if each != MANIFEST_PATH and not _MAPPED.fullmatch(each)]
    names = [each for each in names if role_of(each) == "shipped"] or names
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        digests = list(pool.map(lambda name: content_of(path / name).sha256, names))
    files = ((name, digest, role_of(name)) for name, digest in zip(names, digests, strict=True))
    return Content(artifact_id(files), sum(map(sizes.__getitem__, names)))


class Inputs:
    """The inputs of the command that made one output directory."""

    def __init__(self, touched: Touched, output: Path, carrier: Carrier) -> None:
        self.touched, self._output, self._carrier = touched, output, carrier
        self.by_path: dict[Path, Input] = {}
        self._ancestors: dict[Path, list[Path]] = {}
        """For each input of a step, the files that it stands for, or that it is a copy of."""

    def shown(self, path: Path) -> str:
        """Spell a path for the record: from the output, if both lie in the working directory."""
        here = self.touched.here
        is_near = path.is_relative_to(here) and self._output.is_relative_to(here)
        return publishable(f"../{os.path.relpath(path, self._output.parent)}" if is_near else str(path))

    @property
    def tokenizers(self) -> list[Path]:
        folders = (path.parent for path in self.touched.read if path.name == "tokenizer_config.json")
        return [folder for folder in dict.fromkeys(folders) if (folder / "tokenizer.json").is_file()]

    def lineage_of(self, path: Path) -> Iterator[Maker]:
        """Yield the records of the commands that led to one of the inputs, the nearest first.

        A model that was named and not read is no ancestor. It is still what the result claims to be, so its
        record is read from where it lies.
        """
        places = (self.touched.recorded_place(each) for each in self._ancestors.get(path, [path]))
        folders = {place[0] for place in places if place}
        makers = [each for each in self._carrier.makers if each.folder in folders]
        if not makers and (place := self.touched.recorded_place(path)):
            makers = self._carrier.makers_of(place[0], place[1].relative_to(place[0]).as_posix())
        return lineage(makers, self.touched.here)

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

    def of_a_step(self, models: list[Path], in_place: list[Path] | None) -> list[Input]:
        """List what a command that did not train has read.

        `models` are those that it wrote. `in_place` are the files of the output directory that it made its
        result from. With None, nothing there is an input.
        """
        touched, output = self.touched, self._output.resolve()
        sources = StepSources(touched, self._output, models, Origins(touched, self._carrier))
        paths = [path for path in sources.paths if in_place is not None or path.resolve() != output]
        self._ancestors = {path: sources.ancestors[path] for path in paths}
        ancestors = [each for path in paths for each in self._ancestors[path]]
        if in_place is None:
            places = ((each, self.touched.recorded_place(each)) for each in ancestors)
            ancestors = [each for each, place in places if not place or place[0] != output]
        records = list(self.records([*ancestors, *(in_place or [])]))
        read = {
            *touched.read,
            *(above for folder in sources.read_folders for above in (folder, *folder.parents)),
        }
        for path in paths:
            with suppress(OSError):
                is_an_ancestor = bool(self._ancestors[path])
                own = self._carrier.of_folder.get(path.resolve()) if is_an_ancestor else None
                own = own or self._by_content(path)
                own.kind, own.seen, own.unread = kind_of(path), path in read, path in sources.unread
                self.by_path[path] = own
        tokenizers = []
        for folder in self.tokenizers:
            with suppress(Unobserved):
                tokenizers.append(Input(self.shown(folder), "tokenizer", *vocabulary(folder)))
                self.by_path.setdefault(folder, tokenizers[-1])
        return list({id(each): each for each in (*self.by_path.values(), *records, *tokenizers)}.values())

    def records(self, paths: list[Path]) -> Iterator[Input]:
        """Carry the record that made each of these paths into the output, and yield it as an input."""
        here, read = self.touched.here, dict[Path, list[str]]()
        of_others = unpublished_directories(self._output, self.touched.spool_folder)
        unpublished = {each for each in of_others if not here.is_relative_to(each)} - {*self._carrier.outputs}
        for path in dict.fromkeys(paths):
            if place := self._place_of(path, unpublished):
                read.setdefault(place[0], []).append(place[1].relative_to(place[0]).as_posix())
        for folder, inside in read.items():
            carry = self._carrier.carry_unpublished if folder in unpublished else self._carrier.carry
            yield from carry(folder, self.shown(folder), inside)

    def _place_of(self, path: Path, unpublished: set[Path]) -> tuple[Path, Path] | None:
        """Find the folder whose record covers a path, even from the spool, and the path there."""
        if place := self.touched.recorded_place(path):
            return place
        real, known = path.resolve(), unpublished | {*self._carrier.outputs}
        return next(((folder, real) for folder in (real, *real.parents) if folder in known), None)

    def _by_content(self, path: Path) -> Input:
        content = content_at(path)
        found = Input(
            self.shown(path), kind_of(path), content.sha256, content.size, text_sha256=content.text_sha256
        )
        is_unrecorded = self._ancestors[path] and not any(self.lineage_of(path))
        if found.kind == "adapter" and is_unrecorded and not self.touched.recorded_place(path):
            self._carrier.audit(path, found)
        return found
