"""Adds the verdict to a TensorBoard run, as scalars and a text, and puts the HTML report in its folder."""

import os
import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from asrun.instrument.patch import wrap
from asrun.instrument.registry import Hook
from asrun.trackers.runs import TrackedRun, Verdict, note, require_unsealed
from asrun_verify.values.secrets import redact

NAME = "TensorBoard"
_WRITERS = {
    "tensorboard.summary.writer.event_file_writer": "torch.utils.tensorboard",
    "tensorboardX.event_file_writer": "tensorboardX",
}
"""Each module that writes event files, and the one whose `SummaryWriter` uses it."""


def _opening(client: str, _writer: Any, logdir: Any, *_: Any, **__: Any) -> None:
    folder = os.fspath(logdir)
    note(NAME, client=client, folder=redact(folder) if "://" in folder else os.path.realpath(folder))


def _install(client: str, module: ModuleType) -> None:
    wrap(module.EventFileWriter, "__init__", partial(_opening, client))


HOOKS = [Hook(name, partial(_install, client), []) for name, client in _WRITERS.items()]


def is_a_part(run: TrackedRun, runs: list[TrackedRun]) -> bool:
    """Tell whether a run lies in another's folder, as those of `add_scalars` and `add_hparams` do."""
    folders = (each.address["folder"] for each in runs if each.tracker == NAME)
    return run.tracker == NAME and any(run.address["folder"].startswith(each + os.sep) for each in folders)


def reserve_files(run: TrackedRun) -> list[Path]:
    """Create the files that the verdict will go into, empty, and add them to the run's address.

    They often lie in the output directory, whose seal must list them. Their names make them logs, which may
    grow.
    """
    if run.tracker != NAME or "://" in run.address["folder"]:
        return []
    folder, now = (
        Path(run.address["folder"]),
        int(time.time()) + 1,
    )  # Files are read in the order of their names.
    mark = f"{now}.asrun-{os.urandom(3).hex()}"
    files = {"events": folder / f"events.out.tfevents.{mark}", "report": folder / f"logs/report.{mark}.html"}
    for name, path in files.items():
        path.parent.mkdir(exist_ok=True)
        path.touch(exist_ok=False)
        run.address[name] = str(path)
    return list(files.values())


def send(address: dict[str, str], verdict: Verdict) -> str:
    """Write the events, and return where they are. TensorBoard shows no HTML, so its text is the Markdown."""
    if "://" in address["folder"]:
        _write_events(address["client"], address["folder"], verdict)
        return address["folder"]
    for name in ("events", "report"):
        require_unsealed(Path(address[name]), only_grows=True)
    with tempfile.TemporaryDirectory() as scratch:
        _write_events(address["client"], scratch, verdict)
        Path(address["events"]).write_bytes(next(Path(scratch).iterdir()).read_bytes())
    Path(address["report"]).write_text(verdict.html, "utf-8")
    return os.path.relpath(address["folder"])


def _write_events(client: str, folder: str, verdict: Verdict) -> None:
    with import_module(client).SummaryWriter(folder) as writer:
        for name, number in verdict.numbers.items():
            writer.add_scalar(name, number, 0)
        for name, text in (verdict.texts | {"asrun/report": verdict.markdown}).items():
            writer.add_text(name, text, 0)
