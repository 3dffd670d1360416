"""Hands the settings on to a rank that `multiprocessing` spawns, which neither parses nor composes them."""

import os
import pickle
from types import ModuleType
from typing import Any, NamedTuple

from asrun.capture.command_line.line import CommandLine, ParsedLine
from asrun.capture.config_files import KnownConfigs, RunConfigs
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.probe_evidence.base import FLAGS
from asrun_verify.values.plain_data import plain_data

_KEY = "asrun_settings"
"""The settings travel under this key as bytes, which a child that is not recorded passes over."""


class _ParentSettings(NamedTuple):
    line: ParsedLine
    configs: KnownConfigs


class Spawning(Watcher):
    """Adds the settings to what `multiprocessing` sends a child, and takes them out again in the child."""

    def hooks(self) -> list[Hook]:
        return [Hook("multiprocessing.spawn", _install, [FLAGS])]


def _install(module: ModuleType) -> None:
    wrap(module, "get_preparation_data", _sending, FLAGS)
    wrap(module, "prepare", _receiving, FLAGS)


def _portable(values: dict[str, Any]) -> dict[str, Any]:
    """Turn values into plain data, since the child cannot yet import the class of a script's own object."""
    return {
        name: str(value) if type(value) is str or isinstance(value, os.PathLike) else plain_data(value, name)
        for name, value in values.items()
    }


def _sending(*_: Any, **__: Any) -> Watch:
    data = yield
    if SESSION.active() is None:  # A loader's workers train nothing.
        line, configs = SESSION.watcher(CommandLine).known, SESSION.watcher(RunConfigs).known
        by_path = {key: each._replace(values=_portable(each.values)) for key, each in configs.by_path.items()}
        portable = _ParentSettings(
            line._replace(values=_portable(line.values)), configs._replace(by_path=by_path)
        )
        data[_KEY] = pickle.dumps(portable)


def _receiving(data: dict[str, Any]) -> None:
    if _KEY not in data:
        SESSION.watcher(CommandLine).inherit(ParsedLine([], set(), {}))
        return
    parent: _ParentSettings = pickle.loads(data[_KEY])
    SESSION.watcher(RunConfigs).inherit(parent.configs)
    SESSION.watcher(CommandLine).inherit(parent.line)
