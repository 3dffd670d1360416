"""Captures the run's configs: the files that the command line names, and what a library composes of them."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from asrun.capture import config_search, named_files
from asrun.capture.config_search import Pointer
from asrun.capture.data_files import holds_data
from asrun.instrument.session import SESSION, Watcher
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
"""A file with more keys is a table of data, unless its flag or its path calls it a config."""
_COMPOSED = ""
"""The config that a library composed is kept under this key, in place of a path."""


class RunConfig(NamedTuple):
    """Holds one config of the run: a file, or what a library composed."""

    values: dict[str, Any]
    """They are flat, and not yet interpolated."""
    source: Source
    choices: frozenset[str] = frozenset()
    """These overrides picked its parts, as Hydra's `optimizer=sgd` does."""
    whole: bool = False
    """This tells whether the command line's overrides are in it already."""
    section: str = ""
    """This is the part of the run that its flag names, such as `eval` for `--eval_config`."""


class ConfigKey(NamedTuple):
    """Holds a key's value, and the config that it comes from."""

    value: Any
    source: Source


class KeyHome(NamedTuple):
    """Says where a key can be changed. One of the two fields is None."""

    file: tuple[str, str] | None
    """This is the path of the key's file, and the key's name there."""
    override: str | None
    """If a library composed the config, this is what goes before an override on the command line."""


class _LocatedFile(NamedTuple):
    """Holds a file's real path, and its content when the process began, if that was kept."""

    real: str
    content: bytes | None


class KnownConfigs(NamedTuple):
    """Holds all that a process knows of the run's configs, which is what a spawned rank inherits."""

    by_path: dict[str, RunConfig]
    """They are kept by real path, in the order in which they were named. A flag's default comes first."""
    at_start: dict[str, _LocatedFile]
    """These are the files that the arguments named when the process began, by argument."""
    pointers: dict[Pointer, str]
    """This has the real path of each config whose path the script built from a flag's value."""
    resolved: dict[tuple[str, str], Any]
    """This has what the program first got for an interpolation, by the key's last part and that text."""


class RunConfigs(Watcher):
    """Finds the run's configs among the files that the command line names, and ranks them."""

    def __init__(self) -> None:
        self.known = KnownConfigs({}, {}, {}, {})
        self.names: set[str] = set()
        """This has every dotted part of the flags and keys that were seen so far."""

    def keep_as_they_are(self, arguments: Iterable[str]) -> None:
        """Read the files that these arguments name, in case they turn out to be configs.

        Later the script may change directory, and a file may be edited for the next run while this one loads.
        """
        for path in map(_value_of, arguments):
            with suppress(OSError, ValueError):
                if _may_be_one(path):
                    with open(path, "rb") as file:
                        located = _LocatedFile(os.path.realpath(path), file.read())
                    self.known.at_start[os.path.normpath(path)] = located

    def add(self, path: str) -> bool:
        """Take a file that is known to be meant as a config. Return False if it is not one."""
        real, content = self._located(path)
        with suppress(CannotJudge):
            if real not in self.known.by_path:
                self._keep_file(real, ConfigFile.read(real, content, os.path.basename(path)))
        return real in self.known.by_path

    def add_composed(self, config: RunConfig) -> None:
        """Take the config that a library put together, in place of any that it composed before."""
        self.known.by_path.pop(_COMPOSED, None)
        self._keep(_COMPOSED, config)

    def inherit(self, parent: KnownConfigs) -> None:
        self.known.resolved.update(parent.resolved)
        self.known.pointers.update(parent.pointers)
        self.known.at_start.update(parent.at_start)
        for key, config in parent.by_path.items():
            self._keep(key, config)

    def notice(
        self, flag: str | None, value: Any, line: Sequence[str] = (), is_default: bool = False
    ) -> None:
        """Take any configs that a value names. It stands on this `line`, after a flag or alone."""
        self._see(flag, value)
        for path in _named_by(value):
            with suppress(CannotJudge, OSError, ValueError):
                is_a_file = self._located(path).content is not None or _may_be_one(path)
                if not is_a_file and (
                    (flag, path) in self.known.pointers or not _is_part_of_a_path(flag, path)
                ):
                    continue
                earlier = set() if is_default else self.known.by_path.keys() - self._named_after(path, line)
                if is_a_file:
                    self._consider(flag, path, earlier)
                else:
                    config_search.expect((flag, path), partial(self._found, (flag, path), earlier))

    def notice_default(self, flag: str, value: Any) -> None:
        """Take the config that the program reads when none is named: the user wrote that one too."""
        if (named := NAMES_A_CONFIG.fullmatch(flag)) and not named[1]:
            self.notice(flag, value, is_default=True)

    @property
    def composed(self) -> RunConfig | None:
        return self.known.by_path.get(_COMPOSED)

    def are_named_by(self, flag: str | None, value: Any) -> bool:
        """Tell whether a value names one or more configs, and nothing else."""
        paths, known = _named_by(value), self.known
        return bool(paths) and all(
            self._located(path).real in known.by_path or (flag, path) in known.pointers for path in paths
        )

    def merged_keys(self) -> dict[str, ConfigKey]:
        """Merge the keys of all configs, where a later file outranks an earlier one.

        A config for another part of the run gets a prefix: `--eval_config` gives `eval.batch_size`.
        """
        # A profiler's arguments name the script itself, which is no config.
        script = self._located(sys.argv[0]).real if sys.argv and sys.argv[0] else None
        configs = [config for path, config in self.known.by_path.items() if path != script]
        has_main = any(not config.section for config in configs)
        found: dict[str, ConfigKey] = {}
        for config in configs:
            apart = config.section and (has_main or ANOTHER_PART.search(config.section))
            prefix = f"{config.section}." if apart else ""
            found |= {prefix + name: ConfigKey(value, config.source) for name, value in config.values.items()}
        return found

    def _located(self, path: str) -> _LocatedFile:
        return self.known.at_start.get(os.path.normpath(path)) or _LocatedFile(os.path.realpath(path), None)

    def _named_after(self, argument: str, line: Sequence[str]) -> set[str]:
        """Return the real paths of the files that the line names after this argument.

        They may have been taken first, since only the parser can tell that `-c small` names a config.
        """
        values = [_value_of(each) for each in reversed(line)]
        later = values[: values.index(argument)] if argument in values else []
        return {self._located(each).real for each in later if each.lower().endswith(_SUFFIXES)}

    def _consider(self, flag: str | None, path: str, earlier: set[str]) -> None:
        """Take the file if it is a config.

        It outranks the `earlier` configs, and those whose paths the script built. All others outrank it.
        """
        (real, content), configs = self._located(path), self.known.by_path
        if real in configs:
            return
        if is_config(flag, path, file := ConfigFile.read(real, content, os.path.basename(path))):
            later = [key for key in configs if key not in earlier and key not in self.known.pointers.values()]
            self._keep_file(real, file, _section(flag))
            for key in later:
                configs[key] = configs.pop(key)

    def _found(self, pointer: Pointer, earlier: set[str], path: str) -> None:
        """Consider a file that the script has opened, whose path ends with a flag's value."""
        if _may_be_one(path):
            self._consider(pointer[0], path, earlier)
        if (real := os.path.realpath(path)) in self.known.by_path:
            self.known.pointers[pointer] = real

    def _keep_file(self, real: str, file: ConfigFile, section: str = "", heirs: tuple[str, ...] = ()) -> None:
        """Keep a config file, after the files that it inherits from, as in Detectron2 and MMEngine."""
        bases = _paths(file.values.get("_base_") or file.values.get("_BASE_"))
        replaces_sections = any(name.endswith("._delete_") for name in file.values)
        for base in [] if replaces_sections else bases:
            path = os.path.realpath(os.path.join(os.path.dirname(real), base))
            with suppress(CannotJudge):
                if path not in (*self.known.by_path, *heirs, real):
                    self._keep_file(path, ConfigFile.read(path), section, (*heirs, real))
        self._keep(real, RunConfig(file.values, file.source, section=section))

    def _keep(self, key: str, config: RunConfig) -> None:
        self.known.by_path[key] = config
        self._see(config.section, None)
        for name, value in config.values.items():
            self._see(name, value)

    def _see(self, name: str | None, value: Any) -> None:
        """Note a flag or a key, and watch the files that its value names."""
        self.names.update(name.split(".") if name else ())
        named_files.watch(_paths(value), name or "")


def home_of(name: str) -> KeyHome:
    """Find where a key of the run's configs can be changed."""
    configs = SESSION.watcher(RunConfigs)
    source, ranked = configs.merged_keys()[name].source, reversed(configs.known.by_path.items())
    path, config = next((path, each) for path, each in ranked if each.source == source)
    if path == _COMPOSED:
        return KeyHome(None, "++" if config.choices else "")
    return KeyHome((path, name if name in config.values else name.removeprefix(f"{config.section}.")), None)


def is_config(flag: str | None, path: str, file: ConfigFile) -> bool:
    """Tell whether a file is a config of the run, by its flag, its path and its keys.

    Data, vocabularies, earlier results, a model's description and code come in the same formats.
    """
    if flag and (setting_of(flag) or is_one_value(flag) or "." in flag):
        return False
    is_called_one = bool(flag and NAMES_A_CONFIG.fullmatch(flag)) or bool(CONFIG_IN_A_PATH.search(path))
    is_a_table = len(file.values) > _MOST_KEYS and not (is_called_one and not holds_data(file.values))
    if is_a_table or _DESCRIBES_A_MODEL & file.values.keys():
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
    """Return the part of the run that a flag says its config is for, unless that is the training."""
    named = NAMES_A_CONFIG.fullmatch(flag or "")
    part = (named[1] if named else flag) or ""
    return "" if len(part) < 2 or THE_WHOLE_RUN.fullmatch(part) or is_about_training(f"{part}.key") else part


def _is_part_of_a_path(flag: str | None, argument: str) -> bool:
    """Tell whether an argument that is no file may be a piece of a config's path that the script builds."""
    is_meant = argument.lower().endswith(config_search.SUFFIXES) or NAMES_A_CONFIG.fullmatch(flag or "")
    return bool(argument and is_meant) and not os.path.exists(argument)


def _value_of(argument: str) -> str:
    return argument.partition("=")[2] or argument


def _may_be_one(path: str) -> bool:
    return (
        path.lower().endswith(_SUFFIXES) and os.path.isfile(path) and os.path.getsize(path) <= LARGEST_CONFIG
    )


def _paths(value: Any) -> list[str]:
    values = value if isinstance(value, (list, tuple)) and len(value) < 100 else [value]
    return [str(os.fspath(each)) for each in values if isinstance(each, (str, os.PathLike))]


def _named_by(value: Any) -> list[str]:
    """List the paths in a parsed value, which may be a file that the parser has already opened."""
    return _paths(getattr(value, "name", value) if hasattr(value, "readable") else value)
