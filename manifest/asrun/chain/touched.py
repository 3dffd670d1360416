"""Lists the paths that a command read, wrote or named, and finds the folders that it made."""

import glob
import os
import re
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from asrun.capture.command_line import words
from asrun.capture.config_files import is_config
from asrun.recorder import file_records
from asrun.recorder.file_records import MaybeAnInput, NewWhenRead, OpenedFile, WatchedFile
from asrun.recorder.spool import SpoolFolder
from asrun_schema.manifest import COMMAND_LINE, MANIFEST_PATH, PROVENANCE, Source
from asrun_verify.errors import CannotJudge
from asrun_verify.fields.from_config import ConfigFile, load_config
from asrun_verify.record.file_roles import is_weights
from asrun_verify.storage.tree import LocalTree, is_part
from asrun_verify.values.secret_names import is_about_a_secret, is_secret_name

_CLOCK_TICK = 0.01
_SCRIPTS = (".py", ".sh")
_FILE_TOOLS = ("cp", "mv", "ln", "rm", "mkdir", "rsync", "scp", "tar")
_ENDS_OF_A_COMMAND = (";", "&&", "||", "|")


class Touched:
    """The files of one command, from its file log and its arguments."""

    def __init__(self, spool_folder: SpoolFolder) -> None:
        self.spool_folder, self.launcher = spool_folder, spool_folder.launcher
        self.here = Path(self.launcher.working_directory or Path.cwd())
        log = file_records.read_all(spool_folder)
        rows = [(Path(each.path), each.written) for each in log if isinstance(each, OpenedFile)]
        self._new_when_read = {Path(each.path) for each in log if isinstance(each, NewWhenRead)}
        self.written = [path for path, written in rows if written]
        self.read = [path for path, written in rows if not written]
        order = {(path, written): at for at, (path, written) in enumerate(rows)}
        self.read_first = [
            path
            for (path, written), at in order.items()
            if not written and at < order.get((path, True), at + 1) and path not in self._new_when_read
        ]
        """The files that it read before it wrote them, if it wrote them at all."""
        self._around = cache(lambda folder: (real := folder.resolve(), record_around(real, None)))
        self.given = [Path(path) for path in self.launcher.inputs]
        maybe = [each for each in log if isinstance(each, MaybeAnInput)]
        self.read_late = [Path(each.path) for each in maybe if each.was_read]
        """The files that it read once a training had begun. A folder stands for all of its files."""
        self.given_to_programs = [Path(each.path) for each in maybe if not each.was_read]
        self.watched = {Path(each.path): each.was_read for each in log if isinstance(each, WatchedFile)}
        """Whether any program read each of these files. Of the others that is not known."""

    def recorded_place(self, path: Path) -> tuple[Path, Path] | None:
        """Follow a path's links, and return the recorded directory around it with the path that it has there.

        A file that links to no record, as in the Hub's cache, belongs to the folder that it lies in. The
        record of a folder that holds the working directory covers only its weights.
        """
        real = [path.resolve()] if path.is_symlink() or path.is_dir() else []
        for start, name in [
            *((e, "") if e.is_dir() else (e.parent, e.name) for e in real),
            (path.parent, path.name),
        ]:
            resolved, folder = self._around(start)
            if folder and (is_weights(path.name) or not self.here.is_relative_to(folder)):
                return folder, resolved / name
        return None

    def is_older(self, path: Path) -> bool:
        """Tell whether a file is there, with the content that it had before the command began."""
        with suppress(OSError):
            return not self.launcher.identity.started - _CLOCK_TICK <= path.stat().st_mtime <= time.time()
        return False

    def was_rewritten_after_the_read(self, path: Path) -> bool:
        new = (each.resolve() for each in self._new_when_read)
        return path.exists() and not self.is_older(path) and path not in new

    def points_into(self, folder: Path) -> bool:
        """Tell whether the command names or reads a folder, or a file in it."""
        return folder in self._pointed_at

    @cached_property
    def _pointed_at(self) -> set[Path]:
        weights = (path for path in self.read if is_weights(path.name))
        paths = map(Path.resolve, (*self.suggested, *self.given_to_programs, *self.read_late, *weights))
        return {path if path.is_dir() else path.parent for path in paths}

    def is_new(self, path: Path) -> bool:
        """Tell whether a file was written, or put here, since the command began."""
        with suppress(OSError):
            return path.stat().st_ctime >= self.launcher.identity.started - _CLOCK_TICK
        return False

    def new_files(self, folder: Path) -> list[str]:
        """List the files under a folder that the command wrote, apart from asrun's own."""
        inside = LocalTree(folder).sizes if folder.is_dir() else {}
        return [path for path in inside if not path.startswith("provenance/") and self.is_new(folder / path)]

    @cached_property
    def _own_arguments(self) -> list[str]:
        """The arguments after the script, or after the program and its subcommand."""
        given = self.spool_folder.words
        if len(given) > 2 and given[1] == "-c" and given[0].endswith("sh"):
            with suppress(ValueError):
                line = shlex.shlex(given[2], posix=True, punctuation_chars=";")
                line.whitespace_split, line.commenters = True, ""
                given = list(line)
        given = list(_without_switches_of_file_tools(given))
        first = next((at for at, argument in enumerate(given) if argument.endswith(_SCRIPTS)), 0)
        return given[3:] if not first and given[1:2] in (["-m"], ["-c"]) else given[first + 1 :]

    @cached_property
    def configs(self) -> list[Path]:
        found = [Path(self.launcher.config)] if self.launcher.config else []
        for name, value, _ in words.read(self._own_arguments):
            if str(value).endswith((".yaml", ".yml", ".toml")):
                with suppress(CannotJudge):
                    found += [self.here / value] * is_config(name, value, ConfigFile.read(self.here / value))
        return list(dict.fromkeys(filter(os.path.isfile, found)))

    @cached_property
    def user_set(self) -> dict[str, tuple[Any, Source]]:
        """The user-set values by key. They are read here, since the program need not be Python."""
        found: dict[str, tuple[Any, Source]] = {}
        for path in self.configs:
            with suppress(CannotJudge):
                values, source = load_config(path)
                found |= {name: (value, source) for name, value in values.items()}
        for name, value, place in words.read(self._own_arguments):
            if self.path_of(value) not in self.configs:
                found[name or f"argument {place + 1}"] = value, Source(COMMAND_LINE)
        return found

    def path_of(self, value: Any) -> Path | None:
        """Return the existing path that a value names, if it names one."""
        if isinstance(value, str) and value and os.path.exists(path := self.here / os.path.expanduser(value)):
            return Path(os.path.abspath(path))
        return None

    @cached_property
    def named(self) -> list[Path]:
        return [path for value, _ in self.user_set.values() if (path := self.path_of(value))]

    def keys_naming(self, path: Path) -> list[str]:
        return self._keys_by_path.get(path, [])

    @cached_property
    def _keys_by_path(self) -> dict[Path | None, list[str]]:
        found: dict[Path | None, list[str]] = {}
        for name, (value, _) in self.user_set.items():
            found.setdefault(self.path_of(value), []).append(name)
        return found

    @cached_property
    def suggested(self) -> list[Path]:
        """The paths that the command may read: those in its words, its config, its shell script and the
        environment. Any of them may be a word that is also a folder's name."""
        texts = list(self.spool_folder.words)
        for script in [each for each in texts if each.endswith(".sh")]:
            with suppress(OSError, ValueError):
                texts += (self.here / script).read_text().splitlines()
        values = (each for value, _ in self.user_set.values() if isinstance(value, list) for each in value)
        written = file_records.paths_among(texts, str(self.here))
        matched = (path for each in written for path in _behind_wildcards(each, self.here))
        found = [*written, *matched, *values, *os.environ.values()]
        paths = dict.fromkeys([*self.named, *filter(None, map(self.path_of, found))])
        return [path for path in paths if not self.here.is_relative_to(path)]

    def holds_a_secret(self, path: Path) -> bool:
        """Tell by its name, or by the key that names it, that a file's digest may give a password away."""
        is_named_so = is_secret_name(path.stem) or any(map(is_about_a_secret, self.keys_naming(path)))
        return is_named_so and path.is_file()

    def outputs(self) -> list[Path]:
        """List the folders into which it put weights or a dataset, and the sealed ones that it added to."""
        folders = {path if path.is_dir() else path.parent for path in self.named}
        folders = {path for path in folders if not self.here.is_relative_to(path)}
        files = [*self.written, *filter(Path.is_file, self.named), *self._named_by_a_prefix()]
        folders |= {path.parent for path in files if self.is_new(path)}
        found = {place for folder in folders if not self._is_scratch(folder) for place in self._made(folder)}
        return sorted(
            path for path in found if found.isdisjoint(path.parents) or not self._adds_to_one(path, found)
        )

    def _named_by_a_prefix(self) -> Iterator[Path]:
        """Yield the weights whose paths begin with a value that is no path, as the parts of a split do."""
        for value, _ in self.user_set.values():
            if isinstance(value, str) and "/" in value and not self.path_of(value):
                prefix = os.path.abspath(self.here / os.path.expanduser(value))
                yield from map(Path, filter(is_weights, glob.glob(f"{glob.escape(prefix)}*")))

    def _adds_to_one(self, path: Path, found: set[Path]) -> bool:
        """Tell whether a folder lies in another output that has no record yet, and so belongs to that."""
        return any(not (parent / MANIFEST_PATH).is_file() for parent in found.intersection(path.parents))

    def _made(self, folder: Path) -> Iterator[Path]:
        names = [entry.name for entry in os.scandir(folder) if entry.is_file() and self.is_new(Path(entry))]
        if (
            any(map(is_weights, names))
            or any(name == "dataset_dict.json" or name.endswith(".parquet") for name in names)
            or {"state.json", "dataset_info.json"} <= {*names}
        ):
            yield folder
        elif any(not name.startswith("cache-") for name in names) and (
            sealed := record_around(folder, self.here)
        ):
            yield sealed

    def _is_scratch(self, folder: Path) -> bool:
        is_here = folder.is_relative_to(self.here)
        own = folder.relative_to(self.here) if is_here else folder
        is_temporary = (
            not is_here and folder.is_relative_to(tempfile.gettempdir()) and folder not in self.named
        )
        return is_temporary or any(part.startswith(".") for part in own.parts)


def _without_switches_of_file_tools(given: list[str]) -> Iterator[str]:
    """Blank out switches such as that of `cp -r`. They set nothing, and take no path as their value."""
    program = None
    for word in given:
        program = None if word in _ENDS_OF_A_COMMAND else program or os.path.basename(word)
        yield "" if program in _FILE_TOOLS and word.startswith("-") and "=" not in word else word


def _behind_wildcards(path: str, here: Path) -> list[str]:
    """List what a shell would take a pattern for. A folder stands for all of the matches in it."""
    pattern = re.sub(r"(?<!\$)\{[^{}/]*,[^{}/]*\}", "*", os.path.relpath(path, here))
    folder, name = os.path.split(pattern)
    if not re.search(r"[*?[]", pattern):
        return []
    return glob.glob(folder if re.search(r"[*?[]", name) else pattern, root_dir=here)


def files_under(path: Path) -> Iterator[Path]:
    """Yield a file, or a folder's files without its record, with the top ones first."""
    yield from [path] if os.path.isfile(path) else []
    for folder, inner, names in os.walk(path):
        inner[:] = sorted(name for name in inner if name != PROVENANCE and is_part(name))
        yield from (Path(folder, name) for name in sorted(names))


def is_a_model_folder(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in ("config.json", "adapter_config.json"))


def record_around(path: Path, here: Path | None) -> Path | None:
    """Find the nearest recorded directory around a path. One that holds the working directory is no input."""
    folders = (folder for folder in (path, *path.parents) if not (here and here.is_relative_to(folder)))
    return next((folder for folder in folders if os.path.isfile(folder / MANIFEST_PATH)), None)
