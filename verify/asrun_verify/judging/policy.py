"""Reads and applies a policy: pairs, waivers and requirements that are kept apart from the training code."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import pydantic

from asrun_schema.manifest import CheckRef, Field, Paired, Unpaired, Waived
from asrun_schema.note import Measured
from asrun_schema.values import pack
from asrun_verify.checks import find, resolve
from asrun_verify.context.measurements import refs_of
from asrun_verify.errors import CannotJudge, Unobserved, Unreadable
from asrun_verify.judging.acknowledgements import NEVER_FOR_EVERY_RUN, acknowledge
from asrun_verify.judging.replays import CHECKS as REPLAYED
from asrun_verify.readers.documents import reader_for
from asrun_verify.topics.preflight.memory import HEADROOM, byte_count
from asrun_verify.verdicts import WORST_FIRST, FieldReport, Finding, Results

_REPLAY_FIRST = "Run `manifest replay` on this model, and keep the note that it writes beside the directory."
Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
Target = Annotated[str, pydantic.StringConstraints(pattern=r"^[\w.]+[:.][\w.]+$")]


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _a_size(value: Any) -> Any:
    byte_count(value)
    return value


Targets = Annotated[list[Target], pydantic.BeforeValidator(_as_list), pydantic.Field(min_length=1)]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


class Acknowledgement(_Section):
    """Names a finding that the auditor has looked at and accepts: on one artifact, or with no id on every
    run.
    """

    code: Text
    reason: Annotated[str, pydantic.Field(validate_default=True)] = ""
    artifact_id: Annotated[str, pydantic.StringConstraints(pattern="^[0-9a-f]{64}$")] | None = None
    field: str | None = None
    path: str | None = None

    @pydantic.field_validator("reason")
    @classmethod
    def _has_a_reason(cls, reason: str) -> str:
        if not reason.strip():
            raise ValueError("an acknowledgement needs a reason: say why the finding is accepted")
        return reason.strip()

    @pydantic.model_validator(mode="after")
    def _is_narrow(self) -> "Acknowledgement":
        if self.artifact_id is None and self.code in NEVER_FOR_EVERY_RUN:
            raise ValueError(f"{self.code} cannot be acknowledged for every run")
        if not (self.artifact_id or self.field or self.path):
            raise ValueError("name the finding's field or path, or the artifact_id of one run")
        return self


class ArgumentsRule(_Section):
    """Says that the keys under `section` (the top level, by default) become keyword arguments of `call`."""

    call: Targets
    section: str = ""
    skip: list[Text] = []
    named: bool = False
    python: Text | None = None


class CapabilityRule(_Section):
    """Says that the class `of` must provide these attributes."""

    of: Target
    needs: Annotated[list[Text], pydantic.BeforeValidator(_as_list), pydantic.Field(min_length=1)]
    python: Text | None = None


class Memory(_Section):
    """Says how much memory there is. `limit` is what one device, or one machine, has."""

    limit: Annotated[int | str, pydantic.AfterValidator(_a_size)]
    of: Literal["device", "host"] = "device"
    baseline: Text | None = None
    weights: Text | None = None
    headroom: Annotated[float, pydantic.Field(ge=0)] = HEADROOM


class MergeRule(_Section):
    """Says that `adapter` is about to be merged into, or back toward, `base`."""

    adapter: Text
    base: Text


class Preflight(_Section):
    """Holds what is to be checked before a launch.

    Only `manifest preflight` reads this, and imports what it names. The verifier never does.
    """

    python: Text | None = None
    allow_dirty: Text | None = None
    """The reason why uncommitted files are no fault."""
    arguments: Annotated[list[ArgumentsRule], pydantic.BeforeValidator(_as_list)] = []
    capability: Annotated[list[CapabilityRule], pydantic.BeforeValidator(_as_list)] = []
    memory: Annotated[list[Memory], pydantic.BeforeValidator(_as_list)] = []
    merge: Annotated[list[MergeRule], pydantic.BeforeValidator(_as_list)] = []


def check_ref(spec: dict[str, Any]) -> CheckRef:
    """Read `{check = "equal", where = "worker"}` as a reference. Raises `ValueError` if it names no check."""
    params = dict(spec)
    if not isinstance(check_id := params.pop("check", None), str):
        raise ValueError('a pair needs the id of a check, as in {check = "equal", where = "worker"}')
    if check_id == "any_of":
        params["checks"] = [msgspec.to_builtins(check_ref(inner)) for inner in params.get("checks", [])]
    try:
        return resolve(CheckRef(check_id, find(check_id).version, pack(params))).ref()
    except Unobserved as error:
        raise ValueError(str(error)) from None


class Policy(_Section):
    """Holds an auditor's rules. Names in `waive` and `pair` may be globs."""

    require: list[Text] = []
    waive: dict[str, Text] = {}
    pair: dict[str, dict[str, Any] | list[dict[str, Any]]] = {}
    acknowledge: list[Acknowledgement] = []
    gates: list[Text] = []
    """The measurements that must have been compared with a gate, in the run or in a note."""
    preflight: Preflight | None = None
    _is_toml: bool = True

    @pydantic.model_validator(mode="after")
    def _is_usable(self) -> "Policy":
        for name in self.pair:
            try:
                self._refs(name)
            except ValueError as error:
                raise ValueError(f"pair.{name}: {error}") from None
        if not any(getattr(self, name) for name in type(self).model_fields):
            raise ValueError("the policy is empty")
        return self

    def _refs(self, pattern: str) -> list[CheckRef]:
        specs = self.pair[pattern]
        return [check_ref(spec) for spec in (specs if isinstance(specs, list) else [specs])]

    def apply(self, field: Field) -> Field:
        """Add the policy's pairs to a field, or waive the field if it has none."""
        refs = [
            ref for pattern in self.pair if fnmatchcase(field.name, pattern) for ref in self._refs(pattern)
        ]
        if refs:
            kept = (
                field.pairing.checks
                if isinstance(field.pairing, Paired) and field.origin == "declared"
                else []
            )
            checks = kept + [ref for ref in refs if ref not in kept]
            return msgspec.structs.replace(field, pairing=Paired(checks), origin="declared")
        reason = next(
            (reason for pattern, reason in self.waive.items() if fnmatchcase(field.name, pattern)), None
        )
        if reason and isinstance(field.pairing, Unpaired):
            return msgspec.structs.replace(field, pairing=Waived(reason))
        return field

    def enforce(self, report: Results) -> None:
        """Add the findings of unmet requirements, then lower those that are acknowledged."""
        for name in self.require:
            named = [field for field in report.fields if name in (field.name, field.setting)]
            if not named and (replayed := _replayed(name, report)):
                report.findings += _unless_confirmed(name, replayed)
                continue
            verdict = next((field.verdict for field in named if field.verdict != "confirmed"), None)
            is_inherited = not named and any(name in s.confirmed for s in report.chain if s.place != "beside")
            if not is_inherited and (not named or verdict not in (None, "contradicted")):
                message = (
                    f"the policy requires {name} to be confirmed, and it is {verdict or 'not in the run'}"
                )
                finding = Finding("required-field", "error", message, verdict or "unobserved", name)
                finding.next_step = _REPLAY_FIRST if not named and name in REPLAYED else None
                report.findings.append(finding)
        report.findings += [_never_ran(name) for name in self.gates if not _has_run(name, report)]
        report.findings += acknowledge(self.acknowledge, report)

    @property
    def is_toml(self) -> bool:
        return self._is_toml


def _replayed(name: str, report: Results) -> dict[str, FieldReport]:
    """Return the field of this name in each replay, by subject. With --notes-key, only signed ones count."""
    unsigned = {entry.id for entry in report.notes if entry.signed is False}
    replays = (replay for replay in report.replays if replay.note not in unsigned)
    return {replay.subject: field for replay in replays for field in replay.fields if field.name == name}


def _unless_confirmed(name: str, replayed: dict[str, FieldReport]) -> list[Finding]:
    """Require that some replay confirms a field, and that none contradicts it."""
    subject, field = min(replayed.items(), key=lambda each: WORST_FIRST.index(each[1].verdict))
    if field.verdict != "contradicted" and any(each.verdict == "confirmed" for each in replayed.values()):
        return []
    message = f"the policy requires {name} to be confirmed, and it is {field.verdict} for {subject}"
    return [Finding("required-field", "error", message, field.verdict, name)]


def _has_run(gate: str, report: Results) -> bool:
    """Tell whether a gate ran, in the run or in a note.

    A gate that ran and is not confirmed has a finding of its own.
    """
    pairs = [pair for field in report.fields if field.name == gate for pair in field.pairs]
    standing = [
        entry.note.statement
        for entry in report.notes
        if entry.state == "standing" and entry.note.artifact_id == report.artifact_id
    ]
    noted = [asked for each in standing if isinstance(each, Measured) for asked in each.manifest.fields]
    return any(pair.check == "gate" for pair in pairs) or any(
        asked.name == gate and refs_of(asked, "gate") for asked in noted
    )


def _never_ran(gate: str) -> Finding:
    message = f"the policy declares the gate {gate}, and it never ran on this artifact"
    return Finding("gate-never-ran", "error", message, "unobserved", gate)


def read_policy(path: Path) -> Policy:
    """Read a policy from a TOML, YAML or JSON file: its `tool.asrun` table if it has one, or else the whole
    file.
    """
    try:
        document = reader_for(path.name)(path.read_bytes())
        policy = Policy.model_validate(_policy_in(document))
        policy._is_toml = path.suffix == ".toml"
        return policy
    except OSError as error:
        raise CannotJudge(f"policy {path}: {error.strerror}") from None
    except Unreadable as error:
        raise CannotJudge(f"policy {path}: {error}") from None
    except pydantic.ValidationError as error:
        causes = (
            ": ".join(filter(None, [".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")]))
            for e in error.errors()
        )
        raise CannotJudge(f"policy {path}: {'; '.join(causes)}") from None


def _policy_in(document: Any) -> Any:
    """Find the policy in a document.

    A report's lines are for `tool.asrun`. Pasted into a bare policy, they must not replace it.
    """
    if not (isinstance(document, dict) and isinstance(document.get("tool"), dict)):
        return document
    policy = document["tool"].get("asrun", {})
    for key in document.keys() & Policy.model_fields.keys() if isinstance(policy, dict) else ():
        outer, inner = document[key], policy.get(key)
        if isinstance(outer, dict) and isinstance(inner, dict):
            policy[key] = outer | inner
        else:
            policy[key] = outer if inner is None else _as_list(outer) + _as_list(inner)
    return policy
