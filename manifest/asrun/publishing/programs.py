"""Says which program a command runs, so that two commands can be told to be of the same one."""

import re
from collections.abc import Sequence
from pathlib import Path


def program_of(command: Sequence[str]) -> list[str]:
    """Give the arguments that say which program a command runs: its script, its module, or else its first."""
    scripts = [Path(argument).name for argument in command if argument.endswith((".py", ".sh"))]
    return scripts[:1] or list(command[: 3 if "-m" in command[:2] else 1])


def is_a_retry(earlier: Sequence[str], command: Sequence[str], into_one_folder: bool) -> bool:
    """Tell whether a command is an earlier one again, perhaps with other flags and numbers.

    Where both write into one folder, it is enough that they run the same script.
    """
    program = program_of(command)
    is_one_script = program == program_of(earlier) and program[-1].endswith((".py", ".sh"))
    return (into_one_folder and is_one_script) or _words(earlier) == _words(command)


def _words(command: Sequence[str]) -> set[str]:
    values = (each.rpartition("=")[2] if each.startswith("-") else each for each in command)
    return {each for each in values if not re.fullmatch(r"-.*|[\d.e+-]+", each)}
