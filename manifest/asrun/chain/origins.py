"""Finds, by content, the recorded model that some weights came from.

A copy is known by its digest. Weights that were loaded, cast or saved in another format are known by the
samples of their tensors, which survive that. The candidates are the records that the command names, and
those that lie near it.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from asrun.chain.carrying import Carrier
from asrun.chain.nearby import recorded_folders_near
from asrun.chain.shares import Share, behind
from asrun.chain.touched import Touched, record_around
from asrun.publishing.own_files import manifest_in
from asrun.recorder.content import content_of
from asrun_schema.manifest import PROVENANCE, STEPS, Manifest, SealedFile
from asrun_verify.artifacts import fingerprint
from asrun_verify.artifacts.saved_models import SavedTensor, may_hold_weights, saved_models
from asrun_verify.context.shards import join_shards
from asrun_verify.errors import CannotJudge, Unobserved, Unreadable
from asrun_verify.record.evidence import LaunchRecord
from asrun_verify.record.file_roles import holds_a_model, is_weights
from asrun_verify.record.later_steps import is_a_step
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.tree import LocalTree
from asrun_verify.tensors.trained_model import TrainedModel, trained_model

_FEWEST_ELEMENTS = 8
"""Smaller tensors may be equal by chance."""
_FIRST_LOOKS = 6
"""How many tensors of a model that merely lies near are tried, before all of them are."""


class Tensors(NamedTuple):
    """The samples and the shapes of the tensors whose origin is sought."""

    samples: frozenset[str]
    shapes: frozenset[tuple[int, ...]]

    @classmethod
    def at_the_start(cls, records: Iterable[LaunchRecord]) -> "Tensors":
        """Take those that these trainings began with. There are none if the weights were not seen."""
        found = [each for model in filter(None, map(_trained, records)) for each in model.parameters]
        return cls(frozenset(each.before for each in found), frozenset(tuple(each.shape) for each in found))


class _Candidate(NamedTuple):
    """The files of a folder that one seal lists, and that may hold a model."""

    folder: Path
    manifest: Manifest
    files: list[SealedFile]
    is_named: bool

    @property
    def began(self) -> float:
        return min((launch.identity.started for launch in self.manifest.launches), default=0.0)


class Origins:
    """Looks for the origins of one command's weights. Each is given as a path in a recorded folder."""

    def __init__(self, touched: Touched, carrier: Carrier) -> None:
        self._touched, self._carrier = touched, carrier
        self.tensors_in = cache(_telling_tensors)

    @cached_property
    def _candidates(self) -> list[_Candidate]:
        """List the named records first, and the oldest first: a later one with the same content is a copy."""
        touched = self._touched
        places = [*touched.suggested, *touched.given_to_programs, *touched.read_late]
        named = {record_around(path.resolve(), touched.here) for path in places} - {None}
        beside = {path.parent for path in touched.read if is_weights(path.name)}
        near = recorded_folders_near(touched.here, {*beside, *self._carrier.outputs})
        found = [
            _Candidate(folder, manifest, files, folder in named)
            for folder in dict.fromkeys([*filter(None, named), *near])
            for home in (folder / PROVENANCE, *(folder / STEPS).glob("*"))
            if (manifest := manifest_in(home)) and (files := _model_files(manifest))
        ]
        return sorted(found, key=lambda each: (not each.is_named, each.began))

    def of_copies(self, paths: Iterable[Path]) -> dict[Path, Path]:
        """Find the sealed file of which each of these is a copy. None is a copy of a file made after it."""
        paths = [path for path in paths if may_hold_weights(path.name)]
        by_size: dict[int, list[tuple[_Candidate, SealedFile]]] = {}
        for candidate in self._candidates if paths else []:
            for file in candidate.files:
                by_size.setdefault(file.size, []).append((candidate, file))
        found = {}
        for path in paths:
            with suppress(OSError):
                status = path.stat()
                alike = [
                    (c, file) for c, file in by_size.get(status.st_size, []) if c.began <= status.st_ctime
                ]
                digest = content_of(path).sha256 if alike else None
                for candidate, file in alike:
                    if file.sha256 == digest and self._has_made(candidate, file, path):
                        found[path] = candidate.folder / file.path
                        break
        return found

    def _has_made(self, candidate: _Candidate, file: SealedFile, copy: Path) -> bool:
        """Tell whether a file is a record's own work. A step that merely lies near may have left its base as
        it was."""
        share = self._maker(candidate.folder, file.path)
        if share is None or candidate.is_named or not (bases := _of_the_bases(share)):
            return share is not None
        tensors = self.tensors_in(copy)
        return not tensors or any(each.samples.isdisjoint(bases) for each in tensors)

    def tensors_of(self, paths: Iterable[Path]) -> Tensors:
        """Sample the tensors of some files, unless there is no record to which they could be traced."""
        found = [each for path in paths if self._candidates for each in self.tensors_in(path)]
        samples = frozenset(sample for each in found for sample in each.samples)
        return Tensors(samples, frozenset(each.shape for each in found))

    def of_tensors(self, sought: Tensors, known: list[Path], unrecorded: list[Path]) -> list[Path]:
        """Find the sealed files from which some of these tensors came.

        `known` are recorded files that the command read, which need no other origin for what they hold.
        `unrecorded` are the other files that it may have read. What such a file holds did not come from a
        record that is younger than it.
        """
        likely = [
            each for each in self._candidates if sought.samples and self._is_worth_reading(each, sought)
        ]
        left = set(sought.samples) - self._samples_in(known) if likely else set()
        found: list[Path] = []
        for in_part in (False, True):
            for candidate in (each for each in likely if each.is_named or not in_part):
                older = [path for path in unrecorded if _changed_at(path) < candidate.began]
                for paths in self._models_of(candidate):
                    if self._gave(candidate, paths, sought, left, older, in_part):
                        found += paths
                        left -= self._samples_in(paths)
        return found

    def _gave(
        self,
        candidate: _Candidate,
        paths: list[Path],
        sought: Tensors,
        left: set[str],
        older: list[Path],
        in_part: bool,
    ) -> bool:
        """Tell whether a saved model gave some of the tensors that are `left`.

        A training counts for the tensors that it changed, and not for those that it only passed on. Nor does
        a later step count for those that its trainings began with. Which others it changed is not known, so
        its whole model has to be there, unless `in_part`.
        """
        tensors = [each for path in paths for each in self.tensors_in(path)]
        matched = [each for each in tensors if each.samples & left]
        if not matched or not (share := self._maker(candidate.folder, _inside(candidate, paths[0]))):
            return False
        passed_on = Tensors.at_the_start(share.records[:1]).samples
        is_whole = all(each.samples & sought.samples for each in tensors if each.shape in sought.shapes)
        if not (passed_on or is_whole or in_part):
            return False
        elsewhere = (passed_on or _of_the_bases(share)) | self._samples_in(older)
        return any(each.samples.isdisjoint(elsewhere) for each in matched)

    def _maker(self, folder: Path, path: str) -> Share | None:
        shares = self._carrier.shares_in(folder)
        return shares.of(path) if shares else None

    def _samples_in(self, paths: Iterable[Path]) -> set[str]:
        return {sample for path in paths for each in self.tensors_in(path) for sample in each.samples}

    def _models_of(self, candidate: _Candidate) -> Iterator[list[Path]]:
        """Yield the files of each model that is as it was before the command, with checkpoints last."""
        models: dict[tuple[bool, str], list[Path]] = {}
        for file in candidate.files:
            path, is_checkpoint = candidate.folder / file.path, file.role == "checkpoint"
            if self._touched.is_older(path) and (not is_checkpoint or self._touched.points_into(path.parent)):
                models.setdefault((is_checkpoint, re.sub(r"-\d+-of-\d+", "", file.path)), []).append(path)
        return (models[key] for key in sorted(models))

    def _is_worth_reading(self, candidate: _Candidate, sought: Tensors) -> bool:
        """Try a few tensors, since a sweep may leave hundreds of other runs near."""
        if candidate.is_named:
            return True
        enough = all if is_a_step(candidate.manifest) else any
        looks = (_first_looks(max(paths, key=_size), sought) for paths in self._models_of(candidate))
        return any(found and enough(found) for found in looks)


def began_from(share: Share, sought: Tensors) -> bool | None:
    """Tell from a training's evidence alone whether these tensors are some that it saved. None is unknown."""
    models = list(filter(None, map(_trained, share.records)))
    if not (models and sought.samples):
        return None
    made = {
        each.after for model in models for each in model.changed if math.prod(each.shape) >= _FEWEST_ELEMENTS
    }
    made |= {sample for model in models for save in model.saves for sample in save.samples}
    return bool(sought.samples & made - {each.before for each in models[0].parameters})


def _of_the_bases(share: Share) -> frozenset[str]:
    """Sample the tensors that the trainings behind a step began with, which a merge may leave as they
    were."""
    earlier = behind(share) if is_a_step(share.maker.manifest) else ()
    return Tensors.at_the_start(record for each in earlier for record in each.records[:1]).samples


def _trained(record: LaunchRecord) -> TrainedModel | None:
    with suppress(Unobserved):
        join_shards(record)
        return trained_model(record)
    return None


def _model_files(manifest: Manifest) -> list[SealedFile]:
    """List the sealed files that may be models. A step that prepared data may have `.bin` files of tokens."""
    is_one = holds_a_model if is_a_step(manifest) else may_hold_weights
    files = manifest.seal.files if manifest.seal else []
    return [
        file for file in files if file.role in ("shipped", "checkpoint") and file.size and is_one(file.path)
    ]


def _telling_tensors(path: Path) -> list[SavedTensor]:
    """Sample a file's tensors, without those that any model may have, such as a norm's ones."""
    with suppress(CannotJudge):
        found = (
            each for model in saved_models(Files(LocalTree(path)), [path.name]) for each in model.tensors
        )
        return [e for e in found if math.prod(e.shape) >= _FEWEST_ELEMENTS and len(set(e.values)) > 1]
    return []


def _first_looks(path: Path, sought: Tensors) -> list[bool]:
    """Tell for a few matrices, from end to end of a file, whether they are among those that are sought."""
    from asrun_verify.tensors.source import StoredTensor, tensors_of_file

    if not is_weights(path.name):
        return []
    try:
        files = Files(LocalTree(path))
        stored = (e.tensor for e in tensors_of_file(files, path.name).values() if isinstance(e, StoredTensor))
        alike = [
            e for e in stored if len(e.shape) > 1 and e.shape in sought.shapes and fingerprint.is_float(e)
        ]
        with files.tree.open(path.name) as file:
            values = [fingerprint.values_of(file, e) for e in alike[:: -(len(alike) // _FIRST_LOOKS + 1)]]
    except (CannotJudge, Unobserved, Unreadable, OSError):
        return []
    return [not sought.samples.isdisjoint(fingerprint.samples_of(each)) for each in values]


def _inside(candidate: _Candidate, path: Path) -> str:
    return path.relative_to(candidate.folder).as_posix()


def _size(path: Path) -> int:
    return path.stat().st_size


def _changed_at(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_ctime
    return math.inf
