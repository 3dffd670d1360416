"""A rank that `multiprocessing` spawns has its parent's settings, and neither parses nor composes them."""

import os
import pickle
from types import ModuleType
from typing import Any

from asrun.capture import composers, config_files
from asrun.capture.command_line.line import LINE
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION
from asrun_schema.probe_evidence.base import FLAGS
from asrun_verify.values.plain_data import plain_data

_KEY = "asrun_typed"
"""In what `multiprocessing` sends a child, as bytes: a child that is not recorded passes over them."""


def _install(module: ModuleType) -> None:
    wrap(module, "get_preparation_data", _sending, FLAGS)
    wrap(module, "prepare", _receiving, FLAGS)


def _portable(values: dict[str, Any]) -> dict[str, Any]:
    """A value may be an object of the script's, which the child cannot import yet."""
    return {
        name: str(value) if type(value) is str or isinstance(value, os.PathLike) else plain_data(value, name)
        for name, value in values.items()
    }


def _sending(*_: Any, **__: Any) -> Watch:
    data = yield
    if SESSION.active() is None:  # A loader's workers train nothing.
        (words, taken, parsed), (configs, *more) = LINE.state(), config_files.state()
        configs = {key: each._replace(values=_portable(each.values)) for key, each in configs.items()}
        data[_KEY] = pickle.dumps(((words, taken, _portable(parsed)), (configs, *more), composers.RESOLVED))


def _receiving(data: dict[str, Any]) -> None:
    if _KEY not in data:
        LINE.restore([], set(), {})
        return
    line, configs, resolved = pickle.loads(data[_KEY])
    composers.RESOLVED.update(resolved)
    config_files.restore(*configs)
    LINE.restore(*line)


HOOKS = [Hook("multiprocessing.spawn", _install, [FLAGS])]
