"""Decides which of the paths that a step read or named are its inputs, and which bring an ancestor along.

What it was seen to read counts. A path that is only named counts if the kernel saw it being read, or if the
content of the step's model came from it. Only where neither can tell does the name decide.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from asrun.chain.origins import Origins
from asrun.chain.touched import Touched, files_under, is_a_model_folder
from asrun_schema.manifest import MANIFEST_PATH, PROVENANCE
from asrun_schema.probe_evidence.chain import InputKind
from asrun_verify.artifacts.weights import entry_of
from asrun_verify.record.file_roles import holds_a_model, is_loaded, is_weights, role_of
from asrun_verify.settings.naming.waivers import waiver_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree

_OF_A_FOLDER = ("config.json", "adapter_config.json", "state.json", "dataset_dict.json")
_BOOKKEEPING = re.compile(r"dataset_infos?\.json|.*\.(ya?ml|toml|cfg|ini|md|arrow)")
_SHARD = re.compile(r"-\d+-of-\d+\.(safetensors|bin)$")
_MANY_FILES = 200
"""A folder of more files than this, all of which were read, is one input."""


def kind_of(path: Path) -> InputKind:
    if path.is_file():
        return "file"
    top = Files(LocalTree(path))
    return "adapter" if entry_of(top, "", "adapter") else "model" if entry_of(top, "", "model") else "folder"


def makes_an_ancestor(path: Path) -> bool:
    """Tell whether reading this file descends from its run. Borrowing a tokenizer or a log does not."""
    is_borrowed = is_loaded(path.name) and not is_weights(path.name)
    return (
        not is_borrowed and role_of(path.name) not in ("log", "card") and PROVENANCE not in path.parts[-4:-1]
    )


class StepSources:
    """The inputs of one step, with those that it is known to have read first."""

    def __init__(self, touched: Touched, output: Path, models: list[Path], origins: Origins) -> None:
        """`models` are the files of the models that the step wrote."""
        self._touched, self._output, self._models, self._origins = touched, output, models, origins
        self._read = dict.fromkeys(
            [*touched.read, *(p for p, was_read in touched.watched.items() if was_read)]
        )
        self.read_folders = {path.parent for path in touched.read}
        self._parts: dict[Path, list[Path]] = {}
        """The files that were read of each model or dataset. A file that stands alone is its own part."""
        logged = set(touched.read)
        for path in self._read:
            is_only_named = path not in logged and path in touched.named and not touched.is_new(path)
            stands_alone = is_only_named and not self._is_with_its_model(path)
            if artifact := path if stands_alone else self._artifact(path):
                self._parts.setdefault(artifact, []).append(path)
        self._gather_folders()
        paths = dict.fromkeys([*touched.given, *self._parts, *self._named()])
        self.ancestors = {path: self._used_files(path) for path in paths if not touched.holds_a_secret(path)}
        """For each path, the files whose records are ancestors of the step."""
        self.unread: set[Path] = set()
        """The inputs that the step was told to read, and did not."""
        self._trace_by_content()
        self._settle_the_rest()
        self.paths = sorted(self.ancestors, key=lambda path: not self.ancestors[path])

    def _is_with_its_model(self, path: Path) -> bool:
        """Tell whether a weights file is a shard, or was named together with its model's config."""
        configs = (path.with_name(name) for name in _OF_A_FOLDER)
        has_others = bool(_SHARD.search(path.name)) or any(each in self._touched.named for each in configs)
        return is_weights(path.name) and has_others and is_a_model_folder(path.parent)

    def _artifact(self, path: Path) -> Path | None:
        """Return the input that a file stands for: itself, or the model or dataset that it is a part of."""
        touched = self._touched
        if touched.is_new(path) or not path.parent.is_dir():
            return None
        if path.name in _OF_A_FOLDER or (is_weights(path.name) and is_loaded(path.name)):
            is_split = (path.parent.parent / "dataset_dict.json").is_file()
            is_whole = path.name != "config.json" or kind_of(path.parent) != "folder"
            folder = path.parent.parent if is_split else path.parent
            if not touched.here.is_relative_to(folder):
                return folder if is_whole else None
            return path if is_weights(path.name) and path.is_file() else None
        is_hidden = any(part.startswith(".") for part in set(path.parts) - set(touched.here.parts))
        is_a_part = is_loaded(path.name) and path.name != "chat_template.jinja"
        is_config = _BOOKKEEPING.fullmatch(path.name) or path in touched.configs
        is_data = holds_a_model(path.name) or not (is_hidden or is_a_part or is_config)
        return path if is_data and path.is_file() else None

    def _gather_folders(self) -> None:
        """Let a folder stand for its files if there are many, and every one of them was read."""
        by_folder: dict[Path, list[Path]] = {}
        for path in self._parts:
            by_folder.setdefault(path.parent, []).append(path)
        for folder, paths in by_folder.items():
            if len(paths) > _MANY_FILES and len(paths) == len(os.listdir(folder)):
                self._parts[folder] = [part for path in paths for part in self._parts.pop(path)]

    def _named(self) -> Iterator[Path]:
        touched = self._touched
        named = [path for path in (*touched.named, *touched.given_to_programs) if self._may_be_read(path)]
        yield from named
        if self._models and not any(path.is_dir() for path in (*self._parts, *named)):
            beside = (path.parent for path in touched.read if is_loaded(path.name))
            yield from filter(self._may_be_read, beside)

    def _may_be_read(self, path: Path) -> bool:
        """Tell whether a path that is only named may be an input. A folder may be a cache of any size."""
        if path.is_file():
            return not self._touched.is_new(path)
        is_an_artifact = any(os.path.isfile(path / name) for name in (*_OF_A_FOLDER, MANIFEST_PATH))
        is_made = path == self._output and any(is_loaded(each) for each in self._touched.new_files(path))
        return is_an_artifact and not is_made and not self._touched.here.is_relative_to(path)

    def _used_files(self, path: Path) -> list[Path]:
        """List the files of a path that the step is known to have used."""
        if path in self._touched.given:
            return [path]
        is_searched = path.is_dir() and len(self._parts.get(path, [])) <= _MANY_FILES
        inside = (each for each in self._read if path in each.parents) if is_searched else ()
        parts = [each for each in {*self._parts.get(path, []), *inside} if not self._touched.is_new(each)]
        return sorted(each for each in parts if makes_an_ancestor(each))

    def _has_a_source(self, kind: InputKind | None = None) -> bool:
        """Tell whether the step is known to have read a model, or one of that kind."""
        return any(
            (kind is None or (kind_of(path) == "adapter") == (kind == "adapter"))
            and any(holds_a_model(each.name) or _weights_in(each) for each in files)
            for path, files in self.ancestors.items()
        )

    def _trace_by_content(self) -> None:
        """Add the recorded models of which the step read a copy, or else those that its own came from."""
        origins = self._origins
        used = {
            path: [w for each in files for w in _weights_in(each)] for path, files in self.ancestors.items()
        }
        known = {each for files in used.values() for each in files if self._touched.recorded_place(each)}
        for path, files in used.items():
            if copies := [each for each in files if each not in known and holds_a_model(each.name)]:
                found = list(origins.of_copies(copies).values())
                self.ancestors[path] += found or origins.of_tensors(
                    origins.tensors_of(copies), [*known], copies
                )
        if self._models and not self._has_a_source():
            named = [
                w for path in self.ancestors for w in _weights_in(path) if not self._touched.recorded_place(w)
            ]
            found = [] if named else list(origins.of_copies(self._models).values())
            for origin in found or origins.of_tensors(origins.tensors_of(self._models), [], named):
                if not origin.is_relative_to(self._output.resolve()) and origin.is_file():
                    place = next((p for p in self.ancestors if origin.is_relative_to(p.resolve())), None)
                    self.ancestors.setdefault(place or self._artifact(origin) or origin, []).append(origin)

    def _settle_the_rest(self) -> None:
        """Decide on each path of which no use is known. A file is the surer sign, so those come first."""
        undecided = [path for path, files in self.ancestors.items() if not files]
        for paths in (list(filter(Path.is_file, undecided)), list(filter(Path.is_dir, undecided))):
            has_a_model, has_an_adapter = self._has_a_source("model"), self._has_a_source("adapter")
            for path in paths:
                is_an_adapter = path.is_dir() and kind_of(path) == "adapter"
                self._settle(path, has_another=has_an_adapter if is_an_adapter else has_a_model)

    def _settle(self, path: Path, has_another: bool) -> None:
        """Decide on a path. `has_another` says that the step has read another model of its kind."""
        weights = _weights_in(path)
        is_unread = all(each in self._touched.watched for each in weights or files_under(path))
        if not weights:
            is_used = not is_unread and (path.is_dir() or makes_an_ancestor(path))
        elif path.is_file():  # A program that ran on another machine leaves a watched file unread.
            is_used = not has_another and (bool(self._models) or not is_unread)
        else:
            is_borrowed = not self._models and path in self.read_folders and kind_of(path) == "model"
            is_used = not (is_unread or has_another or is_borrowed or self._is_a_label(path))
        if is_used:
            self.ancestors[path] = [path]
        elif path.is_dir() and not self._is_claimed(path, has_another):
            del self.ancestors[path]
        elif is_unread and path not in self._read:
            self.unread.add(path)

    def _is_a_label(self, path: Path) -> bool:
        keys = self._touched.keys_naming(path)
        return bool(keys) and all(waiver_of(key, path.name) for key in keys) and path not in self.read_folders

    def _is_claimed(self, path: Path, has_another: bool) -> bool:
        """Tell whether the step should have read a model that it did not, so that the two are compared."""
        if not self._models or kind_of(path) == "folder" or self._is_a_label(path):
            return False
        keys = self._touched.keys_naming(path)
        is_a_word = all(key.startswith("argument ") or key.endswith("name") for key in keys)
        return not (has_another and is_a_word) or (bool(keys) and path in self.read_folders)


def _weights_in(path: Path) -> list[Path]:
    """List a folder's own weights files, or give a file if it is one."""
    paths = sorted(path.iterdir()) if path.is_dir() else [path]
    return [each for each in paths if is_weights(each.name) and each.is_file()]
