"""Works out which earlier launch a launch continues, and after which step.

A launch that begins with an earlier one's weights may be a resume, or a second stage that is meant to start
afresh. It is a resume if it took over more than the weights, or if it is the same training and that was cut
short.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from asrun.publishing.launches import LaunchGroup
from asrun.publishing.output_files import place_of
from asrun.publishing.own_files import manifest_in
from asrun.publishing.programs import program_of
from asrun.recorder import file_records
from asrun.recorder.file_records import OpenedFile
from asrun_schema.manifest import PROVENANCE, Launch
from asrun_schema.probe_evidence.data import Loader
from asrun_schema.probe_evidence.deaths import Death
from asrun_schema.probe_evidence.optimizer import Optimizer
from asrun_schema.probe_evidence.resuming import SavedState, Snapshot
from asrun_schema.probe_evidence.training import Ending
from asrun_schema.probe_evidence.weights import SaveCall
from asrun_verify.context import resumes
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import CannotJudge, Unobserved, Unreadable
from asrun_verify.record.evidence import LaunchRecord, Process
from asrun_verify.record.file_roles import is_weights
from asrun_verify.record.launches import requests_of
from asrun_verify.record.states import counted_from, of_lowest_rank, saved_weights, starting_state
from asrun_verify.settings.naming.related import STARTS_AFRESH
from asrun_verify.values.numbers import finite

_LENGTHS = ("max_steps", "num_train_epochs")
_OF_ONE_TRAINING = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "train_data", "data_dir"),
)
"""The settings that a launch which is started again after a pre-emption has as they were."""


class Link(NamedTuple):
    """The launch that one continues, if it has a record, and the steps that were done before."""

    continues: str | None
    first_step: int


class _Checkpoint(NamedTuple):
    """A state that an earlier launch saved."""

    earlier: LaunchContext
    saved: SavedState

    @property
    def step(self) -> int:
        return self.saved.step + resumes.uncounted_steps(self.earlier)

    @property
    def link(self) -> Link:
        assert self.earlier.launch
        return Link(self.earlier.launch.id, self.step)

    def share_loaded(self, start: list[Snapshot]) -> float:
        found = [each.is_loaded for each in saved_weights(self.saved, start)]
        return sum(found) / len(found) if found else 0.0


def link_of(group: LaunchGroup, earlier: list[LaunchContext]) -> Link:
    """Find what a launch continues among earlier ones, which come oldest first."""
    own = _spooled(group)
    counted = counted_from(own.record)
    with suppress(Unobserved):  # An earlier record's evidence is malformed.
        if checkpoint := _resumed_checkpoint(own, earlier, _files_read(group)):
            return checkpoint.link
    return Link(_that_took(counted, earlier) if counted else None, counted)


def _resumed_checkpoint(
    own: LaunchContext, earlier: list[LaunchContext], read: set[Path]
) -> _Checkpoint | None:
    start, counted = starting_state(own.record), counted_from(own.record)
    checkpoints = [
        _Checkpoint(each, saved)
        for each in reversed(earlier)
        for saved in reversed(of_lowest_rank(each.record, SavedState))
        if counted or not _is_same_process(own.record, each.record)  # Nothing pre-empted such a stage.
    ]
    best = max(checkpoints, key=lambda each: (each.share_loaded(start), each.step == counted), default=None)
    if best and best.share_loaded(start) >= (1 if counted else 0.5):
        is_resumed = counted or _took_optimizer(start, best) or _goes_on(own, best)
        return best if is_resumed else None
    # It has no earlier weights, and may still have been meant to.
    if with_its_state := next((each for each in checkpoints if _took_optimizer(start, each)), None):
        return with_its_state
    opened = (each for each in checkpoints if not counted and _read_its_file(each, read))
    return next((each for each in opened if _was_cut_short(own, each)), None)


def _is_same_process(record: LaunchRecord, other: LaunchRecord) -> bool:
    first, second = (
        {(p.stamp.host, p.stamp.pid, p.stamp.ticks) for p in each.processes if p.steps}
        for each in (record, other)
    )
    return not first.isdisjoint(second)


def _took_optimizer(start: list[Snapshot], checkpoint: _Checkpoint) -> bool:
    taken = {each.state for each in start if each.state} & {
        each.state for each in checkpoint.saved.optimizers
    }
    first = resumes.launches(checkpoint.earlier)[0]
    return bool(taken and taken - {each.state for each in starting_state(first.record)})


def _goes_on(own: LaunchContext, checkpoint: _Checkpoint) -> bool:
    """Tell whether a launch that has only a checkpoint's weights is the same training all the same."""
    if not _is_same_job(own, checkpoint.earlier):
        return False
    return (
        _does_the_rest(own, checkpoint) or _was_cut_short(own, checkpoint) or _is_lengthened(own, checkpoint)
    )


def _is_lengthened(own: LaunchContext, checkpoint: _Checkpoint) -> bool:
    """Tell whether only the length was raised, under an optimizer that has no state to take over."""
    earlier = checkpoint.earlier
    limits = ([finite(resumes.value_of(each, name)) or 0 for each in (own, earlier)] for name in _LENGTHS)
    is_longer = any(new > old > 0 for new, old in limits)
    is_stateless = not any(each.keeps_state for each in of_lowest_rank(earlier.record, Optimizer))
    return is_longer and is_stateless and _has_same_settings(own, earlier)


def _has_same_settings(own: LaunchContext, earlier: LaunchContext) -> bool:
    """Tell whether two launches have the same data and the same settings, but perhaps for their length."""
    sizes = [{each.rows for each in of_lowest_rank(one.record, Loader)} for one in (own, earlier)]
    has_same_data = not all(sizes) or not sizes[0].isdisjoint(sizes[1])
    return has_same_data and resumes.has_same(own, earlier, *_OF_ONE_TRAINING)


def _is_same_job(own: LaunchContext, earlier: LaunchContext) -> bool:
    """Tell whether one program trains the same parameters in both, and is not told to start afresh."""
    assert own.launch and earlier.launch
    programs = [program_of(each.identity.command) for each in (own.launch, earlier.launch)]
    forms = [[one.form for one in starting_state(each.record)[:1]] for each in (own, earlier)]
    is_told = any(field.value and STARTS_AFRESH.search(field.name.replace("-", "_")) for field in own.fields)
    return programs[0] == programs[1] and forms[0] == forms[1] and not is_told


def _does_the_rest(own: LaunchContext, checkpoint: _Checkpoint) -> bool:
    """Tell whether a launch's length and the checkpoint's add up to the length that it configured."""
    steps, epochs = (finite(resumes.value_of(own, name)) for name in _LENGTHS)
    taken = max(len(process.steps) for process in own.record.processes)
    if steps and taken < steps and abs(checkpoint.step + taken - steps) <= 1:
        return True
    position, loader = _position_at(checkpoint), resumes.loader_of(own)
    return bool(position and position.epochs and loader and position.epochs + loader.passes == epochs)


def _position_at(checkpoint: _Checkpoint) -> resumes.Position | None:
    return resumes.position_after(
        checkpoint.earlier, checkpoint.saved, resumes.epoch_size(checkpoint.earlier)
    )


def _was_cut_short(own: LaunchContext, checkpoint: _Checkpoint) -> bool:
    """Tell whether an earlier launch stopped before its end, and this one has its settings and its data."""
    earlier = checkpoint.earlier
    is_alike = _has_same_settings(own, earlier) and resumes.has_same(own, earlier, *_LENGTHS)
    if not (is_alike and _is_same_job(own, earlier)):
        return False
    last = _Checkpoint(earlier, of_lowest_rank(earlier.record, SavedState)[-1])
    if is_done := resumes.reached_its_limit(earlier, last.step, _position_at(last)):
        return False
    assert earlier.launch
    seen = earlier.record.seen
    has_died = earlier.launch.exit_code or Death.name in seen or Ending.name not in seen
    # A job that sees its time run out saves and ends well. Early stopping goes back to earlier weights.
    return bool(has_died) or (is_done is False and checkpoint.step == last.step)


def _read_its_file(checkpoint: _Checkpoint, read: set[Path]) -> bool:
    """Tell whether the file that a checkpoint was saved as was read before the first step.

    It may have been saved under a longer name, such as `last.pt.tmp`, and then renamed.
    """
    files = [path for path in read if is_weights(path.name)]
    return any(
        path.stem in name and place_of(path.with_name(name)) == save.place
        for save in (_saves_of(checkpoint.earlier) if files else ())
        if save.step == checkpoint.saved.step and (name := Path(save.path or "").name)
        for path in files
    )


def _saves_of(launch: LaunchContext) -> list[SaveCall]:
    saves: list[SaveCall] = launch.facts.get(SaveCall) or of_lowest_rank(launch.record, SaveCall)
    launch.facts[SaveCall] = saves
    return saves


def _files_read(group: LaunchGroup) -> set[Path]:
    opened = file_records.read(OpenedFile, group.first.spool_folder)
    return {Path(each.path) for each in opened if not each.written}


def _that_took(step: int, earlier: list[LaunchContext]) -> str | None:
    """Find the latest launch that took this step, or that numbers no steps at all."""
    for each in reversed(earlier):
        assert each.launch
        reached = max((max(p.steps.numbers, default=0) for p in each.record.processes), default=0)
        if each.launch.first_step < step and (not reached or step <= reached + resumes.uncounted_steps(each)):
            return each.launch.id
    return None


def _context(launch: Launch, record: LaunchRecord, earlier: LaunchContext | None = None) -> LaunchContext:
    return LaunchContext(list(requests_of(record).values()), None, record, launch, earlier=earlier)


def _spooled(group: LaunchGroup) -> LaunchContext:
    launcher, record = group.first.spool_folder.launcher, group.record
    launch = Launch(
        group.id, launcher.identity, [], record.world_size, None, counted_from(record), launcher.exit_code
    )
    return _context(launch, record)


def published(root: Path, launches: list[Launch], known: Iterable[LaunchContext] = ()) -> list[LaunchContext]:
    """Read the launches whose evidence lies under this directory, but for those that are `known` already."""
    found: dict[str | None, LaunchContext] = {each.launch.id: each for each in known if each.launch}
    for launch in launches:
        if launch.id not in found:
            record = LaunchRecord(list(_processes(root, launch)), launch.world_size)
            found[launch.id] = _context(launch, record, found.get(launch.continues))
    return list(found.values())


def _processes(root: Path, launch: Launch) -> Iterator[Process]:
    for path in launch.evidence:
        with suppress(Unreadable, CannotJudge, OSError), open(root / path, "rb") as file:
            yield Process(file)


def folders_resumed_from(groups: list[LaunchGroup]) -> list[Path]:
    """List the folders that these launches read from, and whose record has a launch that they continue."""
    read = {folder for group in groups for path in _files_read(group) for folder in path.resolve().parents}
    return [folder for folder in sorted(read) if is_continued_from(folder, groups)]


def is_continued_from(folder: Path, groups: list[LaunchGroup]) -> bool:
    """Tell whether one of these launches goes on from a state that a launch in the folder's record saved."""
    manifest, own = manifest_in(folder / PROVENANCE), {group.id for group in groups}
    earlier = (
        published(folder, [each for each in manifest.launches if each.id not in own]) if manifest else []
    )
    return bool(earlier) and any(_continues(group, earlier) for group in groups)


def may_continue(group: LaunchGroup, other: LaunchGroup) -> bool:
    """Tell whether a spooled launch counts its steps on from a checkpoint, or goes on from the other's."""
    return bool(group.first.process.resumed_from) or _continues(group, [_spooled(other)])


def _continues(group: LaunchGroup, earlier: list[LaunchContext]) -> bool:
    with suppress(Unobserved):
        return _resumed_checkpoint(_spooled(group), earlier, _files_read(group)) is not None
    return False
