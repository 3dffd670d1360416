"""Says which program a command runs, so that two commands can be told to be of the same one."""

from collections.abc import Sequence
from pathlib import Path


def program_of(command: Sequence[str]) -> list[str]:
    """Give the arguments that say which program a command runs: its script, its module, or else its first."""
    scripts = [Path(argument).name for argument in command if argument.endswith((".py", ".sh"))]
    return scripts[:1] or list(command[: 3 if "-m" in command[:2] else 1])
