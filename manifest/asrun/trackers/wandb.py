"""Adds the verdict to the summary of a Weights & Biases run."""

import os
import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.trackers import wandb_offline
from asrun.trackers.runs import Verdict, note, recorded_folders_around

NAME = "W&B"
_LEAVE_THE_REST = {
    "console": "off",
    "silent": True,
    "symlink": False,
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "x_update_finish_state": False,
}
"""Resuming a run would otherwise replace its command, its output and its state with those of this process."""


def _starting(*_: Any, **__: Any) -> Watch:
    run = yield
    settings = run.settings
    if settings.mode != "disabled":
        note(
            NAME,
            id=run.id,
            project=settings.project or "",
            entity=settings.entity or "",
            dir=os.path.abspath(settings.root_dir),
            offline_file=os.path.abspath(settings.sync_file) if run.offline else "",
            program=settings.program or "",
            base_url=settings.base_url,
        )


def _install(wandb: ModuleType) -> None:
    wrap(wandb, "init", _starting)


HOOKS = [Hook("wandb", _install, [])]


def send(address: dict[str, str], verdict: Verdict) -> str:
    """Resume the run, add to its summary, and return where that is. Its history stays as it was."""
    # A sweep's agent or a launcher may have left these, and they would win over the arguments.
    for name in ("SERVICE", "SWEEP_ID", "SWEEP_PARAM_PATH", "RUN_ID", "NAME", "RESUME_FROM", "FORK_FROM"):
        os.environ.pop(f"WANDB_{name}", None)
    if not address["offline_file"]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            _add(address, verdict, scratch, wandb_offline.OfflineRun(exit_code=0))
        return f"run {address['id']}"
    earlier = wandb_offline.read(address["offline_file"])
    folder = _add(address, verdict, _outside_any_seal(Path(address["dir"])), earlier)
    return f"run {address['id']}; sync {os.path.relpath(folder)} after or with its first folder"


def _outside_any_seal(folder: Path) -> str:
    sealed = recorded_folders_around(folder)
    return str(sealed[-1].parent if sealed else folder)


def _add(address: dict[str, str], verdict: Verdict, root: str, earlier: wandb_offline.OfflineRun) -> str:
    """Add the verdict and what has to be repeated, and return the folder of this part of the run."""
    wandb = import_module("wandb")
    settings = wandb.Settings(base_url=address["base_url"], program=address["program"], **_LEAVE_THE_REST)
    names = {name: address[name] or None for name in ("id", "project", "entity")}
    mode = "offline" if address["offline_file"] else "online"
    run = wandb.init(**names, dir=root, mode=mode, resume="must", config=earlier.config, settings=settings)
    try:
        for name, axis in earlier.axes.items():
            run.define_metric(name, step_metric=axis)
        run.summary.update(earlier.summary | verdict.texts | verdict.numbers)
        run.summary["asrun/report"] = wandb.Html(verdict.html, inject=False)
    finally:
        run.finish(earlier.exit_code)
    return str(run.settings.sync_dir)
