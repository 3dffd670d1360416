"""Judges what can be judged from a config and a policy, with no training."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec

from asrun import checks, frameworks
from asrun.instrument.registry import discover
from asrun.preflight import interpreters
from asrun.preflight.early_evidence import EarlyEvidence, evidence_for, report_of, take
from asrun.recorder import git
from asrun.recorder.content import content_of
from asrun.recorder.setting_request import SettingRequest
from asrun_schema.manifest import Field, Identity, Launch, Paired, Source, Unpaired, Waived
from asrun_schema.values import pack
from asrun_verify.checks.base import Check
from asrun_verify.errors import CannotJudge
from asrun_verify.fields.from_config import load_config
from asrun_verify.judging.find_policy import nearest_policy
from asrun_verify.judging.judge import judge_field
from asrun_verify.judging.policy import ArgumentsRule, Policy, Preflight, read_policy
from asrun_verify.report import Report
from asrun_verify.settings.naming.aliases import settings_of
from asrun_verify.settings.table import SETTINGS
from asrun_verify.topics.generic.code import CleanTree
from asrun_verify.topics.preflight.installed import Capability, Signature
from asrun_verify.topics.preflight.pairing import PairingAudit, can_be_confirmed
from asrun_verify.values.typos import is_typo
from asrun_verify.verdicts import Finding

Claim = tuple[str, Any, Check[Any]]
"""A field's name, its request and its check."""
_NO_CHECKOUT = (
    "Launch from a git checkout, so that a commit names the code. Or give a reason in the policy:\n"
    '[tool.asrun.preflight]\nallow_dirty = "REASON"'
)
_NOT_INSPECTED = (
    "Check the name in the policy. If it is right, install the package or the version that has it, or set "
    "`python` in the policy to an interpreter that does."
)


def preflight(config: str, policy_file: str | None = None, strict: bool = False) -> Report:
    """Judge a config before its launch. Raises `CannotJudge` for a config or a policy that cannot be used."""
    values, source = load_config(config)
    path = Path(policy_file) if policy_file is not None else nearest_policy(None)
    policy = read_policy(path) if path else Policy(preflight=Preflight())
    plan, home = policy.preflight or Preflight(), path.parent if path else Path()
    requests = {
        name: SettingRequest(name, values[name], source, each) for name, each in settings_of(values).items()
    }
    framework = _give_meanings(requests)
    keys = [policy.apply(each.field()) for each in requests.values()]
    in_hand = EarlyEvidence()
    stated = Source(path.name if path else "")
    installed = list(_installed(plan, values, home))
    asked = _claimed([*installed, *_measured(plan, home)], stated, in_hand)
    inspected = {field.name for field in asked[: len(installed)]}
    outputs = [Path(str(values[key.name])).resolve() for key in keys if key.setting == "output_dir"]
    code, _ = git.sample([Path.cwd(), Path(config).resolve().parent], outputs)
    clean = Waived(plan.allow_dirty) if plan.allow_dirty else Paired([CleanTree().ref()])
    audit = Paired([PairingAudit(policy.require).ref()])
    asked.insert(0, Field("code.commit", code.commit and code.commit[:12], "declared", Source("git"), clean))
    asked.append(Field(source.where, None, "captured", source, audit))
    context = in_hand.context()
    context.fields, context.launch = keys, Launch("preflight", Identity(0.0, code), [])
    asked += [_bare(key) for key in keys if not can_be_confirmed(key)]
    fields = [found for each in asked if (found := judge_field(each, context))]
    report = report_of(config, fields, strict, policy.acknowledge)
    report.mode = "preflight"
    if framework:
        message = f"the keys were read as those of {framework}; under another program, fewer may have a pair"
        report.findings.append(Finding("framework-assumed", "note", message, path=config))
    for finding in report.findings:
        if finding.field == "code.commit" and finding.code == "unobserved":
            finding.asked, finding.message, finding.next_step = (
                None,
                f"code.commit: {finding.observed}",
                _NO_CHECKOUT,
            )
        elif finding.field in inspected and finding.code == "unobserved":
            finding.next_step = _NOT_INSPECTED
        elif finding.code == "unpaired" and (typos := _typos(finding.fields or [finding.field or ""])):
            finding.next_step = f"{typos} Otherwise: {finding.next_step}"
    return report


def _typos(keys: list[str]) -> str:
    """Ask about each key that is one letter away from a known setting's name."""
    near = ((key, name) for key in keys for name in SETTINGS if is_typo(key.rpartition(".")[2], name))
    return " ".join(f"Did you mean {name} for {key}?" for key, name in near)


def _give_meanings(requests: dict[str, SettingRequest]) -> str | None:
    """Give the keys the meanings that the run will, if the config is a framework's. Return its name."""
    values = {name: each.value for name, each in requests.items() if each.value is not None}
    for framework in discover(frameworks):
        with suppress(AttributeError, TypeError, ValueError):  # A value has no form that it takes.
            if framework.foreseen_meanings and (meanings := framework.foreseen_meanings(values)):
                for name in meanings.keys() & values.keys():
                    requests[name].mean(meanings[name])
                return framework.name
    return None


def _bare(key: Field) -> Field:
    """Take a key's checks away. They are only guards, so it can never be confirmed."""
    return msgspec.structs.replace(key, pairing=Unpaired()) if isinstance(key.pairing, Paired) else key


def _claimed(found: list[Claim], source: Source, in_hand: EarlyEvidence) -> list[Field]:
    """Make a field of each of the policy's claims.

    A name that comes again is numbered, since evidence is kept by name.
    """
    fields = []
    counts: Counter[str] = Counter()
    for name, value, check in found:
        counts[name] += 1
        name += f".{counts[name]}" if counts[name] > 1 else ""
        asked = Field(name, pack(_request(value)), "declared", source, Paired([check.ref()]))
        in_hand.observed |= evidence_for(asked, value)
        fields.append(asked)
    return fields


def _request(value: Any) -> Any:
    """Return a claim's value as it is recorded.

    A folder is hashed whole only when it has no safetensors to sample.
    """
    if not isinstance(value, Path):
        return value
    return value.name if any(value.glob("*.safetensors")) else content_of(value)


def _installed(plan: Preflight, values: dict[str, Any], home: Path) -> Iterator[Claim]:
    keys = [_keys(entry, values) for entry in plan.arguments]
    questions = [(entry.python, ("parameters", entry.call)) for entry in plan.arguments]
    questions += [(entry.python, ("members", [entry.of])) for entry in plan.capability]
    by_python: dict[str, dict[int, interpreters.Question]] = {}
    for index, (python, question) in enumerate(questions):
        by_python.setdefault(_interpreter(python or plan.python, home), {})[index] = question
    taken = {}
    for python, asked in by_python.items():
        for index, answer in zip(asked, interpreters.ask(python, list(asked.values())), strict=True):
            taken[index] = take(answer.copy)
    for index, entry in enumerate(plan.arguments):
        yield entry.section or "arguments", keys[index], Signature(taken[index], entry.named)
    for index, wanted in enumerate(plan.capability, len(keys)):
        yield wanted.of.replace(":", ".").rpartition(".")[2], wanted.needs, Capability(taken[index])


def _interpreter(python: str | None, home: Path) -> str:
    """Find the Python that the policy names.

    A bare name is looked up on PATH. A link is not followed: it is what selects a virtual environment.
    """
    if python is None:
        return sys.executable
    return os.path.abspath(_place(python, home)) if os.path.dirname(python) else python


def _place(path: str, home: Path) -> str:
    return path if "://" in path else str(home / os.path.expanduser(path))


def _keys(entry: ArgumentsRule, values: dict[str, Any]) -> list[str]:
    prefix = entry.section + "." if entry.section else ""
    whole = values.get(entry.section)
    names = [str(key) for key in whole] if isinstance(whole, dict) else []
    names += [name.removeprefix(prefix).partition(".")[0] for name in values if name.startswith(prefix)]
    kept = [name for name in dict.fromkeys(names) if not any(fnmatchcase(name, skip) for skip in entry.skip)]
    if not kept:
        raise CannotJudge(f"the config has no key under {entry.section!r} to hold against {entry.call[0]}")
    return kept


def _measured(plan: Preflight, home: Path) -> Iterator[Claim]:
    for memory in plan.memory:
        baseline, weights = (path and _place(path, home) for path in (memory.baseline, memory.weights))
        check = checks.fits(baseline, weights=weights, of=memory.of, headroom=memory.headroom)
        yield f"memory.{memory.of}", memory.limit, check
    for merge in plan.merge:
        base = Path(_place(merge.base, home))
        if not base.is_dir():
            raise CannotJudge(f"{base}: no such directory")
        yield f"merge.{Path(merge.adapter).name}", base, checks.base_of(_place(merge.adapter, home))
