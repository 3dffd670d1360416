"""Makes the fields and takes the evidence of a step that wrote a GGUF file."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from asrun.chain.inputs import files_of
from asrun.chain.step_fields import StepFields
from asrun_schema.probe_evidence.chain import Converted
from asrun_verify.artifacts.tokenizer import saved_templates, token_ids, tokenizer_config
from asrun_verify.artifacts.weights import Stored, stored
from asrun_verify.errors import Unobserved
from asrun_verify.fields.pairing import pairing_by
from asrun_verify.readers.tensors.elements import EPSILON, blocks
from asrun_verify.readers.tensors.gguf import HEAD
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.exports import gguf_models


def describe_conversion(step: StepFields) -> None:
    sources = [
        *step.inputs_of_kind("model"),
        *(path for path in step.inputs_of_kind("file") if path.suffix == ".gguf"),
    ]
    step.add("weights", None, pairing_by(["gguf_tensors"]), None)
    step.input_checks = dict.fromkeys(sources[:1], "gguf_tensors")

    def look() -> Converted:
        if not sources:
            raise Unobserved("no source model was seen; name it with --input")
        found, template, end = converted(sources[0], with_values=not step.inputs_of_kind("adapter"))
        for name, value, check in (
            ("chat_template", template, "gguf_template"),
            ("eos_token", end, "gguf_end_tokens"),
        ):
            if value is not None:
                step.add(name, value, pairing_by([check]), None)
        return found

    step.take(Converted, look)


def _head(files: Files, each: Stored) -> Any:
    """Read a tensor's first values, if it holds floats."""
    with files.tree.open(each.path) as file:
        return next(blocks(file, each.tensor, HEAD), []) if each.tensor.dtype in EPSILON else []


class SourceModel(NamedTuple):
    """What a conversion should keep of the model that it starts from."""

    tensors: Converted
    chat_template: str | None
    end_token: int | None


def converted(source: Path, with_values: bool) -> SourceModel:
    """Read a model's tensors, chat template and end token, from its folder or from a GGUF file."""
    files = files_of(source)
    if source.is_file():
        model = gguf_models.models_in(files)[0]
        found = {name: (t.shape, model.head(files, name)) for name, (_, t) in model.tensors.items()}
        template, end = (
            model.values.get(f"tokenizer.{key}") for key in ("chat_template", "ggml.eos_token_id")
        )
    else:
        tensors = stored(files, "", "model")
        found = {name: (each.tensor.shape, _head(files, each)) for name, each in tensors.items()}
        saved = saved_templates(files).get("default")
        template, end = saved.text if saved else None, _end_token(files)
    kept = {
        name: (list(shape), [float(f"{v:.6g}") for v in values] if len(shape) == 2 and with_values else [])
        for name, (shape, values) in found.items()
    }
    return SourceModel(Converted(kept), template, end)


def _end_token(files: Files) -> int | None:
    with suppress(Unobserved):
        token = tokenizer_config(files).get("eos_token")
        return token_ids(files).get(str(token.get("content") if isinstance(token, dict) else token))
    return None
