"""Captures the arguments of an optimizer's constructor, which is where a plain loop is configured."""

from typing import Any
from weakref import WeakKeyDictionary

from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.setting_request import SettingRequest, request

_SETTINGS = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "betas": "adam_betas",
    "momentum": "momentum",
}


class OptimizerArguments(Watcher):
    """Keeps the options that each optimizer was built with, for as long as the optimizer lives."""

    def __init__(self) -> None:
        self.as_built: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def note_built(optimizer: Any) -> None:
    """Keep the constructor's options that some group uses. One that all groups override sets nothing."""
    plain = {
        key: value for key, value in optimizer.defaults.items() if isinstance(value, (float, int, tuple))
    }
    groups = optimizer.param_groups
    SESSION.watcher(OptimizerArguments).as_built[optimizer] = {
        key: value for key, value in plain.items() if any(g.get(key) is value for g in groups)
    }


def constructor_requests(optimizer: Any) -> list[SettingRequest]:
    """List the known settings among the options that the optimizer was built with."""
    built = SESSION.watcher(OptimizerArguments).as_built.get(optimizer, {})
    where = f"{type(optimizer).__name__}(...)"
    return [
        request(key, built[key], where, "default", setting)
        for key, setting in _SETTINGS.items()
        if key in built
    ]
