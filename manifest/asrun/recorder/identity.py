"""Takes a launch's identity: its code, its libraries and its command line."""

import platform
import sys
import sysconfig
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal

from asrun.recorder import git
from asrun.recorder.spool import Launcher
from asrun.recorder.stamps import take_stamp
from asrun.recorder.user_code import Owner, owner_of
from asrun.version import __version__
from asrun_schema.manifest import Identity
from asrun_verify.values.harmless import without_announced
from asrun_verify.values.plain_data import plain_data
from asrun_verify.values.wording import shown

_LIBRARIES = """
    torch transformers trl peft datasets accelerate tokenizers safetensors lightning pytorch-lightning
    deepspeed bitsandbytes flash-attn liger-kernel triton unsloth axolotl llamafactory numpy
"""


def new_launcher(
    command: Sequence[str],
    folders: Iterable[Path],
    directory: Path | None,
    sampled: Literal["start", "save"] = "start",
    outputs: Iterable[Path] = (),
) -> Launcher:
    """Describe a launch that begins now.

    `folders` are where the code may be, and `outputs` further paths that the launch itself writes.
    """
    started = time.time()
    own = [directory, Path(f"{directory}.notes")] if directory else []
    code, repository = git.sample(folders, [*own, *outputs])
    identity = Identity(started, code, redacted(command), libraries(), sampled)
    return Launcher(
        identity, take_stamp(), str(repository) if repository else None, str(directory) if directory else None
    )


def code_folders() -> list[Path]:
    """List where this process's code may be: beside its script, unless that is installed, or the working
    directory.
    """
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "").resolve()
    is_a_command = script.parent == Path(sysconfig.get_path("scripts")).resolve()
    installed = is_a_command or owner_of(str(script)) is Owner.SITE_PACKAGES
    return [script.parent, Path.cwd()] if script.is_file() and not installed else [Path.cwd()]


def libraries() -> dict[str, str]:
    versions = {"python": platform.python_version(), "asrun": __version__}
    for name in _LIBRARIES.split():
        with suppress(Exception):
            versions[name] = str(metadata.version(name))
    return versions


def redacted(command: Sequence[str]) -> list[str]:
    """Keep of each argument what is harmless, judged under the flag before it.

    A long argument is digested.
    """
    flags = ["", *(word.lstrip("-") if word.startswith("-") and "=" not in word else "" for word in command)]
    pairs = zip(without_announced(command), flags, strict=False)
    values = (plain_data(word, "" if word.startswith("--") else flag) for word, flag in pairs)
    words = [value if isinstance(value, str) else f"<{shown(value)}>" for value in values]
    return [Path(words[0]).name, *words[1:]] if words else []
