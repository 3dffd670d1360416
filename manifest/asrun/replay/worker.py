"""Does a job in the process that `loader.py` has started: completes the reference, and asks the subject."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import msgspec

from asrun.reference.encoding import encode_inputs
from asrun.reference.loading import base_of
from asrun.reference.predicting import add_base, take_outputs, writes_text
from asrun.replay.loaded import LoadedModel, cause_of
from asrun.replay.loader import Job
from asrun.replay.subject import ask
from asrun_verify.errors import CannotJudge


def main() -> None:
    """Read the job from the first argument's file, and write it, done, to the second's."""
    given, result = map(Path, sys.argv[1:])
    job = msgspec.msgpack.decode(given.read_bytes(), type=Job)
    try:
        do(job)
    except Exception as error:
        job.error = (
            str(error) if isinstance(error, CannotJudge) else f"the model cannot be run: {cause_of(error)}"
        )
    result.write_bytes(msgspec.msgpack.encode(job))


def do(job: Job) -> None:
    replay, load = job.replay, cache(partial(LoadedModel, job=job))
    if job.trained:
        with _or_why_not(job, "the saved model gives no reference", "prompt_tokens", "stop_token", "outputs"):
            trained = load(job.trained)
            if replay.inputs is None and trained.tokenizer:
                replay.inputs = encode_inputs(trained.tokenizer)
            replay.outputs = replay.outputs or take_outputs(trained.model, replay.inputs)
    if replay.outputs and not replay.outputs.has_base:
        with _or_why_not(job, "the base model cannot be run", "base"):
            like = load(folder) if (folder := job.trained or job.subject) else None
            if like and like.base:
                with base_of(like.model, like.base, trust_remote_code=job.trust_remote_code) as base:
                    add_base(replay.outputs, base, replay.inputs)
            elif source := job.base or job.recorded_base:
                add_base(replay.outputs, load(source).model, replay.inputs)
    if job.subject:
        subject = load(job.subject)
        replay.writes_text = writes_text(subject.model)
        ask(subject, replay, lambda _: None)


@contextmanager
def _or_why_not(job: Job, what: str, *parts: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        job.replay.missing |= dict.fromkeys(parts, f"{what}: {cause_of(error)}")
