"""Makes the fields and takes the evidence of a step that wrote a GGUF file."""

from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from asrun.chain.step_fields import StepFields
from asrun.chain.trained_setup import hold_setup
from asrun_schema.manifest import Paired, Pairing
from asrun_schema.probe_evidence.exports import ConvertedFile, TrainedSetup
from asrun_verify.artifacts.gguf_files import GgufKind, parts_by_model, read_model
from asrun_verify.errors import Unobserved
from asrun_verify.fields.pairing import pairing_by
from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.settings.row import use
from asrun_verify.topics.exports.gguf_types import EMBEDDING, HEAD, QUANTIZATION

_OF_ONE_TENSOR = {"token_embedding_type": EMBEDDING, "output_tensor_type": HEAD}


def describe_conversion(step: StepFields) -> None:
    """Compare each GGUF file that the step wrote with its source."""
    pairing, of_a_folder = pairing_by(["gguf_tensors"]), step.fields.get("weights")
    if of_a_folder and isinstance(pairing, Paired) and isinstance(of_a_folder.pairing, Paired):
        pairing = Paired([*of_a_folder.pairing.checks, *pairing.checks])
    step.add("weights", None, pairing, of_a_folder.setting if of_a_folder else None)
    if not find_spec("gguf"):
        step.troubles[ConvertedFile.name] = "llama.cpp's `gguf` package was not installed"
        return
    from asrun.chain.gguf_sources import GgufSources  # It imports numpy and llama.cpp's package.

    sources, made = GgufSources(step), step.made
    looked: list[tuple[GgufKind, ConvertedFile]] = []
    for parts in parts_by_model(made.tree.sizes):
        try:
            if (model := read_model(made, parts)).kind != "other":
                looked.append((model.kind, sources.compare(model)))
        except Unobserved as reason:
            is_damaged = not made.damaged.isdisjoint(parts)
            damage, gap = (str(reason), None) if is_damaged else (None, str(reason))
            looked.append(("other", ConvertedFile(parts[0], damage=damage, gap=gap)))
    for kind, file in looked:  # A language model and its projector hold a part of the source each.
        for other in (other for theirs, other in looked if {kind, theirs} == {"model", "projector"}):
            file.left_out = [name for name in file.left_out if name in other.left_out or not other.tensors]
    step.evidence += [file for _, file in looked]
    if not looked:
        step.troubles[ConvertedFile.name] = "no GGUF file holds a model or an adapter"
    step.input_checks |= dict.fromkeys(sources.used, "gguf_tensors")
    if any(kind == "model" for kind, _ in looked) and (trained := sources.of_the_setup()):
        hold_setup(step, *trained)


def pairing_in_conversion(step: StepFields, name: str, value: Any, path: Path | None) -> Pairing | None:
    """Pair a key of the command that names a type or a chat template. Return None for any other."""
    if isinstance(value, str) and QUANTIZATION.fullmatch(value):
        patterns = _tensors_by_key(step)
        others = tuple(pattern for key, pattern in patterns.items() if key != name)
        if name in patterns:
            return pairing_by([use("gguf_tensor_type", tensors=patterns[name], apart_from=others)])
        return pairing_by([use("gguf_quantization", apart_from=others)])
    is_a_template = setting_of(name) == "chat_template" or (path is not None and path.suffix == ".jinja")
    if not (is_a_template and (path or "{" in str(value))):
        return None
    # With no training behind it, a template that the user names replaces that of the source.
    if not any(isinstance(each, TrainedSetup) and each.origin == "training" for each in step.evidence):
        step.fields.pop("chat_template", None)
    return pairing_by(["gguf_template"])


def _tensors_by_key(step: StepFields) -> dict[str, str]:
    """Return the tensors that each key gives a type of their own, as in `--tensor-type attn_v=q8_0`."""
    touched, words = step.inputs.touched, step.inputs.touched.spool_folder.words
    found = {key: tensor for key, tensor in _OF_ONE_TENSOR.items() if key in touched.user_set}
    given = " ".join(words).split()
    for option, word in pairwise(given):
        if option == "--tensor-type":
            pattern = word.strip("'\"").rpartition("=")[0]
            found[pattern.replace("-", "_")] = pattern.lower()
    return found
