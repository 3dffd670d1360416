import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def execute(tmp_path):
    """Return a function that writes a source text to a file, and runs it with the given globals."""

    def execute(text, names, file="train.py"):
        path = Path(tmp_path, file)
        path.write_text(textwrap.dedent(text).strip("\n") + "\n")
        names.setdefault("__name__", "__main__")
        names["__file__"] = str(path)
        exec(compile(path.read_text(), str(path), "exec"), names)

    return execute
