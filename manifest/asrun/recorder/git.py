"""Asks git about a checkout. A failure is "unknown", never "clean"."""

import hashlib
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from asrun.recorder.user_code import Owner, owner_of
from asrun_schema.manifest import Code
from asrun_verify.values.plain_data import publishable

TIMEOUT = 20.0
MOST_CHANGED = 200
_LARGEST_UNTRACKED = 1 << 20
_MOST_READ = 5000
"""Beyond this many untracked files, those that are not Python source count by their names and sizes."""


class GitFailed(Exception):
    """git is absent, refused, or took too long."""


def _git(folder: Path | str, *words: str, feed: bytes = b"", allowed: int = 0) -> bytes:
    environment = os.environ | {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
    try:
        done = subprocess.run(
            ["git", *words], cwd=folder, env=environment, input=feed, capture_output=True, timeout=TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise GitFailed(f"git {words[0]} took over {TIMEOUT:g} s") from None
    except OSError as error:
        raise GitFailed(f"git could not be run: {error.strerror}") from None
    if done.returncode not in (0, allowed):
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0].removeprefix("fatal: ")
        raise GitFailed(publishable(f"git {words[0]}: {cause or f'exit status {done.returncode}'}"))
    return done.stdout


def _paths(output: bytes) -> list[str]:
    return [os.fsdecode(path) for path in output.split(b"\0") if path]


def sample(folders: Iterable[Path], outputs: Iterable[Path] = ()) -> tuple[Code, Path | None]:
    """Return the state and root of the first folder that is in a checkout. `outputs` do not make it dirty."""
    reason = "no folder to look in"
    for folder in folders:
        try:
            root = Path(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel").rstrip(b"\r\n"))).resolve()
            commit = _git(root, "rev-parse", "--verify", "HEAD").decode().strip()
        except GitFailed as error:
            reason = str(error)
            continue
        try:
            return _state(root, commit, [path for path in outputs if root in path.parents]), root
        except GitFailed as error:
            return Code("unknown", commit, reason=str(error)), root
    return Code("unknown", reason=reason), None


def _state(root: Path, commit: str, outputs: list[Path]) -> Code:
    scope = ["--", ".", *(f":(exclude,literal){path.relative_to(root).as_posix()}" for path in outputs)]
    diff = ["diff", "--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", commit]
    modified = _paths(_git(root, *diff, "--name-only", "-z", *scope))
    listing = _paths(_git(root, "ls-files", "--others", "--exclude-standard", "-z", *scope))
    untracked = _without_caches(root, listing)
    if not modified and not untracked:
        return Code("clean", commit)
    digest = hashlib.sha256(_git(root, *diff, "--binary", "--full-index", *scope))
    for place, path in enumerate(untracked):
        summary = _summary(root / path, place < _MOST_READ or path.endswith(".py"))
        digest.update(os.fsencode(path) + b"\0" + summary + b"\0")
    return Code(
        "dirty", commit, digest.hexdigest(), [publishable(p) for p in (modified + untracked)[:MOST_CHANGED]]
    )


def _without_caches(root: Path, paths: list[str]) -> list[str]:
    """Leave out bytecode, the modules that a library generated, and the empty lock files beside those."""
    generated = {p for p in paths if p.endswith(".py") and owner_of(str(root / p)) is Owner.GENERATED}
    caches = tuple({path.rpartition("/")[0] + "/" for path in generated})
    return [
        path
        for path in paths
        if "__pycache__/" not in path
        and path not in generated
        and not (path.startswith(caches) and "lock" in path and _summary(root / path, False) == b"0")
    ]


def _summary(path: Path, may_read: bool) -> bytes:
    """Digest a changed file. A large untracked file is data or output, and counts by its size."""
    try:
        size = path.stat().st_size
        small = may_read and path.is_file() and size <= _LARGEST_UNTRACKED
        return hashlib.sha256(path.read_bytes()).digest() if small else str(size).encode()
    except OSError:
        return b"unreadable"


def blob_ids(data: bytes, commit: str) -> list[str]:
    """Return the ids that git could have given these bytes: as they are, and with CRLF turned into LF."""
    algorithm = "sha256" if len(commit) == 64 else "sha1"
    forms = dict.fromkeys([data, data.replace(b"\r\n", b"\n")])
    return [
        hashlib.new(algorithm, b"blob %d\0%b" % (len(form), form), usedforsecurity=False).hexdigest()
        for form in forms
    ]


def committed(root: Path, commit: str, paths: Iterable[str]) -> dict[str, str | None]:
    """Return each path's blob id in the commit, or None. A path that is ignored and not committed is left
    out.
    """
    blobs: dict[str, str | None] = dict.fromkeys(paths)
    inner: set[str] = set()
    for entry in _paths(_git(root, "ls-tree", "-r", "-z", "--full-tree", commit)):
        details, _, path = entry.partition("\t")
        _, kind, object_id = details.split()
        if kind == "commit" and (inside := [name for name in blobs if name.startswith(path + "/")]):
            found = committed(root / path, object_id, [name[len(path) + 1 :] for name in inside])
            blobs = {name: blob for name, blob in blobs.items() if name not in inside}
            blobs |= {f"{path}/{name}": blob for name, blob in found.items()}
            inner.update(inside)
        elif path in blobs:
            blobs[path] = object_id
    if absent := [os.fsencode(path) for path, blob in blobs.items() if blob is None and path not in inner]:
        for path in _paths(_git(root, "check-ignore", "--stdin", "-z", feed=b"\0".join(absent), allowed=1)):
            del blobs[path]
    return blobs


def tracked(folder: Path) -> set[str]:
    """Return the absolute paths of the files under this folder that git tracks. Empty outside a checkout."""
    try:
        return {str(folder / path) for path in _paths(_git(folder, "ls-files", "-z"))}
    except GitFailed:
        return set()


def are_as_committed(paths: Iterable[str], commit: str | None) -> bool:
    try:
        return bool(commit) and not _git(Path.cwd(), "diff", "--name-only", str(commit), "--", *paths)
    except GitFailed:
        return False
