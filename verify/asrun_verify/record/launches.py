"""Reads the manifest of a directory, and the evidence of the launches that its weights descend from."""

import hashlib
from contextlib import suppress
from typing import NamedTuple

import msgspec

from asrun_schema.codec import Malformed, TooNew, decode_manifest
from asrun_schema.manifest import MANIFEST_PATH, Field, Launch, Manifest, Paired, Pairing
from asrun_schema.probe_evidence.deaths import Stopped
from asrun_verify.errors import CannotJudge, Unobserved, Unreadable
from asrun_verify.readers.text import refuse_pointer
from asrun_verify.record.evidence import LaunchRecord, Process, typed
from asrun_verify.storage.tree import Tree
from asrun_verify.values.wording import listed
from asrun_verify.verdicts import Finding


class RecordedLaunches(NamedTuple):
    records: list[tuple[Launch, LaunchRecord]]
    """Oldest first."""
    findings: list[Finding]


def read_manifest(tree: Tree) -> tuple[Manifest, str] | None:
    """Return the manifest and the SHA-256 of its file; None when the directory has none."""
    if MANIFEST_PATH not in tree.sizes and MANIFEST_PATH not in tree.refused:
        return None
    try:
        data = tree.read(MANIFEST_PATH)
        refuse_pointer(data)
        return decode_manifest(data), hashlib.sha256(data).hexdigest()
    except (Malformed, TooNew, Unreadable) as error:
        raise CannotJudge(f"{tree.name.rstrip('/')}/{MANIFEST_PATH}: {error}") from None


def resume_chain(manifest: Manifest) -> list[Launch]:
    """Return the last launch and those that it continues, oldest first."""
    by_id: dict[str | None, Launch] = {launch.id: launch for launch in manifest.launches}
    chain = manifest.launches[-1:]
    while chain and chain[-1].continues:
        chain.append(by_id[chain[-1].continues])
    return chain[::-1]


def read_launches(manifest: Manifest, tree: Tree) -> RecordedLaunches:
    launches, lineage = resume_chain(manifest), RecordedLaunches([], [])
    sealed = {file.path for file in manifest.seal.files if file.role == "evidence"} if manifest.seal else None
    for launch, following in zip(launches, [*launches[1:], None], strict=False):
        kept = following.first_step - launch.first_step if following else None
        found = [_read(tree, path, kept, lineage.findings) for path in launch.evidence]
        record = LaunchRecord([process for process in found if process], launch.world_size)
        lineage.records.append((launch, record))
        lineage.findings.extend(_incomplete(launch, record, manifest, sealed, following is None))
    return lineage


def last_record(manifest: Manifest, tree: Tree) -> LaunchRecord:
    """Read the evidence of the manifest's last launch, which is empty if it has none."""
    records = read_launches(manifest, tree).records
    return records[-1][1] if records else LaunchRecord([])


def _read(tree: Tree, path: str, kept: int | None, findings: list[Finding]) -> Process | None:
    try:
        with tree.open(path) as file:
            process = Process(file, kept)
    except (Unreadable, OSError) as error:
        findings.append(Finding("evidence-unreadable", "error", f"{path} cannot be read: {error}", path=path))
        return None
    if process.torn:
        message = (
            f"{path} ends in an incomplete line, as after a killed process; the lines before it were read"
        )
        findings.append(Finding("evidence-torn", "warning", message, path=path))
    return process


def stop_of(launch: Launch | None, record: LaunchRecord) -> Stopped | None:
    """Say when and why `--fail-fast` stopped a launch, if it did."""
    for seen in record.seen.get(Stopped.name, []) if launch and launch.exit_code else ():
        with suppress(Unobserved):
            return typed(seen.value, Stopped)
    return None


def _incomplete(
    launch: Launch, record: LaunchRecord, manifest: Manifest, sealed: set[str] | None, last: bool
) -> list[Finding]:
    problems: list[tuple[str, str]] = []
    if missing := record.missing_ranks():
        ranks = listed(map(str, missing))
        problems.append(
            ("rank-missing", f"launch {launch.id} has no evidence from rank {ranks} of {launch.world_size}")
        )
    if sealed is not None:
        folder = f"provenance/{launch.id}/"
        own = {path for path in sealed if path.startswith(folder) and path.endswith(".jsonl")}
        if odd := sorted((own - set(launch.evidence)) | (set(launch.evidence) - sealed)):
            problems.append(("manifest-altered", f"the launch and the seal disagree about {listed(odd)}"))
    if last and launch.exit_code:
        failed = f"the command of launch {launch.id} ended with status {launch.exit_code}"
        if stop := stop_of(launch, record):
            failed = f"--fail-fast stopped launch {launch.id} after step {stop.step:,}"
        problems.append(("launch-failed", failed))
    findings = [Finding(code, "error", message, path=MANIFEST_PATH) for code, message in problems]
    for finding in findings:
        if finding.code == "launch-failed" and stop_of(launch, record):
            finding.next_step = "Fix the fault that it was stopped for, and run it again."
    if launch.first_step and not launch.continues:
        message = (
            f"launch {launch.id} resumed after step {launch.first_step}, and the earlier steps have no record"
        )
        findings.append(Finding("launch-unrecorded", "warning", message, path=MANIFEST_PATH))
    return findings + _compare_with_recorded(launch, record, manifest)


def _compare_with_recorded(launch: Launch, record: LaunchRecord, manifest: Manifest) -> list[Finding]:
    """Report where the manifest differs from what a launch recorded.

    The manifest's fields are a summary, and the launch's own rows are what was configured.
    """
    summary = {field.name: field for field in manifest.fields if field.launch == launch.id}
    findings = []
    for name, asked in requests_of(record).items():
        stated = summary.get(name)
        if stated is None:
            message = f"launch {launch.id} configured {name}, and the manifest leaves it out"
        elif msgspec.json.encode([stated.value], order="sorted") != msgspec.json.encode(
            [asked.value], order="sorted"
        ):
            message = f"the manifest's value of {name} is not the one that launch {launch.id} configured"
        elif asked.origin == "declared" and (
            stated.origin != "declared" or not _keeps(stated.pairing, asked.pairing)
        ):
            message = f"the manifest's pairing of {name} is not the one that launch {launch.id} declared"
        else:
            continue
        findings.append(Finding("manifest-altered", "error", message, field=name, path=MANIFEST_PATH))
    return findings


def _keeps(stated: Pairing, declared: Pairing) -> bool:
    if isinstance(declared, Paired):
        return isinstance(stated, Paired) and all(check in stated.checks for check in declared.checks)
    return True


def requests_of(record: LaunchRecord) -> dict[str, Field]:
    """Return what a launch configured: where processes differ, the lowest rank's first process decides."""
    requests: dict[str, Field] = {}
    for process in record.processes:
        for name, asked in process.requests.items():
            requests.setdefault(name, asked)
    return requests
