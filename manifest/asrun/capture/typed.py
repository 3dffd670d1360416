"""What the user wrote on the command line and in configs, with each override in its key's place."""

import os
from typing import Any

from asrun.capture import authors, composers, config_files
from asrun.capture.command_line import words
from asrun.capture.command_line.line import LINE
from asrun.recorder.setting_request import SettingRequest
from asrun_schema.manifest import COMMAND_LINE, Source
from asrun_verify.fields.from_config import flatten, origins_of
from asrun_verify.fields.interpolation import interpolated
from asrun_verify.settings.naming.aliases import is_loose, setting_of, settings_of
from asrun_verify.values.compare import same

_COMMAND_LINE = Source(COMMAND_LINE)
_POINTS = "it names the config, whose keys are fields"
_NULL = "this value turns nothing on, so there is nothing to check"


def typed_requests() -> list[SettingRequest]:
    for each in words.read(authors.outer_words()):
        config_files.notice(each.name, each.value)
    keys = config_files.keys()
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


def _of_keys(keys: dict[str, tuple[Any, Source]], flags: dict[str, Any]) -> list[SettingRequest]:
    values = _values(keys, flags)
    origins, requests = origins_of(values), []
    for name, setting in settings_of(values).items():
        if isinstance(values[name], str) and "${" in values[name]:
            setting = None  # Only the program knows its value.
        if name in flags:
            requests.append(SettingRequest(name, values[name], _COMMAND_LINE, setting))
        else:
            waiver = _NULL if values[name] is None and not setting_of(name) else None
            requests.append(SettingRequest(name, values[name], keys[name][1], setting, origins[name], waiver))
    return requests


def _outrank(flag: SettingRequest, keys: list[SettingRequest]) -> None:
    """A flag replaces the key that has its setting under another name, unless either may mean another."""
    rivals = [key for key in keys if flag.setting and key.setting == flag.setting and flag.value is not None]
    for key in rivals:
        key.setting = None
        if is_loose(key.name) == is_loose(flag.name) or key.name.endswith(f".{flag.name}"):
            key.waiver = "the command line overrides it"
        elif is_loose(flag.name) and not same(key.value, flag.value):
            flag.setting = None


def _flags(keys: dict[str, Any]) -> tuple[dict[str, Any], list[SettingRequest]]:
    """The named values, each spelt as the key that it overrides, and the bare words."""
    spellings = {name.replace("-", "_"): name for name in keys}
    flags: dict[str, Any] = {}
    bare = []
    for name, value, place in LINE.typed():
        if name is None:
            if not config_files.names_a_config(None, value) and not _removes_a_key(value):
                bare.append(SettingRequest(f"argument {place}", value, _COMMAND_LINE, None, unnamed=True))
        elif _is_passed_on(name):
            continue
        elif isinstance(value, dict) and any(key.startswith(f"{name}.") for key in keys):
            flags |= flatten(value, f"{name}.")
        else:
            flags[_key_of(name, flags, spellings)] = value
    return flags, bare


def _key_of(name: str, flags: dict[str, Any], spellings: dict[str, str]) -> str:
    """After `--config=a.py`, ml_collections takes `--config.lr` for the key `lr`."""
    section, _, key = name.partition(".")
    if (
        name not in spellings
        and key in spellings
        and config_files.names_a_config(section, flags.get(section))
    ):
        return spellings[key]
    return spellings.get(name, name)


def _removes_a_key(word: Any) -> bool:
    """Hydra's `~key`."""
    return isinstance(word, str) and word.startswith("~") and config_files.composition() is not None


def _chooses_keys(name: str, value: Any, keys: dict[str, Any]) -> bool:
    return config_files.names_a_config(name, value) or (config_files.is_a_choice(name) and name not in keys)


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
