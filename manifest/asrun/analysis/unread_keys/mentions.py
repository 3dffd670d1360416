"""Searches the source for the name of a key, which may be read in a way that no trail leads to."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from asrun.analysis.program import Program, loaded_files
from asrun.analysis.syntax import called
from asrun.recorder.user_code import OWN_PACKAGES


def first_mention(program: Program, key: str, as_attribute: bool) -> str | None:
    """Return where a string has the key: alone, in a dotted path, or as a field to format.

    With `as_attribute`, an attribute of that name counts too.
    """
    for node in program.near(key):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if key in re.split(r"[./]", node.value) or f"{{{key}" in node.value:
                return program.place(node)
        elif as_attribute and isinstance(node, ast.Attribute) and node.attr == key:
            return program.place(node)
    return None


def flags_read_by_hand(program: Program) -> Iterator[str]:
    """Yield the flags that the source spells outside `add_argument`, as in `"--debug" in sys.argv`."""
    for node in program.near("argv"):
        if isinstance(node, ast.Constant) and re.fullmatch(r"--?\w[\w-]*=?", str(node.value)):
            call = program.parent(node)
            if not isinstance(call, ast.Call) or called(call) != "add_argument":
                yield str(node.value).strip("-=").replace("-", "_")


def reads_argv(program: Program) -> bool:
    """Tell whether the source uses `argv` other than by assigning to it."""
    return program.has(r"\bargv\b(?!\S* *=[^=])")


def any_loaded_file_spells(key: str) -> bool:
    """Tell whether the key appears in any loaded file but asrun's own, and so perhaps in a library."""
    word = re.compile(rb"\b%b\b" % re.escape(key.encode()))
    texts = (Path(file.path).read_bytes() for file in loaded_files() if file.package not in OWN_PACKAGES)
    return any(key.encode() in text and word.search(text) for text in texts)
