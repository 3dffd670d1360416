"""Replays a model: finds or makes the reference, asks the subject, and writes the answers into a note."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from asrun.api.annotate import read_history, write_note
from asrun.replay import gguf_server
from asrun.replay.loader import Job, run_job
from asrun.replay.servers import server_at
from asrun.replay.servers.connection import Connection
from asrun.replay.subject import Say, Subject, ask
from asrun.replay.target import Target, is_gguf_adapter
from asrun.version import __version__
from asrun_schema.manifest import Manifest
from asrun_schema.note import Measured
from asrun_schema.probe_evidence.replay import Replay
from asrun_schema.values import pack
from asrun_verify.errors import CannotJudge
from asrun_verify.judging.replays import CHECKS, conclude_replay, replay_in
from asrun_verify.report import Report
from asrun_verify.verdicts import Finding


@dataclass(frozen=True)
class Options:
    """Holds the options of `manifest replay`, under the same names."""

    url: str | None = None
    model: str | None = None
    base: str | None = None
    trust_remote_code: bool = False
    timeout: float = 60
    strict: bool = False
    notes: str | None = None


def replay(location: str, options: Options, say: Say) -> Report:
    """Replay the model at a path. Raises `CannotJudge` if it or the server cannot be asked."""
    if options.model and not options.url:
        raise CannotJudge("--model names a server's model, and goes with --url")
    target = Target(location)
    if options.url:
        with _answers_understood(connection := Connection(options.url, options.timeout)):
            server = server_at(connection, options.model)
            found = _with_reference(target, None, options, say)
            ask(server, found, say)
    else:
        model = target.model()
        found = _with_reference(target, model if model.is_dir() else None, options, say)
        if model.is_file():
            with _serving(model, options) as subject, _answers_understood(None):
                ask(subject, found, say)
        found.file = model.relative_to(target.artifact).as_posix()
    report = Report("error", "replay", location)
    conclude_replay(report, found, options.strict)
    try:
        report.artifact_id = write_replay(target.artifact, found, options.notes)
    except CannotJudge as error:
        report.findings.append(Finding("note-not-written", "warning", f"the result was not kept: {error}"))
    return report


def _with_reference(target: Target, subject: Path | None, options: Options, say: Say) -> Replay:
    """Take the reference from the record, and what that lacks from the saved files. Ask a folder at once."""
    training = target.training()
    found = Replay("", None, training and training.inputs, training and training.outputs)
    job = Job(found, None if _is_gguf(options.base) else options.base, training and training.base)
    job.subject, job.trust_remote_code = str(subject) if subject else None, options.trust_remote_code
    if found.outputs is None:
        found.why_not_live = training.why_no_outputs if training else "it was not recorded"
        if trained := training.saved_model() if training else _unrecorded(target):
            job.trained = str(trained)
            found.outputs_from = "the subject" if trained == subject else "saved files"
            found.inputs_from = found.inputs_from if found.inputs else found.outputs_from
        else:
            reason = f"the training left no reference ({found.why_not_live}), and its saved model is gone"
            found.missing = dict.fromkeys(CHECKS, reason)
    lacks_base = found.outputs is not None and not found.outputs.has_base
    if not (first := job.subject or job.trained or (lacks_base and (job.base or job.recorded_base))):
        return found
    say(f"loading {os.path.basename(first)}")
    try:
        return run_job(job)
    except CannotJudge as error:
        if subject:
            raise
        found.missing |= dict.fromkeys([*CHECKS, "base"], str(error))
        return found


def _unrecorded(target: Target) -> Path:
    if (model := target.model()).is_file():
        raise CannotJudge(
            f"{model.name} has no record of a training to compare with. Convert it under `manifest run`, "
            "or replay the folder that it was made from with --url"
        )
    return model


def _is_gguf(path: str | None) -> bool:
    return path is not None and path.endswith(".gguf")


@contextmanager
def _serving(model: Path, options: Options) -> Iterator[Subject]:
    adapter = None
    if is_gguf_adapter(model):
        if not (options.base and _is_gguf(options.base)):
            raise CannotJudge(f"{model.name} is an adapter; name its base's GGUF file with --base")
        model, adapter = Path(os.path.abspath(options.base)), model
    with gguf_server.serving(model, adapter, options.timeout) as subject:
        yield subject


@contextmanager
def _answers_understood(connection: Connection | None) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        who = connection.url if connection else gguf_server.PROGRAM
        raise CannotJudge(f"{who} answered in a form that asrun does not know ({error!r:.100})") from None


def write_replay(artifact: Path, found: Replay, store: str | None) -> str | None:
    """Put a replay beside the artifact, and return the artifact's id.

    It takes the place of the last replay of the same file, or of any server.
    """
    manifest = Manifest("asrun-manifest", 1, f"asrun {__version__}", [], [])
    known, history = read_history(artifact, store if store and os.path.exists(store) else None)
    standing = (e for e in history.notes if e.state == "standing" and e.note.artifact_id == known.id)
    earlier = [entry.id for entry in standing if (old := replay_in(entry)) and old.file == found.file]
    statement = Measured(manifest, {Replay.name: [pack(msgspec.to_builtins(found))]})
    write_note(artifact, statement, store, supersedes=earlier)
    return known.id
