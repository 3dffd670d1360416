"""Asks another interpreter about the code that is installed in it."""

import inspect
import json
import os
import subprocess
import tempfile
from typing import Any

from asrun.preflight import inspector
from asrun.recorder.spool import PART_VARIABLE
from asrun_verify.values.plain_data import publishable

TIMEOUT = 300.0
Question = tuple[str, list[str]]


def ask(python: str, questions: list[Question]) -> list[dict[str, Any]]:
    """Ask all the questions in one process, since the imports are what takes time."""
    try:
        answers: list[dict[str, Any]] = json.loads(_output(python, questions))
    except subprocess.TimeoutExpired:
        answers = [{"problem": f"no answer in {TIMEOUT:g} s"}] * len(questions)
    except (OSError, ValueError) as error:
        answers = [{"problem": f"no answer: {getattr(error, 'strerror', None) or error}"}] * len(questions)
    return [
        {"problem": publishable(f"in {python}, {a['problem']}")} if "problem" in a else a for a in answers
    ]


def _output(python: str, questions: list[Question]) -> bytes:
    command = [python, "-B", "-c", inspect.getsource(inspector), json.dumps(questions)]
    environment = {name: value for name, value in os.environ.items() if name != PART_VARIABLE}
    # Files, not pipes: a process that an import leaves behind would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, timeout=TIMEOUT
        )
        output.seek(0)
        errors.seek(0)
        if done.returncode:
            last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise OSError(0, f"it ended with status {done.returncode}" + (f" ({last})" if last else ""))
        return output.read()


def look(question: str, targets: list[Any], python: str | os.PathLike[str] | None) -> dict[str, Any]:
    if python is not None:
        if not all(isinstance(target, str) for target in targets):
            raise TypeError("for another interpreter, name the target as 'package.module:Name'")
        return ask(os.fspath(python), [(question, targets)])[0]
    answer = inspector.answer(question, targets)
    return {"problem": publishable(answer["problem"])} if "problem" in answer else answer
