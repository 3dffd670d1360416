"""LoRA adapters."""

from typing import Any

from asrun_schema.probe_evidence.base import ProbeEvidence


class Adapter(ProbeEvidence):
    """The adapted modules of the live model: rank, scaling, and what else each has."""

    name = "probe.adapter"
    modules: dict[str, dict[str, Any]]
    saved_modules: list[str]
    candidates: list[str]
    """The other modules that could have been adapted."""
