"""Hands the settings on to a worker of `multiprocessing` or Ray, which neither parses nor composes them."""

import os
import pickle
import tempfile
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from asrun.capture import authors
from asrun.capture.command_line.line import CommandLine, ParsedLine
from asrun.capture.config_files import KnownConfigs, RunConfigs
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.spool import SpoolFolder
from asrun_schema.probe_evidence.base import FLAGS
from asrun_verify.values.plain_data import plain_data

_KEY = "asrun_settings"
"""The settings travel under this key as bytes, which a child that is not recorded passes over."""
_OF_THE_DRIVER = "driver-settings"
"""Ray's workers are no children of the driver, so the settings wait for them in this file of the spool."""


class _ParentSettings(NamedTuple):
    line: ParsedLine
    configs: KnownConfigs


class Spawning(Watcher):
    """Adds the settings to what a child is sent, and takes them out again in the child."""

    def __init__(self) -> None:
        self.left_for_ray: tuple[int, ...] | None = None
        """How much was known of the settings when they were last left for Ray's workers."""

    def hooks(self) -> list[Hook]:
        return [Hook("multiprocessing.spawn", _install, [FLAGS]), Hook("ray", _install_ray, [FLAGS])]


def _install(module: ModuleType) -> None:
    wrap(module, "get_preparation_data", _sending, FLAGS)
    wrap(module, "prepare", _receiving, FLAGS)


def _install_ray(ray: ModuleType) -> None:
    wrap(ray.actor.ActorClass, "_remote", _leaving_for_ray, FLAGS)
    wrap(ray.remote_function.RemoteFunction, "_remote", _leaving_for_ray, FLAGS)
    for loading in "load_actor_class", "fetch_and_register_remote_function":
        wrap(ray._private.function_manager.FunctionActorManager, loading, _taking_from_driver, FLAGS)


def _portable(values: dict[str, Any]) -> dict[str, Any]:
    """Turn values into plain data, since the child cannot yet import the class of a script's own object."""
    return {
        name: str(value) if type(value) is str or isinstance(value, os.PathLike) else plain_data(value, name)
        for name, value in values.items()
    }


def _sending(*_: Any, **__: Any) -> Watch:
    data = yield
    if SESSION.active() is None:  # A loader's workers train nothing.
        data[_KEY] = _pickled_settings()


def _pickled_settings() -> bytes:
    line, configs = SESSION.watcher(CommandLine).known, SESSION.watcher(RunConfigs).known
    by_path = {key: each._replace(values=_portable(each.values)) for key, each in configs.by_path.items()}
    return pickle.dumps(
        _ParentSettings(line._replace(values=_portable(line.values)), configs._replace(by_path=by_path))
    )


def _leaving_for_ray(*_: Any, **__: Any) -> None:
    """Write the settings as the driver submits work, if it has learnt more of them since it last did."""
    spawning = SESSION.watcher(Spawning)
    known = len(SESSION.watcher(CommandLine).known.values), len(SESSION.watcher(RunConfigs).known.by_path)
    if known != spawning.left_for_ray:
        spawning.left_for_ray = known
        if not authors.is_hosted() and (spool_folder := SpoolFolder.inherited()):
            handle, path = tempfile.mkstemp(dir=spool_folder.path)  # Only this user can read it.
            with open(handle, "wb") as file:
                file.write(_pickled_settings())
            os.replace(path, spool_folder.path / _OF_THE_DRIVER)


def _taking_from_driver(*_: Any, **__: Any) -> None:
    """Read the settings as a worker loads the code of its work. Another user's file is never unpickled."""
    if authors.is_hosted() and SESSION.latest is None and (spool_folder := SpoolFolder.inherited()):
        with suppress(FileNotFoundError), open(spool_folder.path / _OF_THE_DRIVER, "rb") as file:
            if os.fstat(file.fileno()).st_uid == os.getuid():
                _receiving({_KEY: file.read()})


def _receiving(data: dict[str, Any]) -> None:
    if _KEY not in data:
        SESSION.watcher(CommandLine).inherit(ParsedLine([], set(), {}))
        return
    parent: _ParentSettings = pickle.loads(data[_KEY])
    SESSION.watcher(RunConfigs).inherit(parent.configs)
    SESSION.watcher(CommandLine).inherit(parent.line)
