"""Captures settings that are made by a call on a module, such as `torch.compile`."""

from typing import Any
from weakref import WeakKeyDictionary

from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.setting_request import SettingRequest


class ModelCalls(Watcher):
    """Keeps the settings that were made on each module, for as long as the module lives."""

    def __init__(self) -> None:
        self.by_module: WeakKeyDictionary[Any, list[SettingRequest]] = WeakKeyDictionary()


def add(module: Any, configured: SettingRequest) -> None:
    SESSION.watcher(ModelCalls).by_module.setdefault(module, []).append(configured)


def trains(module: Any) -> bool:
    return any(p.requires_grad for p in module.parameters())


def requests_of(model: Any) -> list[SettingRequest]:
    """List the settings that were made on those of the model's modules that train."""
    modules = () if model is None else model.modules()
    by_module = SESSION.watcher(ModelCalls).by_module
    return [each for module in modules for each in by_module.get(module, ()) if trains(module)]
