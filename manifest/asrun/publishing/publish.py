"""Copies a spool's record into the output directory, with a manifest, and seals it."""

import hashlib
import io
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from asrun.publishing import publisher_rows, resumes, set_aside, verdicts
from asrun.publishing.destination import Destination
from asrun.publishing.example_keys import ExampleKey
from asrun.publishing.launches import LaunchGroup
from asrun.publishing.open_logs import open_logs
from asrun.publishing.own_files import manifest_in, require_room
from asrun.recorder.atomic import replacing, write_whole
from asrun.recorder.content import inode_of
from asrun.recorder.scrubbing import scrubbed
from asrun.version import __version__
from asrun_schema.codec import Malformed, TooNew, decode_manifest, encode
from asrun_schema.manifest import (
    ANCESTORS,
    COMMAND_LINE,
    MANIFEST_PATH,
    PROVENANCE,
    Field,
    Identity,
    Launch,
    Manifest,
    Paired,
    Seal,
    Source,
)
from asrun_schema.values import Content, unpack
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import CannotJudge
from asrun_verify.judging.find_policy import find_policy
from asrun_verify.judging.load import launch_context
from asrun_verify.record.evidence import LaunchRecord, Process
from asrun_verify.record.file_roles import is_weights
from asrun_verify.record.launches import requests_of
from asrun_verify.record.seal import take_seal
from asrun_verify.report import Report, cannot_judge
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.scan import Progress
from asrun_verify.storage.tree import LocalTree
from asrun_verify.topics.generic.code import ImportedCode
from asrun_verify.values.harmless import only_known_words
from asrun_verify.values.secret_names import is_secret_name
from asrun_verify.verify import Options, compares_checksums, verify_files


def publish(destination: Destination, policy_file: str | None = None, into: Path | None = None) -> Manifest:
    """Write the evidence and an unsealed manifest. Launches that were published before are kept.

    With `into`, the `provenance/` folder is made there, and the destination is only looked at.
    """
    directory, groups, root = destination.directory, destination.groups, into or destination.directory
    if into is None:
        make_room(directory)
    launches, fields = _published(root, {each.id for each in groups})
    counts_on = any(each.first.process.resumed_from for each in groups)
    for source in destination.resumes_from:
        if counts_on or resumes.is_continued_from(set_aside.place_of(source) or source, groups):
            _take_over(source, root, launches, fields, {each.id for each in groups})
    earlier: list[LaunchContext] = []
    for each in groups:
        record, earlier = each.record, resumes.published(root, launches, earlier)
        launch = _launch(destination, root, each, resumes.link_of(each, earlier), launches)
        launches.append(launch)
        fields += [_placed(field, launch, directory) for field in _requests(record, launch)]
    with suppress(CannotJudge):  # The verifier reports a bad policy, and the record is worth more.
        if policy := find_policy(policy_file, directory):
            fields = list(map(policy.apply, fields))
    manifest = _fit_to_publish(Manifest("asrun-manifest", 1, f"asrun {__version__}", launches, fields))
    write_whole(root / MANIFEST_PATH, encode(manifest))
    return manifest


def _fit_to_publish(manifest: Manifest) -> Manifest:
    """Scrub a manifest, except for what it repeats of the evidence.

    The evidence was scrubbed as it was written, perhaps in another working directory. A second scrubbing
    could spell a path differently, and the verifier would take that for tampering.
    """
    clean = msgspec.json.decode(scrubbed(msgspec.json.encode(manifest)), type=Manifest)
    fields = [
        msgspec.structs.replace(
            new, value=old.value, pairing=old.pairing if old.origin == "declared" else new.pairing
        )
        for old, new in zip(manifest.fields, clean.fields, strict=True)
    ]
    return msgspec.structs.replace(clean, fields=fields)


def make_room(directory: Path) -> None:
    """Give a directory its earlier record back. Raises `CannotJudge` if a user's file is in the way."""
    set_aside.put_back(directory)
    require_room(directory / PROVENANCE)


def seal(
    destination: Destination, options: Options, progress: Progress | None = None, logs: Iterable[Path] = ()
) -> Report:
    """Publish, seal and verify, reading each file once. Trouble comes back as a report."""
    directory = destination.directory
    try:
        manifest = publish(destination, None if options.policy is None else str(options.policy))
        files = Files(LocalTree(directory), progress)
        files.scanner.takes_checksums = compares_checksums(manifest)
        growing = {*_inside(directory, logs), *open_logs(directory, files.tree)}
        records = tuple(f"{folder}/{PROVENANCE}/" for folder in _inside(directory, destination.others))
        taken = take_seal(files.scanner, growing=growing, records=records)
        data = encode(msgspec.structs.replace(manifest, seal=taken))
        write_whole(directory / MANIFEST_PATH, data)
        files.tree.sizes[MANIFEST_PATH] = len(data)
        verdicts.remember(report := verify_files(files, options), options.strict)
        return report
    except (CannotJudge, Malformed, OSError) as error:
        return cannot_judge(str(directory), f"the record could not be sealed and verified: {error}", True)


def _inside(directory: Path, paths: Iterable[Path]) -> list[str]:
    return [path.relative_to(directory).as_posix() for path in paths if directory in path.parents]


def unpublished_launch(each: LaunchGroup) -> LaunchContext:
    """Present a launch that is still under way to the same checks as a published one."""
    record, first = each.record, each.first
    own = b"".join(msgspec.json.encode(row) + b"\n" for row in publisher_rows.so_far(each, record))
    record = LaunchRecord([*record.processes, Process(io.BytesIO(own))], record.world_size)
    first_step = first.process.resumed_from or 0
    launch = Launch(
        each.id, first.spool_folder.launcher.identity, [], record.world_size, first_step=first_step
    )
    return launch_context(launch, record, _requests(record, launch))


def _published(directory: Path, replaced: set[str]) -> tuple[list[Launch], list[Field]]:
    """Read the launches and fields of a directory's manifest that stay beside those that are replaced."""
    path = directory / MANIFEST_PATH
    try:
        manifest = decode_manifest(data := path.read_bytes())
    except FileNotFoundError:
        return [], []
    except (Malformed, TooNew):
        path.rename(path.with_name(f"manifest.unreadable-{time.time_ns()}.json"))
        return [], []
    if manifest.seal and replaced.isdisjoint(launch.id for launch in manifest.launches):
        _keep_if_its_model_is_there(manifest.seal, data, directory)
    kept: dict[str | None, Launch] = {}
    for launch in manifest.launches:
        if launch.id not in replaced and (launch.continues is None or launch.continues in kept):
            kept[launch.id] = launch
    return list(kept.values()), [field for field in manifest.fields if field.launch in kept]


def _keep_if_its_model_is_there(seal: Seal, manifest: bytes, directory: Path) -> None:
    """Keep a copy of a sealed manifest while its weights last, as after a second run that saved nothing."""
    weights = (
        directory / file.path for file in seal.files if file.role == "shipped" and is_weights(file.path)
    )
    if any(path.is_file() and path.stat().st_mtime <= seal.sealed for path in weights):
        name = f"manifest.replaced-{hashlib.sha256(manifest).hexdigest()[:16]}.json"
        write_whole(directory / PROVENANCE / name, manifest)


def _take_over(
    source: Path, root: Path, launches: list[Launch], fields: list[Field], spooled: set[str]
) -> None:
    """Copy in the launches of another folder's record, with the records that it carries."""
    source = set_aside.place_of(source) or source
    if source == root or (manifest := manifest_in(source / PROVENANCE)) is None:
        return
    paths = LocalTree(source / PROVENANCE).sizes
    for launch in manifest.launches:
        known = {each.id for each in launches}
        if launch.id not in known | spooled and launch.continues in (None, *known):
            launches.append(launch)
            fields += [field for field in manifest.fields if field.launch == launch.id]
            for path in (f"{PROVENANCE}/{path}" for path in paths):
                if path in launch.evidence or path.startswith(f"{ANCESTORS}/"):
                    write_whole(root / path, (source / path).read_bytes())


def _launch(
    destination: Destination, root: Path, each: LaunchGroup, link: resumes.Link, earlier: list[Launch]
) -> Launch:
    """Copy a launch's evidence into `root`, and return its entry in the manifest."""
    record, (continues, first_step) = each.record, link
    key, evidence = ExampleKey(_first_of(continues, earlier) or each.id), []
    for member in each.members:
        evidence.append(f"{PROVENANCE}/{each.id}/{member.process.stamp.id}.jsonl")
        with open(member.path, "rb") as source, replacing(root / evidence[-1]) as copy:
            copy.writelines(key.applied_to(source))
    evidence.append(f"{PROVENANCE}/{each.id}/publisher.jsonl")
    write_whole(
        root / evidence[-1], publisher_rows.as_lines(publisher_rows.at_the_end(destination, each, record))
    )
    for stale in (root / PROVENANCE / each.id).glob("*.jsonl"):
        if stale.relative_to(root).as_posix() not in evidence:
            stale.unlink()  # It was sorted into this launch at a checkpoint, and belongs to a later one.
    codes = [spool_folder.launcher.exit_code for spool_folder in each.spool_folders]
    exit_code = next((code for code in codes if code), codes[0])
    identity = _without_unnamed_secrets(each.first.spool_folder.launcher.identity, record)
    return Launch(each.id, identity, sorted(evidence), record.world_size, continues, first_step, exit_code)


def _without_unnamed_secrets(identity: Identity, record: LaunchRecord) -> Identity:
    """Hide more of the command if the script's parser took a credential from a short flag or no flag.

    Only the parser knew which argument that was, so each one goes that is not a published field's value.
    """
    user_set = {name: f.value for name, f in requests_of(record).items() if f.source.where == COMMAND_LINE}
    flags = {argument.lstrip("-").partition("=")[0].replace("-", "_") for argument in identity.command}
    if all(name in flags or not is_secret_name(name) for name in user_set):
        return identity
    return msgspec.structs.replace(
        identity, command=only_known_words(identity.command, {*map(str, user_set.values())})
    )


def _first_of(launch: str | None, earlier: list[Launch]) -> str | None:
    """Follow a chain of resumes back to the launch that began it."""
    for each in reversed(earlier):
        if each.id == launch and each.continues:
            launch = each.continues
    return launch


def _requests(record: LaunchRecord, launch: Launch) -> list[Field]:
    """List a launch's configured fields, and its commit."""
    commit, paired = launch.identity.code.commit, Paired([ImportedCode().ref()])
    requests = requests_of(record)
    requests.setdefault(
        "code.commit", Field("code.commit", commit, "default", Source("git, at launch"), paired)
    )
    return list(requests.values())


def _placed(field: Field, launch: Launch, directory: Path) -> Field:
    """Give the field its launch, and the artifact that is the requested file itself, if one is."""
    value, source = unpack(field.value), field.source
    if isinstance(value, Content) and value.inode and directory.is_dir():
        alike = (path for path, size in LocalTree(directory).sizes.items() if size == value.size)
        if path := next((path for path in alike if inode_of(directory / path) == value.inode), None):
            source = msgspec.structs.replace(source, path=path)
    return msgspec.structs.replace(field, launch=launch.id, source=source)
