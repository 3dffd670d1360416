"""Writes down what one rank of a trial does, and stops it when it has shown enough."""

import os
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec

from asrun.ablate.messages import Mark, Order, Reference, StageDigest, Start, Stop, TraceRow
from asrun.ablate.trial import keys
from asrun.analysis.program import loaded_files
from asrun.instrument import file_events
from asrun.instrument.file_log import FileLog
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.stamps import is_worker, rank_and_world_size
from asrun.recorder.user_code import is_users_file
from asrun_schema.probe_evidence.experiments import Stage
from asrun_verify.topics.experiments.trials import UPSTREAM

_EVERY_STEP_TO, _THEN_EVERY = 200, 50
_SHELLS = ("sh", "bash", "zsh", "dash", "make", "just")


class Trace(Watcher):
    """Follows this process's steps, and appends their rows to the trace of its rank."""

    def begin(self, order: Order, program: str, arguments: list[str], is_first: bool) -> None:
        """Begin the trace. `is_first` says that the command started this process, and no launcher did."""
        self._order, self._program, self._arguments = order, program, arguments
        self._steps = self._marks = 0
        self._environment: dict[str, str] = {}
        given = order.command[1:]
        extra = len(sys.orig_argv) - len(order.command)
        is_all = is_first and extra in (0, 1) and (order.edits or sys.orig_argv[1 + extra :] == given)
        self._interpreter = [sys.executable, *sys.orig_argv[1:]] if is_all else []
        if order.reference is None:
            SESSION.watcher(FileLog).begin_trial()
            file_events.listen(self._note_variable, "set_variable")

    def _note_variable(
        self, _event: file_events.Event, args: tuple[Any, ...], frame: FrameType | None
    ) -> None:
        """Note a variable that the user's code sets, since libraries may read it as they are imported."""
        while frame and frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        name, value = map(os.fsdecode, args)
        if frame and is_users_file(frame.f_code.co_filename) and not name.startswith("ASRUN_"):
            self._environment[name] = value

    @cached_property
    def _reference(self) -> Reference | None:
        path = self._order.reference
        return msgspec.json.decode(Path(path).read_bytes(), type=Reference) if path else None

    @property
    def marks_next_step(self) -> bool:
        step = self._steps + 1
        return step <= _EVERY_STEP_TO or step % _THEN_EVERY == 0 or step == self._order.steps

    def write(self, row: TraceRow) -> None:
        with open(Path(self._order.folder, f"trace.{rank_and_world_size()[0]}"), "ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")

    def step(self, stages: dict[Stage, StageDigest]) -> None:
        """Write a step down. Stop if it differs from the unchanged runs, or is the last that was ordered."""
        is_marked = self.marks_next_step
        self._steps += 1
        if self._steps == 1:
            printed = Path(self._order.folder, "output").stat().st_size
            Path(self._order.folder, "training").write_text(str(printed))
            start = self._start()
            self._keys = start.keys
            self.write(start)
        if is_marked:
            digests = {stage: each.digest for stage, each in stages.items()}
            self.write(Mark(self._steps, digests, {stage: each.sums for stage, each in stages.items()}))
            self._marks += 1
            if self._differs(digests):
                self._stop(Stop(self._steps), waits_for=1)
        if self._steps == self._order.steps:
            self._stop(self._last_look(), waits_for=rank_and_world_size()[1])

    def _start(self) -> Start:
        if self._order.reference or self._order.rehearsal not in (None, "tests"):
            return Start(keys.user_set_keys(with_choices=False))
        found = keys.user_set_keys(with_choices=True)
        return Start(
            found, self._program, self._arguments, _libraries(), self._environment, self._interpreter
        )

    def _differs(self, digests: dict[Stage, str]) -> bool:
        known = self._reference.digests.get(rank_and_world_size()[0], []) if self._reference else []
        usual = known[self._marks - 1] if self._marks <= len(known) else {}
        return any(digests.get(stage) != digest for stage, digest in usual.items() if stage not in UPSTREAM)

    def _inputs(self) -> Stop:
        sources = [
            path for package, path, _ in loaded_files() if package != "sitecustomize" and is_users_file(path)
        ]
        return Stop(self._steps, SESSION.watcher(FileLog).files_read(), [*map(os.path.abspath, sources)])

    def _last_look(self) -> Stop:
        """Describe the stop, with whether the changed value could still act in the rest of the run."""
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
        """Tell whether the command may run more after this process. A launcher only waits for its ranks."""
        is_a_rank = "LOCAL_RANK" in os.environ and not is_worker()
        program = os.path.basename(self._order.command[0])
        return not self._interpreter and (not is_a_rank or program in _SHELLS or program.endswith(".sh"))

    def _stop(self, stop: Stop, waits_for: int) -> None:
        """Wait for the supervisor to end all processes at once, so that none of them sees a failure."""
        self.write(stop)
        Path(self._order.folder, f"stopped.{waits_for}.{os.getpid()}").touch()
        while os.path.isdir(self._order.folder):
            time.sleep(1)
        os._exit(1)

    def stop(self) -> None:
        """Stop the whole trial now."""
        self._stop(self._inputs(), waits_for=1)

    def end(self) -> None:
        if self._steps:
            self.write(self._inputs())


def _fall_silent() -> None:
    """Discard further output: a warning that the last look sets off is not the program's."""
    for number, stream in enumerate((sys.stdout, sys.stderr), 1):
        with suppress(Exception):
            stream.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), number)


def _libraries() -> list[str]:
    """List the loaded modules that are not the user's, in the order in which their imports ended."""
    found = []
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if spec and spec.name == name and spec.origin and os.path.isabs(spec.origin):
            found += [name] * (not is_users_file(spec.origin))
    return found
