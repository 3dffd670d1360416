"""The arguments of an optimizer's constructor, which is where a plain loop is configured."""

from typing import Any
from weakref import WeakKeyDictionary

from asrun.recorder.setting_request import SettingRequest, request

_as_built: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
"""The constructor's options that some group kept."""


def note_built(optimizer: Any) -> None:
    plain = {
        key: value for key, value in optimizer.defaults.items() if isinstance(value, (float, int, tuple))
    }
    groups = optimizer.param_groups
    _as_built[optimizer] = {
        key: value for key, value in plain.items() if any(g.get(key) is value for g in groups)
    }


def constructor_requests(optimizer: Any) -> list[SettingRequest]:
    """A default that every group overrides configures nothing."""
    names = {
        "lr": "learning_rate",
        "weight_decay": "weight_decay",
        "betas": "adam_betas",
        "momentum": "momentum",
    }
    built, where = _as_built.get(optimizer, {}), f"{type(optimizer).__name__}(...)"
    return [
        request(key, built[key], where, "default", setting) for key, setting in names.items() if key in built
    ]
