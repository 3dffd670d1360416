"""Finds the steps that added to a directory after it was sealed."""

import re
from typing import NamedTuple

from asrun_schema.manifest import ANCESTORS, MANIFEST_PATH, PROVENANCE, STEP_EVIDENCE, STEPS, Manifest, Seal
from asrun_verify.record.file_roles import holds_a_model
from asrun_verify.record.launches import read_manifest
from asrun_verify.storage.parts import Part
from asrun_verify.storage.tree import Tree


class LaterStep(NamedTuple):
    tree: Part
    """Its own files, with its record where a directory has its own."""
    manifest: Manifest
    digest: str
    folder: str
    """Of a step that is a directory inside this one. Otherwise empty."""
    new: frozenset[str] = frozenset()
    """Its files that the directory's own seal does not have."""
    rewritten: frozenset[str] = frozenset()
    """Its files that a newer step has written again, as each split's command may write one `meta.json`."""


def later_steps(tree: Tree, seal: Seal) -> tuple[list[LaterStep], set[str]]:
    """Find the steps, oldest first, and all the paths that they added.

    A step is left out once newer ones have written its model again, or else all of its files.
    """
    sealed = {file.path for file in seal.files}
    records = (path for path in tree.sizes if path.endswith("/manifest.json") and path not in sealed)
    found: list[LaterStep] = []
    for path in records:
        if re.fullmatch(rf"{STEPS}/[^/]+/manifest\.json", path):
            part, folder = Part.under(tree, path.removesuffix("manifest.json"), f"{PROVENANCE}/"), ""
        elif path.endswith(f"/{MANIFEST_PATH}") and not path.startswith(f"{PROVENANCE}/"):
            part = Part.under(tree, folder := path.removesuffix(MANIFEST_PATH))
        else:
            continue
        read = read_manifest(part)
        # Another training may lie inside, and is a run of its own.
        if read and read[0].seal and is_a_step(read[0]):
            found.append(LaterStep(part, *read, folder))
    steps, added, taken = [], set[str](), set[str]()
    for step in sorted(
        found, key=lambda step: step.manifest.seal.sealed if step.manifest.seal else 0, reverse=True
    ):
        assert step.manifest.seal
        files = [] if step.folder else [file for file in step.manifest.seal.files if file.role != "evidence"]
        own = {file.path for file in files}
        added |= step.tree.places | own
        rewritten = own & (taken | (sealed if seal.sealed > step.manifest.seal.sealed else set()))
        shipped = {file.path for file in files if file.role == "shipped"} or own
        if not own or (shipped - rewritten and not any(map(holds_a_model, rewritten))):
            tree_of_step = step.tree.with_files(sorted(own))
            steps.append(
                step._replace(tree=tree_of_step, new=frozenset(own - sealed), rewritten=frozenset(rewritten))
            )
        taken |= own
    return steps[::-1], added - sealed


def carried_record(tree: Tree, digest: str) -> Part:
    """Give the record with this manifest digest, among those that a directory carries, as a tree."""
    return Part.under(tree, f"{ANCESTORS}/{digest[:16]}/", f"{PROVENANCE}/")


def is_a_step(manifest: Manifest) -> bool:
    """Tell whether a manifest is that of a command which took no optimizer step."""
    return any(
        path.endswith(f"/{STEP_EVIDENCE}") for last in manifest.launches[-1:] for path in last.evidence
    )
