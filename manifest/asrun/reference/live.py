"""Takes the outputs of a live model that has just been saved, and those of its base."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from asrun.reference.harmless import require_harmless, unnoticed
from asrun.reference.loading import load_base
from asrun.reference.predicting import add_base, core_of, take_outputs
from asrun_schema.probe_evidence.replay import ReferenceInputs, ReferenceOutputs
from asrun_verify.errors import Unobserved

_SMALL_MODEL = 1 << 28
"""A second copy of a model with fewer parameters than this is loaded whatever was trained."""
_NEARLY_ALL = 0.9
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""LoRA's other initialisations, such as PiSSA, take a part of the base into the adapter."""


def live_outputs(model: Any, inputs: ReferenceInputs | None, folders: list[Path]) -> ReferenceOutputs:
    """Run the model, and its base if that is at hand. Raises `Unobserved` where that could do harm."""
    require_harmless(model)
    if any(vars(module).get("merged_adapters") for module in model.modules()):
        raise Unobserved("the adapter was merged into the live model")
    with unnoticed(model):
        outputs = take_outputs(model, inputs)
        with suppress(Exception):  # `replay` can still load the base.
            if _is_base_without_adapter(model):
                with model.disable_adapter():
                    add_base(outputs, model, inputs)
            elif _has_room_for_a_copy(model) and (source := _base_of(model, folders)):
                revision = getattr(core_of(model).config, "_commit_hash", None)
                base = load_base(model, source, local_files_only=True, revision=revision)
                add_base(outputs, base, inputs)
    return outputs


def _is_base_without_adapter(model: Any) -> bool:
    """Tell whether switching the adapter off gives the base, because nothing else was trained."""
    if not hasattr(type(model), "disable_adapter"):
        return False
    return all(
        getattr(config, "bias", "none") == "none"
        and getattr(config, "init_lora_weights", True) in _KEEP_THE_BASE
        for config in model.peft_config.values()
    )


def _has_room_for_a_copy(model: Any) -> bool:
    """Tell whether the model is small, or so much of it was trained that a copy fits where the gradients lay."""
    parameters = list(model.parameters())
    size = sum(p.numel() for p in parameters)
    freed = sum(p.numel() for p in parameters if p.requires_grad and p.grad is None)
    return len({p.device for p in parameters}) == 1 and (size < _SMALL_MODEL or freed > _NEARLY_ALL * size)


def _base_of(model: Any, folders: list[Path]) -> str | None:
    """Name what the model was loaded from, unless it was built anew or has been saved over that."""
    source = str(core_of(model).name_or_path)
    is_replaced = os.path.isdir(source) and Path(source).resolve() in folders
    return source if source and not is_replaced else None
