"""Tells the files that asrun wrote in a `provenance/` folder from those that the user keeps there."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from asrun_schema.codec import Malformed, TooNew, decode_manifest
from asrun_schema.manifest import PROVENANCE, Manifest
from asrun_verify.errors import CannotJudge

_CARRIED = re.compile(r"ancestors/([0-9a-f]{16}|notes/[0-9a-f]{64})/.*")
_OTHERS = re.compile(r"steps/\d{8}T\d{6}Z-[0-9a-f]{6}/.*|manifest\.(unreadable|replaced)-\w+\.json|.*\.asrun")


def require_room(provenance: Path) -> None:
    """Raise `CannotJudge` if a file of the user's lies where the manifest would be written."""
    manifest = provenance / "manifest.json"
    if provenance.is_file():
        raise CannotJudge(f"the file {PROVENANCE} is not asrun's, and lies where the record belongs")
    if manifest.is_file() and not is_of_asrun(manifest):
        raise CannotJudge(f"{PROVENANCE}/manifest.json is not asrun's, and lies where the record belongs")


def is_of_asrun(manifest: Path) -> bool:
    with suppress(OSError):
        return b"asrun-manifest" in manifest.read_bytes()
    return False


def manifest_in(provenance: Path) -> Manifest | None:
    """Read the manifest in this folder. Returns None if there is none, or if it cannot be read."""
    with suppress(OSError, Malformed, TooNew):
        return decode_manifest((provenance / "manifest.json").read_bytes())
    return None


def files_of_record(provenance: Path) -> list[Path]:
    """List the evidence files that the manifest in this folder names, and last the manifest itself."""
    if (manifest := manifest_in(provenance)) is None:
        return []
    evidence = (path for launch in manifest.launches for path in launch.evidence)
    inside = (path.removeprefix(f"{PROVENANCE}/") for path in evidence if path.startswith(f"{PROVENANCE}/"))
    return [provenance / path for path in (*inside, "manifest.json")]


def carried_files(provenance: Path) -> list[Path]:
    """List the files of the ancestors' records and notes in this folder."""
    return [provenance / path for path in _files_in(provenance) if _CARRIED.fullmatch(path)]


def sort_files(provenance: Path) -> tuple[list[Path], list[Path]]:
    """List all of asrun's files in this folder, with the manifest last, and then the user's."""
    record, paths = files_of_record(provenance), _files_in(provenance)
    others = [provenance / path for path in paths if _CARRIED.fullmatch(path) or _OTHERS.fullmatch(path)]
    own = [*others, *record] if record else []
    return own, sorted({provenance / path for path in paths} - set(own))


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()]


def remove(files: Iterable[Path], provenance: Path) -> None:
    """Delete these files of a record, and the folders inside `provenance` that this leaves empty."""
    for path in files:
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in path.parents[: path.parents.index(provenance)]:
                folder.rmdir()
