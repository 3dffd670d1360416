"""Decides what each file of a run directory is for, and the artifact id that follows from it."""

import hashlib
import posixpath
import re
from collections.abc import Iterable

from asrun_schema.manifest import Role, SealedFile

# These are compiled on first use: verifying an intact directory needs none of them.
_ROLE = r"""(?xis)
        (?P<evidence> provenance/.* )
      | (?P<card> readme\.md | modelcard\.md | \.gitattributes )
      | (?P<checkpoint> (.*/)? ((tmp-)?checkpoint[-_]\d+ | checkpoints | global_step\d+) /.*
                      | (.*/)? epoch=[^/]*\.ckpt )
      | (?P<log> (.*/)? (runs | logs? | wandb | mlruns | tensorboard | swanlog | lightning_logs) /.*
               | .*\.(log(\.\d+)? | out | err) | .*tfevents[^/]*
               | (.*/)? (metrics\.csv | trainer_log\.jsonl | running_log\.txt) )"""
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")
_NO_WEIGHTS = "training_args|rng_state|random_states|scheduler|scaler|optimizer|tokenizer"
_BYPRODUCT = r"(.*/)?(training_\w+\.png|images/(train|eval)_[^/]*\.png|(logging|completions)\.jsonl)"
_LOADED = r"""(?x)
        (adapter_|generation_|tokenizer_|preprocessor_|processor_|quantize_)?config\.json
      | (adapter_model | model | pytorch_model | tf_model | flax_model | consolidated)
        (\.\w+)? (-\d+-of-\d+)? \.(safetensors | bin | h5 | msgpack) (\.index\.json)?
      | (tokenizer | special_tokens_map | added_tokens | vocab | chat_template | modules)\.json
      | chat_template\.jinja | additional_chat_templates/.*
      | (tokenizer | spiece)\.model | (merges | vocab)\.txt
      | (modeling | configuration | tokenization | processing)_\w+\.py | custom_generate/.*"""


def role_of(path: str, is_growing: bool = False) -> Role:
    """Tell what a file is for, by its path. `is_growing` says that some process still writes the file."""
    match = re.fullmatch(_ROLE, path)
    if match is None:
        return "log" if is_growing and not (path.endswith(_WEIGHTS) or is_loaded(path)) else "shipped"
    if match.lastgroup == "log" and path.endswith(_WEIGHTS):
        return "shipped"  # Weights may not grow, wherever they lie.
    role: Role = match.lastgroup  # type: ignore[assignment]
    return role


def is_weights(path: str) -> bool:
    return path.endswith(_WEIGHTS) and not re.match(_NO_WEIGHTS, path.rpartition("/")[2])


def holds_a_model(name: str) -> bool:
    """Tell by a file's name that it is a model. `.bin` and `.pt` hold tokens as often."""
    return is_weights(name) and (not name.endswith((".bin", ".pt")) or "model" in name or "ckpt" in name)


def is_byproduct(path: str) -> bool:
    """Tell whether a file is a framework's own plot or log, which counts towards the artifact id and no
    loader reads.
    """
    return bool(re.fullmatch(_BYPRODUCT, path))


def is_loaded(path: str) -> bool:
    """Tell whether `from_pretrained` on the directory would take this file into account."""
    return bool(re.fullmatch(_LOADED, path))


def is_loaded_with(path: str, folders: Iterable[str]) -> bool:
    """Tell whether a loader would take this file at the top, or in one of these folders that hold a model."""
    return any(is_loaded(path.removeprefix(each)) for each in {"", *folders} if path.startswith(each))


def model_folders(files: Iterable[SealedFile]) -> set[str]:
    """List the folders that ship weights, each with its final slash."""
    shipped = (file.path for file in files if file.role == "shipped" and is_weights(file.path))
    return {path[: path.rfind("/") + 1] for path in shipped}


def other_models(older: Iterable[str], written: Iterable[str]) -> set[str]:
    """List the models that lay in a folder before a step wrote its own beside them.

    What a loader would take together with the step's files is a part of the step's model.
    """
    models = [path for path in written if holds_a_model(path)]
    loaded = {posixpath.dirname(path) for path in models if is_loaded(posixpath.basename(path))}
    parts = (posixpath.split(path) for path in older if models and holds_a_model(path))
    return {
        posixpath.join(folder, name) for folder, name in parts if not (folder in loaded and is_loaded(name))
    }


def artifact_id(files: Iterable[tuple[str, str, Role]]) -> str:
    """Return the digest over (path, SHA-256, role) of the saved model.

    Where only checkpoints and logs are saved, they are used instead, so that such directories differ too.
    """
    files = [file for file in files if file[2] != "evidence"]
    shipped = [file for file in files if file[2] == "shipped"] or files
    lines = "".join([f"{sha256}  {path}\0" for path, sha256, _ in sorted(shipped)])
    return hashlib.sha256(lines.encode()).hexdigest()  # Code points sort as their UTF-8 does.
