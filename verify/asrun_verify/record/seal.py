"""Takes a directory's seal, and compares a directory with one."""

import time
from bisect import bisect_left
from collections.abc import Container, Iterator

from asrun_schema.manifest import MANIFEST_PATH, Role, Seal, SealedFile
from asrun_verify.errors import CannotJudge
from asrun_verify.record.file_roles import artifact_id, is_byproduct, is_loaded_with, model_folders, role_of
from asrun_verify.storage.scan import SMALL, FileScan, Scanner, shares_the_pass
from asrun_verify.values.wording import listed
from asrun_verify.verdicts import Finding, Severity

OF_THE_HUB = ".gitattributes"
"""The Hub puts this file into every repository."""


def take_seal(
    scanner: Scanner, shipped_only: bool = False, growing: Container[str] = (), records: tuple[str, ...] = ()
) -> Seal:
    """Hash the files of a directory. Raises `CannotJudge` when one cannot be read whole.

    `growing` are files that are still written to. `records` are folders that hold the same command's record
    of an inner folder, and that so are no part of the artifact.
    """
    tree = scanner.tree
    roles: dict[str, Role] = {
        path: "evidence" if path.startswith(records) else role_of(path, path in growing)
        for path in tree.sizes
        if path != MANIFEST_PATH
    }
    if shipped_only:
        roles = {path: role for path, role in roles.items() if role == "shipped"} or roles
    logs = {path: [tree.sizes[path]] for path, role in roles.items() if role == "log"}
    files = []
    for path, scan in scanner.scan(roles, logs, whole=True).items():
        if scan.sha256 and (not scan.problem or _grew(scan, roles[path])):
            chunks = scan.chunks if len(scan.chunks) > 1 else []
            files.append(SealedFile(path, tree.sizes[path], scan.sha256, roles[path], chunks))
        elif not scan.skipped and roles[path] not in ("log", "checkpoint"):  # Those may be rotated away.
            raise CannotJudge(f"{tree.name}/{path}: {scan.problem}")
    return seal_of(files)


def seal_of(files: list[SealedFile]) -> Seal:
    return Seal("sha256", _id_of(files), time.time(), files)


def _grew(scan: FileScan, role: str) -> bool:
    """Tell whether a file is a log that only grew.

    A log may be written to while it is read, as long as its sealed part was all there.
    """
    return role == "log" and bool(scan.sha256)


def _id_of(files: list[SealedFile]) -> str:
    return artifact_id((file.path, file.sha256, file.role) for file in files)


def check_seal(seal: Seal, scanner: Scanner, whole: bool = False) -> list[Finding]:
    """Tell changed, missing and added files apart. Every sealed byte is read, but for `--quick`."""
    sizes = scanner.tree.sizes
    readable = [file for file in seal.files if _may_be_intact(file, sizes.get(file.path, -1))]
    # An upload, or another producer, may seal tensors with no chunks. The scan cuts such a file anyway.
    uncut = {file.path for file in readable if not file.chunks and shares_the_pass(file.path)}
    ends = {
        file.path: [chunk.end for chunk in file.chunks] or [file.size]
        for file in readable
        if file.chunks or file.role == "log" or file.size > SMALL
    }
    scans = scanner.scan(sorted(uncut), whole=True) if uncut else {}
    scans |= scanner.scan((file.path for file in readable if file.path not in uncut), ends, whole)
    findings = [found for file in seal.files if (found := _compare(file, scans.get(file.path), scanner))]
    findings += _added(seal, sizes)
    if _id_of(seal.files) != seal.artifact_id:
        message = "the artifact id does not follow from the sealed files"
        findings.append(Finding("manifest-altered", "error", message, path=MANIFEST_PATH))
    return findings


def _may_be_intact(file: SealedFile, size: int) -> bool:
    return size == file.size or (file.role == "log" and size > file.size)


def _compare(file: SealedFile, scan: FileScan | None, scanner: Scanner) -> Finding | None:
    if scan is not None and not scan.problem and not file.chunks and scan.sha256 == file.sha256:
        return None
    path, tree = file.path, scanner.tree
    severity: Severity = "warning" if file.role == "card" or is_byproduct(path) else "error"
    if path not in tree.sizes:
        if file.role == "checkpoint" and path not in tree.refused:
            return None
        severity = "warning" if file.role == "log" and path not in tree.refused else severity
        return Finding(
            "file-missing", severity, f"{path} was sealed, and is {tree.refused.get(path, 'gone')}", path=path
        )
    if scan is None:
        change = f"{file.size:,} bytes became {tree.sizes[path]:,}"
    elif scan.skipped:
        return None
    elif scan.problem and not _grew(scan, file.role):
        return Finding("file-unreadable", "error", f"{path} cannot be checked: {scan.problem}", path=path)
    elif scan.sha256 in (None, file.sha256) and (scan.chunks == file.chunks if file.chunks else scan.sha256):
        return None
    else:
        change = _locate(file, scan)
    return Finding("file-changed", severity, f"{path} changed after the seal: {change}", path=path)


def _locate(file: SealedFile, scan: FileScan) -> str:
    if not file.chunks or scan.chunks == file.chunks:
        return "its digest differs"
    tensors = sorted((one.tensor.end, one.tensor.start, one.tensor.name) for one in scan.tensors)
    places, start = [], 0
    for sealed, now in zip(file.chunks, scan.chunks, strict=True):
        if sealed != now:
            at = bisect_left(tensors, (sealed.end,))
            inside = at < len(tensors) and tensors[at][1] <= start
            places.append(f"tensor {tensors[at][2]}" if inside else f"bytes {start:,} to {sealed.end:,}")
        start = sealed.end
    return "in " + listed(dict.fromkeys(places))


def _added(seal: Seal, sizes: dict[str, int]) -> Iterator[Finding]:
    added = sorted(sizes.keys() - {file.path for file in seal.files} - {MANIFEST_PATH, OF_THE_HUB})
    folders = model_folders(seal.files) if added else ()
    for path in added:
        if is_loaded_with(path, folders):
            yield Finding(
                "file-added", "error", f"{path} was added after the seal, and a loader reads it", path=path
            )
        else:
            yield Finding("file-added", "warning", f"{path} was added after the seal", path=path)
