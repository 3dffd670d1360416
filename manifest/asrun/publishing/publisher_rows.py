"""Makes the evidence that the publisher adds to a launch, which none of its processes could record."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from asrun.publishing import kept_models, sites
from asrun.publishing.destination import Destination
from asrun.publishing.launches import LaunchGroup
from asrun.publishing.output_files import output_files
from asrun.recorder import exits, git, studies
from asrun.recorder.journal import LOST
from asrun.recorder.scrubbing import scrubbed
from asrun.recorder.spool import ENVIRONMENT
from asrun.recorder.user_code import as_pip_installed
from asrun_schema import evidence as rows
from asrun_schema.manifest import (
    VERSION,
)
from asrun_schema.probe_evidence.deaths import Death, Finished
from asrun_schema.probe_evidence.experiments import Environment, Experiment
from asrun_schema.probe_evidence.inputs import IMPORTED_CODE, CommittedCode
from asrun_schema.probe_evidence.shards import Shards
from asrun_schema.probe_evidence.training import Ending
from asrun_schema.probe_evidence.weights import OutputFiles, WeightTrail
from asrun_schema.values import pack
from asrun_verify.record.evidence import LaunchRecord, Process, typed


def at_the_end(destination: Destination, each: LaunchGroup, record: LaunchRecord) -> list[rows.Row]:
    """Return all of the publisher's rows for a launch that is published into this destination."""
    own = [
        *so_far(each, record),
        *_ends(each),
        *_experiments(each),
        *_environment(each),
        *destination.inputs.get(each.id, []),
    ]
    own += kept_models.rows_of(destination.directory, each)
    if WeightTrail.name in record.seen or Shards.name in record.seen:
        found = msgspec.to_builtins(output_files(destination, each, record))
        own.append(rows.Site(sites.OUTPUT_FILES, OutputFiles.name, "probe", "the output directory"))
        own.append(rows.Observation(sites.OUTPUT_FILES, found))
    return own


def so_far(each: LaunchGroup, record: LaunchRecord) -> list[rows.Row]:
    """Return the rows that hold while a launch still runs: the commit's files, and any loss of rows."""
    launcher = each.first.spool_folder.launcher
    stamp = rows.Stamp("publisher", 0, launcher.identity.started, each.first.process.stamp.rank, worker=True)
    found: list[rows.Row] = [
        rows.Header(VERSION, stamp),
        rows.Site(sites.COMMITTED_CODE, CommittedCode.name, "probe", "git"),
    ]
    if any(
        path.name.endswith(LOST) for spool_folder in each.spool_folders for path in spool_folder.journals()
    ):
        found.append(rows.Trouble("", "a process could not write all of its evidence", failed=True))
    if launcher.repository and (commit := launcher.identity.code.commit):
        paths = {path for one in record.seen.get(IMPORTED_CODE, []) for path in one.value}
        try:
            blobs = git.committed(Path(launcher.repository), commit, sorted(paths))
        except git.GitFailed as error:
            return [*found, rows.Trouble(CommittedCode.name, str(error))]
        untracked = {path for path, blob in blobs.items() if blob is None}
        for path in as_pip_installed(Path(launcher.repository), untracked):
            del blobs[path]
        others = sorted(
            {spool_folder.launcher.identity.code.commit or commit for spool_folder in each.spool_folders}
            - {commit}
        )
        listings = [{"commit": commit, "blobs": blobs}, *({"commit": other, "blobs": {}} for other in others)]
        found += [rows.Observation(sites.COMMITTED_CODE, pack(listing)) for listing in listings]
    return found


def _ends(each: LaunchGroup) -> Iterator[rows.Row]:
    """Yield the death of the first rank to stop, which is the likeliest cause of the others' end.

    If none died and all were killed when they had finished, yield the ending that they could not write.
    """
    processes = [leader.process for leader in each.leaders]
    for leader in sorted(each.leaders, key=lambda leader: leader.written):
        has_finished = Ending.name in leader.process.seen or _last_finish(leader.process) is not None
        if cause := exits.death_of(leader.process.stamp, leader.spool_folder, has_finished):
            yield rows.Site(sites.END, Death.name, "probe", "the process's end")
            yield rows.Observation(sites.END, msgspec.to_builtins(Death(cause, leader.process.stamp.rank)))
            return
    finishes = [_last_finish(process) for process in processes if Ending.name not in process.seen]
    if finishes and len(finishes) == len(processes) and all(finishes) and finishes[0]:
        yield rows.Site(sites.END, Ending.name, "probe", "ending")
        yield rows.Observation(sites.END, msgspec.to_builtins(finishes[0].ending))


def _last_finish(process: Process) -> Finished | None:
    """Return the note that the process left its loop, unless it took more steps after that."""
    finishes = [typed(one.value, Finished) for one in process.seen.get(Finished.name, [])]
    return finishes[-1] if finishes and finishes[-1].step >= max(process.steps.numbers, default=0) else None


def _experiments(each: LaunchGroup) -> Iterator[rows.Row]:
    """Yield the results of `manifest ablate` and `manifest rehearse` that were handed to the launch."""
    for kind, command in studies.KINDS.items():
        site = sites.EXPERIMENTS if kind is Experiment else sites.REHEARSAL
        with suppress(OSError, msgspec.DecodeError):
            found = msgspec.json.decode(studies.handed_over(each.first.spool_folder, kind).read_bytes())
            yield rows.Site(site, kind.name, "probe", f"manifest {command}")
            yield from (rows.Observation(site, one) for one in found)


def _environment(each: LaunchGroup) -> Iterator[rows.Row]:
    """Yield the digests by which a later experiment is known to have had the launch's environment."""
    with suppress(OSError, msgspec.DecodeError):
        found = msgspec.json.decode((each.first.spool_folder.path / ENVIRONMENT).read_bytes())
        yield rows.Site(sites.ENVIRONMENT, Environment.name, "probe", "the command's environment")
        yield rows.Observation(sites.ENVIRONMENT, found)


def as_lines(found: Iterable[rows.Row]) -> bytes:
    """Encode rows as an evidence file that is fit to publish."""
    return b"".join(scrubbed(msgspec.json.encode(row)) + b"\n" for row in found)
