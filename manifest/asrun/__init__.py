"""Provenance for training runs: every configured field is paired with an observed consequence."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from asrun.version import __version__ as __version__

if TYPE_CHECKING:
    from asrun import checks as checks
    from asrun import testing as testing
    from asrun.api.annotate import annotate as annotate
    from asrun.api.auto import auto as auto
    from asrun.api.cache_key import cache_key as cache_key
    from asrun.api.observe import observe as observe
    from asrun.api.verify import Failed as Failed
    from asrun.api.verify import verify as verify
    from asrun.checks import waive as waive
    from asrun.config import Config as Config
    from asrun.measurements.api import measure as measure
    from asrun.run import Run as Run
    from asrun.run import save as save
    from asrun.run import start as start
    from asrun_verify.errors import CannotJudge as CannotJudge
    from asrun_verify.report import Report as Report

# Each public name and the module that defines it, which is imported on first use.
_PUBLIC = {
    "CannotJudge": "asrun_verify.errors",
    "Config": "asrun.config",
    "Failed": "asrun.api.verify",
    "Report": "asrun_verify.report",
    "Run": "asrun.run",
    "annotate": "asrun.api.annotate",
    "auto": "asrun.api.auto",
    "cache_key": "asrun.api.cache_key",
    "checks": "asrun.checks",
    "measure": "asrun.measurements.api",
    "observe": "asrun.api.observe",
    "save": "asrun.run",
    "start": "asrun.run",
    "testing": "asrun.testing",
    "verify": "asrun.api.verify",
    "waive": "asrun.checks",
}
__all__ = list(_PUBLIC)


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _PUBLIC:
            raise AttributeError(f"module 'asrun' has no attribute {name!r}")
        module = import_module(_PUBLIC[name])
        value = module if module.__name__ == f"asrun.{name}" else getattr(module, name)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return [*_PUBLIC, "__version__"]

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        # dill pickles a module outside site-packages by value, which would give a mapped function
        # that calls `asrun.observe` a new `datasets` fingerprint on every launch.
        return import_module, (self.__name__,)


sys.modules[__name__].__class__ = _Package
