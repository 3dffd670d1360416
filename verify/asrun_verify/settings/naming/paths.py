"""What a key that names a path means to be done with it."""

from typing import Any

from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.values.patterns import Pattern

DATA = ("train_data", "eval_data", "data_dir")
_OUTPUT = Pattern(r"(.*_)?(save|out|output|export|dest|dst|write|dump)(_.*|file|path)?")
_PATH = Pattern(
    r".*[/\\].*|\.\.?|.+\.(pth?|ckpt|bin|safetensors|gguf|onnx|pkl|np[yz]|jsonl?|csv|txt|parquet|zip)"
    r"|out|outputs?|results?|runs?|checkpoints?"
)


def is_output(key: str) -> bool:
    return bool(_OUTPUT.fullmatch(key.rpartition(".")[2].lower().replace("-", "_")))


def is_folder(key: str) -> bool:
    return key.lower().endswith(("dir", "directory", "folder", "root"))


def is_data(key: str) -> bool:
    return setting_of(key) in DATA


def looks_like_a_path(value: Any) -> bool:
    """Tell whether a text has a slash or a file's extension, or is a usual name for a folder of results."""
    return isinstance(value, str) and bool(_PATH.fullmatch(value))
