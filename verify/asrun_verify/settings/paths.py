"""What a key that names a path means to be done with it."""

import re

from asrun_verify.settings.names import setting_of

DATA = ("train_data", "eval_data", "data_dir")
_OUTPUT = re.compile(r"(.*_)?(save|out|output|export|dest|dst|write|dump)(_.*|file|path)?")


def is_output(key: str) -> bool:
    return bool(_OUTPUT.fullmatch(key.rpartition(".")[2].lower().replace("-", "_")))


def is_folder(key: str) -> bool:
    return key.lower().endswith(("dir", "directory", "folder", "root"))


def is_data(key: str) -> bool:
    return setting_of(key) in DATA
