"""Holds what one data loader has drawn, and decides where a plain loop's epochs begin."""

import sys
import weakref
import zlib
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from asrun.instrument.evidence import record_effective
from asrun.instrument.session import SESSION
from asrun.probes.compute.passes import TrainedParameters

if TYPE_CHECKING:
    from asrun.instrument.training import Training

_SAMPLER_KINDS = {
    "RandomSampler": "random",
    "SubsetRandomSampler": "random",
    "WeightedRandomSampler": "weighted",
    "LengthGroupedSampler": "group_by_length",
    "DistributedLengthGroupedSampler": "group_by_length",
    "BatchRebalanceSampler": "batch_rebalance",
    "SequentialSampler": "sequential",
}
_ORDER_INDICES = 16
_MOST_ORDERS = 8


@dataclass(slots=True, eq=False)
class LoaderEpoch:
    """Holds one way through a loader. It is an epoch of the training only if its batches are trained on.

    Several may be open at once, as when a script takes `next(iter(loader))` in the middle of an epoch.
    """

    number: int
    pending: deque[Any]
    """The batches that no backward pass has taken yet."""
    iterator: Callable[[], Any] = lambda: None
    outer: Callable[[], Any] = lambda: None
    """A weak reference to the iterator that was in use when this one began."""
    first_indices: list[int] = field(default_factory=list)
    notes_order: bool = False
    drawn: int = 0
    """The number of examples that the sampler has drawn."""
    batches: int = 0
    """The number of batches fetched. They are counted only for an iterator that is kept open."""
    ran_out: bool = False
    was_trained: bool = False

    def note_order(self, indices: Any) -> None:
        if isinstance(indices, list):
            wanted = indices[: _ORDER_INDICES - len(self.first_indices)]
            self.first_indices += [index for index in wanted if type(index) is int]
        self.notes_order = len(self.first_indices) < _ORDER_INDICES

    def interrupted(self) -> "LoaderEpoch | None":
        """Return the epoch inside which this one began, if it has a batch that waits for a backward pass."""
        outer: LoaderEpoch | None = getattr(self.outer(), "_asrun_epoch", None)
        return outer if outer and outer is not self and outer.pending else None


class LoaderUse:
    """Holds what one loader has done."""

    def __init__(self, loader: Any) -> None:
        from torch.utils.data import IterableDataset

        self.streams = isinstance(loader.dataset, IterableDataset)
        self.examples = (
            None if self.streams or not hasattr(loader.dataset, "__len__") else len(loader.dataset)
        )
        self.columns = getattr(loader.dataset, "column_names", None)
        self.dataset = weakref.ref(loader.dataset) if self.columns else lambda: None
        self.order = None if self.streams else _order(loader)
        self.workers = loader.num_workers
        self.sizes: dict[int, int] = defaultdict(int)
        self.is_endless = not self.streams and _has_no_length(loader.batch_sampler or loader.sampler)
        """Whether its sampler does not say where it ends, so that one iterator may serve many epochs."""
        self.batches_an_epoch = _batches_an_epoch(loader) if self.is_endless else None
        self.beginning: LoaderEpoch | None = None
        """The epoch that `DataLoader.__iter__` has begun, until it has built or reset its iterator."""
        self.current = LoaderEpoch(0, deque(maxlen=1))
        """The epoch that gave the latest batch."""
        self.pending = self.current.pending
        self.trained: LoaderEpoch | None = None
        """The last epoch that a plain loop trained on."""
        self._begun = 0
        self._first_indices: list[list[int]] = []
        """The first indices of each of the first epochs."""
        self._went_back = False
        """Whether a plain loop went back to an iterator after it had trained on a later one."""
        self.fetched_at = 0.0
        self.is_mixed = False
        """Whether another loader's batch was waiting beside the one that is fed next."""
        self.options = {"dataloader_persistent_workers": loader.persistent_workers}
        if loader.num_workers:
            self.options["dataloader_in_order"] = getattr(loader, "in_order", True)

    def feed(self, training: "Training", batch: Any) -> None:
        """Give a plain loop's training one of this loader's batches, which may begin an epoch."""
        if self.is_mixed:
            training.mixed_batches += 1
        if self is not training.loader or self.trained is not self.current:
            if self.current.iterator() is None and (outer := self.current.interrupted()):
                # The script only took a look, after it had fetched the batch that it trains on.
                self.turn_to(outer)
                batch = outer.pending.popleft()
            self._train_on_current(training)
        training.feed(batch, self.fetched_at)

    def _train_on_current(self, training: "Training") -> None:
        before = self.trained if self is training.loader else None
        if before and before.number >= self.current.number:
            self._went_back |= before is not self.current
        else:
            if training.is_epoch_without_update():
                self._settle_epoch_without_update(training)
            training.begin_epoch(self)
        self.trained, self.current.was_trained = self.current, True

    def _settle_epoch_without_update(self, training: "Training") -> None:
        """Forget the last epoch if the loader starts over in its middle, or its gradients were cleared."""
        is_abandoned = self is training.loader and not self.has_run_out()
        if is_abandoned or SESSION.watcher(TrainedParameters).are_cleared():
            training.forget_epoch()
        else:
            training.steps_span_epochs = True

    def begin_iterating(self, fetches_ahead: bool = False) -> LoaderEpoch:
        self._begun += 1
        epoch, before = LoaderEpoch(self._begun, deque(maxlen=1 + fetches_ahead)), self.current
        epoch.outer = before.outer if before.iterator() is None else before.iterator
        if epoch.number <= _MOST_ORDERS and not self.streams:
            self._first_indices.append(epoch.first_indices)
            epoch.notes_order = True
        return epoch

    def turn_to(self, epoch: LoaderEpoch) -> None:
        self.current, self.pending = epoch, epoch.pending

    def count_batch(self, iterator: Any) -> bool:
        """Count a batch of an iterator that is kept open, and tell whether it is the last of an epoch."""
        if (epoch := self.current).batches == self.batches_an_epoch:
            # Workers draw ahead, so the indices that are drawn next are not those of this epoch's start.
            self._begun += 1
            epoch = iterator._asrun_epoch = LoaderEpoch(self._begun, epoch.pending, epoch.iterator)
            self.turn_to(epoch)
        epoch.batches += 1
        epoch.ran_out = epoch.batches == self.batches_an_epoch
        return epoch.ran_out

    def end(self, epoch: LoaderEpoch) -> None:
        """Note that an iterator has no more batches."""
        epoch.ran_out = True
        if self.trained and self.trained.number > epoch.number:  # `zip` asks only the first for more.
            self.trained.ran_out = True
            self._went_back |= epoch.was_trained
        if epoch.pending.maxlen == 1 or self.trained is None:
            epoch.pending.clear()
        is_plain = not ((training := SESSION.active()) and training.runs_loop)
        if is_plain and epoch is not self.trained and not epoch.pending and (outer := epoch.interrupted()):
            self.turn_to(outer)

    def has_run_out(self) -> bool:
        """Tell whether the training's latest epoch was drawn to its end."""
        return (self.trained or self.current).ran_out

    def hides_epochs(self) -> bool:
        """Tell whether the iterators may not be the epochs: one may have served several, or only a part."""
        if self._went_back:
            return True
        if self.batches_an_epoch or self.has_run_out() or self.examples is None:
            return False
        return self.is_endless or (self.trained or self.current).drawn > self.examples

    def orders(self) -> list[int]:
        """Digest each epoch's first indices. Unlike the examples, random augmentation leaves them alone."""
        drawn = [indices for indices in self._first_indices if len(indices) == _ORDER_INDICES]
        return [zlib.crc32(repr(indices).encode()) for indices in drawn]

    def report(self) -> None:
        for setting, value in self.options.items():
            record_effective(setting, value, "the training loader")
        if self.order not in (None, "weighted"):
            record_effective("train_sampling_strategy", self.order, "the training sampler")
            record_effective("group_by_length", self.order == "group_by_length", "the training sampler")


def _has_no_length(sampler: Any) -> bool:
    """Tell whether a sampler has no length, or batches one that has none."""
    is_torchs = type(sampler) is sys.modules["torch.utils.data"].BatchSampler
    return not hasattr(sampler.sampler if is_torchs else sampler, "__len__")


def _batches_an_epoch(loader: Any) -> int | None:
    """Return the length that a loader states for itself, or that of the sampler which it repeats."""
    batching = sys.modules["torch.utils.data"].BatchSampler
    with suppress(Exception):
        return len(loader) or None
    repeated = getattr(loader.batch_sampler, "__dict__", {}).values()
    with suppress(Exception):
        return next(len(each) for each in repeated if type(each) is batching) or None
    return None


def _order(loader: Any) -> str | None:
    """Name the kind of the innermost sampler, under whatever shards or batches it.

    The result is None for a sampler that the user wrote.
    """
    sampler = loader.batch_sampler or loader.sampler
    for _ in range(8):
        if getattr(sampler, "shuffle", False) is True and hasattr(sampler, "num_replicas"):
            return "random"
        for kind in type(sampler).__mro__[:2]:
            if kind.__name__ in _SAMPLER_KINDS and type(sampler).__module__.startswith(
                ("torch", "accel", "transformers")
            ):
                return _SAMPLER_KINDS[kind.__name__]
        inner = (
            vars(sampler).get("batch_sampler", vars(sampler).get("sampler"))
            if hasattr(sampler, "__dict__")
            else None
        )
        if inner is None:
            return "sequential" if type(sampler).__name__ == "DistributedSampler" else None
        sampler = inner
    return None
