"""Settings that are made by a call on a module, such as `torch.compile`. They count if that module trains."""

from typing import Any
from weakref import WeakKeyDictionary

from asrun.recorder.setting_request import SettingRequest

_by_module: WeakKeyDictionary[Any, list[SettingRequest]] = WeakKeyDictionary()


def add(module: Any, configured: SettingRequest) -> None:
    _by_module.setdefault(module, []).append(configured)


def trains(module: Any) -> bool:
    return any(p.requires_grad for p in module.parameters())


def requests_of(model: Any) -> list[SettingRequest]:
    modules = () if model is None else model.modules()
    return [each for module in modules for each in _by_module.get(module, ()) if trains(module)]
