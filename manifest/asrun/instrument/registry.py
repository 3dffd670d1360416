"""Defines the interface of a framework adapter, and attaches its hooks to a library."""

import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from asrun.instrument.evidence import guarded, record_failure
from asrun.recorder import imports, journal
from asrun.recorder.setting_request import Meaning, SettingRequest
from asrun.recorder.spool import SpoolFolder
from asrun_schema.probe_evidence.base import ARGUMENTS, EvidenceKind
from asrun_schema.probe_evidence.training import Ability


class Hook(NamedTuple):
    """Wraps something in a library's module, as soon as the script has imported that module."""

    module: str
    """The module that defines what is wrapped, which need not be the one that exports it."""
    install: Callable[[ModuleType], None]
    evidence: Sequence[EvidenceKind]
    """The evidence that is lost if `install` fails."""

    def attach(self) -> None:
        imports.after_import(self.module, self._install)

    def _install(self, module: ModuleType) -> None:
        with guarded(*self.evidence):
            self.install(module)


class ChatFormat(NamedTuple):
    """Describes a chat template that a framework applies by itself, and not through transformers."""

    name: str | None
    encode: Callable[[list[dict[str, str]]], list[int]]
    """Turns a conversation into its token ids."""


class Framework(NamedTuple):
    """Declares an adapter. Every process imports its file, which must import no training library."""

    name: str
    versions: Mapping[str, str]
    """The versions that it knows, as a specifier such as `>=2.4,<3` for each top-level package."""
    hooks: Sequence[Hook]
    abilities: Collection[Ability] = ()
    model_requests: Callable[[Any, Any], list[SettingRequest]] | None = None
    """Lists what was configured through this library for a training and its model, whoever runs the loop."""
    meanings: Callable[[dict[str, Any]], Mapping[str, Meaning]] | None = None
    """Says what the framework's own keys mean, given the user-set values. Empty unless it runs this job."""
    foreseen_meanings: Callable[[dict[str, Any]], Mapping[str, Meaning]] | None = None
    """Says the same for a preflight, from the config alone. Empty unless that has the framework's form."""
    chat_format: Callable[[], ChatFormat | None] | None = None
    at_exit: Callable[[], None] | None = None

    def attach(self) -> None:
        for hook in self.hooks:
            hook.attach()
        for package, known in self.versions.items():
            imports.after_import(package, partial(_warn_if_unknown, known))


def discover(package: ModuleType) -> list[Framework]:
    """Return the `FRAMEWORK` of each module in the package, in the order of their names."""
    found = []
    for name in sorted(module.name for module in pkgutil.iter_modules(package.__path__)):
        try:
            found.append(import_module(f"{package.__name__}.{name}").FRAMEWORK)
        except Exception as error:
            record_failure([ARGUMENTS], error)
            _warn_once(f"adapter-{name}", f"the adapter for {name} could not be loaded: {error!r}")
    return found


def _warn_if_unknown(known: str, package: ModuleType) -> None:
    with suppress(Exception):  # A build with no readable version gives nothing to warn about.
        from packaging.specifiers import SpecifierSet
        from packaging.version import Version

        name, installed = package.__name__, str(package.__version__)
        if Version(installed).base_version not in SpecifierSet(known):
            _warn_once(
                f"version-{name}",
                f"{name} {installed} is outside the versions that asrun knows ({known}); "
                "recording goes on, and some settings may be unobserved",
            )


def _warn_once(key: str, message: str) -> None:
    """Warn once for the whole command: of its ranks and workers, only one can create the file."""
    with suppress(OSError):
        if spool_folder := SpoolFolder.inherited():
            (spool_folder.path / f"warned-{key}").touch(exist_ok=False)
            journal.warn(message)
