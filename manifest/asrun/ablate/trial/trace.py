"""What one rank of a trial writes down, and its stop."""

import os
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from asrun.ablate.messages import Mark, Order, Reference, Row, Start, Stop
from asrun.ablate.trial import keys
from asrun.analysis.program import loaded_files
from asrun.recorder.stamps import is_worker, rank_and_world_size
from asrun.recorder.user_code import is_users_file
from asrun_schema.probe_evidence.experiments import Stage
from asrun_verify.topics.experiments.trials import UPSTREAM

_EVERY_STEP_TO, _THEN_EVERY = 200, 50
_MOST_READ = 2000
_SHELLS = ("sh", "bash", "zsh", "dash", "make", "just")


class Trace:
    def begin(self, order: Order, program: str, words: list[str], is_first: bool) -> None:
        self._order, self._program, self._words = order, program, words
        self._steps = self._marks = 0
        self._read: set[str] = set()
        self._environment: dict[str, str] = {}
        given = order.command[1:]
        extra = len(sys.orig_argv) - len(order.command)
        is_all = is_first and extra in (0, 1) and (order.words or sys.orig_argv[1 + extra :] == given)
        self._interpreter = [sys.executable, *sys.orig_argv[1:]] if is_all else []
        if order.reference is None:
            sys.addaudithook(self._audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and len(self._read) < _MOST_READ and isinstance(args[0], (str, os.PathLike)):
            if not args[2] & (os.O_WRONLY | os.O_RDWR):
                self._read.add(os.path.abspath(args[0]))
        elif event == "os.putenv":
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            self._note_variable(frame.f_code.co_filename, *map(os.fsdecode, args))

    def _note_variable(self, file: str, name: str, value: str) -> None:
        if is_users_file(file) and not name.startswith("ASRUN_"):
            self._environment[name] = value

    @cached_property
    def _reference(self) -> Reference | None:
        path = self._order.reference
        return msgspec.json.decode(Path(path).read_bytes(), type=Reference) if path else None

    @property
    def marks_next_step(self) -> bool:
        step = self._steps + 1
        return step <= _EVERY_STEP_TO or step % _THEN_EVERY == 0 or step == self._order.steps

    def _write(self, row: Row) -> None:
        with open(Path(self._order.folder, f"trace.{rank_and_world_size()[0]}"), "ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")

    def step(self, stages: dict[Stage, tuple[str, list[float]]]) -> None:
        is_marked = self.marks_next_step
        self._steps += 1
        if self._steps == 1:
            Path(self._order.folder, "training").touch()
            start = self._start()
            self._keys = start.keys
            self._write(start)
        if is_marked:
            digests = {stage: digest for stage, (digest, _) in stages.items()}
            self._write(Mark(self._steps, digests, {stage: sums for stage, (_, sums) in stages.items()}))
            self._marks += 1
            if self._differs(digests):
                self._stop(Stop(self._steps), waits_for=1)
        if self._steps == self._order.steps:
            self._stop(self._last_look(), waits_for=rank_and_world_size()[1])

    def _start(self) -> Start:
        if self._order.reference:
            return Start(keys.typed_keys(with_choices=False))
        found = keys.typed_keys(with_choices=True)
        return Start(found, self._program, self._words, _libraries(), self._environment, self._interpreter)

    def _differs(self, digests: dict[Stage, str]) -> bool:
        known = self._reference.digests.get(rank_and_world_size()[0], []) if self._reference else []
        usual = known[self._marks - 1] if self._marks <= len(known) else {}
        return any(digests.get(stage) != digest for stage, digest in usual.items() if stage not in UPSTREAM)

    def _inputs(self) -> Stop:
        sources = [
            path for package, path, _ in loaded_files() if package != "sitecustomize" and is_users_file(path)
        ]
        return Stop(self._steps, sorted(filter(is_users_file, self._read)), [*map(os.path.abspath, sources)])

    def _last_look(self) -> Stop:
        from asrun.ablate.heap.look import look

        _fall_silent()
        stop = self._inputs()
        usual = self._reference.state.get(rank_and_world_size()[0]) if self._reference else None
        try:
            look(stop, self._order.key, usual, self._keys)
        except Exception as error:
            stop.later = f"asrun could not follow the program's values ({type(error).__name__})"
        if not stop.later and self._may_go_on():
            stop.later = "another process of the command may read it afterwards"
        return stop

    def _may_go_on(self) -> bool:
        """A launcher only waits for its ranks."""
        is_a_rank = "LOCAL_RANK" in os.environ and not is_worker()
        program = os.path.basename(self._order.command[0])
        return not self._interpreter and (not is_a_rank or program in _SHELLS or program.endswith(".sh"))

    def _stop(self, stop: Stop, waits_for: int) -> None:
        """The supervisor ends every process at once, so that no handler or launcher sees a failure."""
        self._write(stop)
        Path(self._order.folder, f"stopped.{waits_for}.{os.getpid()}").touch()
        while os.path.isdir(self._order.folder):
            time.sleep(1)
        os._exit(1)

    def end(self) -> None:
        if self._steps:
            self._write(self._inputs())


def _fall_silent() -> None:
    """A warning that the last look sets off is not the program's output."""
    for number, stream in enumerate((sys.stdout, sys.stderr), 1):
        with suppress(Exception):
            stream.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), number)


def _libraries() -> list[str]:
    """In the order in which their imports ended."""
    found = []
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if spec and spec.name == name and spec.origin and os.path.isabs(spec.origin):
            found += [name] * (not is_users_file(spec.origin))
    return found


TRACE = Trace()
