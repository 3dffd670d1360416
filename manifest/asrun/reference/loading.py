"""Gives the base of a trained model, so that the two can be run on the same inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asrun.reference.predicting import core_of, writes_text

_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""LoRA's other initialisations, such as PiSSA, take a part of the base into the adapter."""


def holds_its_base(model: Any) -> bool:
    """Tell whether switching an adapter off gives the base, because nothing else was trained."""
    return hasattr(type(model), "disable_adapter") and all(
        getattr(config, "bias", "none") == "none"
        and getattr(config, "init_lora_weights", True) in _KEEP_THE_BASE
        for config in model.peft_config.values()
    )


@contextmanager
def base_of(trained: Any, source: str, **options: Any) -> Iterator[Any]:
    """Switch the adapter off, or else load the base into the class and the sizes of the trained model.

    A head that the base lacks is left untrained.
    """
    if holds_its_base(trained):
        with trained.disable_adapter():
            yield trained
        return
    core = core_of(trained)
    if not writes_text(trained):
        options |= {"num_labels": core.config.num_labels, "ignore_mismatched_sizes": True}
    base = type(core).from_pretrained(source, dtype=core.dtype, **options)
    if core.main_input_name == "input_ids":
        make_room_for(base, len(core.get_input_embeddings().weight))
    yield base if base.device == core.device else base.to(core.device)


def make_room_for(model: Any, tokens: int) -> None:
    """Give a base model embeddings for the tokens that its fine-tune added."""
    if len(model.get_input_embeddings().weight) < tokens:
        model.resize_token_embeddings(tokens)
