"""Describes the checkpoint that a recipe was written for."""

import os

import msgspec

from asrun_verify.notes.store import Location
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors import model_identity
from asrun_verify.tensors.model_identity import Checkpoint
from asrun_verify.values.plain_data import publishable


def checkpoint_of(
    place: Location,
    *,
    architecture: str | None = None,
    mixture: bool | None = None,
    parameters: float | None = None,
) -> Checkpoint:
    """Describe a checkpoint. What its folder shows outranks what the caller says of it."""
    said = {"architecture": architecture, "mixture": mixture, "parameters": parameters and int(parameters)}
    if os.path.isdir(place):
        model = model_identity.of_directory(Files(open_tree(place)))
    else:
        model = Checkpoint(publishable(os.fspath(place)))
    return msgspec.structs.replace(model, **{k: v for k, v in said.items() if getattr(model, k) is None})
