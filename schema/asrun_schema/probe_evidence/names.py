"""Gives the type of each probe's value, by the name that it is recorded under."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from asrun_schema import probe_evidence
from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.inputs import IMPORTED_CODE

for _module in iter_modules(probe_evidence.__path__):
    import_module(f"{probe_evidence.__name__}.{_module.name}")

_TYPES: dict[str, Any] = {kind.name: kind for kind in ProbeEvidence.__subclasses__()}
BY_NAME: dict[str, Any] = dict(sorted({**_TYPES, IMPORTED_CODE: dict[str, list[str]]}.items()))
