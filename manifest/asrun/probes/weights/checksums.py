"""Takes the checksums of the live model at each save and at the end, by which its files are confirmed."""

from collections.abc import Collection, Iterable
from typing import Any, Literal

import msgspec

from asrun.instrument.checksums import casts_of, checksums, dtype_name
from asrun.instrument.evidence import emit, guarded
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun.instrument.shards import whole_piece
from asrun.instrument.tensors import EngineOptimizer, parameters_of, plain_data_of
from asrun.probes.weights.copies import Counterparts, copy_of, of_other_modules, place_of
from asrun.probes.weights.data_writes import DataWrites
from asrun.probes.weights.edits import Edits
from asrun.probes.weights.live_tensors import Live, live_tensors, outside_the_model
from asrun.probes.weights.parameters import WeightTracker, tracker_of
from asrun.probes.weights.weight_trail import TrailProbe
from asrun_schema.probe_evidence.checksums import Checksums, Copies, Copy

When = Literal["start", "save", "end"]
_WHERE = "the model's parameters"


class ChecksumProbe(Probe):
    """Takes each checksum at most once for a step's saves, and once at the end. A step itself costs nothing.

    A save costs one pass over the tensors that it may hold, so saving an adapter does not read its base.
    """

    evidence = (Checksums, Copies)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._tracker: WeightTracker | None = None
        self._tensors: list[Live] = []
        self._edits, self._optimizers = Edits(), 0
        self._writes = DataWrites(training)
        self._has_adapter = self._is_released = False
        self._moment: tuple[When, int] | None = None
        """The moment and step of the checksums in each tensor's `taken`."""
        self._listed = b""
        """The table of tensors as it was last written."""

    def on_start(self, model: Any) -> None:
        self._tracker = tracker = tracker_of(self.training)
        if tracker and tracker.pieces:
            self._tensors = live_tensors(model, tracker.pieces)
            self._has_adapter = any(type(each).__module__.startswith("peft.") for each in model.modules())
            tracker.on_release.append(self._release)
            self._take("start", [each for each in self._reported() if each.row.kind == "buffer"], ())

    def on_optimizer(self, optimizer: Any) -> None:
        self._optimizers += 1
        if self._tensors and self._tracker and not self._tracker.partial:
            # A federated loop trains one copy after another, and those that are gone are forgotten.
            self._tensors = [e for e in self._tensors if e.row.kind != "outside" or e.find() is not None]
            known = {id(each.find()) for each in self._tensors}
            for index, p in enumerate(parameters_of(optimizer)):
                if id(p) not in known and plain_data_of(p) is not None:
                    self._tensors.append(outside_the_model(p, f"#{self._optimizers}#{index}"))

    def on_gradients(self, optimizer: Any) -> None:
        if self._tracker:
            self._edits.before_update(self._tracker.parameters, self.training.steps)
            self._writes.before_update()

    def after_sampled_update(self, optimizer: Any) -> None:
        if self._tracker:
            self._edits.after_update(self._tracker.parameters, self.training.steps + 1)
            has_no_end = not (self.training.runs_loop or isinstance(optimizer, EngineOptimizer))
            if has_no_end and self._tracker.parameters:
                self._writes.after_update(self._tracker.parameters)

    def on_report(self, moment: Moment) -> None:
        """Take a shard's checksums at a checkpoint, since only one rank makes the call that saves it."""
        if moment is Moment.CHECKPOINT and self._tracker and self._tracker.partial:
            self._take("save", [each for each in self._reported() if not self._is_frozen(each)])

    def on_final_weights(self) -> None:
        if not self._is_released and self._moment != ("end", self.training.log.steps_done):
            wanted = (e for e in self._reported() if not (self._has_adapter and self._is_base(e)))
            self._take("end", wanted)

    def on_saved_tensors(self, given: list[tuple[str, Any]]) -> None:
        counterparts = Counterparts(self._tensors)
        pairs = [(counterparts.of(name, tensor), tensor) for name, tensor in given]
        if not any(live for live, _ in pairs):
            return
        has_ended = self._is_released or self.training.ended
        wanted = self._may_be_in([tensor for _, tensor in given])
        if has_ended:  # Only an adapter's base is still to be taken.
            wanted = [each for each in wanted if not each.taken and self._is_base(each)]
        if self._has_adapter:
            wanted = [each for each in wanted if not self._is_changed_base(each)]
        fresh = self._take("end" if has_ended else "save", wanted, {dtype_name(t) for _, t in given})
        if self._tracker and not self._tracker.partial and (copies := self._copies(pairs, fresh)):
            emit(Copies(self.training.log.steps_done, copies), "the save")

    def _copies(self, pairs: list[tuple[Live | None, Any]], fresh: set[Live]) -> list[Copy]:
        """Describe the given tensors whose checksums are not those of the live model."""
        copies, others = [], of_other_modules(self.training)
        known = {pair for each in self._tensors for pair in each.taken.items()}
        for live, tensor in pairs:
            is_own = live and live in fresh and place_of(live.find()) == place_of(tensor)
            if is_own or not (live or place_of(tensor) in others):
                continue
            dtype = dtype_name(tensor)
            checksum = checksums(whole_piece(tensor), [dtype])[dtype]
            if (dtype, checksum) in known:
                continue
            if place_of(tensor) in others:
                copies.append(Copy("", dtype, f"{checksum:x}"))
            if live and self._tracker:
                copies.append(copy_of(live, tensor, checksum, *self._tracker.samples_of(live.row.name)))
                if trail := self.training.find(TrailProbe):
                    copies[-1].values = trail.values_of(live.row.name, tensor)
        return copies

    def _reported(self) -> list[Live]:
        """List the tensors that this rank reports unasked. The first rank speaks for those that all hold."""
        return [each for each in self._tensors if each.shard or not self.training.log.stamp.rank]

    def _is_frozen(self, live: Live) -> bool:
        return live.row.kind == "parameter" and not (self._tracker and self._tracker.trains(live.row.name))

    def _is_base(self, live: Live) -> bool:
        """Tell whether a frozen tensor can wait until a save needs it. A shard cannot: one rank saves."""
        return self._is_frozen(live) and not live.shard

    def _is_changed_base(self, live: Live) -> bool:
        """Tell whether a frozen tensor is no longer the one that the adapter trained on, as after a merge."""
        tracker = self._tracker
        return bool(tracker and self._is_base(live) and tracker.has_changed(live.row.name, live.find()))

    def _may_be_in(self, given: list[Any]) -> list[Live]:
        """List the tensors that a save of these may hold: the frozen ones only if their shapes are there.

        A save that is larger than all that trains, and has unknown shapes, may hold any in another form.
        """
        shapes = {tuple(tensor.shape) for tensor in given}
        trained = sum(each.size for each in self._tensors if not self._is_frozen(each))
        is_converted = sum(tensor.numel() for tensor in given) > trained and not shapes <= {
            tuple(each.row.shape) for each in self._tensors
        }
        return [
            each
            for each in self._tensors
            if not each.shard
            and (is_converted or not self._is_frozen(each) or tuple(each.row.shape) in shapes)
        ]

    def _take(self, when: When, tensors: Iterable[Live], dtypes: Collection[str] | None = None) -> set[Live]:
        """Record the checksums that this moment still lacks, and return the tensors that it took them of.

        Each is taken in the tensor's own dtype and in those of `dtypes`, or in all that a save may round to.
        """
        step, sums, fresh = self.training.log.steps_done, dict[str, dict[Live, int]](), set[Live]()
        if self._moment != (when, step):
            self._moment = when, step
            for each in self._tensors:
                each.taken = {}
        for each in tensors:
            if piece := each.now():
                own, *casts = casts_of(each.row.dtype)
                wanted = [own, *(cast for cast in casts if dtypes is None or when == "end" or cast in dtypes)]
                if not each.taken:
                    fresh.add(each)
                if lacking := [dtype for dtype in wanted if dtype not in each.taken]:
                    for dtype, checksum in checksums(piece, lacking).items():
                        each.taken[dtype] = sums.setdefault(dtype, {})[each] = checksum
        if sums:
            self._write(when, step, sums)
        return fresh

    def _write(self, when: When, step: int, sums: dict[str, dict[Live, int]]) -> None:
        rows = [each.row for each in self._tensors]
        listed, self._listed = self._listed, msgspec.json.encode(rows)
        columns = {
            dtype: [f"{column[each]:x}" if each in column else "" for each in self._tensors]
            for dtype, column in sums.items()
        }
        edited = []
        if self._tracker and self._optimizers == 1:
            edited = self._edits.edited(self._tracker.parameters, self.training.steps)
            edited += [name for name in self._writes.edited() if name not in edited]
        replaced = trail.replaced() if (trail := self.training.find(TrailProbe)) else {}
        emit(Checksums(when, step, columns, [] if listed == self._listed else rows, edited, replaced), _WHERE)

    def _release(self) -> None:
        """Take the last checksums, as the model is freed or another training begins, and let go of it."""
        with guarded(*self.evidence):
            if self in self.training.probes:
                self.on_final_weights()
        self._is_released = True
        self._writes.close()
        for each in self._tensors:
            each.let_go()
