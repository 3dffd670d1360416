"""Seals a repository that a command uploaded a model to, and sends the record in a commit of its own."""

import hashlib
import tempfile
import time
from concurrent.futures import thread
from fnmatch import fnmatch
from pathlib import Path

import msgspec

from asrun.chain.trainings import add_inputs
from asrun.instrument.session import SESSION
from asrun.launcher.destinations import folders_with_the_model, launches_by_home, oldest_first
from asrun.probes.files.uploads import UPLOADS, Branch, HubClient, Upload, Uploads, unsent
from asrun.publishing import publish, ranks
from asrun.publishing.destination import Destination
from asrun.recorder import exits, journal
from asrun.recorder.atomic import write_whole
from asrun.recorder.journal import warn
from asrun.recorder.spool import SpoolFolder
from asrun_schema.codec import encode
from asrun_schema.manifest import MANIFEST_PATH, SealedFile
from asrun_verify.record.file_roles import role_of
from asrun_verify.record.seal import OF_THE_HUB, seal_of, take_seal
from asrun_verify.storage.scan import Scanner
from asrun_verify.storage.tree import LocalTree, is_part
from asrun_verify.values.scrubbing import publishable


def send(spool_folder: SpoolFolder) -> None:
    """Send the record of each upload that lacks one. This never raises.

    A process that uploads for a training which is still running leaves this to the training's own.
    """
    log, failure = journal.opened(), exits.failure()
    has_uploaded = bool(SESSION.watcher(Uploads).clients)
    has_trained_as_rank_zero = bool(log and log.steps_done and not log.stamp.rank)
    if "KeyboardInterrupt" in (failure or "") or not (has_uploaded or has_trained_as_rank_zero):
        return
    for branch, uploads in unsent(spool_folder).items():
        try:
            if not (log and log.steps_done) and ranks.are_others_training(spool_folder):
                return
            spool_folder.append(UPLOADS, Upload(branch=branch, time=time.time(), is_record=True))
            for root in _roots(uploads):
                _send(spool_folder, branch, root, uploads, is_sealed=failure is None)
                place = f"{branch.repository}/{root}".rstrip("/")
                warn(f"the record was added to {place}, to which the model was uploaded")
        except Exception as error:
            cause = _cause(error)
            warn(f"the record could not be added to {branch.repository} ({cause}); upload the sealed folder")


def _cause(error: Exception) -> str:
    return publishable(f"{type(error).__name__}: {error}".partition("\n")[0])


def _client(branch: Branch) -> HubClient:
    from huggingface_hub import HfApi

    return SESSION.watcher(Uploads).clients.get(branch) or HubClient(HfApi(endpoint=branch.endpoint), None)


def _roots(uploads: list[Upload]) -> list[str]:
    """List the outermost folders of the repository that hold trained weights."""
    roots = {root for upload in uploads for root in upload.roots}
    return sorted(root for root in roots if not any(root.startswith(other) for other in roots - {root}))


def _files_under(root: str, uploads: list[Upload]) -> list[SealedFile]:
    """List the files that the uploads have left under a folder of the repository."""
    files: dict[str, SealedFile] = {}
    for upload in uploads:
        files = {
            path: file for path, file in files.items() if not any(fnmatch(path, p) for p in upload.deleted)
        }
        files |= {file.path: file for file in upload.added}
    inside = (file for path, file in files.items() if path.startswith(root))
    return [msgspec.structs.replace(file, path=file.path.removeprefix(root)) for file in inside]


def _earlier_files(branch: Branch, root: str, uploaded: set[str]) -> list[SealedFile]:
    """List the other files under a folder of the repository, or none if the Hub does not answer.

    The Hub states the digests of large files, so only small ones are downloaded.
    """
    api, token = _client(branch)
    repository = {"repo_id": branch.repository, "revision": branch.revision, "token": token}
    found = []
    try:
        with tempfile.TemporaryDirectory() as cache:
            for entry in api.list_repo_tree(
                path_in_repo=root.rstrip("/") or None, recursive=True, **repository
            ):
                path = entry.path.removeprefix(root)
                is_known = path in uploaded or path in (MANIFEST_PATH, OF_THE_HUB)
                if is_known or not hasattr(entry, "size") or not all(map(is_part, path.split("/"))):
                    continue
                if entry.lfs:
                    digest = entry.lfs["sha256"]
                else:
                    copy = api.hf_hub_download(filename=entry.path, cache_dir=cache, **repository)
                    digest = hashlib.sha256(Path(copy).read_bytes()).hexdigest()
                found.append(SealedFile(path, entry.size, digest, role_of(path)))
    except Exception as error:
        warn(f"the seal covers only what this command uploaded to {branch.repository} ({_cause(error)})")
        return []
    return found


def _send(
    spool_folder: SpoolFolder, branch: Branch, root: str, uploads: list[Upload], is_sealed: bool
) -> None:
    """Make the record of one folder of the repository in a temporary folder, and upload it."""
    with tempfile.TemporaryDirectory() as temporary:
        staged = Path(temporary).resolve()
        source = Path(next((u.source for u in reversed(uploads) if root in u.roots and u.source), staged))
        ranks.wait_for_the_others(spool_folder)
        homes = launches_by_home(spool_folder, source)
        groups = oldest_first(homes)
        local = folders_with_the_model(spool_folder, groups)
        destination = Destination(source, groups, resumes_from=[source, *homes, *local])
        add_inputs(destination, into=staged)
        uploaded = _files_under(root, uploads)
        earlier = _earlier_files(branch, root, {file.path for file in uploaded}) if is_sealed else []
        destination.earlier = [file.path for file in earlier]
        manifest = publish.publish(destination, spool_folder.launcher.policy, into=staged)
        if is_sealed:
            record = take_seal(Scanner(LocalTree(staged))).files
            files = {file.path: file for file in (*earlier, *uploaded, *record)}
            seal = seal_of([files[path] for path in sorted(files)])
            write_whole(staged / MANIFEST_PATH, encode(msgspec.structs.replace(manifest, seal=seal)))
        _upload(branch, root, staged)


def _upload(branch: Branch, root: str, staged: Path) -> None:
    api, token = _client(branch)
    # The client sends large files from a pool of threads, which Python has closed by the time that it exits.
    was_closed, vars(thread)["_shutdown"] = vars(thread).get("_shutdown"), False
    try:
        api.upload_folder(
            repo_id=branch.repository,
            folder_path=str(staged),
            path_in_repo=root.rstrip("/") or None,
            revision=branch.revision,
            token=token,
            commit_message="Add the record of the training (asrun)",
        )
    finally:
        vars(thread)["_shutdown"] = was_closed
