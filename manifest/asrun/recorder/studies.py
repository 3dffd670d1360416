"""Keeps the results of `manifest ablate` and `manifest rehearse` in the spool, while what they rest on
stays."""

import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from asrun.recorder.atomic import write_whole
from asrun.recorder.environment import Dependence, differences, snapshot
from asrun.recorder.identity import libraries
from asrun.recorder.journal import warn
from asrun.recorder.spool import ENVIRONMENT, SpoolFolder, spools_to_write
from asrun.recorder.stamps import opaque
from asrun_schema.manifest import Field
from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.experiments import Environment, Experiment
from asrun_schema.probe_evidence.rehearsal import Rehearsed
from asrun_verify.values.wording import listed

EVERY_FILE = "*"
"""As the name of an input, it stands for all the files of its folder."""
_LARGEST_HASHED = 16 << 20
_PORT = re.compile(r"--(master|main_process)[-_]port|--rdzv[-_](endpoint|id)")


class Subject(NamedTuple):
    """A command, and the kind of results that a study of it holds."""

    command: list[str]
    config: str | None
    kind: type[ProbeEvidence]


KINDS: dict[type[ProbeEvidence], str] = {Experiment: "ablate", Rehearsed: "rehearse"}
"""Each kind of result, and the command that makes it."""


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
    """By the key, the steps and the values that were asked for, or by the test of a rehearsal."""
    configured: list[Field] = []
    """For a rehearsal, every field, with those that are set in the code."""


def gist(command: list[str]) -> list[str]:
    """Return a command without what may differ between two launches of one job."""
    words = [word for at, word in enumerate(command) if not _PORT.fullmatch(command[at - 1])]
    return [re.sub(r"[\d.]+$", "", os.path.basename(words[0])), *(w for w in words[1:] if not _PORT.match(w))]


def stamps_of(paths: Iterable[str], hidden: Collection[str] = ()) -> dict[str, str]:
    return {path: "" if path in hidden else _stamp(path) for path in sorted(paths)}


def _stamp(path: str) -> str:
    with suppress(OSError):
        if os.path.basename(path) == EVERY_FILE:
            files = (each for each in os.scandir(os.path.dirname(path)) if each.is_file())
            listing = sorted((each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in files)
            return hashlib.sha256(ascii(listing).encode()).hexdigest()
        status = os.stat(path)
        if os.path.isfile(path) and status.st_size <= _LARGEST_HASHED:
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()
        return f"{status.st_size} {status.st_mtime_ns}" if os.path.isfile(path) else ""
    return ""


def _paths(subject: Subject) -> list[Path]:
    name = opaque(os.getcwd(), gist(subject.command), subject.config and os.path.abspath(subject.config))
    return [spool / "experiments" / f"{name}.{KINDS[subject.kind]}.json" for spool in spools_to_write(None)]


def load(subject: Subject, hidden: Collection[str] = ()) -> Study | None:
    """Load the command's earlier results, if they still hold. `hidden` are the files that the trials are not
    to find.
    """
    study = _of_the_same_files(subject, hidden)
    return None if study is None or differences(study.environment, study.dependence) else study


def _of_the_same_files(subject: Subject, hidden: Collection[str] = ()) -> Study | None:
    for path in _paths(subject):
        with suppress(OSError, msgspec.DecodeError):
            study = msgspec.json.decode(path.read_bytes(), type=Study)
            if study.libraries == libraries() and study.inputs == stamps_of(study.inputs, set(hidden)):
                return study
    return None


def keep(study: Study, subject: Subject) -> None:
    for path in _paths(subject):
        with suppress(OSError):
            write_whole(path.with_name(".gitignore"), b"*\n")
            write_whole(path, msgspec.json.encode(study))
            return


def handed_over(spool_folder: SpoolFolder, kind: type[ProbeEvidence]) -> Path:
    """Return the file in which a launch is given its results of this kind."""
    return spool_folder.path / f"{KINDS[kind]}.json"


def hand_to(spool_folder: SpoolFolder, command: list[str]) -> None:
    """Give a launch the results that hold for it, and the digests of its environment for later experiments.

    Call it before the launch begins, and writes the caches that the experiments did not find.
    """
    is_inside_program = command[1:] == sys.orig_argv[1:]  # As under `asrun.auto()`.
    with suppress(OSError):
        write_whole(spool_folder.path / ENVIRONMENT, msgspec.json.encode(snapshot(is_inside_program)))
        for kind in KINDS:
            if (study := _of_the_same_files(Subject(command, spool_folder.launcher.config, kind))) is None:
                continue
            if changed := differences(study.environment, study.dependence, is_inside_program):
                what = "experiments do" if kind is Experiment else "rehearsal does"
                warn(f"the earlier {what} not count: the environment differs in {listed(changed)}")
            else:
                write_whole(
                    handed_over(spool_folder, kind), msgspec.json.encode([*study.experiments.values()])
                )
