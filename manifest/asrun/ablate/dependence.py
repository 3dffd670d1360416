"""Works out which environment variables a command depends on."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from asrun.ablate.messages import TrialResult
from asrun.recorder.environment import Dependence

_NAMED = re.compile(r"""["']([A-Z][A-Z0-9_]+)["']|(?:\$\{?|env:)([A-Za-z_]\w*)""")
"""A variable in quotes, as Python has it, or as a shell or a config refers to it."""
_CODE_AND_CONFIGS = (".py", ".sh", ".yaml", ".yml", ".toml")
_LAUNCHERS = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed")
"""Programs whose reads are all watched, since they are Python."""


def dependence_of(run: TrialResult, command: list[str], inputs: Iterable[str]) -> Dependence:
    """Join the variables that an unchanged run read with those that its files name, for its later steps."""
    assert run.start
    used: dict[str, set[str]] = {"own": set(), "library": set(), "assigned": set(), "all": set()}
    for who, _, name in (line.partition(" ") for line in run.variables):
        used.get(who, set()).add(name)
    texts = list(command)
    for path in inputs:
        with suppress(OSError):
            texts += [Path(path).read_text(errors="replace")] if path.endswith(_CODE_AND_CONFIGS) else []
    named = {quoted or referred for text in texts for quoted, referred in _NAMED.findall(text)}
    is_watched = run.start.interpreter or _LAUNCHERS.fullmatch(os.path.basename(command[0]))
    return Dependence(
        used["own"] | named, used["library"], used["assigned"], bool(used["all"]) or not is_watched
    )
