"""Starts llama.cpp's server on a GGUF file, on loopback, for as long as the replay lasts."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from asrun.replay.servers import server_at
from asrun.replay.servers.connection import Connection
from asrun.replay.subject import Subject
from asrun_verify.errors import CannotJudge

PROGRAM = "llama-server"
_SECONDS_TO_LOAD = 600
_CONTEXT = 1024


@contextmanager
def serving(model: Path, adapter: Path | None, seconds: float) -> Iterator[Subject]:
    """Serve the file, with an adapter if one is given. Raises `CannotJudge` if it does not load."""
    if not (program := shutil.which(PROGRAM)):
        raise CannotJudge(f"a GGUF file is run by llama.cpp's {PROGRAM}; put it on PATH, or give --url")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [program, "-m", str(model), *(["--lora", str(adapter)] if adapter else []), "--jinja"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", str(_CONTEXT), "--parallel", "1"]
    # The user's own settings for a server would change what the file is seen to do. The key keeps out others.
    key = secrets.token_hex(16)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    variables |= {"LLAMA_API_KEY": key, "LLAMA_OFFLINE": "1"}
    if threads := os.environ.get("OMP_NUM_THREADS"):
        variables["LLAMA_ARG_THREADS"] = threads
    connection = Connection(f"http://127.0.0.1:{port}", seconds, key)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as server,
    ):
        try:
            if not _comes_up(server, connection):
                log.seek(0)
                lines = log.read().strip().splitlines() or ["it printed nothing"]
                cause = next((line for line in lines if "error" in line.lower()), lines[-1])
                raise CannotJudge(f"{PROGRAM} did not load {(adapter or model).name}: {cause.strip()[:300]}")
            subject = server_at(connection, None)
            subject.name = f"{(adapter or model).name}, loaded by {PROGRAM}"
            yield subject
        finally:
            server.kill()


def _comes_up(server: "subprocess.Popen[bytes]", connection: Connection) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_LOAD
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(CannotJudge):
            connection.ask("/health")
            return True
        time.sleep(0.1)
    return False
