"""What the user set, gathered from wherever it was set, and written when the training begins."""

import os
import re
import sys
from contextlib import suppress
from typing import Any

from asrun.instrument.evidence import log
from asrun.recorder.setting_request import SettingRequest, request
from asrun_schema.evidence import Request, Resolved
from asrun_verify.errors import CannotJudge
from asrun_verify.fields.from_config import load_config
from asrun_verify.settings.names import is_about_training, settings_of
from asrun_verify.settings.table import row_of
from asrun_verify.settings.waivers import waiver_of
from asrun_verify.values.compare import same
from asrun_verify.values.plain_data import plain_data

_BY_DEFAULT = ("base_model", "chat_template", "loss_mask", "train_data", "eval_data", "loss", "weights")
_NAMES_A_CONFIG = re.compile(r"(cfg|conf|config)(_(file|path))?")
_keys: dict[str, SettingRequest] = {}
"""Of config files."""
_flags: dict[str, SettingRequest] = {}
_config_files: set[str] = set()


def add_config(path: str) -> bool:
    """Whether the file is a config. It is read now, before the script can rewrite it."""
    if os.path.realpath(path) not in _config_files:
        try:
            values, source = load_config(path)
        except CannotJudge:
            return False
        _config_files.add(os.path.realpath(path))
        settings = settings_of(values)
        _keys.update(
            {name: SettingRequest(name, value, source, settings[name]) for name, value in values.items()}
        )
    return True


def add_flags(typed: dict[str, Any]) -> None:
    for name, setting in settings_of(typed).items():
        flag = _flags[name] = request(name, typed[name], "the command line")
        flag.setting = setting
        if _NAMES_A_CONFIG.fullmatch(name) and typed[name] and add_config(str(typed[name])):
            flag.waiver = "it names the config, whose keys are fields"


def by_default(setting: str) -> SettingRequest:
    """A setting that is checked even if nobody configured it."""
    return request(setting, None, "checked by default", "default", setting)


def named_files() -> list[str]:
    values = [each.value for each in (*_keys.values(), *_flags.values())]
    return [value for value in map(_as_path, values) if value and os.path.isfile(value)]


def _as_path(value: Any) -> str | None:
    return os.fspath(value) if isinstance(value, (str, os.PathLike)) else None


def value_of(setting: str, others: list[SettingRequest]) -> Any:
    return next((each.value for each in _merged(others)[0] if each.setting == setting), None)


def write(others: list[SettingRequest]) -> None:
    """`others` were passed to a framework or left at its defaults, in the order of their precedence."""
    requests, resolved = _merged(others)
    settings = {each.setting for each in requests}
    requests += [by_default(name) for name in _BY_DEFAULT if name not in settings]
    for each in requests:
        with suppress(Exception):  # One value that cannot be read must not cost the other fields.
            log().write(Request(each.field()))
    for name, became in resolved:
        log().write(Resolved(name, became.field().value, became.source.where))


def _merged(others: list[SettingRequest]) -> tuple[list[SettingRequest], list[tuple[str, SettingRequest]]]:
    """The command line outranks the config. What a framework then got under the same name is a resolved
    value."""
    requests = dict(_flags)
    for key in _keys.values():
        flag = next(
            (f for f in _flags.values() if f.name == key.name or (f.setting and f.setting == key.setting)),
            None,
        )
        if flag is None and not any(word.lstrip("+").startswith(f"{key.name}=") for word in sys.argv[1:]):
            requests[key.name] = key
        else:
            requests.setdefault(
                key.name,
                SettingRequest(key.name, key.value, key.source, None, waiver="the command line overrides it"),
            )
    typed = {each.setting: each for each in requests.values() if each.setting and each.value is not None}
    plain = [each for each in requests.values() if is_about_training(each.name) and not waiver_of(each.name)]
    by_leaf = {each.name.rpartition(".")[2]: each for each in plain if not each.setting and not each.waiver}
    taken, resolved = set(typed), []
    for other in others:
        first = typed.get(other.setting or "") or requests.get(other.name) or by_leaf.get(other.name)
        if (
            first
            and first.name.rpartition(".")[2] == other.name.rpartition(".")[2]
            and other.value is not None
        ):
            if other.origin == "captured" or not row_of(other.setting).script_may_apply:
                resolved.append((first.name, other))
        elif other.name not in requests and _adds_something(other, first, taken):
            requests[other.name] = other
            taken.add(other.setting or other.name)
    return list(requests.values()), resolved


def _adds_something(other: SettingRequest, first: SettingRequest | None, taken: set[str]) -> bool:
    """Under another name, a key may have been converted, as a global batch size is: both are then judged."""
    if other.setting not in taken:
        return True
    return (
        first is not None
        and other.origin == "captured"
        and not same(plain_data(first.value), plain_data(other.value), 1e-9)
    )
