"""Notes what the command uploads with `huggingface_hub`, as Trainer and every `push_to_hub` do.

An upload happens before the record is complete, and often from a temporary folder. So only the digests of its
files are noted, and it goes up as it would have without asrun. `launcher/uploaded.py` sends the record later.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial, wraps
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, NamedTuple

import msgspec

from asrun.instrument.evidence import guarded
from asrun.instrument.patch import Watch, watched
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.spool import SpoolFolder
from asrun_schema.manifest import PROVENANCE, SealedFile
from asrun_schema.probe_evidence.base import HUB_UPLOADS
from asrun_verify.record.file_roles import is_weights, role_of

UPLOADS = "uploads"
"""The start of the name of the files in a spool folder that list the uploads."""


class Branch(NamedTuple):
    """A branch of a repository on a hub. The revision is None for the main one."""

    endpoint: str
    repository: str
    revision: str | None


class Upload(msgspec.Struct):
    """One upload that succeeded. Its paths are those in the repository."""

    added: list[SealedFile] = []
    deleted: list[str] = []
    """The patterns of the paths that it deleted."""
    roots: list[str] = []
    """The folders that it put trained weights under, each with a final slash. The top is the empty string."""
    source: str | None = None
    """The local folder that was uploaded."""
    branch: Branch | None = None
    time: float = 0.0
    is_record: bool = False
    """Whether this is asrun's own attempt to send the record of all the uploads before it."""


class _Calls(threading.local):
    is_inside = False
    """Whether this thread is in an upload, which may make further calls."""


class HubClient(NamedTuple):
    """The `HfApi` that made an upload, and the token that the call was given."""

    api: Any
    token: str | bool | None


class Uploads(Watcher):
    """Holds what this process needs to send the record after its uploads."""

    def __init__(self) -> None:
        self.calls = _Calls()
        self.clients: dict[Branch, HubClient] = {}
        """The client of each branch that was uploaded to. Clients and tokens are never written down."""

    def hooks(self) -> Sequence[Hook]:
        return [Hook("huggingface_hub.hf_api", _install, [HUB_UPLOADS])]


def _install(module: ModuleType) -> None:
    """Wrap the methods as they are looked up, so that a subclass or another library's patch is seen too."""
    look_up = module.HfApi.__getattribute__

    def looking_up(api: Any, name: str) -> Any:
        found = look_up(api, name)
        if name == "upload_folder":
            found = _without_the_spool(found)
        return watched(found, partial(_CALLS[name], api), HUB_UPLOADS) if name in _CALLS else found

    module.HfApi.__getattribute__ = looking_up
    vars(module).update({name: getattr(module.api, name) for name in _CALLS})


def _without_the_spool(upload_folder: Callable[..., Any]) -> Callable[..., Any]:
    """Make an upload of the whole working directory leave out the spool, which is not fit to publish."""

    @wraps(upload_folder)
    def uploading(*args: Any, **options: Any) -> Any:
        with guarded(HUB_UPLOADS):
            folder, spool_folder = (
                Path(options["folder_path"]).expanduser().resolve(),
                SpoolFolder.inherited(),
            )
            if spool_folder and folder in spool_folder.path.parent.parents:
                ignored, spool = (
                    options.get("ignore_patterns") or [],
                    spool_folder.path.parent.relative_to(folder),
                )
                options["ignore_patterns"] = [
                    *([ignored] if isinstance(ignored, str) else ignored),
                    f"{spool}/*",
                ]
        return upload_folder(*args, **options)

    return uploading


def _uploading_folder(api: Any, *, repo_id: str, folder_path: Any, **options: Any) -> Watch:
    folder = Path(folder_path).expanduser().resolve()
    return _uploading(api, repo_id, options, partial(_of_folder, folder, options))


def _committing(api: Any, repo_id: str, operations: Any, **options: Any) -> Watch | None:
    """Watch a commit, unless its operations come from a generator, which looking would use up."""
    is_listed = isinstance(operations, (list, tuple))
    return _uploading(api, repo_id, options, partial(_of_commit, operations)) if is_listed else None


def _uploading(api: Any, repository: str, options: dict[str, Any], look: Callable[[bool], Upload]) -> Watch:
    """Note an upload of a model once it has succeeded. `look` lists its files, before they can change."""
    uploads, spool_folder = SESSION.watcher(Uploads), SpoolFolder.inherited()
    if uploads.calls.is_inside or spool_folder is None or options.get("repo_type") not in (None, "model"):
        return
    # A background upload is hashed by the client's own thread, just before its turn.
    has_trained, in_background = spool_folder.has_trained(), options.get("run_as_future")
    seen = api.run_as_future(look, has_trained) if in_background else look(has_trained)

    def note(result: Any) -> None:
        with guarded(HUB_UPLOADS):
            if isinstance(result, Future) and (result.cancelled() or result.exception()):
                return
            commit, upload = (each.result() if isinstance(each, Future) else each for each in (result, seen))
            revision = getattr(commit, "pr_revision", None) or options.get("revision")
            upload.branch = Branch(str(api.endpoint), repository, None if revision == "main" else revision)
            upload.time = time.time()
            uploads.clients[upload.branch] = HubClient(api, options.get("token"))
            if upload.added or upload.deleted:
                spool_folder.append(UPLOADS, upload)

    uploads.calls.is_inside = True
    try:
        result = yield
    finally:
        uploads.calls.is_inside = False
    if isinstance(result, Future):
        result.add_done_callback(note)
    else:
        note(result)


def _is_wanted(path: str, has_trained: bool) -> bool:
    """Tell whether a file is worth hashing. Weights that go up before any training get no record."""
    return PROVENANCE not in PurePosixPath(path).parts[:-1] and (has_trained or not is_weights(path))


def _of_folder(folder: Path, options: dict[str, Any], has_trained: bool) -> Upload:
    from huggingface_hub.utils import filter_repo_objects

    from asrun.publishing.open_logs import open_logs
    from asrun_verify.record.seal import take_seal
    from asrun_verify.storage.parts import Part
    from asrun_verify.storage.scan import Scanner
    from asrun_verify.storage.tree import LocalTree

    whole, prefix = LocalTree(folder), _as_prefix(options.get("path_in_repo") or "")
    patterns = {name: options.get(name) for name in ("allow_patterns", "ignore_patterns")}
    paths = [path for path in filter_repo_objects(whole.sizes, **patterns) if _is_wanted(path, has_trained)]
    tree = Part(whole, dict(zip(paths, paths, strict=True)))
    files = take_seal(Scanner(tree), growing=open_logs(folder, tree)).files
    deleted = options.get("delete_patterns") or []
    return Upload(
        [msgspec.structs.replace(file, path=prefix + file.path) for file in files],
        [prefix + pattern for pattern in ([deleted] if isinstance(deleted, str) else deleted)],
        [prefix] * any(map(is_weights, paths)),
        str(folder),
    )


def _of_commit(operations: list[Any], has_trained: bool) -> Upload:
    upload = Upload()
    for operation in operations:
        path = operation.path_in_repo
        if hasattr(operation, "is_folder"):
            upload.deleted.append(f"{_as_prefix(path)}*" if operation.is_folder else path)
        elif hasattr(operation, "upload_info") and _is_wanted(path, has_trained):
            facts = operation.upload_info
            upload.added.append(SealedFile(path, facts.size, facts.sha256.hex(), role_of(path)))
            upload.roots += [path[: path.rfind("/") + 1]] * is_weights(path)
    return upload


def _as_prefix(folder: str) -> str:
    return "".join(f"{part}/" for part in PurePosixPath(folder.strip("/")).parts)


def _noted(spool_folder: SpoolFolder) -> list[Upload]:
    uploads = (msgspec.json.decode(line, type=Upload) for line in spool_folder.lines(UPLOADS))
    return sorted(uploads, key=lambda upload: upload.time)


def has_uploaded_weights(spool_folder: SpoolFolder) -> bool:
    return any(upload.roots for upload in _noted(spool_folder))


def unsent(spool_folder: SpoolFolder) -> dict[Branch, list[Upload]]:
    """Give all the uploads, oldest first, of each branch that has trained weights and lacks their record."""
    by_branch: dict[Branch, list[Upload]] = {}
    for upload in _noted(spool_folder):
        if upload.branch:
            by_branch.setdefault(upload.branch, []).append(upload)
    return {
        branch: found
        for branch, found in by_branch.items()
        if not found[-1].is_record and any(upload.roots for upload in found)
    }


_CALLS: dict[str, Callable[..., Watch | None]] = {
    "upload_folder": _uploading_folder,
    "create_commit": _committing,
}
