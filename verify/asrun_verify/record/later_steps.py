"""Finds the steps that added to a directory after it was sealed."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from asrun_schema.manifest import ANCESTORS, MANIFEST_PATH, PROVENANCE, STEP_EVIDENCE, STEPS, Manifest, Seal
from asrun_schema.probe_evidence.chain import ChainStep
from asrun_schema.probe_evidence.weights import OutputFiles
from asrun_verify.record.evidence import LaunchRecord, typed
from asrun_verify.record.file_roles import holds_a_model, other_models
from asrun_verify.record.launches import last_record, read_manifest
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

    @property
    def has_failed(self) -> bool:
        return bool(self.manifest.launches[-1].exit_code)


def later_steps(tree: Tree, seal: Seal) -> tuple[list[LaterStep], set[str]]:
    """Find the steps, oldest first, and all the paths that they added.

    A step is left out once newer ones have written its model again, or else all of its files. One that
    failed is also left out once its files have been deleted.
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
        is_cleared_away = step.has_failed and tree.sizes.keys().isdisjoint(shipped - rewritten)
        is_redone = is_cleared_away or not shipped - rewritten or any(map(holds_a_model, rewritten))
        if not own or not is_redone:
            tree_of_step = step.tree.with_files(sorted(own))
            steps.append(
                step._replace(tree=tree_of_step, new=frozenset(own - sealed), rewritten=frozenset(rewritten))
            )
        taken |= own
    if any(not step.folder for step in found):  # They put the records that they carry among the directory's.
        added |= {path for path in tree.sizes if path.startswith(f"{ANCESTORS}/")}
    return steps[::-1], added - sealed


def older_models(records: Sequence[LaunchRecord]) -> list[str]:
    """List the sealed files that were in a directory before these launches, and may be models."""
    steps = (typed(one.value, ChainStep) for each in records[:1] for one in each.seen.get(ChainStep.name, []))
    saves = [each.seen[OutputFiles.name][-1].value for each in records if OutputFiles.name in each.seen]
    of_a_training = (
        set.intersection(*(set(typed(each, OutputFiles).older) for each in saves)) if saves else ()
    )
    return sorted({*(path for step in steps for path in step.older), *of_a_training})


def models_beside_a_step(manifest: Manifest, tree: Tree) -> set[str]:
    """List the models that lay where a step wrote its own, and by which it is not judged."""
    files = manifest.seal.files if manifest.seal and is_a_step(manifest) else []
    models = {file.path for file in files if holds_a_model(file.path)}
    older = older_models([last_record(manifest, tree)]) if len(models) > 1 else []
    return other_models(older, models.difference(older))


def carried_record(tree: Tree, digest: str) -> Part:
    """Give the record with this manifest digest, among those that a directory carries, as a tree."""
    return Part.under(tree, f"{ANCESTORS}/{digest[:16]}/", f"{PROVENANCE}/")


def is_a_step(manifest: Manifest) -> bool:
    """Tell whether a manifest is that of a command which took no optimizer step."""
    return any(
        path.endswith(f"/{STEP_EVIDENCE}") for last in manifest.launches[-1:] for path in last.evidence
    )
