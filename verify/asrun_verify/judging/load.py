"""Puts together what is to be judged: the recorded launches, and what the directory itself says."""

import os
from typing import Any

import msgspec

from asrun_schema.manifest import COMMAND_LINE, Field, Launch, Manifest, Source
from asrun_schema.probe_evidence.chain import ChainStep
from asrun_schema.probe_evidence.resuming import StartingState
from asrun_schema.probe_evidence.training import Plan
from asrun_schema.values import Content, unpack
from asrun_verify.context.shards import join_shards
from asrun_verify.context.sources import ExternalInputs, LaunchContext
from asrun_verify.fields.from_config import read_config
from asrun_verify.fields.from_directory import reconstruct
from asrun_verify.fields.pairing import pairing_by
from asrun_verify.judging.deaths import deaths
from asrun_verify.judging.trainings import choose, siblings_of_last
from asrun_verify.record.evidence import LaunchRecord
from asrun_verify.record.launch_logs import spanning
from asrun_verify.record.launches import read_launches, requests_of
from asrun_verify.settings.naming.aliases import asks_nothing
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import Tree
from asrun_verify.values.wording import counted, listed
from asrun_verify.verdicts import Finding


def launch_context(
    launch: Launch, record: LaunchRecord, fields: list[Field], earlier: LaunchContext | None = None
) -> LaunchContext:
    """Build the context of one launch, as yet without its directory. A configured value that `fields` leaves
    out is judged too.
    """
    join_shards(record)
    stated = {field.name for field in fields}
    fields = fields + [asked for name, asked in requests_of(record).items() if name not in stated]
    if earlier and StartingState.name in record.seen:
        fields += _of_a_resume(launch, fields)
    context = LaunchContext(fields, None, record, launch, earlier=earlier)
    if earlier:
        earlier.later = context
    for process in record.processes:
        for row in {(row.name, row.where): row for row in process.resolved}.values():
            context.resolved.setdefault(row.name, []).append((row.value, row.where))
    return context


def _of_a_resume(launch: Launch, fields: list[Field]) -> list[Field]:
    """Make the fields of what every resume asks without saying, whatever brought it about."""
    checks = {"weights": "weights_loaded", "schedule": "rate_continues"}
    if not any(field.setting == "resume_from_checkpoint" and field.value for field in fields):
        checks |= {"optimizer": "state_kept", "data": "resume_continues"}
    value, source = (
        f"to go on after step {launch.first_step:,}",
        Source(f"a resume of launch {launch.continues}"),
    )
    return [
        Field(f"resume.{part}", value, "default", source, pairing_by([check]), launch=launch.id)
        for part, check in checks.items()
        if all(field.name != f"resume.{part}" for field in fields)
    ]


def load_launches(
    manifest: Manifest | None, files: Files, config: str | os.PathLike[str] | None, elsewhere: ExternalInputs
) -> tuple[list[LaunchContext], list[Finding]]:
    """Build the context of each launch to judge, oldest first. The directory's logs belong to the last."""
    contexts: list[LaunchContext] = []
    findings: list[Finding] = []
    if manifest:
        contexts, findings = _recorded(manifest, files)
        findings += deaths(contexts)
    if manifest and manifest.seal and contexts:
        findings += spanning(manifest.seal, files, _nodes(contexts[-1].record))
        contexts[-1].pruned = [
            f.path for f in manifest.seal.files if f.role == "checkpoint" and f.path not in files
        ]
    contexts = contexts or [LaunchContext([], None)]
    last = contexts[-1]
    last.files = files
    last.fields += [field for field in manifest.fields if field.launch is None] if manifest else []
    given = read_config(config) if config is not None else []
    if manifest:
        findings += _compare_config(last, given)
    findings += _add_directory(last, files, given)
    for context in contexts:
        context.elsewhere = elsewhere
    return contexts, findings


def launches_up_to(manifest: Manifest, end: int, tree: Tree) -> tuple[list[LaunchContext], list[Finding]]:
    """Load the launch at that place, after those that it resumed from."""
    manifest = msgspec.structs.replace(manifest, launches=manifest.launches[: end + 1])
    records, findings = read_launches(manifest, tree)
    chain: list[LaunchContext] = []
    for launch, record in records:
        fields = [field for field in manifest.fields if field.launch == launch.id]
        chain.append(launch_context(launch, record, fields, chain[-1] if chain else None))
    return chain, findings


def _recorded(manifest: Manifest, files: Files) -> tuple[list[LaunchContext], list[Finding]]:
    """Load the launches that made the saved weights."""
    last, findings = launches_up_to(manifest, len(manifest.launches) - 1, files.tree)
    ends = siblings_of_last(manifest)
    if not ends:
        return last, findings
    others = [launches_up_to(manifest, end, files.tree) for end in ends]
    chains = {id(chain[-1]): (chain, found) for chain, found in [*others, (last, findings)]}
    trainings = [chain[-1] for chain, _ in chains.values()]
    for each in trainings:
        each.siblings = [other.record for other in trainings if other is not each]
    chosen = [chains[id(each)] for each in choose(trainings, files)]
    # They all have the command's exit status.
    findings += [
        f for _, found in chosen if found is not findings for f in found if f.code != "launch-failed"
    ]
    return [launch for chain, _ in chosen for launch in chain], findings


def _nodes(record: LaunchRecord) -> int:
    return max(1, len({process.stamp.host for process in record.processes if process.steps}))


def _compare_config(context: LaunchContext, given: list[Field]) -> list[Finding]:
    """Add the auditor's copy of the config as one more value to compare with each recorded field."""
    by_name = {field.name: field for field in context.fields}
    by_setting = {field.setting: field for field in context.fields if field.setting}
    left_out = []
    for key in given:
        recorded = by_name.get(key.name) or (by_setting.get(key.setting) if key.setting else None)
        if recorded is None:
            left_out.append(key.name)
        elif _states_a_value(key, recorded):
            context.resolved.setdefault(recorded.name, []).append((unpack(key.value), key.source.where))
    message = (
        f"the config has {counted(len(left_out), 'key')} that the run did not record: {listed(left_out)}"
    )
    return (
        [Finding("field-left-out", "error", message, path=given[0].source.where, fields=left_out)]
        if left_out
        else []
    )


def _states_a_value(key: Field, recorded: Field) -> bool:
    """Tell whether a config's key can be compared with the recorded field.

    An override outranks the config, and a file is recorded by its content, not by its name.
    """
    value = unpack(key.value)
    overridden = recorded.source.where == COMMAND_LINE
    return not (overridden or asks_nothing(value) or _names_a_file(unpack(recorded.value), value))


def _names_a_file(recorded: Any, value: Any) -> bool:
    return (
        isinstance(recorded, Content)
        and isinstance(value, str)
        and recorded.name == os.path.basename(value.rstrip("/"))
    )


def _add_directory(context: LaunchContext, files: Files, given: list[Field]) -> list[Finding]:
    """Add the directory's copies of the recorded values, and its fields that were not recorded. What was
    recorded stays the configured value.
    """
    found = reconstruct(files, given)
    if ChainStep.name in context.record.seen:  # It configured none of what its files say.
        return found.findings
    names = {field.name for field in context.fields} | {
        field.setting for field in context.fields if field.setting
    }
    unrecorded = [field for field in found.fields if field.name not in names and field.setting not in names]
    # Where the probes saw what the user set and what that became, the directory's copies add nothing.
    if Plan.name in context.record.seen:
        unrecorded = [msgspec.structs.replace(field, origin="default") for field in unrecorded]
    else:
        for name, statements in found.resolved.items():
            context.resolved.setdefault(name, []).extend(statements)
    context.fields += unrecorded
    return found.findings
