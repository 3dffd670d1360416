"""Keeps the results of `manifest ablate` in the spool, for as long as what they rest on stays the same."""

import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from asrun.recorder.atomic import write_whole
from asrun.recorder.environment import Dependence, differences, snapshot
from asrun.recorder.identity import libraries
from asrun.recorder.journal import warn
from asrun.recorder.spool import ENVIRONMENT, EXPERIMENTS, SpoolFolder, spools_to_write
from asrun.recorder.stamps import opaque
from asrun_schema.manifest import Field
from asrun_schema.probe_evidence.experiments import Environment
from asrun_verify.values.wording import listed

_LARGEST_HASHED = 16 << 20
_PORT = re.compile(r"--(master|main_process)[-_]port|--rdzv[-_](endpoint|id)")


class Study(msgspec.Struct):
    """Holds all that is known of one command in one folder."""

    libraries: dict[str, str]
    inputs: dict[str, str]
    """By path: the code, the configs, the data, and the caches that a trial found or would have found."""
    sources: list[str]
    fields: list[Field]
    """The typed keys."""
    environment: Environment
    dependence: Dependence
    experiments: dict[str, Any] = {}
    """By the key, the steps and the values that were asked for."""


def gist(command: list[str]) -> list[str]:
    """Return a command without what may differ between two launches of one job."""
    words = [word for at, word in enumerate(command) if not _PORT.fullmatch(command[at - 1])]
    return [re.sub(r"[\d.]+$", "", os.path.basename(words[0])), *(w for w in words[1:] if not _PORT.match(w))]


def stamps_of(paths: Iterable[str], hidden: Collection[str] = ()) -> dict[str, str]:
    return {path: "" if path in hidden else _stamp(path) for path in sorted(paths)}


def _stamp(path: str) -> str:
    with suppress(OSError):
        status = os.stat(path)
        if os.path.isfile(path) and status.st_size <= _LARGEST_HASHED:
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()
        return f"{status.st_size} {status.st_mtime_ns}" if os.path.isfile(path) else ""
    return ""


def _paths(command: list[str], config: str | None) -> list[Path]:
    name = f"{opaque(os.getcwd(), gist(command), config and os.path.abspath(config))}.json"
    return [spool / "experiments" / name for spool in spools_to_write(None)]


def load(command: list[str], config: str | None, hidden: Collection[str] = ()) -> Study | None:
    """Load the command's earlier results, if they still hold. `hidden` are the files that the trials are not
    to find.
    """
    study = _of_the_same_files(command, config, hidden)
    return None if study is None or differences(study.environment, study.dependence) else study


def _of_the_same_files(command: list[str], config: str | None, hidden: Collection[str] = ()) -> Study | None:
    for path in _paths(command, config):
        with suppress(OSError, msgspec.DecodeError):
            study = msgspec.json.decode(path.read_bytes(), type=Study)
            if study.libraries == libraries() and study.inputs == stamps_of(study.inputs, set(hidden)):
                return study
    return None


def keep(study: Study, command: list[str], config: str | None) -> None:
    for path in _paths(command, config):
        with suppress(OSError):
            write_whole(path.with_name(".gitignore"), b"*\n")
            write_whole(path, msgspec.json.encode(study))
            return


def hand_to(spool_folder: SpoolFolder, command: list[str]) -> None:
    """Give a launch the results that hold for it, and the digests of its environment for later experiments.

    Call it before the launch begins, and writes the caches that the experiments did not find.
    """
    is_inside_program = command[1:] == sys.orig_argv[1:]  # As under `asrun.auto()`.
    with suppress(OSError):
        write_whole(spool_folder.path / ENVIRONMENT, msgspec.json.encode(snapshot(is_inside_program)))
        if (study := _of_the_same_files(command, spool_folder.launcher.config)) is None:
            return
        if changed := differences(study.environment, study.dependence, is_inside_program):
            warn(f"the earlier experiments do not count: the environment differs in {listed(changed)}")
        else:
            write_whole(spool_folder.path / EXPERIMENTS, msgspec.json.encode([*study.experiments.values()]))
