"""Loads the base of a trained model, so that the two can be run on the same inputs."""

from typing import Any

from asrun.reference.predicting import core_of, writes_text


def load_base(trained: Any, source: str, **options: Any) -> Any:
    """Load a base model into the class and the sizes of the trained one. A new head is left untrained."""
    core = core_of(trained)
    if not writes_text(trained):
        options |= {"num_labels": core.config.num_labels, "ignore_mismatched_sizes": True}
    base = type(core).from_pretrained(source, dtype=core.dtype, **options)
    if core.main_input_name == "input_ids":
        size = len(core.get_input_embeddings().weight)
        if len(base.get_input_embeddings().weight) < size:
            base.resize_token_embeddings(size)
    return base if base.device == core.device else base.to(core.device)
