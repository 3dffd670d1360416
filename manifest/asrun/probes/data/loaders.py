"""Watches the data loaders: what their samplers draw, and which of them feeds the training."""

import functools
import sys
import weakref
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import perf_counter
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from asrun.instrument.evidence import guarded, record_effective, record_failure
from asrun.instrument.patch import caller, package_of, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.compute.passes import TrainedParameters
from asrun_schema.probe_evidence.data import Loader
from asrun_schema.probe_evidence.training import Seed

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
        self.epochs = 0
        self._drawn: dict[int, list[Any]] = {}
        """The first indices of the first epochs."""
        self.notes_order = False
        self.is_endless = not self.streams and _has_no_length(loader.batch_sampler or loader.sampler)
        """Whether its sampler does not say where it ends, so that one iterator may serve many epochs."""
        self.batches_an_epoch = _batches_an_epoch(loader) if self.is_endless else None
        self._left = 0
        """The batches that remain of such a loader's epoch."""
        self.is_beginning = False
        """Whether `DataLoader.__iter__` has begun an epoch, and is about to build its iterator."""
        self.drawn_before = 0
        """The examples that were drawn before the latest iterator began."""
        self.exhausted = 0
        """The last epoch that was drawn to its end."""
        self.trained_epoch: int | None = None
        """The last epoch that a plain loop trained on."""
        self.pending: deque[Any] = deque(maxlen=1)
        """The batches that no backward pass has taken yet."""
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
        if self is not training.loader or self.trained_epoch != self.epochs:
            if training.is_epoch_without_update():
                self._settle_epoch_without_update(training)
            self.trained_epoch = self.epochs
            training.begin_epoch(self)
        training.feed(batch, self.fetched_at)

    def _settle_epoch_without_update(self, training: "Training") -> None:
        """Forget the last epoch if the loader starts over in its middle, or its gradients were cleared."""
        is_abandoned = self is training.loader and self.exhausted < (self.trained_epoch or 0)
        if is_abandoned or SESSION.watcher(TrainedParameters).are_cleared():
            training.forget_epoch()
        else:
            training.steps_span_epochs = True

    def begin_iterating(self) -> None:
        self._left, self.drawn_before = self.batches_an_epoch or 0, self.drawn()
        self.epochs += 1
        self.notes_order = self.epochs <= _MOST_ORDERS and not self.streams

    def count_batch(self) -> bool:
        """Count a batch of an iterator that is kept open, and tell whether it is the last of an epoch."""
        if not self._left:
            # Workers draw ahead, so the indices that are drawn next are not those of this epoch's start.
            self._left, self.epochs, self.notes_order = self.batches_an_epoch or 0, self.epochs + 1, False
        self._left -= 1
        return not self._left

    def drawn(self) -> int:
        return sum(size * count for size, count in self.sizes.items())

    def hides_epochs(self) -> bool:
        """Tell whether the latest iterator may have served several epochs, which nothing marks."""
        if self.batches_an_epoch or self.exhausted == self.epochs or self.examples is None:
            return False
        return self.is_endless or self.drawn() - self.drawn_before > self.examples

    def note_order(self, indices: Any) -> None:
        drawn = self._drawn.setdefault(self.epochs, [])
        if isinstance(indices, list):
            drawn += [index for index in indices[: _ORDER_INDICES - len(drawn)] if type(index) is int]
        self.notes_order = len(drawn) < _ORDER_INDICES

    def orders(self) -> list[int]:
        """Digest each epoch's first indices. Unlike the examples, random augmentation leaves them alone."""
        drawn = [indices for indices in self._drawn.values() if len(indices) == _ORDER_INDICES]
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


class Loaders(Watcher):
    """Watches every `DataLoader` of the process."""

    def __init__(self) -> None:
        self._uses: WeakKeyDictionary[Any, LoaderUse] = WeakKeyDictionary()
        self.latest: LoaderUse | None = None
        """The loader that gave the latest batch."""
        self._earlier: deque[weakref.ref[LoaderUse]] = deque(maxlen=16)
        """The other loaders that may hold a batch that no backward pass has taken, the most recent last."""
        self.sampler_seed: int | None = None
        """The seed of the first generator that was given to a random sampler."""
        self.has_evaluated = False
        """Whether a loader was drawn to its end without being trained on."""
        self.evaluated_sizes: set[int] = set()
        """The batch sizes of such loaders."""

    def hooks(self) -> list[Hook]:
        return [Hook("torch.utils.data.dataloader", self._install, [Loader])]

    def _install(self, module: ModuleType) -> None:
        iterator = module._BaseDataLoaderIter
        iterator.__new__ = staticmethod(_new_iterator)
        wrap(module.DataLoader, "__iter__", _beginning_epoch, Loader)
        wrap(module.RandomSampler, "__iter__", _shuffling, Seed)
        iterator.__next__ = self._fetching(iterator.__next__)
        iterator._next_index = _drawing(iterator._next_index)  # Last, as a later torch may well rename it.

    def use_of(self, loader: Any) -> LoaderUse:
        if loader not in self._uses:
            self._uses[loader] = LoaderUse(loader)
        return self._uses[loader]

    def _fetching(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap the fetching of a batch without `wrap`, which would build a generator for each."""

        @functools.wraps(original)
        def fetch(iterator: Any) -> Any:
            try:
                batch = original(iterator)
            except BaseException:
                with guarded(Loader):
                    self._ran_out(iterator._asrun_use)
                raise
            try:
                use, training = iterator._asrun_use, SESSION.latest
                if use is not self.latest:
                    self._turn_to(use)
                use.fetched_at = perf_counter()
                if training is None or training.ended or not training.runs_loop:
                    use.pending.append(batch)
                if use.batches_an_epoch and use.count_batch():
                    use.exhausted = use.epochs
                    if use.trained_epoch is None and use.batches_an_epoch > 1:
                        self._ran_out(use)
            except Exception as error:
                record_failure([Loader], error)
            return batch

        return fetch

    def _ran_out(self, use: LoaderUse) -> None:
        use.exhausted = use.epochs
        if use.trained_epoch is None:
            self.has_evaluated = True
            self.evaluated_sizes.update([max(use.sizes)] if use.sizes else [])
        if use.pending.maxlen == 1 or use.trained_epoch is None:
            use.pending.clear()

    def _turn_to(self, use: LoaderUse) -> None:
        if self.latest:
            self._earlier.append(weakref.ref(self.latest))
        self.latest = use

    def with_next_batch(self) -> LoaderUse | None:
        """Return the loader whose pending batch a plain loop's next backward pass belongs to.

        That is the one which fetched last, of those that have a batch pending.
        """
        if self._earlier:
            return self._choose()
        if (use := self.latest) is None or not use.pending:
            return None
        use.is_mixed = False
        return use

    def _choose(self) -> LoaderUse | None:
        """Choose among several loaders that have fetched, and drop the batches of the others."""
        uses = [*(held() for held in self._earlier), self.latest]
        waiting = [*dict.fromkeys(use for use in reversed(uses) if use and use.pending)]
        self._earlier.clear()
        if not waiting:
            return None
        chosen, *others = waiting
        for other in others:
            other.pending.clear()
        if chosen is not self.latest:
            self._earlier.append(weakref.ref(chosen))
        chosen.is_mixed = bool(others)
        return chosen


def _new_iterator(kind: type, *args: Any, **kwargs: Any) -> Any:
    """Tie a new iterator to its loader's `LoaderUse`, since it may outlive the loader.

    A wrapper of `__init__` would change the caller that torch's warnings name. An iterator cannot be pickled
    or copied, so the attribute goes nowhere else.
    """
    iterator: Any = object.__new__(kind)
    with guarded(Loader):
        use = iterator._asrun_use = SESSION.watcher(Loaders).use_of(args[0] if args else kwargs["loader"])
        if not use.is_beginning:  # A subclass has built its iterator without `DataLoader.__iter__`.
            use.begin_iterating()
        use.is_beginning = False
    return iterator


def _beginning_epoch(loader: Any) -> None:
    use = SESSION.watcher(Loaders).use_of(loader)
    use.begin_iterating()
    use.is_beginning = getattr(loader, "_iterator", None) is None
    # accelerate fetches one batch ahead of the one that it hands over.
    use.pending = deque(maxlen=2 if package_of(caller()) == "accelerate" else 1)


def _drawing(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap the drawing of a batch's indices without `wrap`, which would build a generator for each."""

    @functools.wraps(original)
    def draw(iterator: Any) -> Any:
        indices = original(iterator)
        try:
            if iterator._auto_collation:
                use = iterator._asrun_use
                use.sizes[len(indices)] += 1
                if use.notes_order:
                    use.note_order(indices)
        except Exception as error:
            record_failure([Loader], error)
        return indices

    return draw


def _shuffling(sampler: Any) -> None:
    loaders = SESSION.watcher(Loaders)
    if sampler.generator is not None and loaders.sampler_seed is None:
        loaders.sampler_seed = sampler.generator.initial_seed() - getattr(sampler, "epoch", 0)


def latest() -> LoaderUse | None:
    """Return the loader that gave the latest batch."""
    return SESSION.watcher(Loaders).latest


def drawn_sizes() -> Iterable[int]:
    """Return the batch sizes that the latest loader's sampler has drawn."""
    return use.sizes if (use := latest()) else ()


def sampler_seed() -> int | None:
    return SESSION.watcher(Loaders).sampler_seed
