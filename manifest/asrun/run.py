"""Defines `asrun.start`, the run that it returns, and `asrun.save`."""

import atexit
import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace

from asrun.analysis.read_back import callsite
from asrun.analysis.read_back.callsite import configuring, place_of
from asrun.api import cache_key
from asrun.api.verify import Failed
from asrun.preflight.early_evidence import EarlyEvidence, evidence_for, report_of
from asrun.probes import interruptions
from asrun.publishing import publish, ranks, set_aside
from asrun.publishing.destination import Destination
from asrun.publishing.spooled_launches import launches_of
from asrun.recorder import exits, imports, journal, memory
from asrun.recorder.configs import config_fields, pairing_from
from asrun.recorder.content import recordable
from asrun.recorder.identity import code_folders, new_launcher
from asrun.recorder.spool import PART_VARIABLE, SpoolFolder
from asrun.recorder.stamps import is_replaying_main
from asrun_schema import evidence as rows
from asrun_schema.manifest import MANIFEST_PATH, CheckRef, Field, Origin, Paired, Source, Waived
from asrun_schema.values import LARGEST_EXACT_INTEGER, pack
from asrun_verify.checks.base import Check
from asrun_verify.context.measurements import PREFIX, refs_of
from asrun_verify.errors import CannotJudge
from asrun_verify.judging.find_policy import find_policy
from asrun_verify.report import Report, cannot_judge
from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.values.plain_data import plain_data
from asrun_verify.verify import Options

if TYPE_CHECKING:
    from asrun.measurements.evaluate import Measurement

Location = str | os.PathLike[str]


def _counted(number: int) -> int:
    """Keep a count within the format's range.

    One count out of the format's range would make the whole evidence file unreadable.
    """
    return min(max(0, int(number)), LARGEST_EXACT_INTEGER // 2)


class _Step:
    __slots__ = ("began", "log", "run", "tokens")

    def __init__(self, run: "Run", tokens: int | None) -> None:
        self.run, self.log, self.tokens = run, run._log, tokens

    def __enter__(self) -> None:
        self.log.step = self.log.steps_done + 1
        self.began = time.perf_counter()

    def __exit__(self, raised: object, *_: object) -> None:
        seconds, log = time.perf_counter() - self.began, self.log
        log.step = None
        if raised is None:
            log.end_step(seconds, self.tokens)
            self.run._stepped = True


class Run:
    """Gives one process a handle on a launch. `asrun.start` makes it."""

    def __init__(
        self, directory: Location, spool_folder: SpoolFolder | None, owns_spool_folder: bool
    ) -> None:
        self._named, self._directory = os.fspath(directory), Path(directory).resolve()
        self._spool_folder, self._owns_spool_folder = spool_folder, owns_spool_folder
        self._pid = os.getpid()
        self._stepped = self._sealed = False
        self._spent: list[SpoolFolder] = []
        self._shared: ranks.ReportsOfRankZero | None = None
        self._early_evidence = EarlyEvidence()
        self._gates: dict[str, list[CheckRef]] = {}
        if owns_spool_folder or spool_folder is None:
            journal.forget()
            journal.begin(spool_folder.path if spool_folder else None)
            cache_key.forget()
            callsite.forget()
        self._own_log = journal.current() or journal.begin(None)
        self._sources = imports.sources()
        if spool_folder and (owns_spool_folder or self._sources is None):
            self._sources = imports.watch(spool_folder.launcher)
        atexit.register(self._at_exit)

    @property
    def _log(self) -> journal.Journal:
        """Return this process's journal. A forked child that inherits the handle writes a file of its own."""
        return (
            self._own_log
            if self._owns_spool_folder and os.getpid() == self._pid
            else journal.current() or self._own_log
        )

    @contextmanager
    def _guarded(self, name: str, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = f"{doing} failed: {type(error).__name__}: {error}"
            self._log.trouble(name, reason)
            journal.warn(reason)

    def configure(self, name: str, value: Any, *pairing: Check[Any] | Waived) -> None:
        """Configure a value, paired with checks or with `asrun.waive(...)`. A `Path` means its content."""
        if not isinstance(name, str) or not name:
            raise TypeError(
                "configure takes a field's name and its value; configure_all takes a whole config"
            )
        paired = pairing_from(pairing)
        where, expression, *_ = configuring(sys._getframe(1), "configure", 1, name)
        recorded = f"<{type(value).__name__}>"
        with self._guarded(name, f"reading the value of {name}"):
            recorded = recordable(value, name, isinstance(paired, Paired))
        source = Source(where, expression=expression)
        self._request(Field(name, pack(recorded), "declared", source, paired, setting_of(name)), value)

    def configure_all(self, config: Any) -> None:
        """Configure every key of a mapping, namespace, dataclass, model, struct, OmegaConf or file.

        Keys with a conventional name are paired with checks on the artifacts, unless they carry their own.
        """
        self._configure_all(config, "declared", sys._getframe(1), "configure_all", 0)

    def _configure_all(
        self, config: Any, origin: Origin, frame: FrameType, function: str, position: int
    ) -> None:
        where, expression, *_ = configuring(frame, function, position)
        policy = None
        with suppress(CannotJudge):  # The verifier reports a bad policy.
            policy = find_policy(
                self._spool_folder.launcher.policy if self._spool_folder else None, self._directory
            )
        for field in config_fields(config, "captured", Source(where, expression=expression)):
            # Once it is declared, a pair by convention could no longer give way to the policy's own.
            field = policy.apply(field) if policy and origin == "declared" else field
            self._request(replace(field, origin=origin) if origin == "declared" else field)

    def _request(self, field: Field, value: Any = None) -> None:
        if not is_replaying_main():
            self._log.write(rows.Request(field))
            with self._guarded(field.name, "stamping the cache"):
                cache_key.configured(field)
            with self._guarded(field.name, f"taking the evidence for {field.name}"):
                self._take_evidence(field, value)

    def _take_evidence(self, field: Field, value: Any) -> None:
        """Record the evidence that a field has already, and judge it.

        What is wrong already is said now, before the call or the training that it would spoil.
        """
        self._early_evidence.fields[field.name], self._gates[field.name] = field, refs_of(field, "gate")
        for name, seen in evidence_for(field, value).items():
            self._early_evidence.observed[name] = seen
            self._log.probe(name, seen, field.source.where)
        for finding in report_of(self._named, self._early_evidence.judge_early([field])).findings:
            if finding.severity == "error":
                journal.warn(finding.message)

    def preflight(self, *, check: bool = False) -> Report:
        """Judge the pairs that need no training. With `check`, a report that is no pass raises `Failed`."""
        report = report_of(
            self._named, self._early_evidence.judge_early(self._early_evidence.fields.values())
        )
        if check and not report.ok:
            raise Failed(report)
        return report

    def measure(self, name: str, **method: Any) -> "Measurement":
        """Record a figure with its `corpus`, its `instrument` and its per-item results, and judge it.

        Give `outputs` for the instrument to read, or its `results`. Optional: `statistic`, `figure`, `gate`,
        `good`, `bad`, `baseline`, `repeats`, `regimes`, `production`, `model` and `calibrated_on`.
        A measurement that cannot be taken does not raise: its field is then unobserved.
        """
        from asrun.measurements import api

        name, where = api.field_name(name), place_of(sys._getframe(1))
        field, seen, result = api.in_run(name, method, where, self._early_evidence, self._gates.get(name, []))
        if not is_replaying_main():
            self._log.write(rows.Request(field))
            self._log.probe(PREFIX + name, seen, where)
        return result

    def resolved(self, name: str, value: Any) -> None:
        """Record what a framework says that a field became. It can contradict, and confirms nothing."""
        with self._guarded(name, f"reading the resolved value of {name}"):
            self._log.write(rows.Resolved(name, pack(plain_data(value, name)), place_of(sys._getframe(1))))

    def step(self, tokens: int | None = None) -> AbstractContextManager[None]:
        """Time one optimizer step. `tokens` is its padded size: only like sizes are compared."""
        return _Step(self, None if tokens is None else _counted(tokens))

    def resume(self, step: int) -> None:
        """Say that this launch goes on from a checkpoint that was taken after `step` steps."""
        self._log.resume(_counted(step))

    def checkpoint(self) -> None:
        """Copy the record so far into the directory, unsealed, so that it travels with a checkpoint."""
        with self._guarded("checkpoint", "publishing the record"):
            if self._settle() and self._spool_folder:
                groups = launches_of(self._directory, self._spool_folder)
                publish.publish(Destination(self._directory, groups), self._spool_folder.launcher.policy)
                self._sealed = False

    def _settle(self) -> bool:
        """Bring the spool up to date, and say whether this process is the one that publishes."""
        log = self._log
        if self._spool_folder and not self._spool_folder.path.exists():
            self._spool_folder.update()
        log.restore()
        log.mark_loss()
        log.restamp()
        memory.record_peak(log)
        if self._sources:
            self._sources.sweep()
        if self._spool_folder:
            cache_key.settle(self._spool_folder, log)
        return log.stamp.rank == 0

    def save(self, *, strict: bool = False, check: bool = False) -> Report:
        """Seal the directory, verify it, and return the report. Call it after the last file is written.

        The record is written whatever the verdict. With `check`, a report that is no pass raises `Failed`.
        Rank 0 seals; a call on another rank waits for rank 0's report.
        """
        try:
            report = self._seal(strict)
        except Exception as error:
            report = cannot_judge(
                self._named, f"the record could not be sealed: {type(error).__name__}: {error}", True
            )
        report.path = self._named
        if check and not report.ok:
            raise Failed(report)
        return report

    def _seal(self, strict: bool) -> Report:
        if self._spool_folder is None:
            return cannot_judge(
                self._named, "nothing was recorded: no spool could be written; set ASRUN_SPOOL"
            )
        interruptions.note_seal(self._log)
        began, publishes = time.time(), self._settle()
        self._log.end()
        if not publishes:
            self._shared = self._shared or ranks.ReportsOfRankZero(self._directory, self._spool_folder)
            report = self._shared.wait(self._log, began)
            self._sealed = report.artifact_id is not None
            return report
        groups = ranks.gather(self._directory, self._spool_folder)
        if not groups:
            return cannot_judge(
                self._named, "nothing was recorded: the evidence could not be written to the spool"
            )
        destination, launcher = Destination(self._directory, groups), self._spool_folder.launcher
        with suppress(OSError, CannotJudge):  # The seal meets the same obstacle, and reports it.
            publish.make_room(self._directory)
            if launcher.wraps or (self._directory / MANIFEST_PATH).exists():
                from asrun.chain.trainings import add_inputs

                add_inputs(destination, only_its_folder=not launcher.wraps)
        report = publish.seal(destination, Options(strict=strict, policy=launcher.policy))
        if self._log.stamp.world_size > 1:
            ranks.share(report, groups[-1])
        self._sealed = report.artifact_id is not None
        self._spent = [
            spool_folder
            for each in groups[:-1]
            for spool_folder in each.spool_folders
            if spool_folder not in groups[-1].spool_folders
        ]
        return report

    def _at_exit(self) -> None:
        """Publish the record of a run that never saved, unless that would unseal an earlier
        one for nothing.
        """
        if os.getpid() != self._pid or self._spool_folder is None or not self._owns_spool_folder:
            return
        if self._sealed:
            for spool_folder in [self._spool_folder, *self._spent]:
                spool_folder.remove()
        elif self._directory.is_dir() and self._spool_folder.path.is_dir():
            self._log.end()
            with suppress(OSError):
                set_aside.put_back(self._directory)
            if self._stepped or not (self._directory / MANIFEST_PATH).exists():
                self.checkpoint()


_started_here: Run | None = None


def start(directory: Location, *, config: Any = None, policy: Location | None = None) -> Run:
    """Begin recording a launch that will write to `directory`, and sample the code's identity now.

    Call it on every rank, before any worker process is started. `config` is as for `Run.configure_all`.
    """
    run = _begin(directory, policy, "start")
    exits.watch()
    run._log.note_progress()
    if config is not None:
        run._configure_all(config, "declared", sys._getframe(1), "start", 1)
    return run


def save(
    directory: Location,
    *,
    config: Any = None,
    policy: Location | None = None,
    strict: bool = False,
    check: bool = False,
) -> Report:
    """Record, seal and verify in one call, after the last file is written.

    Keys of `config` that asrun knows are paired with checks on the artifacts; the rest are a warning.
    If `start` was called for the directory, this saves that run.
    """
    run = _started_here
    if run is None or run._directory != Path(directory).resolve() or run._sealed:
        run = _begin(directory, policy, "save")
    if config is not None:
        run._configure_all(config, "captured", sys._getframe(1), "save", 1)
    return run.save(strict=strict, check=check)


def _begin(directory: Location, policy: Location | None, when: Literal["start", "save"]) -> Run:
    global _started_here
    resolved = Path(directory).resolve()
    if policy is not None:
        find_policy(policy, resolved)
    spool_folder = SpoolFolder.inherited()
    if (
        spool_folder
        and spool_folder.launcher.directory in (None, str(resolved))
        and (spool_folder.launcher.wraps or spool_folder.launcher.stamp.pid != os.getpid())
    ):
        _started_here = Run(directory, spool_folder, owns_spool_folder=False)
        return _started_here
    if _started_here and _started_here._sealed:
        _started_here._at_exit()
    launcher = new_launcher(sys.orig_argv, code_folders(), resolved, when)
    launcher.policy = None if policy is None else os.path.abspath(policy)
    try:
        spool_folder = SpoolFolder.create(launcher)
        os.environ[PART_VARIABLE] = str(spool_folder.path)
        set_aside.before_a_launch(spool_folder)
    except OSError as error:
        journal.warn(f"nothing will be recorded: no spool can be written ({error.strerror}); set ASRUN_SPOOL")
        spool_folder = None
        os.environ.pop(PART_VARIABLE, None)
    _started_here = Run(directory, spool_folder, owns_spool_folder=True)
    return _started_here
