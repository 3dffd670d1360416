"""Decides which of several trainings of one command made the saved weights: folds, a search's trials, or
stages.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from asrun_schema.manifest import COMMAND_LINE, Field, Manifest, Source
from asrun_schema.values import pack
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.saved_models import SavedModel
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import Unobserved
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.saved_weights import exported_models, newest_checkpoints
from asrun_verify.tensors.trained_model import Relation, TrainedModel, relation, trained_model


def siblings_of_last(manifest: Manifest) -> list[int]:
    """Return the places of the command's other trainings. Later ones have the first one's id with `.2`,
    `.3`...
    """
    launches = manifest.launches
    commands = [launch.id.partition(".")[0] for launch in launches]
    resumed = {launch.continues for launch in launches}
    return [
        at
        for at, launch in enumerate(launches[:-1])
        if commands[at] == commands[-1] and launch.id not in resumed
    ]


def choose(trainings: list[LaunchContext], files: Files) -> list[LaunchContext]:
    """Choose the trainings to judge. The last of them is the one that the directory's logs and arguments
    belong to.
    """
    models: dict[int, TrainedModel] = {}
    for each in trainings:
        with suppress(Unobserved):
            if model := trained_model(each.record, each.siblings):
                models[id(each)] = model
    if id(trainings[-1]) not in models:
        return trainings[-1:]
    trainings = [each for each in trainings if id(each) in models]
    for saved in exported_models(files) or newest_checkpoints(files):
        if maker := _maker(saved, [(each, models[id(each)]) for each in trainings]):
            maker.own_models.append(saved)
    last, judged = trainings[-1], [each for each in trainings if each.own_models]
    # The last training may go unsaved as a search's trial, but not as the last stage of what was saved.
    if not last.own_models and any(models[id(last)].continues(models[id(each)]) for each in judged):
        judged.append(last)
    judged = judged or [max(reversed(trainings), key=lambda each: _trained_elements(models[id(each)]))]
    for each in judged:
        each.shared_files = files
    home = Directory(files).home
    at_home = [each for each in judged if each is last or any(_lies_in(m, home) for m in each.own_models)]
    primary = (at_home or judged)[-1]
    return [*(each for each in _with_stages(judged, trainings, models) if each is not primary), primary]


def _lies_in(model: SavedModel, folder: str) -> bool:
    return model.path[: model.path.rfind("/") + 1] == folder


def _trained_elements(model: TrainedModel) -> int:
    """Count the elements that a training updated.

    The largest training is the main one, and not a calibration or a probe after it.
    """
    return sum(math.prod(each.shape) for each in model.parameters if "t" in each.role)


def _maker(saved: SavedModel, trainings: list[tuple[LaunchContext, TrainedModel]]) -> LaunchContext | None:
    """Find the training that made a saved model: by its content, or else as the last training of such a model
    that saved to its place.
    """
    ranked = []
    for index, (_, model) in enumerate(trainings):
        found = relation(model, saved)
        ranked.append((found * (found >= Relation.ON_PATH), bool(found) and model.saved_to(saved), index))
    *evidence, index = max(ranked)
    return trainings[index][0] if any(evidence) else None


def _with_stages(
    judged: list[LaunchContext], trainings: list[LaunchContext], models: dict[int, TrainedModel]
) -> list[LaunchContext]:
    """Add the earlier stages of each training. The command's own settings may be meant for the last stage
    only.
    """
    chosen = {id(each) for each in judged}
    for index, stage in reversed(list(enumerate(trainings))):
        later = (models[id(each)] for each in trainings[index + 1 :] if id(each) in chosen)
        if any(model.builds_on(models[id(stage)]) for model in later):
            chosen.add(id(stage))
            stage.fields = list(_own_fields(stage))
    return [each for each in trainings if id(each) in chosen]


def _own_fields(stage: LaunchContext) -> Iterator[Field]:
    """Yield a stage's fields. In place of a flag or a config's key, it gives what the stage's own arguments
    had under that name.
    """
    for field in stage.fields:
        if field.source.sha256 is None and field.source.where != COMMAND_LINE:
            yield field
        elif resolved := stage.resolved.get(field.name):
            value, where = resolved[0]
            yield msgspec.structs.replace(field, value=pack(value), source=Source(where))
