"""Watches the data loaders: what their samplers draw, and which of them feeds the training."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from time import perf_counter
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from asrun.instrument.evidence import guarded, record_failure
from asrun.instrument.patch import caller, package_of, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.data.loader_use import LoaderEpoch, LoaderUse
from asrun_schema.probe_evidence.data import Loader
from asrun_schema.probe_evidence.training import Seed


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
        wrap(iterator, "_reset", _resetting, Loader)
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
                    self._ran_out(iterator._asrun_use, iterator._asrun_epoch)
                raise
            try:
                use, training = iterator._asrun_use, SESSION.latest
                if use is not self.latest:
                    self._turn_to(use)
                if iterator._asrun_epoch is not use.current:
                    use.turn_to(iterator._asrun_epoch)
                use.fetched_at = perf_counter()
                if training is None or training.ended or not training.runs_loop:
                    use.pending.append(batch)
                is_last = use.batches_an_epoch and use.count_batch(iterator)
                if is_last and use.trained is None and use.batches_an_epoch > 1:
                    self._ran_out(use, use.current)
            except Exception as error:
                record_failure([Loader], error)
            return batch

        return fetch

    def _ran_out(self, use: LoaderUse, epoch: LoaderEpoch) -> None:
        use.end(epoch)
        if use.trained is None:
            self.has_evaluated = True
            self.evaluated_sizes.update([max(use.sizes)] if use.sizes else [])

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
        iterator._asrun_use = SESSION.watcher(Loaders).use_of(args[0] if args else kwargs["loader"])
        _tie_to_new_epoch(iterator)
    return iterator


def _resetting(iterator: Any, _loader: Any, first_iter: bool = False) -> None:
    """Begin another epoch with the same iterator, as persistent workers do."""
    if not first_iter:
        _tie_to_new_epoch(iterator)


def _tie_to_new_epoch(iterator: Any) -> None:
    use = iterator._asrun_use
    # A subclass, such as torchdata's, may build or reset its iterator without `DataLoader.__iter__`.
    epoch, use.beginning = use.beginning or use.begin_iterating(), None
    iterator._asrun_epoch, epoch.iterator = epoch, weakref.ref(iterator)


def _beginning_epoch(loader: Any) -> None:
    use = SESSION.watcher(Loaders).use_of(loader)
    # accelerate fetches one batch ahead of the one that it hands over.
    use.beginning = use.begin_iterating(fetches_ahead=package_of(caller()) == "accelerate")


def _drawing(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap the drawing of a batch's indices without `wrap`, which would build a generator for each."""

    @functools.wraps(original)
    def draw(iterator: Any) -> Any:
        indices = original(iterator)
        try:
            if iterator._auto_collation:
                epoch, size = iterator._asrun_epoch, len(indices)
                iterator._asrun_use.sizes[size] += 1
                epoch.drawn += size
                if epoch.notes_order:
                    epoch.note_order(indices)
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
