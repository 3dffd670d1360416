"""Attaches the probes and the frameworks' adapters to each library as it is imported."""

import atexit
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from asrun import frameworks
from asrun.capture import command_line, requests
from asrun.capture.reads import account
from asrun.instrument import early_verdict, file_events, file_log, held_rows, modules
from asrun.instrument.evidence import guarded, write_failures
from asrun.instrument.registry import discover
from asrun.instrument.session import SESSION, Watcher
from asrun.probes import randomness
from asrun.probes.compute import compiled, graphs, meshes, offloading
from asrun.probes.data import data_sources, dataset_cache, loaders
from asrun.probes.files import listings, saved_folders, saving, spool_copies, touched_files, uploads
from asrun.probes.optimizer import schedulers
from asrun.probes.weights import state_dicts
from asrun.recorder import exits, imports, journal
from asrun.recorder.spool import SpoolFolder
from asrun_schema.probe_evidence.training import Ending
from asrun_verify.values.scrubbing import keep_working_directory

if TYPE_CHECKING:
    from asrun.instrument.probe import Probe

_WATCHERS: list[type[Watcher]] = [
    command_line.line.CommandLine,
    *command_line.PARSER_WATCHERS,
    compiled.CompiledRegions,
    data_sources.DatasetLoads,
    dataset_cache.DatasetCache,
    file_events.FileEvents,
    file_log.FileLog,
    graphs.Recomputations,
    listings.Listings,
    loaders.Loaders,
    meshes.DeviceMeshes,
    offloading.SavedOnHost,
    held_rows.HeldRows,
    randomness.Seeding,
    saved_folders.SavedFolders,
    saving.Saves,
    schedulers.Optimizers,
    state_dicts.StateDicts,
    touched_files.NativeOpens,
    spool_copies.SpoolCopies,
    uploads.Uploads,
]
"""What watches the whole process, under any framework, in the order in which the hooks are attached."""


def install(spool_folder: SpoolFolder) -> None:
    """Begin to record this process. It imports none of the libraries itself."""
    if spool_folder.launcher.working_directory:
        keep_working_directory(spool_folder.launcher.working_directory)
    exits.watch()
    imports.watch(spool_folder.launcher)
    if spool_folder.launcher.config:
        requests.add_config(spool_folder.launcher.config)
    if SESSION.frameworks:
        return
    SESSION.set_up(discover(frameworks), _probes)
    for hook in modules.HOOKS:  # These lie below the session.
        hook.attach()
    SESSION.attach(_WATCHERS)
    account.begin(str(spool_folder.path))
    for framework in SESSION.frameworks:
        framework.attach()
    if spool_folder.launcher.tracks:
        from asrun.trackers import TRACKERS

        for hook in (hook for tracker in TRACKERS.values() for hook in tracker.HOOKS):
            hook.attach()
    atexit.register(_finish, os.getpid())


def _probes() -> "list[type[Probe]]":
    from asrun.probes.table import PROBES

    early_verdict.load()
    return PROBES


def _finish(pid: int) -> None:
    if os.getpid() != pid:
        return
    for framework in SESSION.frameworks:
        if framework.at_exit and journal.opened():
            with guarded(Ending):
                framework.at_exit()
    account.end()
    write_failures()
    if log := journal.opened():
        log.restore()
        log.end()
    send_records()


def send_records() -> None:
    """Add the record to what the command has uploaded to the Hub, if it has uploaded a model."""
    with suppress(OSError):
        if (spool_folder := SpoolFolder.inherited()) and uploads.unsent(spool_folder):
            from asrun.launcher import uploaded

            uploaded.send(spool_folder)
