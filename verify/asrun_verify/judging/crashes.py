"""Tells the user of a bug in asrun itself."""

import os

from asrun_verify.values.secrets import redact

RAISE_VARIABLE = "ASRUN_RAISE"


def cause_of(error: Exception) -> str:
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    return redact(f"{error!r:.200}, at {os.path.basename(frame.filename)}:{frame.lineno}")


def raise_if_asked(error: Exception) -> None:
    """Raise a bug's exception if the environment asks for it, as the tests do, and whoever wants a traceback
    for a bug report.
    """
    if os.environ.get(RAISE_VARIABLE):
        raise error
