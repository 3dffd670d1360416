"""Data loaders: what their samplers draw, and which of them feeds the training."""

import functools
import weakref
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from time import perf_counter
from types import ModuleType
from typing import Any, Literal
from weakref import WeakKeyDictionary

from asrun.instrument.evidence import guarded, record_effective, record_failure
from asrun.instrument.patch import caller, package_of, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION
from asrun_schema.probe_evidence.data import Loader
from asrun_schema.probe_evidence.training import Seed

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
    """What one loader has done."""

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
        self.exhausted = 0
        """The last epoch that was drawn to its end."""
        self.trained_epoch: int | None = None
        """The last epoch that a plain loop trained on."""
        self.pending: deque[Any] = deque(maxlen=1)
        self.fetched_at = 0.0
        self.options = {"dataloader_persistent_workers": loader.persistent_workers}
        if loader.num_workers:
            self.options["dataloader_in_order"] = getattr(loader, "in_order", True)

    def note_order(self, indices: Any) -> None:
        drawn = self._drawn.setdefault(self.epochs, [])
        if isinstance(indices, list):
            drawn += [index for index in indices[: _ORDER_INDICES - len(drawn)] if type(index) is int]
        self.notes_order = len(drawn) < _ORDER_INDICES

    def orders(self) -> list[int]:
        """Unlike the examples, the indices are the same under random augmentation."""
        drawn = [indices for indices in self._drawn.values() if len(indices) == _ORDER_INDICES]
        return [zlib.crc32(repr(indices).encode()) for indices in drawn]

    def report(self) -> None:
        for setting, value in self.options.items():
            record_effective(setting, value, "the training loader")
        if self.order not in (None, "weighted"):
            record_effective("train_sampling_strategy", self.order, "the training sampler")
            record_effective("group_by_length", self.order == "group_by_length", "the training sampler")


def _order(loader: Any) -> str | None:
    """The kind of the innermost sampler, under whatever shards or batches it. None for one of the user's
    own."""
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


_by_loader: WeakKeyDictionary[Any, LoaderUse] = WeakKeyDictionary()
_latest: LoaderUse | None = None
_earlier: deque[weakref.ref[LoaderUse]] = deque(maxlen=16)
"""The other loaders that may hold a batch that no backward pass has taken, the most recent last."""
only: "LoaderUse | Literal[False] | None" = None
"""The latest loader, if any, unless another may hold such a batch. Then it is False."""
_sampler_seed: int | None = None
_evaluated = False
_evaluated_sizes: set[int] = set()


def latest() -> LoaderUse | None:
    """The loader that gave the latest batch."""
    return _latest


def drawn_sizes() -> Iterable[int]:
    return _latest.sizes if _latest else ()


def sampler_seed() -> int | None:
    """The seed of the first generator that was given to a random sampler."""
    return _sampler_seed


def has_evaluated() -> bool:
    """Whether a loader was drawn to its end without being trained on."""
    return _evaluated


def evaluated_sizes() -> list[int]:
    """The batch sizes of those loaders."""
    return sorted(_evaluated_sizes)


def _install(module: ModuleType) -> None:
    iterator = module._BaseDataLoaderIter
    iterator.__new__ = staticmethod(_new_iterator)
    wrap(module.DataLoader, "__iter__", _beginning_epoch, Loader)
    wrap(module.RandomSampler, "__iter__", _shuffling, Seed)
    iterator.__next__ = _fetching(iterator.__next__)
    iterator._next_index = _drawing(iterator._next_index)  # Last, as a later torch may well rename it.


def _feed_of(loader: Any) -> LoaderUse:
    if loader not in _by_loader:
        _by_loader[loader] = LoaderUse(loader)
    return _by_loader[loader]


def _new_iterator(kind: type, *args: Any, **kwargs: Any) -> Any:
    """Not a wrapper of `__init__`, whose warnings name their caller.

    An iterator may outlive its loader. It cannot be pickled or copied, so the attribute goes nowhere.
    """
    iterator: Any = object.__new__(kind)
    with guarded(Loader):
        iterator._asrun_use = _feed_of(args[0] if args else kwargs["loader"])
    return iterator


def _beginning_epoch(loader: Any) -> None:
    feed = _feed_of(loader)
    feed.epochs += 1
    feed.notes_order = feed.epochs <= _MOST_ORDERS and not feed.streams
    # accelerate fetches one batch ahead of the one that it hands over.
    feed.pending = deque(maxlen=2 if package_of(caller()) == "accelerate" else 1)


def _drawing(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """This and `_fetching` are written out, because `wrap` would build a generator for every batch."""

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


def _fetching(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def fetch(iterator: Any) -> Any:
        try:
            batch = original(iterator)
        except BaseException:
            with guarded(Loader):
                _ran_out(iterator)
            raise
        try:
            use, training = iterator._asrun_use, SESSION.latest
            if use is not _latest:
                _turn_to(use)
            use.fetched_at = perf_counter()
            if training is None or training.ended or not training.runs_loop:
                use.pending.append(batch)
        except Exception as error:
            record_failure([Loader], error)
        return batch

    return fetch


def _shuffling(sampler: Any) -> None:
    global _sampler_seed
    if sampler.generator is not None and _sampler_seed is None:
        _sampler_seed = sampler.generator.initial_seed() - getattr(sampler, "epoch", 0)


def _ran_out(iterator: Any) -> None:
    global _evaluated
    feed = iterator._asrun_use
    feed.exhausted = feed.epochs
    if feed.trained_epoch is None:
        _evaluated = True
        _evaluated_sizes.update([max(feed.sizes)] if feed.sizes else [])
    if feed.pending.maxlen == 1 or feed.trained_epoch is None:
        feed.pending.clear()


def _turn_to(use: LoaderUse) -> None:
    global _latest, only
    if _latest:
        _earlier.append(weakref.ref(_latest))
    _latest, only = use, not _earlier and use


Taken = tuple[LoaderUse, Any, bool]


def take() -> Taken | None:
    """For a plain loop: the loader and the batch that a backward pass belongs to, and whether it was
    alone."""
    global only
    if not _earlier:
        only = _latest
        return (_latest, _latest.pending.popleft(), True) if _latest and _latest.pending else None
    feeds = [*(held() for held in _earlier), _latest]
    waiting = [*dict.fromkeys(feed for feed in reversed(feeds) if feed and feed.pending)]
    _earlier.clear()
    if not waiting:
        return None
    for other in waiting[1:]:
        other.pending.clear()
    _earlier.extend([] if waiting[0] is _latest else [weakref.ref(waiting[0])])
    return waiting[0], waiting[0].pending.popleft(), len(waiting) == 1


HOOKS = [Hook("torch.utils.data.dataloader", _install, [Loader])]
