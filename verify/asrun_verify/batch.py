"""Finds the runs under a root, and verifies them side by side: in processes, or on a Dask cluster."""

import dataclasses
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

from asrun_verify.errors import CannotJudge
from asrun_verify.judging.find_policy import find_policy, nearest_policy
from asrun_verify.notes.store import named_store
from asrun_verify.report import Report, cannot_judge
from asrun_verify.storage.scan import cores
from asrun_verify.storage.tree import is_part, is_url
from asrun_verify.values.secrets import redact
from asrun_verify.verify import Options, verify_or_explain

Entries = dict[str, bool]
"""Whether each name in a folder is itself a folder."""

CONNECT_SECONDS = 10
_MOST_LISTINGS = 16
_CHECKPOINT = re.compile(r"(tmp-)?checkpoint[-_]\d+|global_step\d+")
_MODEL = re.compile(
    r"training_args\.bin|adapter_config\.json|(hparams|axolotl_config)\.yaml|\.hydra"
    r"|(model|pytorch_model|adapter_model)\b.*\.(safetensors|bin)"
)
_PLACES = ("config", "policy", "notes", "base", "adapter", "data", "baseline")


class FoundRuns(NamedTuple):
    runs: list[str]
    unlisted: list[Report]
    """A report for each folder that could not be searched."""


def find_runs(root: str) -> FoundRuns:
    """Find the runs under a root.

    A run's checkpoints and its copy in `final/` are part of it. A run with its own history is not.
    """
    entries_of, found = _lister(root), FoundRuns([], [])

    def listing(folder: str) -> Entries:
        try:
            entries = entries_of(folder)
            if entries.get("provenance") and not _is_record(entries_of(_under(folder, "provenance"))):
                del entries["provenance"]
        except CannotJudge as error:
            if not folder:
                raise
            found.unlisted.append(cannot_judge(redact(_under(root, folder)), str(error)))
            return {}
        return entries

    level = {"": False}
    with ThreadPoolExecutor(_MOST_LISTINGS if is_url(root) else 1) as pool:
        while level:
            listings, level = zip(level.items(), pool.map(listing, list(level)), strict=True), {}
            for (folder, in_a_run), entries in listings:
                if is_run := _has_history(entries) or (not in_a_run and any(map(_MODEL.fullmatch, entries))):
                    found.runs.append(_under(root, folder))
                inner = [name for name, is_folder in sorted(entries.items()) if is_folder and _searched(name)]
                level |= {_under(folder, name): in_a_run or is_run for name in inner}
    found.runs.sort()
    return found


def _under(folder: str, name: str) -> str:
    return f"{folder.removesuffix('/')}/{name}" if folder and name else folder or name


def _is_record(provenance: Entries) -> bool:
    return "manifest.json" in provenance or any(provenance.values())


def _has_history(entries: Entries) -> bool:
    checkpoints = any(is_folder and _CHECKPOINT.fullmatch(name) for name, is_folder in entries.items())
    return checkpoints or entries.get("provenance", False) or "trainer_state.json" in entries


def _searched(name: str) -> bool:
    return (
        is_part(name)
        and name != "provenance"
        and not (name.endswith(".notes") or _CHECKPOINT.fullmatch(name))
    )


def _lister(root: str) -> Callable[[str], Entries]:
    if is_url(root):
        from asrun_verify.storage.remote import Storage

        storage = Storage(root)
        return lambda folder: {name: size is None for name, size in storage.entries(folder).items()}
    visited = set()

    def entries(folder: str) -> Entries:
        path = _under(root, folder)
        if (real := os.path.realpath(path)) in visited:  # A link to a run, such as `latest`, or a loop.
            return {}
        visited.add(real)
        try:
            with os.scandir(path) as listing:
                return {entry.name: os.path.isdir(entry.path) for entry in listing}
        except OSError as error:
            raise CannotJudge(f"{path}: {error.strerror}") from None

    return entries


def verify_all(root: str, options: Options, jobs: int | None, scheduler: str | None) -> Iterator[Report]:
    """Verify the runs under a root, and yield each report as soon as it is ready. Raises `CannotJudge` for
    what would make every run fail alike.
    """
    if options.expect or options.signature or options.public_key or options.expect_note:
        raise CannotJudge("--expect, --expect-note and --signature are about one run, not --recursive")
    find_policy(options.policy, None)
    found = find_runs(root)
    if not found.runs and not found.unlisted:
        raise CannotJudge(f"{redact(root)}: no run was found under it")
    yield from found.unlisted
    if scheduler:
        yield from _on_cluster(found.runs, options, scheduler)
    else:
        yield from _in_processes(found.runs, options, jobs or cores())


def _in_processes(runs: list[str], options: Options, jobs: int) -> Iterator[Report]:
    """Verify the runs in a pool of processes.

    A process that dies takes its pool with it. The runs that it may have held are tried alone.
    """
    while runs:
        lost: list[str] = []
        yield from _in_pool(runs, options, jobs, lost)
        lost.sort()
        held = 2 * jobs + 1  # A pool hands out its work in order, and queues one more than it runs.
        for run in lost[:held]:
            again: list[str] = []
            yield from _in_pool([run], options, 1, again)
            if again:
                yield cannot_judge(redact(run), "the process that verified it died twice")
        runs = lost[held:]


def _in_pool(runs: list[str], options: Options, jobs: int, lost: list[str]) -> Iterator[Report]:
    # A forked child would inherit fsspec's event loop without the thread that runs it.
    pool = ProcessPoolExecutor(min(jobs, len(runs)), multiprocessing.get_context("spawn"))
    futures = {}
    try:
        for run in runs:
            try:
                futures[pool.submit(verify_or_explain, run, options)] = run
            except BrokenProcessPool:
                lost.append(run)
        for future in as_completed(list(futures)):
            run = futures.pop(future)
            try:
                yield future.result()
            except BrokenProcessPool:
                lost.append(run)
    finally:
        pool.shutdown(cancel_futures=True)


def _on_cluster(runs: list[str], options: Options, address: str) -> Iterator[Report]:
    try:
        import distributed
    except ImportError:
        raise CannotJudge("--scheduler needs Dask: install asrun's `fleet` extra") from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CannotJudge(f"the scheduler at {address} cannot be reached: {error}") from None
    with client:
        places = [_absolute(run) for run in runs]
        futures = client.map(verify_or_explain, places, options=_for_workers(options), pure=False)
        by_key = {future.key: run for future, run in zip(futures, runs, strict=True)}
        for future in distributed.as_completed(futures, loop=client.loop):
            run = redact(by_key[future.key])
            try:
                report = future.result()
                report.path = run
            except (Exception, distributed.CancelledError) as error:
                report = cannot_judge(run, f"the cluster could not verify it: {error!r}")
            future.release()
            yield report


def _absolute(place: Any) -> Any:
    return place if place is None or is_url(place) else os.path.abspath(place)


def _for_workers(options: Options) -> Options:
    """Make the options fit to be sent to a worker.

    A worker has another working directory and environment, so what those decide is settled here.
    """
    policy = options.policy or nearest_policy(None)
    options = dataclasses.replace(options, notes=named_store(options.notes), policy=policy)
    places: dict[str, Any] = {name: _absolute(getattr(options, name)) for name in _PLACES}
    keys = [options.notes_key] if isinstance(options.notes_key, (str, os.PathLike)) else options.notes_key
    return dataclasses.replace(options, notes_key=[os.path.abspath(key) for key in keys], **places)
