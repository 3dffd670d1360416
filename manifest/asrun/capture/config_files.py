"""The configs of the run: files that the command line names, and what a library composed of them."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from asrun.capture import config_search, named_files
from asrun.capture.config_search import Pointer
from asrun.capture.data_files import holds_data
from asrun_schema.manifest import Source
from asrun_verify.errors import CannotJudge
from asrun_verify.fields.from_config import ConfigFile
from asrun_verify.readers.documents import LARGEST_CONFIG
from asrun_verify.settings.naming.aliases import is_about_training, is_one_value, setting_of
from asrun_verify.settings.naming.config_flags import (
    ANOTHER_PART,
    CONFIG_IN_A_PATH,
    NAMES_A_CONFIG,
    NAMES_DATA,
    THE_WHOLE_RUN,
)

_SUFFIXES = (*config_search.SUFFIXES, ".py")
_DESCRIBES_A_MODEL = {"transformers_version", "architectures", "_diffusers_version", "peft_type"}
_MOST_KEYS = 1000


class Config(NamedTuple):
    values: dict[str, Any]
    """Flat, and not yet interpolated."""
    source: Source
    choices: frozenset[str] = frozenset()
    """The overrides that picked its parts, such as Hydra's `optimizer=sgd`."""
    whole: bool = False
    """Whether the command line's overrides are in it already."""
    section: str = ""
    """The part of the run that its flag names."""


NAMES: set[str] = set()
"""Every dotted part of the flags and keys that were seen so far."""
_configs: dict[str, Config] = {}
"""By real path, in the order in which they were named. A flag's default comes first."""
_as_they_were: dict[str, tuple[str, bytes]] = {}
"""By the word that names a file: its real path, and its content when the process began."""
_pointers: dict[Pointer, str] = {}
"""The real path of each config that the script made of a word. After another flag, that word names none."""
_COMPOSED = ""


def keep_as_they_are(words: Iterable[str]) -> None:
    """The script may change directory, and the file may be edited for the next run while this one loads."""
    for path in map(_value_of, words):
        with suppress(OSError, ValueError):
            if _may_be_one(path):
                with open(path, "rb") as file:
                    _as_they_were[os.path.normpath(path)] = os.path.realpath(path), file.read()


def _value_of(word: str) -> str:
    return word.partition("=")[2] or word


def _may_be_one(path: str) -> bool:
    return (
        path.lower().endswith(_SUFFIXES) and os.path.isfile(path) and os.path.getsize(path) <= LARGEST_CONFIG
    )


def _located(path: str) -> tuple[str, bytes | None]:
    return _as_they_were.get(os.path.normpath(path)) or (os.path.realpath(path), None)


def add(path: str) -> bool:
    """Take a file that is known to be meant as a config. False if it is none."""
    real, data = _located(path)
    with suppress(CannotJudge):
        if real not in _configs:
            file = ConfigFile.read(real, data, os.path.basename(path))
            _keep_file(real, file)
    return real in _configs


def _keep_file(real: str, file: ConfigFile, section: str = "", heirs: tuple[str, ...] = ()) -> None:
    """The files that it inherits from come first, as in Detectron2 and MMEngine."""
    bases = _paths(file.values.get("_base_") or file.values.get("_BASE_"))
    replaces_sections = any(name.endswith("._delete_") for name in file.values)
    for base in [] if replaces_sections else bases:
        path = os.path.realpath(os.path.join(os.path.dirname(real), base))
        with suppress(CannotJudge):
            if path not in (*_configs, *heirs, real):
                _keep_file(path, ConfigFile.read(path), section, (*heirs, real))
    _keep(real, Config(file.values, file.source, section=section))


def _keep(key: str, config: Config) -> None:
    _configs[key] = config
    _see(config.section, None)
    for name, value in config.values.items():
        _see(name, value)


def _see(name: str | None, value: Any) -> None:
    NAMES.update(name.split(".") if name else ())
    named_files.watch(_paths(value), name or "")


def _paths(value: Any) -> list[str]:
    values = value if isinstance(value, (list, tuple)) and len(value) < 100 else [value]
    return [str(os.fspath(each)) for each in values if isinstance(each, (str, os.PathLike))]


def _named_by(value: Any) -> list[str]:
    """A parser may have opened the file already."""
    return _paths(getattr(value, "name", value) if hasattr(value, "readable") else value)


def notice(flag: str | None, value: Any, line: Sequence[str] = (), is_default: bool = False) -> None:
    """A value that was typed on this `line`, for a flag or as a bare word. It may name configs."""
    _see(flag, value)
    for path in _named_by(value):
        with suppress(CannotJudge, OSError, ValueError):
            is_a_file = _located(path)[1] is not None or _may_be_one(path)
            if not is_a_file and ((flag, path) in _pointers or not _is_part_of_a_path(flag, path)):
                continue
            earlier = set() if is_default else _configs.keys() - _named_after(path, line)
            if is_a_file:
                _consider(flag, path, earlier)
            else:
                config_search.expect((flag, path), partial(_found, (flag, path), earlier))


def _named_after(word: str, line: Sequence[str]) -> set[str]:
    """These may be known first: only its parser can tell that `-c small` names a config."""
    values = [_value_of(each) for each in reversed(line)]
    later = values[: values.index(word)] if word in values else []
    return {_located(each)[0] for each in later if each.lower().endswith(_SUFFIXES)}


def _consider(flag: str | None, path: str, earlier: set[str]) -> None:
    """It outranks the `earlier` configs, and those that the script has found. All others outrank it."""
    real, data = _located(path)
    if real in _configs:
        return
    if is_config(flag, path, file := ConfigFile.read(real, data, os.path.basename(path))):
        later = [key for key in _configs if key not in earlier and key not in _pointers.values()]
        _keep_file(real, file, _section(flag))
        for key in later:
            _configs[key] = _configs.pop(key)


def _is_part_of_a_path(flag: str | None, word: str) -> bool:
    is_meant = word.lower().endswith(config_search.SUFFIXES) or NAMES_A_CONFIG.fullmatch(flag or "")
    return bool(word and is_meant) and not os.path.exists(word)


def _found(pointer: Pointer, earlier: set[str], path: str) -> None:
    if _may_be_one(path):
        _consider(pointer[0], path, earlier)
    if (real := os.path.realpath(path)) in _configs:
        _pointers[pointer] = real


def notice_default(flag: str, value: Any) -> None:
    """The config that a program reads when none is named holds what the user wrote all the same."""
    if (named := NAMES_A_CONFIG.fullmatch(flag)) and not named[1]:
        notice(flag, value, is_default=True)


def is_config(flag: str | None, path: str, file: ConfigFile) -> bool:
    """Data, vocabularies, earlier results, a model's description and code come in the same formats."""
    if flag and (setting_of(flag) or is_one_value(flag) or "." in flag):
        return False
    if len(file.values) > _MOST_KEYS or _DESCRIBES_A_MODEL & file.values.keys():
        return False
    if flag and NAMES_A_CONFIG.fullmatch(flag):
        return not flag.startswith(("ds_", "deepspeed", "accelerate"))
    if (flag and NAMES_DATA.fullmatch(flag)) or (
        holds_data(file.values) and not CONFIG_IN_A_PATH.search(path)
    ):
        return False
    if path.endswith(".py"):
        return not file.has_code or bool(CONFIG_IN_A_PATH.search(path))
    return (
        not path.endswith(".json") or bool(CONFIG_IN_A_PATH.search(path)) or any(map(setting_of, file.values))
    )


def _section(flag: str | None) -> str:
    """What the flag says that its config is for, unless that is the training."""
    named = NAMES_A_CONFIG.fullmatch(flag or "")
    part = (named[1] if named else flag) or ""
    return "" if len(part) < 2 or THE_WHOLE_RUN.fullmatch(part) or is_about_training(f"{part}.key") else part


def names_a_config(flag: str | None, value: Any) -> bool:
    paths = _named_by(value)
    return bool(paths) and all(_located(path)[0] in _configs or (flag, path) in _pointers for path in paths)


def composed(config: Config) -> None:
    """The config as a library put it together."""
    _configs.pop(_COMPOSED, None)
    _keep(_COMPOSED, config)


def composition() -> Config | None:
    return _configs.get(_COMPOSED)


def is_a_choice(name: str) -> bool:
    return _COMPOSED in _configs and name in _configs[_COMPOSED].choices


def state() -> tuple[dict[str, Config], dict[str, tuple[str, bytes]], dict[Pointer, str]]:
    return _configs, _as_they_were, _pointers


def restore(
    configs: dict[str, Config], files: dict[str, tuple[str, bytes]], pointers: dict[Pointer, str]
) -> None:
    _pointers.update(pointers)
    _as_they_were.update(files)
    for key, config in configs.items():
        _keep(key, config)


def keys() -> dict[str, tuple[Any, Source]]:
    """A later file outranks an earlier one. The batch size in `--eval_config` is `eval.batch_size`."""
    script = _located(sys.argv[0])[0] if sys.argv and sys.argv[0] else None  # A profiler's words name it.
    configs = [config for path, config in _configs.items() if path != script]
    has_main = any(not config.section for config in configs)
    found: dict[str, tuple[Any, Source]] = {}
    for config in configs:
        apart = config.section and (has_main or ANOTHER_PART.search(config.section))
        prefix = f"{config.section}." if apart else ""
        found |= {prefix + name: (value, config.source) for name, value in config.values.items()}
    return found


def home_of(name: str) -> tuple[tuple[str, str] | None, str | None]:
    """The file of a key and its name there. Or, if a library composed it, what goes before an override."""
    source = keys()[name][1]
    path, config = next((path, each) for path, each in reversed(_configs.items()) if each.source == source)
    if path == _COMPOSED:
        return None, "++" if config.choices else ""
    return (path, name if name in config.values else name.removeprefix(f"{config.section}.")), None
