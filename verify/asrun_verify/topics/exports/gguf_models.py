"""Gives the checks the models in a directory's GGUF files."""

from asrun_verify.artifacts.gguf_files import GgufModel, models_in
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved


def cited_models(sources: Sources, kinds: tuple[str, ...] = ("model",)) -> list[GgufModel]:
    """Read the models of the launch's directory, and cite their files. Raises `Unobserved` if it has none."""
    models = [model for model in models_in(sources.files) if model.kind in kinds]
    if not models:
        raise Unobserved("no GGUF file holds a whole model")
    for model in models:
        sources.cite(f"file {model.path}")
    return models
