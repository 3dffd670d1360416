"""Prints reports and progress on a terminal. rich is imported only when there is one."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from asrun_verify.render.text import Line, laid_out, lines
from asrun_verify.report import Report
from asrun_verify.storage.scan import Progress

PATIENCE = 0.5
"""Seconds of hashing before a progress bar is worth showing."""


def print_report(report: Report, stream: TextIO, everything: bool = False) -> None:
    print_lines(lines(report, everything), stream)


def print_document(text: str) -> None:
    """Print a file format in UTF-8, whatever the terminal's encoding."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode() + b"\n")
    sys.stdout.buffer.flush()


def print_lines(given: Iterable[Line], stream: TextIO) -> None:
    if not stream.isatty():
        print("\n".join(label + text for label, _, text in laid_out(given)), file=stream, flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream)
    for label, style, text in laid_out(given, console.width):
        console.print(Text.assemble((label, style), text), soft_wrap=True)


@contextmanager
def progress_bar() -> Iterator[Progress | None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    began = time.monotonic()
    bars: list[Any] = []
    with ExitStack() as stack:

        def advance(done: int, total: int) -> None:
            if not bars and time.monotonic() - began > PATIENCE:
                bars.append(stack.enter_context(_bar()))
                bars[0].add_task("hashing")
            for bar in bars:
                bar.update(bar.task_ids[0], completed=done, total=total)

        yield advance


def _bar() -> Any:
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    return progress.Progress("{task.description}", *columns, console=Console(stderr=True), transient=True)
