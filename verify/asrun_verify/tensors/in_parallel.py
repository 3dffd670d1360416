"""Works through a model's tensors on a few cores. numpy and the reading of files let other threads run."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from asrun_verify.storage.scan import cores

Item = TypeVar("Item")
Result = TypeVar("Result")
_THREADS = 4
"""More would mostly wait for the interpreter."""


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return the result for each item, in order. An executor would refuse to work while a program exits."""
    results: dict[int, Result] = {}
    failures: list[BaseException] = []
    queue = iter(range(len(items)))

    def take() -> None:
        try:
            for index in queue:
                if not failures:
                    results[index] = work(items[index])
        except BaseException as error:
            failures.append(error)

    threads = []
    with suppress(RuntimeError):  # No thread can be started, and this one does it all.
        for _ in range(min(cores(), _THREADS, len(items)) - 1):
            (thread := threading.Thread(target=take)).start()
            threads.append(thread)
    take()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(items))]
