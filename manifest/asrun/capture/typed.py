"""Collects what the user set on the command line and in configs, with each override in its key's place."""

import os
from typing import Any

from asrun.capture import authors
from asrun.capture.command_line import words
from asrun.capture.command_line.line import CommandLine
from asrun.capture.config_files import ConfigKey, RunConfigs
from asrun.instrument.session import SESSION
from asrun.recorder.setting_request import SettingRequest
from asrun_schema.manifest import COMMAND_LINE, Source
from asrun_verify.fields.from_config import flatten, origins_of
from asrun_verify.fields.interpolation import interpolated
from asrun_verify.settings.naming.aliases import is_loose, setting_of, settings_of
from asrun_verify.values.compare import same

_COMMAND_LINE = Source(COMMAND_LINE)
_POINTS = "it names the config, whose keys are fields"
_NULL = "this value turns nothing on, so there is nothing to check"


def user_set_requests() -> list[SettingRequest]:
    """List the flags that name configs, the other flags, the configs' keys, and the bare arguments."""
    configs = SESSION.watcher(RunConfigs)
    for each in words.read(authors.outer_arguments()):
        configs.notice(each.name, each.value)
    keys = configs.merged_keys()
    flags, bare = _flags(keys)
    pointers = {name: flags.pop(name) for name in list(flags) if _chooses_keys(name, flags[name], keys)}
    own = {name: value for name, value in flags.items() if name not in keys}
    of_flags = [
        SettingRequest(name, own[name], _COMMAND_LINE, setting) for name, setting in settings_of(own).items()
    ]
    of_keys = _of_keys(keys, flags)
    for flag in of_flags:
        _outrank(flag, of_keys)
    waived = [SettingRequest(*each, _COMMAND_LINE, None, waiver=_POINTS) for each in pointers.items()]
    return [*waived, *of_flags, *of_keys, *bare]


def _of_keys(keys: dict[str, ConfigKey], flags: dict[str, Any]) -> list[SettingRequest]:
    """Make a request of each key. One that a flag overrides has the flag's value, and its source."""
    values = _values(keys, flags)
    origins, requests = origins_of(values), []
    for name, setting in settings_of(values).items():
        if isinstance(values[name], str) and "${" in values[name]:
            setting = None  # Only the program knows its value.
        if name in flags:
            requests.append(SettingRequest(name, values[name], _COMMAND_LINE, setting))
        else:
            waiver = _NULL if values[name] is None and not setting_of(name) else None
            requests.append(
                SettingRequest(name, values[name], keys[name].source, setting, origins[name], waiver)
            )
    return requests


def _outrank(flag: SettingRequest, keys: list[SettingRequest]) -> None:
    """Let a flag replace the key that has its setting under another name, unless either may mean another."""
    rivals = [key for key in keys if flag.setting and key.setting == flag.setting and flag.value is not None]
    for key in rivals:
        key.setting = None
        if is_loose(key.name) == is_loose(flag.name) or key.name.endswith(f".{flag.name}"):
            key.waiver = "the command line overrides it"
        elif is_loose(flag.name) and not same(key.value, flag.value):
            flag.setting = None


def _flags(keys: dict[str, ConfigKey]) -> tuple[dict[str, Any], list[SettingRequest]]:
    """Return the named values, each spelt as the key that it overrides, and the bare arguments."""
    spellings = {name.replace("-", "_"): name for name in keys}
    flags: dict[str, Any] = {}
    bare = []
    for name, value, place in SESSION.watcher(CommandLine).user_set():
        if name is None:
            if not SESSION.watcher(RunConfigs).are_named_by(None, value) and not _removes_a_key(value):
                bare.append(SettingRequest(f"argument {place}", value, _COMMAND_LINE, None, unnamed=True))
        elif _is_passed_on(name):
            continue
        elif isinstance(value, dict) and any(key.startswith(f"{name}.") for key in keys):
            flags |= flatten(value, f"{name}.")
        else:
            flags[_key_of(name, flags, spellings)] = value
    return flags, bare


def _key_of(name: str, flags: dict[str, Any], spellings: dict[str, str]) -> str:
    """Spell a flag as the key that it overrides.

    After `--config=a.py`, ml_collections takes `--config.lr` for the key `lr`.
    """
    section, _, key = name.partition(".")
    if (
        name not in spellings
        and key in spellings
        and SESSION.watcher(RunConfigs).are_named_by(section, flags.get(section))
    ):
        return spellings[key]
    return spellings.get(name, name)


def _removes_a_key(argument: Any) -> bool:
    """Tell whether a bare argument is Hydra's `~key`."""
    is_composed = SESSION.watcher(RunConfigs).composed is not None
    return is_composed and isinstance(argument, str) and argument.startswith("~")


def _chooses_keys(name: str, value: Any, keys: dict[str, ConfigKey]) -> bool:
    """Tell whether a flag names a config, or picks a part of one, and so is no setting itself."""
    configs = SESSION.watcher(RunConfigs)
    is_a_choice = configs.composed is not None and name in configs.composed.choices
    return configs.are_named_by(name, value) or (is_a_choice and name not in keys)


def _is_passed_on(name: str) -> bool:
    """Tell whether a launcher added this flag, to give the process its rank or to hand on a value."""
    if name == "local_rank" or (name.startswith("hydra.") and "LOCAL_RANK" in os.environ):
        return True
    outer = authors.outer_arguments()
    return bool(outer) and name not in {each.name for each in words.read(outer)}


def _values(keys: dict[str, ConfigKey], flags: dict[str, Any]) -> dict[str, Any]:
    """Return each key's value after overrides and interpolation.

    Hydra has applied the overrides already, and in a sweep has picked one value of each.
    """
    configs = SESSION.watcher(RunConfigs)
    applied = configs.composed.values if configs.composed and configs.composed.whole else {}
    overrides = {name: value for name, value in flags.items() if name in keys and name not in applied}
    values = {name: key.value for name, key in keys.items()} | overrides
    for name, value in values.items():
        if isinstance(value, str) and ":" in value:
            values[name] = configs.known.resolved.get((name.rpartition(".")[2], value), value)
    return interpolated(values)
