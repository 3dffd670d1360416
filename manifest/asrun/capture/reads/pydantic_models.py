"""Begins to watch a pydantic model that is built from a config, and notes the keys that it drops."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, ModuleType
from typing import Any

from asrun.analysis.unread_keys.key_tree import Trail, keys_of_dict
from asrun.capture.reads import attributes
from asrun.capture.reads.callers import Callers
from asrun.capture.reads.loaders import is_config
from asrun.capture.reads.watcher import config_reads
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.recorder.user_code import OWN_PACKAGES
from asrun_schema.probe_evidence.reads import Reads

_LONGEST_TEXT = 1 << 18


def _initialising(model: Any, /, **data: Any) -> Watch | None:
    _complete(type(model), sys._getframe(2))
    return _building(data, model) if is_config(data) else None


def _validating(kind: Any, obj: Any = None, **_: Any) -> Watch | None:
    _complete(kind, sys._getframe(2))
    return _building(obj) if is_config(obj) else None


def _validating_json(kind: Any, json_data: Any = "", **_: Any) -> Watch | None:
    _complete(kind, sys._getframe(2))
    with suppress(ValueError, TypeError):
        if len(json_data) < _LONGEST_TEXT and is_config(data := json.loads(json_data)):
            return _building(data, is_text=True)
    return None


def _complete(kind: Any, caller: FrameType) -> None:
    """Resolve a model's forward references among the caller's locals.

    pydantic would look in the frame that called it, which is now asrun's wrapper.
    """
    if not kind.__pydantic_complete__:
        with suppress(Exception):
            kind.model_rebuild(raise_errors=False, _types_namespace=dict(caller.f_locals))


def _building(data: dict[str, Any], model: Any = None, is_text: bool = False) -> Watch:
    given = keys_of_dict(data)
    result = yield
    model, callers = result if model is None else model, Callers(sys._getframe(1))
    reads, built = config_reads(), (callers.instruction, type(model), given)
    if given is None or built in reads.handled or callers.called_by(*OWN_PACKAGES):
        return
    reads.handled.add(built)
    keys = attributes.keys_of(model) or given
    attributes.watch(model, Trail(callers.instruction if callers.is_direct else None, keys))
    _compare(model, data)
    if is_text:
        reads.trails.offer("keys", given.paths())


def _compare(model: Any, data: dict[str, Any]) -> None:
    """Note the keys that the model dropped, and those that its validation may have used."""
    reads, kind, values = config_reads(), type(model), attributes.members(model) or {}
    spellings = {name: set(_spellings(name, field)) for name, field in kind.model_fields.items()}
    unknown = {
        key: value for key, value in data.items() if not any(key in each for each in spellings.values())
    }
    if kind.model_config.get("extra") != "allow":
        absent = [name for name, each in spellings.items() if each.isdisjoint(data)]
        reads.trails.lacked(unknown, absent, "schema")
    is_plain = attributes.can_watch(kind) and not _sees_everything(kind)
    for name in data:
        if is_plain and name in unknown:
            continue
        nested = hasattr(type(values.get(name)), "model_fields") and isinstance(data[name], dict)
        if nested:
            _compare(values[name], data[name])
        if not is_plain or name not in values or (not nested and isinstance(data[name], dict)):
            reads.ledger.use(getattr(keys_of_dict({name: data[name]}), "names", ()), "escaped")
    decorators = kind.__pydantic_decorators__
    for each in (*decorators.field_validators.values(), *decorators.validators.values()):
        constants = getattr(getattr(each.func, "__code__", None), "co_consts", ())
        reads.ledger.use(values.keys() & constants, "named")


def _sees_everything(kind: Any) -> bool:
    """Tell whether the model's own code gets the whole input, with the keys that are no fields."""
    decorators = kind.__pydantic_decorators__
    early = any(each.info.mode != "after" for each in decorators.model_validators.values())
    keeps_extras = kind.model_config.get("extra") == "allow"
    return bool(early or keeps_extras or decorators.root_validators or kind.__pydantic_custom_init__)


def _spellings(name: str, field: Any) -> Iterator[Any]:
    """Yield the keys that fill a field: its name and its aliases."""
    yield name
    alias = field.validation_alias
    for choice in getattr(alias, "choices", [alias]):
        if choice is not None:
            yield getattr(choice, "path", [choice])[0]


def _install(module: ModuleType) -> None:
    if hasattr(module.BaseModel, "model_validate"):
        wrap(module.BaseModel, "__init__", _initialising, Reads)
        wrap(module.BaseModel, "model_validate", _validating, Reads)
        wrap(module.BaseModel, "model_validate_json", _validating_json, Reads)


HOOKS = [Hook("pydantic.main", _install, [Reads])]
