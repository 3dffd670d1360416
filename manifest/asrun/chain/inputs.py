"""Turns the files that a command read into artifacts, which are known by their content."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asrun.chain.carrying import Carrier
from asrun.chain.lineage import Maker, lineage
from asrun.chain.touched import Touched, record_around
from asrun.publishing.unpublished import unpublished_directories
from asrun.recorder.content import content_of
from asrun_schema.probe_evidence.chain import Input, InputKind
from asrun_schema.values import Content
from asrun_verify.artifacts.tokenizer import token_ids
from asrun_verify.artifacts.weights import entry_of
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.record.file_roles import is_loaded, is_weights, role_of
from asrun_verify.record.seal import take_seal
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.parts import Part
from asrun_verify.storage.scan import Scanner
from asrun_verify.storage.tree import LocalTree
from asrun_verify.values.plain_data import publishable

_OF_A_FOLDER = ("config.json", "adapter_config.json", "state.json", "dataset_dict.json")
_BOOKKEEPING = re.compile(r"dataset_infos?\.json|.*\.(ya?ml|toml|cfg|ini|md|arrow)")
_MOST_FILES = 200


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
        tree = LocalTree(path)
        caches = {each for each in tree.sizes if re.fullmatch(r"(.*/)?cache-[^/]*\.arrow", each)}
        seal = take_seal(Scanner(Part.without(tree, caches)), shipped_only=True)
    except CannotJudge as error:
        raise OSError(0, str(error)) from None
    return Content(seal.artifact_id, sum(file.size for file in seal.files))


def kind_of(path: Path) -> InputKind:
    if path.is_file():
        return "file"
    top = Files(LocalTree(path))
    return "adapter" if entry_of(top, "", "adapter") else "model" if entry_of(top, "", "model") else "folder"


class Inputs:
    """The inputs of the command that made one output directory."""

    def __init__(self, touched: Touched, output: Path, carrier: Carrier) -> None:
        self.touched, self._output, self._carrier = touched, output, carrier
        self.by_path: dict[Path, Input] = {}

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
        """Yield the records of the commands that led to one of the inputs, the nearest first."""
        makers = [maker for maker in self._carrier.makers if path.is_relative_to(maker.folder)]
        return lineage(makers, self.touched.here)

    def of_a_training(self, outputs: list[Path]) -> list[Input]:
        """Return the inputs that have a record. The training's own checks cover its base model and data."""
        read = (path for path in self.touched.read if _makes_an_ancestor(path) and path.name != "config.json")
        paths = [
            path
            for path in [*read, *self.touched.given]
            if not any(map(path.resolve().is_relative_to, outputs))
        ]
        return list(self._records(paths))

    def of_a_step(self, makes_a_model: bool, in_place: list[Path] | None) -> list[Input]:
        """List what a command that did not train has read.

        A converter may read weights unseen, so a model that it names counts. Any other step that was not seen
        to read them has only borrowed the config or the tokenizer. `in_place` are the files of the output
        directory that it made its result from. With None, nothing there is an input.
        """
        touched = self.touched
        seen = dict.fromkeys(filter(None, map(self._artifact, touched.read)))
        named = [path for path in touched.named if self._may_be_read(path)]
        if makes_a_model and not any(path.is_dir() for path in (*seen, *named)):
            named += [
                path.parent
                for path in touched.read
                if is_loaded(path.name) and self._may_be_read(path.parent)
            ]
        paths = list(dict.fromkeys([*touched.given, *seen, *named]))[:_MOST_FILES]
        loaded = {path.parent for path in touched.read if is_weights(path.name)} | {*touched.given}
        borrowed = {path.parent for path in touched.read if path.name.endswith("config.json")} - loaded
        paths = [path for path in paths if makes_a_model or path not in borrowed or kind_of(path) != "model"]
        paths = [path for path in paths if not touched.holds_a_secret(path)]
        paths = [path for path in paths if in_place is not None or path != self._output]
        ancestors = [path for path in paths if _makes_an_ancestor(path)] + (in_place or [])
        records = list(
            self._records(
                [p for p in ancestors if in_place is not None or not p.is_relative_to(self._output)]
            )
        )
        for path in paths:
            with suppress(OSError):
                own = self._carrier.of_folder.get(path) or self._by_content(path)
                own.kind, own.seen = kind_of(path), any(each.is_relative_to(path) for each in touched.read)
                self.by_path[path] = own
        tokenizers = []
        for folder in self.tokenizers:
            with suppress(Unobserved):
                tokenizers.append(Input(self.shown(folder), "tokenizer", *vocabulary(folder)))
                self.by_path.setdefault(folder, tokenizers[-1])
        return list({id(each): each for each in (*self.by_path.values(), *records, *tokenizers)}.values())

    def _records(self, paths: list[Path]) -> Iterator[Input]:
        """Carry the record around each of these paths into the output, and yield it as an input."""
        here, read = self.touched.here, dict[Path, list[str]]()
        of_others = unpublished_directories(self._output, self.touched.spool_folder)
        unpublished = {each for each in of_others if not here.is_relative_to(each)}
        for path in paths:
            spooled = (folder for folder in (path, *path.parents) if folder in unpublished - {self._output})
            if folder := record_around(path, here) or next(spooled, None):
                read.setdefault(folder, []).append(path.relative_to(folder).as_posix())
        for folder, inside in read.items():
            carry = self._carrier.carry_unpublished if folder in unpublished else self._carrier.carry
            yield from carry(folder, self.shown(folder), inside)

    def _by_content(self, path: Path) -> Input:
        content = content_at(path)
        found = Input(
            self.shown(path), kind_of(path), content.sha256, content.size, text_sha256=content.text_sha256
        )
        if found.kind == "adapter" and not record_around(path, self.touched.here):
            self._carrier.audit(path, found)
        return found

    def _artifact(self, path: Path) -> Path | None:
        """Return the input that a file stands for: itself, or the model or dataset that it is a part of."""
        if self.touched.is_new(path) or not path.parent.is_dir():
            return None
        if path.name in _OF_A_FOLDER or (is_weights(path.name) and is_loaded(path.name)):
            is_split = (path.parent.parent / "dataset_dict.json").is_file()
            is_whole = path.name != "config.json" or kind_of(path.parent) != "folder"
            folder = path.parent.parent if is_split else path.parent
            return folder if is_whole and not self.touched.here.is_relative_to(folder) else None
        is_hidden = any(part.startswith(".") for part in set(path.parts) - set(self.touched.here.parts))
        is_a_part = is_loaded(path.name) and path.name != "chat_template.jinja"
        is_data = not (
            is_hidden or is_a_part or _BOOKKEEPING.fullmatch(path.name) or path in self.touched.configs
        )
        return path if is_data and path.is_file() else None

    def _may_be_read(self, path: Path) -> bool:
        """Tell whether a path that is only named counts as an input. A folder may be a cache of any size."""
        if path.is_file():
            return not self.touched.is_new(path)
        is_an_artifact = any(
            os.path.isfile(path / name) for name in (*_OF_A_FOLDER, "provenance/manifest.json")
        )
        is_made = path == self._output and any(is_loaded(each) for each in self.touched.new_files(path))
        return is_an_artifact and not is_made and not self.touched.here.is_relative_to(path)


def _makes_an_ancestor(path: Path) -> bool:
    """Tell whether reading this file descends from its run. Borrowing a tokenizer or a log does not."""
    is_borrowed = is_loaded(path.name) and not is_weights(path.name) and path.name not in _OF_A_FOLDER
    return not is_borrowed and role_of(path.name) not in ("log", "card")
