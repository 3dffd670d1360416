"""Takes the outputs of a live model that has just been saved, and those of its base."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from asrun.reference.harmless import require_harmless, unnoticed
from asrun.reference.loading import base_of, holds_its_base
from asrun.reference.predicting import add_base, core_of, take_outputs
from asrun_schema.probe_evidence.replay import ReferenceInputs, ReferenceOutputs
from asrun_verify.errors import Unobserved

_SMALL_MODEL = 1 << 28
"""A second copy of a model with fewer parameters than this is loaded whatever was trained."""
_NEARLY_ALL = 0.9


def live_outputs(model: Any, inputs: ReferenceInputs | None, folders: list[Path]) -> ReferenceOutputs:
    """Run the model, and its base if that is at hand. Raises `Unobserved` where that could do harm."""
    require_harmless(model)
    if any(vars(module).get("merged_adapters") for module in model.modules()):
        raise Unobserved("the adapter was merged into the live model")
    core = core_of(model)
    source, revision = str(core.name_or_path), getattr(core.config, "_commit_hash", None)
    is_still_there = source and Path(source).resolve() not in folders
    with unnoticed(model):
        outputs = take_outputs(model, inputs)
        if holds_its_base(model) or (is_still_there and _has_room_for_a_copy(model)):
            # If this fails, `replay` can still load the base.
            with (
                suppress(Exception),
                base_of(model, source, local_files_only=True, revision=revision) as base,
            ):
                add_base(outputs, base, inputs)
    return outputs


def _has_room_for_a_copy(model: Any) -> bool:
    """Tell whether the model is small, or a copy of it fits where its gradients lay."""
    parameters = list(model.parameters())
    size = sum(p.numel() for p in parameters)
    freed = sum(p.numel() for p in parameters if p.requires_grad and p.grad is None)
    return len({p.device for p in parameters}) == 1 and (size < _SMALL_MODEL or freed > _NEARLY_ALL * size)
