"""Tells whether two commands had the same environment, in the variables that can bear on a training.

No name or value is kept, only digests that are keyed with the user's secret.
"""

import hashlib
import os
import re
from collections.abc import Collection

import msgspec

from asrun.recorder.secret import users_secret
from asrun_schema.probe_evidence.experiments import Environment

_INCIDENTAL = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|\w*TERM\w*|\w*COLORS?|PS\d|DISPLAY|WINDOW\w*|STY|HOST(NAME)?|TE?MP(DIR)?"
    r"|(ASRUN|SSH|TMUX|XDG|DBUS|VSCODE|SLURMD?|SRUN|PBS|LSB|PMIX?|PYTEST|GITHUB|CI|JPY)(_\w*)?"
    r"|MASTER_(ADDR|PORT)|(LD_LIBRARY_)?PATH"
)
"""What differs between two shells or two jobs. It counts only if the user's own code asks for it."""
_DEVICES = "CUDA_VISIBLE_DEVICES"


class Dependence(msgspec.Struct, omit_defaults=True):
    """The variables that a command was seen to depend on, whether or not they were set."""

    own: set[str] = set()
    """Those that the user's code read or names."""
    of_libraries: set[str] = set()
    assigned: set[str] = set()
    """Those that the program set itself."""
    on_all: bool = False
    """Whether it may depend on any, because it went through them all, or because a shell ran unwatched."""


def _keyed(salt: str, *texts: str) -> str:
    return hashlib.blake2b(ascii([salt, *texts]).encode(), key=users_secret(), digest_size=6).hexdigest()


def snapshot(is_inside_program: bool = False, salt: str | None = None) -> Environment:
    """Digest this process's environment."""
    salt = salt or os.urandom(8).hex()
    found = Environment(salt, _keyed(salt), {}, {}, is_inside_program)
    for name, value in os.environ.items():
        which = found.incidental if _INCIDENTAL.fullmatch(name) else found.variables
        # Which of a machine's devices a job gets is chance, and how many it gets is not.
        which[_keyed(salt, name)] = _keyed(
            salt, name, re.sub(r"[^,]+", "0", value) if name == _DEVICES else value
        )
    return found


def differences(then: Environment, dependence: Dependence, is_inside_program: bool = False) -> list[str]:
    """Name the variables that the command depends on, and that are not now as they were then."""
    now = snapshot(is_inside_program, then.salt)
    if now.key != then.key:
        return sorted(dependence.own & os.environ.keys())  # It was another machine, or another user.
    unknown: Collection[str] = dependence.assigned if is_inside_program or then.is_inside_program else ()
    before, after = then.variables | then.incidental, now.variables | now.incidental
    indirect = dependence.of_libraries | {_DEVICES} | (set(os.environ) if dependence.on_all else set())
    names = dependence.own | {name for name in indirect if not _INCIDENTAL.fullmatch(name)}
    by_digest = {_keyed(then.salt, name): name for name in names}
    found = [
        name for key, name in by_digest.items() if before.get(key) != after.get(key) and name not in unknown
    ]
    is_one_gone = (
        dependence.on_all and not then.is_inside_program and then.variables.keys() - by_digest.keys()
    )
    return sorted(found) + ["one that is no longer set"] * bool(is_one_gone)
