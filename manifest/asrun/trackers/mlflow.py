"""Adds the verdict to an MLflow run, as tags, metrics and an artifact."""

import os
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from asrun.instrument.patch import wrap
from asrun.instrument.registry import Hook
from asrun.trackers.runs import Verdict, note, require_unsealed
from asrun_verify.values.secrets import REDACTED, redact

NAME = "MLflow"
_DATABASE = "sqlite:///"
_VARIABLE = "MLFLOW_TRACKING_URI"


@cache
def _note_once(run_id: str, uri: str, folder: str) -> None:
    note(NAME, run_id=run_id, uri=redact(uri), folder=folder)


def _logging(client: Any, run_id: str, *_: Any, **__: Any) -> None:
    """Note a run that gets metrics. `mlflow.log_metric`, Trainer and Lightning all go through a client."""
    _note_once(run_id, client.tracking_uri, os.getcwd())


def _logging_a_batch(client: Any, run_id: str, metrics: Any = (), *_: Any, **__: Any) -> None:
    if metrics:
        _logging(client, run_id)


def _install(module: ModuleType) -> None:
    wrap(module.MlflowClient, "log_metric", _logging)
    wrap(module.MlflowClient, "log_batch", _logging_a_batch)


HOOKS = [Hook("mlflow.tracking.client", _install, [])]


def send(address: dict[str, str], verdict: Verdict) -> str:
    """Add to the run without starting it again, so that its status and its times stay. Return its name."""
    uri, run_id = address["uri"], address["run_id"]
    if redact(os.environ.get(_VARIABLE, "")) == uri:
        uri = os.environ[_VARIABLE]
    elif REDACTED in uri:
        raise ValueError(f"its address holds a password, which asrun does not keep; export it as {_VARIABLE}")
    os.chdir(address["folder"])  # The address may be a relative path.
    if uri.startswith(_DATABASE):
        require_unsealed(Path(uri.removeprefix(_DATABASE).partition("?")[0]).resolve())
    mlflow = import_module("mlflow")
    mlflow.set_tracking_uri(uri)  # The artifacts of a server are found through this.
    client = mlflow.MlflowClient()
    for name, text in verdict.texts.items():
        client.set_tag(run_id, name, text, synchronous=True)
    for name, number in verdict.numbers.items():
        client.log_metric(run_id, name, number, synchronous=True)
    client.log_text(run_id, verdict.html, "asrun/report.html")
    return f"run {run_id}"
