"""Copies a spool's record into the output directory, with a manifest, and seals it."""

import io
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from asrun.recorder import exits, git
from asrun.recorder.atomic import replacing, write_whole
from asrun.recorder.content import inode_of
from asrun.recorder.journal import LOST
from asrun.recorder.launches import LaunchGroup, group
from asrun.recorder.open_logs import open_logs
from asrun.recorder.output_files import output_files
from asrun.recorder.scrubbing import scrubbed
from asrun.recorder.spool import EXPERIMENTS, SpoolFolder, spool_folders_for
from asrun.recorder.users_files import as_pip_installed
from asrun.version import __version__
from asrun_schema import evidence as rows
from asrun_schema.codec import Malformed, TooNew, decode_manifest, encode
from asrun_schema.manifest import (
    MANIFEST_PATH,
    PROVENANCE,
    VERSION,
    Field,
    Launch,
    Manifest,
    Paired,
    Source,
)
from asrun_schema.probe_evidence.deaths import Death
from asrun_schema.probe_evidence.experiments import Experiment
from asrun_schema.probe_evidence.inputs import IMPORTED_CODE, CommittedCode
from asrun_schema.probe_evidence.shards import Shards
from asrun_schema.probe_evidence.weights import OutputFiles, WeightTrail
from asrun_schema.values import Content, pack, unpack
from asrun_verify.checks.code import ImportedCode
from asrun_verify.errors import CannotJudge, Unreadable
from asrun_verify.facts.context import LaunchContext
from asrun_verify.judging.find_policy import find_policy
from asrun_verify.judging.load import launch_context
from asrun_verify.record.evidence import LaunchRecord, Process
from asrun_verify.record.launches import requests_of
from asrun_verify.record.seal import take_seal
from asrun_verify.report import Report, cannot_judge
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.scan import Progress
from asrun_verify.storage.tree import LocalTree
from asrun_verify.verify import Options, verify_files


def launches_of(directory: Path, spool_folder: SpoolFolder | None) -> list[LaunchGroup]:
    """The spooled launches about a directory, up to the last one that `spool_folder` led."""
    groups = [each for each in group(spool_folders_for(directory, spool_folder)) if _matters(each)]
    here = [each for each in groups if Path(each.directory or directory).is_relative_to(directory)]
    # A launcher that was given this directory counts even if its trainings all wrote elsewhere.
    served = [each.first.spool_folder for each in here]
    groups = [each for each in groups if each in here or each.first.spool_folder not in served]
    while spool_folder and groups and spool_folder not in groups[-1].spool_folders:
        groups.pop()
    return groups


def _matters(each: LaunchGroup) -> bool:
    """A wrapped command that took no step, as with --help or an evaluation, made no weights."""
    return not each.first.spool_folder.launcher.wraps or bool(each.first.process.steps)


def publish(directory: Path, groups: list[LaunchGroup], policy_file: str | None = None) -> Manifest:
    """Write the evidence and an unsealed manifest. Launches that were published before are kept."""
    launches, fields = _published(directory, {each.id for each in groups})
    for each in groups:
        record = each.record
        launch = _launch(directory, each, record, launches)
        launches.append(launch)
        fields += [_placed(asked, launch, directory) for asked in _requests(record, launch)]
    with suppress(CannotJudge):  # The verifier reports a bad policy, and the record is worth more.
        if policy := find_policy(policy_file, directory):
            fields = list(map(policy.apply, fields))
    manifest = Manifest("asrun-manifest", 1, f"asrun {__version__}", launches, fields)
    manifest = msgspec.json.decode(scrubbed(msgspec.json.encode(manifest)), type=Manifest)
    write_whole(directory / MANIFEST_PATH, encode(manifest))
    return manifest


def seal(
    directory: Path,
    groups: list[LaunchGroup],
    options: Options,
    progress: Progress | None = None,
    logs: Iterable[Path] = (),
) -> Report:
    """Publish, seal and verify, reading each file once. Trouble comes back as a report."""
    try:
        manifest = publish(directory, groups, None if options.policy is None else str(options.policy))
        files = Files(LocalTree(directory), progress)
        named = {path.relative_to(directory).as_posix() for path in logs if directory in path.parents}
        taken = take_seal(files.scanner, growing=named | open_logs(directory, files.tree))
        data = encode(msgspec.structs.replace(manifest, seal=taken))
        write_whole(directory / MANIFEST_PATH, data)
        files.tree.sizes[MANIFEST_PATH] = len(data)
        return verify_files(files, options)
    except (CannotJudge, Malformed, OSError) as error:
        return cannot_judge(str(directory), f"the record could not be sealed and verified: {error}", True)


def unpublished_launch(each: LaunchGroup) -> LaunchContext:
    """A launch that is still under way, to be judged by the same checks."""
    record, first = each.record, each.first
    own = b"".join(msgspec.json.encode(row) + b"\n" for row in _own_rows(each, record))
    record = LaunchRecord([*record.processes, Process(io.BytesIO(own))], record.world_size)
    first_step = first.process.resumed_from or 0
    launch = Launch(
        each.id, first.spool_folder.launcher.identity, [], record.world_size, first_step=first_step
    )
    return launch_context(launch, record, _requests(record, launch))


def _published(directory: Path, replaced: set[str]) -> tuple[list[Launch], list[Field]]:
    path = directory / MANIFEST_PATH
    try:
        manifest = decode_manifest(path.read_bytes())
    except FileNotFoundError:
        return [], []
    except (Malformed, TooNew):
        path.rename(path.with_name(f"manifest.unreadable-{time.time_ns()}.json"))
        return [], []
    kept: dict[str | None, Launch] = {}
    for launch in manifest.launches:
        if launch.id not in replaced and (launch.continues is None or launch.continues in kept):
            kept[launch.id] = launch
    return list(kept.values()), [field for field in manifest.fields if field.launch in kept]


def _launch(directory: Path, each: LaunchGroup, record: LaunchRecord, earlier: list[Launch]) -> Launch:
    evidence = []
    for member in each.members:
        evidence.append(f"{PROVENANCE}/{each.id}/{member.process.stamp.id}.jsonl")
        with open(member.path, "rb") as source, replacing(directory / evidence[-1]) as copy:
            shutil.copyfileobj(source, copy)
    evidence.append(f"{PROVENANCE}/{each.id}/publisher.jsonl")
    own = [*_own_rows(each, record), *_deaths(each), *_experiments(each), *each.inputs]
    if WeightTrail.name in record.seen or Shards.name in record.seen:
        found = msgspec.to_builtins(output_files(directory, each, record))
        own += [rows.Site(1, OutputFiles.name, "probe", "the output directory"), rows.Observation(1, found)]
    write_whole(
        directory / evidence[-1],
        b"".join(scrubbed(msgspec.json.encode(row)) + b"\n" for row in own),
    )
    for stale in (directory / PROVENANCE / each.id).glob("*.jsonl"):
        if stale.relative_to(directory).as_posix() not in evidence:
            stale.unlink()  # It was sorted into this launch at a checkpoint, and belongs to a later one.
    first_step = each.first.process.resumed_from or 0
    continues = _continued(directory, earlier, first_step) if first_step else None
    codes = [spool_folder.launcher.exit_code for spool_folder in each.spool_folders]
    exit_code = next((code for code in codes if code), codes[0])
    identity = each.first.spool_folder.launcher.identity
    return Launch(each.id, identity, sorted(evidence), record.world_size, continues, first_step, exit_code)


def _own_rows(each: LaunchGroup, record: LaunchRecord) -> list[rows.Row]:
    """What the publisher itself observes: the commit's files, and which journals lost rows."""
    launcher = each.first.spool_folder.launcher
    stamp = rows.Stamp("publisher", 0, launcher.identity.started, each.first.process.stamp.rank, worker=True)
    found: list[rows.Row] = [rows.Header(VERSION, stamp), rows.Site(0, CommittedCode.name, "probe", "git")]
    if any(
        path.name.endswith(LOST) for spool_folder in each.spool_folders for path in spool_folder.journals()
    ):
        found.append(rows.Trouble("", "a process could not write all of its evidence", failed=True))
    if launcher.repository and (commit := launcher.identity.code.commit):
        paths = {path for one in record.seen.get(IMPORTED_CODE, []) for path in one.value}
        try:
            blobs = git.committed(Path(launcher.repository), commit, sorted(paths))
        except git.GitFailed as error:
            return [*found, rows.Trouble(CommittedCode.name, str(error))]
        untracked = {path for path, blob in blobs.items() if blob is None}
        for path in as_pip_installed(Path(launcher.repository), untracked):
            del blobs[path]
        others = sorted(
            {spool_folder.launcher.identity.code.commit or commit for spool_folder in each.spool_folders}
            - {commit}
        )
        listings = [{"commit": commit, "blobs": blobs}, *({"commit": other, "blobs": {}} for other in others)]
        found += [rows.Observation(0, pack(listing)) for listing in listings]
    return found


def _deaths(each: LaunchGroup) -> Iterator[rows.Row]:
    """The first rank to stop is the likeliest cause of the others' end."""
    for leader in sorted(each.leaders, key=lambda leader: leader.written):
        if cause := exits.death_of(leader.process.stamp, leader.spool_folder):
            yield rows.Site(2, Death.name, "probe", "the process's end")
            yield rows.Observation(2, msgspec.to_builtins(Death(cause, leader.process.stamp.rank)))
            return


def _experiments(each: LaunchGroup) -> Iterator[rows.Row]:
    with suppress(OSError, msgspec.DecodeError):
        found = msgspec.json.decode((each.first.spool_folder.path / EXPERIMENTS).read_bytes())
        yield rows.Site(3, Experiment.name, "probe", "manifest ablate")
        yield from (rows.Observation(3, one) for one in found)


def _continued(directory: Path, earlier: list[Launch], step: int) -> str | None:
    """The latest launch that took the checkpoint's step, or that numbers no steps at all."""
    for launch in reversed(earlier):
        reached = max((_last_step(directory / path) for path in launch.evidence), default=0)
        if launch.first_step < step and (step <= reached or not reached):
            return launch.id
    return None


def _last_step(path: Path) -> int:
    try:
        with open(path, "rb") as file:
            return max(Process(file).steps.numbers, default=0)
    except (Unreadable, OSError):
        return 0


def _requests(record: LaunchRecord, launch: Launch) -> list[Field]:
    commit, paired = launch.identity.code.commit, Paired([ImportedCode().ref()])
    requests = requests_of(record)
    requests.setdefault(
        "code.commit", Field("code.commit", commit, "default", Source("git, at launch"), paired)
    )
    return list(requests.values())


def _placed(asked: Field, launch: Launch, directory: Path) -> Field:
    """Give the field its launch, and the artifact that is the requested file itself, if one is."""
    value, source = unpack(asked.value), asked.source
    if isinstance(value, Content) and value.inode:
        alike = (path for path, size in LocalTree(directory).sizes.items() if size == value.size)
        if path := next((path for path in alike if inode_of(directory / path) == value.inode), None):
            source = msgspec.structs.replace(source, path=path)
    return msgspec.structs.replace(asked, launch=launch.id, source=source)
