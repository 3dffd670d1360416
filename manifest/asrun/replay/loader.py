"""Has a process of its own load a model with transformers, so that a crash or remote code stays in there."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import msgspec

from asrun_schema.probe_evidence.replay import Replay
from asrun_verify.errors import CannotJudge


class Job(msgspec.Struct):
    """What the process is to do, and then what it has done."""

    replay: Replay
    base: str | None
    """The base model that the user named."""
    recorded_base: str | None
    trained: str | None = None
    """The folder from which the parts that the reference lacks are taken."""
    subject: str | None = None
    """The folder to ask, once the reference is complete."""
    trust_remote_code: bool = False
    error: str | None = None


def run_job(job: Job) -> Replay:
    """Return the replay as the process has completed it. Raises `CannotJudge` if the subject did not load."""
    if not all(map(find_spec, ("torch", "transformers"))):
        raise CannotJudge("loading a model needs torch and transformers; run this where they are installed")
    with tempfile.TemporaryDirectory() as temporary:
        given, result, log = (Path(temporary, name) for name in ("job", "result", "log"))
        given.write_bytes(msgspec.msgpack.encode(job))
        # A script's folder comes first on the path, and the working directory may hold a model's own code.
        script = Path(temporary, "replay_a_model.py")
        script.write_text("from asrun.replay.worker import main\nmain()\n")
        with log.open("wb") as output:
            command = [sys.executable, str(script), str(given), str(result)]
            status = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            ).returncode
        if not result.exists():
            last = (log.read_text(errors="replace").strip().splitlines() or [""])[-1][:300]
            cause = (
                f"was killed by signal {-status}, as when memory runs out"
                if status < 0
                else f"failed: {last}"
            )
            raise CannotJudge(f"the process that loads the model {cause}")
        done = msgspec.msgpack.decode(result.read_bytes(), type=Job)
    if done.error:
        raise CannotJudge(done.error)
    return done.replay
