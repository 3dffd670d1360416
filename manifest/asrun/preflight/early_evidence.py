"""Takes the evidence that exists as soon as a field is configured, and can be judged at once."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from asrun_schema.evidence import Site, Stamp
from asrun_schema.manifest import CheckRef, Field, Paired
from asrun_schema.values import pack, unpack
from asrun_verify.context.measurements import refs_of
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.judging import findings
from asrun_verify.judging.acknowledgements import Entry, acknowledge
from asrun_verify.judging.judge import judge_field
from asrun_verify.record.evidence import LaunchRecord, Seen
from asrun_verify.report import Report
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors import model_identity
from asrun_verify.values.plain_data import publishable
from asrun_verify.verdicts import FieldReport

_taken: dict[str, Any] = {}


def take(look: Callable[[], Any]) -> str:
    """Look now, and keep what was seen, or why nothing was, under a name that its content gives it."""
    try:
        value = msgspec.to_builtins(look())
    except (CannotJudge, Unobserved, OSError) as error:
        value = {"problem": publishable(str(error))}
    name = "probe.taken." + hashlib.sha256(msgspec.json.encode(pack(value))).hexdigest()[:16]
    _taken[name] = value
    return name


def early_refs(asked: Field) -> list[CheckRef]:
    refs = asked.pairing.checks if isinstance(asked.pairing, Paired) else []
    return [ref for ref in refs if str(ref.params.get("evidence")) in _taken]


def _taken_for(refs: Iterable[Any]) -> dict[str, Any]:
    found = {}
    for params in (ref.get("params", {}) for ref in refs):
        if (name := str(params.get("evidence"))) in _taken:
            found[name] = _taken[name]
        found |= _taken_for(params.get("checks", []))
    return found


def evidence_for(asked: Field, value: Any = None) -> dict[str, Any]:
    """Return what was taken for the field's checks, and the model in the folder if the field names a base."""
    found = _taken_for(msgspec.to_builtins(asked.pairing).get("checks", []))
    value = unpack(asked.value) if value is None else value
    names_a_base = asked.setting == "base_model" or refs_of(asked, "base_of")
    if names_a_base and isinstance(value, (str, os.PathLike)) and os.path.isdir(os.path.expanduser(value)):
        model = model_identity.of_directory(Files(open_tree(Path(value).expanduser())), whole=True)
        found[model_identity.PREFIX + asked.name] = msgspec.to_builtins(model)
    return found


class EarlyEvidence:
    """Holds fields and observations as this process has them, for the same checks that the verifier runs."""

    def __init__(self) -> None:
        self.fields: dict[str, Field] = {}
        self.observed: dict[str, Any] = {}

    def context(self, files: Files | None = None) -> LaunchContext:
        record, stamp = LaunchRecord([], world_size=0), Stamp("here", os.getpid(), 0.0)
        for name, value in self.observed.items():
            record.seen[name] = [
                Seen(
                    value,
                    Site(0, name, "probe", "the installed packages and the files, before the launch"),
                    stamp,
                    None,
                    1,
                )
            ]
        return LaunchContext(list(self.fields.values()), files, record)

    def judge_early(self, fields: Iterable[Field]) -> list[FieldReport]:
        """Judge only the pairs that need no training."""
        early = [msgspec.structs.replace(a, pairing=Paired(refs)) for a in fields if (refs := early_refs(a))]
        context = self.context() if early else LaunchContext([], None)
        return [report for asked in early if (report := judge_field(asked, context))]


def report_of(
    path: str, fields: list[FieldReport], strict: bool = False, accepted: Sequence[Entry] = ()
) -> Report:
    report = Report("error", "recorded", path, fields, findings.of_fields(fields, strict))
    acknowledge(accepted, report)  # Those that match nothing yet may be about the training.
    findings.conclude(report)
    for finding in report.findings:
        if finding.code == "nothing-checkable":
            finding.next_step = "Pair a key or a field with a check that can confirm it."
    return report
