"""Reads back the models that a directory holds, among which a launch's trained model must be."""

import re

from asrun_verify.artifacts.saved_models import SavedModel, may_hold_weights, saved_models
from asrun_verify.record.file_roles import role_of
from asrun_verify.storage.parsed_files import Files

_MOST_FILES = 500
_MOST_CHECKPOINT_FILES = 24


def exported_models(files: Files) -> list[SavedModel]:
    """Read back the models that lie outside checkpoints. Of very many files, only the largest are read."""
    paths = [path for path in files.tree.sizes if role_of(path) == "shipped" and may_hold_weights(path)]
    paths.sort(key=lambda path: -files.tree.sizes[path])
    return saved_models(files, sorted(paths[:_MOST_FILES]))


def newest_checkpoints(files: Files) -> list[SavedModel]:
    """Read back the newest checkpoints, oldest first. They stand in where a run exported nothing."""
    paths = [path for path in files.tree.sizes if role_of(path) == "checkpoint" and may_hold_weights(path)]
    paths.sort(key=lambda path: ("last" in path, [int(number) for number in re.findall(r"\d{1,12}", path)]))
    return saved_models(files, paths[-_MOST_CHECKPOINT_FILES:])
