"""Collects the fields of a step, each with its checks, and the evidence that those checks will need."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from asrun.chain.inputs import Inputs
from asrun_schema.manifest import Field, Origin, Pairing, Source
from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.chain import InputKind
from asrun_schema.values import Content, pack
from asrun_verify.errors import NotApplicable, Unobserved, Unreadable
from asrun_verify.record.file_roles import is_weights
from asrun_verify.storage.parsed_files import Files
from asrun_verify.values.plain_data import plain_data

_BY_DEFAULT = Source("checked by default")


class StepFields:
    """What a step made and read, with the fields and the evidence that have been worked out from that."""

    def __init__(self, made: Files, inputs: Inputs) -> None:
        self.made, self.inputs = made, inputs
        self.evidence: list[ProbeEvidence] = []
        self.troubles: dict[str, str] = {}
        """Why there is no evidence of a kind, by that kind's name."""
        self.fields: dict[str, Field] = {}
        self.input_checks: dict[Path, str] = {}
        """The check for a key that names each of these inputs."""

    def inputs_of_kind(self, kind: InputKind) -> list[Path]:
        """List the inputs of one kind. Those that were seen to be read come first."""
        found = {path: each for path, each in self.inputs.by_path.items() if each.kind == kind}
        loaded = {path.parent for path in self.inputs.touched.read if is_weights(path.name)}
        return sorted(found, key=lambda path: (path not in loaded, not found[path].seen))

    def add(
        self, name: str, value: Any, pairing: Pairing, setting: str | None, source: Source = _BY_DEFAULT
    ) -> None:
        origin: Origin = "default" if source is _BY_DEFAULT else "captured"
        own = value if isinstance(value, Content) else plain_data(value, name)
        self.fields[name] = Field(name, pack(own), origin, source, pairing, setting)

    def take(self, kind: type[ProbeEvidence], look: Callable[[], ProbeEvidence]) -> None:
        """Keep the evidence that `look` returns, or else the reason why there is none."""
        try:
            self.evidence.append(look())
        except (Unobserved, NotApplicable, Unreadable, OSError) as reason:
            self.troubles[kind.name] = str(reason)
