"""Finds the records of a place that has none itself: those in folders below it, or the one around it."""

import os
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from asrun_schema.manifest import MANIFEST_PATH, PROVENANCE, Manifest
from asrun_schema.probe_evidence.chain import Input
from asrun_verify.errors import CannotJudge
from asrun_verify.record.evidence import typed
from asrun_verify.record.file_roles import is_weights, role_of
from asrun_verify.record.later_steps import later_steps, older_models
from asrun_verify.record.launches import read_launches, read_manifest
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.tree import Tree, is_url


class Nearby(NamedTuple):
    records: list[Tree]
    has_own_model: bool = False
    """Whether the place holds weights that need an audit of their own, besides the records' verdicts."""
    uncovered: str | None = None
    """The file that was named, if the record beside it does not list it."""
    file: str | None = None
    """The file that was named, if it does. It is judged with the step that made it."""


def records_near(tree: Tree) -> Nearby:
    if MANIFEST_PATH in tree.sizes or MANIFEST_PATH in tree.refused:
        return Nearby([])
    return _below(tree) or _around(tree) or Nearby([])


def records_inside(tree: Tree, judged: Container[str]) -> list[str]:
    """List the recorded folders inside a recorded one, without checkpoints and those already judged."""
    folders = (
        each for each in _recorded_folders(tree) if each not in judged and role_of(each) != "checkpoint"
    )
    own = (each for each in folders if b"asrun-manifest" in tree.head(each + MANIFEST_PATH, 4096))
    return [_location(tree, folder) for folder in _outermost(set(own))]


def _recorded_folders(tree: Tree) -> set[str]:
    found = {path.removesuffix(MANIFEST_PATH) for path in tree.sizes if path.endswith(f"/{MANIFEST_PATH}")}
    return {folder for folder in found if f"/{PROVENANCE}/" not in f"/{folder}"}


def _outermost(folders: set[str]) -> tuple[str, ...]:
    return tuple(sorted(f for f in folders if not any(f.startswith(other) for other in folders - {f})))


def _location(tree: Tree, folder: str) -> str:
    top = tree.location if is_url(tree.location) else tree.name
    return f"{top.rstrip('/')}/{folder.rstrip('/')}"


def _below(tree: Tree) -> Nearby | None:
    if not (outermost := _outermost(_recorded_folders(tree))):
        return None
    outside = (path for path in tree.sizes if not path.startswith(outermost))
    return Nearby(
        [open_tree(_location(tree, folder)) for folder in outermost],
        any(is_weights(path) and role_of(path) == "shipped" for path in outside),
    )


def _around(tree: Tree) -> Nearby | None:
    """Find the record that covers a file, or that has sealed the model in a folder."""
    if (found := _enclosing(tree)) is None:
        return None
    outer, inner = found
    manifest = (read_manifest(outer) or [None])[0]
    seal = manifest.seal if manifest else None
    sealed = {file.path: file.role for file in seal.files} if seal else {}
    if not tree.only:
        shipped = (path for path, role in sealed.items() if role == "shipped" and is_weights(path))
        return Nearby([outer], True) if any(path.startswith(f"{inner}/") for path in shipped) else None
    if inner == MANIFEST_PATH:
        return Nearby([outer])
    if seal and inner in later_steps(outer, seal)[1]:
        return Nearby([outer], file=inner)
    if manifest and inner in sealed:
        return None if _has_no_maker(inner, manifest, outer) else Nearby([outer], file=inner)
    return Nearby([outer], uncovered=inner if seal else None) if "/" not in inner else None


def _has_no_maker(path: str, manifest: Manifest, tree: Tree) -> bool:
    """Tell whether a sealed model lay in the directory before its run, and no earlier record made it."""
    records = [record for _, record in read_launches(manifest, tree).records] if is_weights(path) else []
    inputs = (one.value for record in records for one in record.seen.get(Input.name, []))
    return path in older_models(records) and not any(path in typed(each, Input).kept for each in inputs)


def _enclosing(tree: Tree) -> tuple[Tree, str] | None:
    """Find the nearest recorded folder above, and the path from there. In a bucket it looks one level up."""
    if is_url(tree.location):
        folder, _, name = tree.location.rpartition("/")
        with suppress(CannotJudge):
            if tree.only and open_tree(f"{folder}/{MANIFEST_PATH}").sizes:
                return open_tree(folder), name
        return None
    place = Path(tree.location)
    for above in (above for above in place.parents if os.path.isfile(above / MANIFEST_PATH)):
        shown = above if os.path.isabs(tree.name) else os.path.relpath(above)
        return open_tree(shown), place.relative_to(above).as_posix()
    return None
