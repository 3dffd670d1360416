"""What the user wrote on the command line and in configs, with each override in its key's place."""

import os
from typing import Any

from asrun.capture import authors, composers, config_files
from asrun.capture.command_line import words
from asrun.capture.command_line.line import LINE
from asrun.recorder.setting_request import SettingRequest
from asrun_schema.manifest import Source
from asrun_verify.fields.from_config import flatten, origins_of
from asrun_verify.fields.interpolation import interpolated
from asrun_verify.settings.names import settings_of

_COMMAND_LINE = Source("the command line")


def typed_requests() -> list[SettingRequest]:
    keys = config_files.keys()
    flags, bare = _flags(keys)
    pointers = {name: flags.pop(name) for name in list(flags) if _chooses_keys(name, flags[name], keys)}
    own = {name: value for name, value in flags.items() if name not in keys}
    for_them = {name for name in own if _is_passed_on(name)}
    values = _values(keys, flags)
    origins, settings = origins_of(values), settings_of(values) | settings_of(own)
    asked = {settings[name] for name in own if name not in for_them and own[name] is not None} - {None}
    requests = [
        SettingRequest(name, value, _COMMAND_LINE, None, waiver="it names the config, whose keys are fields")
        for name, value in pointers.items()
        if not _is_passed_on(name)
    ]
    for name, value in own.items():
        if name not in for_them:
            requests.append(SettingRequest(name, value, _COMMAND_LINE, settings[name]))
    for name, value in values.items():
        if name in flags and not _is_passed_on(name):
            requests.append(SettingRequest(name, value, _COMMAND_LINE, settings[name]))
        elif settings[name] in asked:
            overridden = "the command line overrides it"
            requests.append(SettingRequest(name, value, keys[name][1], None, origins[name], overridden))
        else:
            requests.append(SettingRequest(name, value, keys[name][1], settings[name], origins[name]))
    return requests + bare


def _flags(keys: dict[str, Any]) -> tuple[dict[str, Any], list[SettingRequest]]:
    """The named values, each spelt as the key that it overrides, and the bare words."""
    for each in words.read(authors.outer_words()):
        config_files.notice(each.name, each.value)
    keys |= config_files.keys()
    spellings = {name.replace("-", "_"): name for name in keys}
    flags: dict[str, Any] = {}
    bare = []
    for name, value, place in LINE.typed():
        if name is None:
            if not config_files.names_a_config(value) and not _removes_a_key(value):
                bare.append(SettingRequest(f"argument {place}", value, _COMMAND_LINE, None, unnamed=True))
        elif isinstance(value, dict) and any(key.startswith(f"{name}.") for key in keys):
            flags |= flatten(value, f"{name}.")
        else:
            flags[spellings.get(name, name)] = value
    return flags, bare


def _removes_a_key(word: Any) -> bool:
    """Hydra's `~key`."""
    return isinstance(word, str) and word.startswith("~") and config_files.composition() is not None


def _chooses_keys(name: str, value: Any, keys: dict[str, Any]) -> bool:
    return config_files.names_a_config(value) or (config_files.is_a_choice(name) and name not in keys)


def _is_passed_on(name: str) -> bool:
    """Whether a launcher added this flag, to tell the process its place or to hand on a value."""
    if name == "local_rank" or (name.startswith("hydra.") and "LOCAL_RANK" in os.environ):
        return True
    outer = authors.outer_words()
    return bool(outer) and name not in {each.name for each in words.read(outer)}


def _values(keys: dict[str, tuple[Any, Source]], flags: dict[str, Any]) -> dict[str, Any]:
    """Hydra has applied the overrides already, and in a sweep has picked one of each one's values."""
    composition = config_files.composition()
    applied = composition.values if composition and composition.whole else {}
    overrides = {name: value for name, value in flags.items() if name in keys and name not in applied}
    values = {name: value for name, (value, _) in keys.items()} | overrides
    for name, value in values.items():
        if isinstance(value, str) and ":" in value:
            values[name] = composers.RESOLVED.get((name.rpartition(".")[2], value), value)
    return interpolated(values)
