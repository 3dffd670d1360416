"""Reads back the models that a directory holds, among which a launch's trained model must be."""

import re

from asrun_verify.artifacts.saved_models import SavedModel, may_hold_weights, saved_models
from asrun_verify.context.sources import LaunchContext
from asrun_verify.record.file_roles import role_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.trained_model import is_lora, trained_model


def exported_models(files: Files) -> list[SavedModel]:
    """Read back the models that lie outside checkpoints."""
    paths = [path for path in files.tree.sizes if role_of(path) == "shipped" and may_hold_weights(path)]
    return saved_models(files, sorted(paths))


def is_another_runs_adapter(launch: LaunchContext, path: str) -> bool:
    """Tell whether the launch's command trained no LoRA adapter, and neither had nor saved this one."""
    trainings = [model for record in (launch.record, *launch.siblings) if (model := trained_model(record))]
    if not trainings or not launch.files or any(is_lora(p) for each in trainings for p in each.parameters):
        return False
    saved = saved_models(launch.files, [path])
    return bool(saved) and all(each.is_stranger_to(saved[0]) for each in trainings)


def newest_checkpoints(files: Files) -> list[SavedModel]:
    """Read back the checkpoints, oldest first. They stand in where a run exported nothing."""
    paths = [path for path in files.tree.sizes if role_of(path) == "checkpoint" and may_hold_weights(path)]
    paths.sort(key=lambda path: ("last" in path, [int(number) for number in re.findall(r"\d{1,12}", path)]))
    return saved_models(files, paths)
