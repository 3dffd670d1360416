"""Calls the script's code in a fork, so that whatever it changes in memory never reaches the training."""

import os
import pickle
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, TypeVar

PATIENCE = 120.0
"""The seconds to wait. A fork can hang on a lock that another thread held, and the training must not."""
_PARALLELISM = "TOKENIZERS_PARALLELISM"
Result = TypeVar("Result")


def in_a_fork(work: Callable[[], Result]) -> Result | None:
    """Return what `work` returns in a forked process, or None if it raises, dies or takes too long."""
    if not hasattr(os, "fork"):
        return None
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as answers, open(writing, "wb") as answer:
        with _quietly():
            if not (child := os.fork()):
                _answer(work, answer.fileno())
        answer.close()
        try:
            data, deadline = b"", time.monotonic() + PATIENCE
            poll = select.poll()
            poll.register(answers)
            while poll.poll(1000 * max(0, deadline - time.monotonic())):
                if not (more := answers.read(1 << 16)):
                    break
                data += more
        finally:
            with suppress(OSError):  # A script that ignores SIGCHLD has no child left to wait for.
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    with suppress(EOFError, pickle.UnpicklingError):
        result: Result = pickle.loads(data)
        return result
    return None


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep Python and `tokenizers` from warning about the fork, and the latter from using threads in it."""
    before = os.environ.get(_PARALLELISM)
    os.environ[_PARALLELISM] = "false"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        if before is None:
            del os.environ[_PARALLELISM]
        else:
            os.environ[_PARALLELISM] = before


def _answer(work: Callable[[], object], pipe: int) -> NoReturn:
    """Do the work in the child, with no output and none of the script's signal handlers, and exit."""
    try:
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(each, signal.SIG_DFL)
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115 - it lasts as long as the process
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # Its threads do not survive a fork.
        with open(pipe, "wb") as file:
            pickle.dump(work(), file)
    finally:
        os._exit(0)
