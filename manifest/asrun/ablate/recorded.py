"""Finds the run that a command has already recorded, and the files that it left."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from asrun.recorder import git
from asrun.recorder.environment import Dependence, differences
from asrun.recorder.identity import redacted
from asrun.recorder.scratch import is_scratch
from asrun.recorder.studies import gist
from asrun_schema.manifest import MANIFEST_PATH, Field, Manifest
from asrun_schema.probe_evidence.experiments import Environment
from asrun_schema.values import unpack
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.record.evidence import typed
from asrun_verify.record.launches import last_record, read_manifest
from asrun_verify.storage.tree import LocalTree
from asrun_verify.values.compare import same
from asrun_verify.values.secrets import REDACTED

_MOST_FOLDERS = 20_000
_CLOCK_TICK = 0.02


class Recorded(NamedTuple):
    """A sealed run of the command."""

    directory: Path
    manifest: Manifest

    @property
    def window(self) -> tuple[float, float]:
        """The times from the start of the launch that the last one descends from, to the seal."""
        launches = {launch.id: launch for launch in self.manifest.launches}
        launch = self.manifest.launches[-1]
        while launch.continues in launches:
            launch = launches[launch.continues]
        assert self.manifest.seal
        return launch.identity.started - _CLOCK_TICK, self.manifest.seal.sealed + _CLOCK_TICK

    def outputs(self) -> list[str]:
        """List the files that it wrote, there or in the working directory, and then the folders it made.

        A trial must not find them: a cache that this run built was not there to hide anything from it.
        """
        (began, ended), tracked = self.window, git.tracked(Path.cwd())
        files, folders = list[str](), list[str]()
        for folder, names in itertools.chain(_walk(Path.cwd()), _walk(self.directory)):
            for path in (folder, *(os.path.join(folder, name) for name in names)):
                with suppress(OSError):
                    found = os.lstat(path)
                    # A config that is copied into the directory often keeps its time of modification.
                    is_copied = began <= found.st_ctime <= ended and Path(path).is_relative_to(self.directory)
                    is_own = (began <= found.st_mtime <= ended or is_copied) and not path.endswith(".py")
                    if (is_own and path not in tracked) or Path(path).is_relative_to(
                        self.directory / "provenance"
                    ):
                        (folders if path == folder else files).append(path)
        return [*sorted(set(files)), *sorted({*folders, str(self.directory)} - {os.getcwd()}, reverse=True)]

    def is_of(self, keys: list[Field], sources: list[str]) -> bool:
        """Tell whether the keys and the code are still those that it ran with."""
        last = self.manifest.launches[-1]
        fields = {field.name: field for field in self.manifest.fields if field.launch == last.id}
        if not all(key.name in fields and _same(key.value, fields[key.name].value) for key in keys):
            return False
        edited = {path for path in sources if self._was_edited(path)}
        code = last.identity.code
        return not edited or (code.state == "clean" and git.are_as_committed(edited, code.commit))

    def other_variables(self, dependence: Dependence) -> list[str]:
        """Name the environment variables that the command depends on, and that it may have had otherwise."""
        record = last_record(self.manifest, LocalTree(self.directory))
        with suppress(Unobserved):
            for seen in record.seen.get(Environment.name, []):
                return differences(typed(seen.value, Environment), dependence)
        return sorted(dependence.own & os.environ.keys())

    def _was_edited(self, path: str) -> bool:
        """Tell whether a source file was edited since the run began.

        Code that the run wrote into a cache, as `evaluate` does a metric's, was not.
        """
        if (written := os.path.getmtime(path)) <= self.manifest.launches[-1].identity.started:
            return False
        return written > self.window[1] or not is_scratch(Path(path).resolve())


def _same(now: object, then: object) -> bool:
    """Compare a key's values. One that names a file stands for its content, if the file exists by then."""
    first, second = unpack(now), unpack(then)
    return same(first, second) or isinstance(first, str) != isinstance(second, str)


def _is_command(recorded: list[str], given: list[str]) -> bool:
    """Compare two commands. An argument that the record hides may be any argument."""
    return len(recorded) == len(given) and all(
        a in (b, REDACTED) for a, b in zip(recorded, given, strict=True)
    )


def _walk(top: Path) -> Iterator[tuple[str, list[str]]]:
    for folder, inner, names in itertools.islice(os.walk(top), _MOST_FOLDERS):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in inner
        inner[:] = [name for name in inner if name not in (".git", ".asrun") and not is_environment]
        yield folder, names


def _open(directory: Path) -> Recorded | None:
    found = read_manifest(LocalTree(directory)) if (directory / MANIFEST_PATH).is_file() else None
    return Recorded(directory.resolve(), found[0]) if found and found[0].seal and found[0].launches else None


def find(command: list[str], directory: Path | None) -> Recorded | None:
    """Find the run in the directory that is named, or else the latest one of this command that lies near."""
    if directory:
        return _open(directory)
    named = (
        Path(argument.rpartition("=")[2])
        for argument in command[1:]
        if os.path.isdir(argument.rpartition("=")[2])
    )
    near = (Path(folder).parent for folder, names in _walk(Path.cwd()) if "manifest.json" in names)
    found = []
    for folder in {*named, *near}:
        with suppress(CannotJudge):
            run = _open(folder)
            if run and _is_command(gist(run.manifest.launches[-1].identity.command), gist(redacted(command))):
                found.append(run)
    return max(found, key=lambda run: run.window[1], default=None)
