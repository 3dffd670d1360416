"""Finds the records of a place that has none itself: those in folders below it, or the one around it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from asrun_schema.manifest import MANIFEST_PATH, PROVENANCE
from asrun_verify.errors import CannotJudge
from asrun_verify.record.file_roles import is_weights, role_of
from asrun_verify.record.later_steps import later_steps
from asrun_verify.record.launches import read_manifest
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.tree import Tree, is_url


class Nearby(NamedTuple):
    records: list[Tree]
    has_own_model: bool = False
    """Whether the place holds weights that need an audit of their own, besides the records' verdicts."""
    uncovered: str | None = None
    """The file that was named, if the record beside it does not list it."""


def records_near(tree: Tree) -> Nearby:
    if MANIFEST_PATH in tree.sizes or MANIFEST_PATH in tree.refused:
        return Nearby([])
    return _below(tree) or _around(tree) or Nearby([])


def _below(tree: Tree) -> Nearby | None:
    found = {path.removesuffix(MANIFEST_PATH) for path in tree.sizes if path.endswith(f"/{MANIFEST_PATH}")}
    found = {folder for folder in found if f"/{PROVENANCE}/" not in f"/{folder}"}
    outermost = tuple(sorted(f for f in found if not any(f.startswith(other) for other in found - {f})))
    if not outermost:
        return None
    top = tree.location if is_url(tree.location) else tree.name
    outside = (path for path in tree.sizes if not path.startswith(outermost))
    return Nearby(
        [open_tree(f"{top.rstrip('/')}/{folder.rstrip('/')}") for folder in outermost],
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
    if inner in sealed or inner == MANIFEST_PATH or (seal and inner in later_steps(outer, seal)[1]):
        return Nearby([outer])
    return Nearby([outer], uncovered=inner if seal else None) if "/" not in inner else None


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
