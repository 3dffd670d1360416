"""Sees a save that is made because of an exception: in `except`, in `finally`, or in an exit hook."""

import ast
import re
import sys

import msgspec

from asrun.analysis.source import source_of
from asrun.analysis.syntax import spans
from asrun.recorder import exits
from asrun.recorder.journal import Journal
from asrun_schema.probe_evidence.deaths import Death

_PLANNED_STOP = re.compile(r"GeneratorExit|\w*(Stop|Done|Finish|Complete|Converge)\w*(?<!Error)")


def note_seal(log: Journal) -> None:
    """Record a death if the run is being sealed while an exception is handled, or after a failure."""
    error = _in_flight(log)
    if cause := _saved_in(error) if error else exits.failure():
        _record(log, cause)


def note_save(log: Journal) -> None:
    """Record a death if a model is being saved because an exception interrupted the steps.

    Any other exception is no death, as when the script tries a second way to save.
    """
    if (error := _in_flight(log)) and _interrupted_steps(error, log):
        _record(log, _saved_in(error))


def _saved_in(error: BaseException) -> str:
    return f"saved while it handled {type(error).__name__}"


def _record(log: Journal, cause: str) -> None:
    log.probe(Death.name, msgspec.to_builtins(Death(cause, log.stamp.rank, log.steps_done)), "the save")


def _in_flight(log: Journal) -> BaseException | None:
    """Return the exception that is being handled, if it may be a failure.

    It is none if the training went on in its handler, or if the script raised it in order to stop early.
    """
    error = sys.exc_info()[1]
    if error is None or (id(error), type(error)) == log.handling:
        return None
    if isinstance(error, SystemExit):
        return error if error.code else None
    return None if _PLANNED_STOP.fullmatch(type(error).__name__) else error


def _interrupted_steps(error: BaseException, log: Journal) -> bool:
    """Tell whether the `try` that is handling the exception has the training in its body."""
    if (caught := error.__traceback__) is None or caught.tb_frame.f_code not in log.lines_at_step:
        return False
    frame = caught.tb_frame
    lines = caught.tb_lineno, log.lines_at_step[frame.f_code]
    return any(
        all(any(spans(statement, line) for statement in node.body) for line in lines)
        and any(spans(part, frame.f_lineno) for part in [*node.handlers, *node.finalbody])
        for node in source_of(frame).nodes
        if isinstance(node, ast.Try)
    )
