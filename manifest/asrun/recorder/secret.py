"""Keeps the secret with which digests of guessable things are keyed. It never leaves the user's machine."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from asrun.recorder.atomic import write_whole

_KEY_BYTES = 32


@cache
def users_secret() -> bytes:
    """Read the user's secret, or make it. Where it cannot be kept, it lasts as long as this process."""
    path = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "asrun", "key")
    secret = os.urandom(_KEY_BYTES)
    with suppress(OSError):
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_whole(path, secret)
        if len(kept := path.read_bytes()) == _KEY_BYTES:
            return kept
    return secret
