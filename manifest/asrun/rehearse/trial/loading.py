"""Follows the data loaders of a rehearsal, and can end an epoch early to get to what comes after it."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from asrun.ablate.messages import Drawn
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.data.loaders import Loaders, LoaderUse

ROUND_VARIABLE = "ASRUN_REHEARSAL_ROUND"
"""The number of the latest round, which its workers find in their environment however they are started."""


@dataclass(eq=False)
class Round:
    """One iteration over a loader."""

    number: int
    loader: Any
    use: LoaderUse
    is_trained_on: bool = False
    is_cut: bool = False
    indices: list[int] = field(default_factory=list)
    """The examples that its sampler has drawn."""
    sampler: Iterator[Any] = field(default_factory=lambda: iter(()))
    """What it is still to draw."""

    def note(self, indices: Any) -> None:
        self.indices += (
            [index for index in indices if type(index) is int] if isinstance(indices, list) else []
        )

    def first_indices(self, count: int) -> list[int]:
        """Return the round's first indices. It may draw ahead, so the round must be of no further use."""
        for indices in islice(self.sampler, max(0, count - len(self.indices))):
            self.note(indices)
        return self.indices[:count]


class Rounds(Watcher):
    """Knows every loader that the script has built, and every round over one."""

    def __init__(self) -> None:
        self.loaders: list[Any] = []
        self.all: list[Round] = []
        self.latest: Round | None = None
        """The round that gave the latest batch."""
        self.after_fetch: Callable[[], None] = lambda: None

    def install(self, forced: Drawn | None) -> None:
        """Begin to follow the loaders. One over the dataset of `forced` draws those examples first."""
        module = torch.utils.data.dataloader
        wrap(module.DataLoader, "__init__", self._building)
        # A subclass such as torchdata's has an `__iter__` of its own, but builds on torch's iterator.
        iterator = module._BaseDataLoaderIter
        wrap(iterator, "__init__", self._iterating)
        wrap(iterator, "_reset", self._resetting)
        fetch, draw = iterator.__next__, iterator._next_index

        @functools.wraps(fetch)
        def fetching(batches: Any) -> Any:
            if (current := self._round_of(batches)) and current.is_cut:
                raise StopIteration
            batch = fetch(batches)
            self.latest = current
            self.after_fetch()
            return batch

        @functools.wraps(draw)
        def drawing(batches: Any) -> Any:
            indices = draw(batches)
            if current := self._round_of(batches):
                if forced and forced.among == current.use.examples and isinstance(indices, list):
                    others = forced.indices[len(current.indices) :][: len(indices)]
                    indices = others if len(others) == len(indices) else indices
                current.note(indices)
                current.sampler = batches._sampler_iter
            return indices

        iterator.__next__, iterator._next_index = fetching, drawing

    def _building(self, loader: Any, *_: Any, **__: Any) -> Watch:
        yield
        self.loaders.append(loader)

    def _resetting(self, batches: Any, loader: Any, first_iter: bool = False) -> None:
        """Begin another round with the same iterator, as persistent workers do."""
        if not first_iter:
            self._iterating(batches, loader)

    def _iterating(self, _batches: Any, loader: Any) -> None:
        os.environ[ROUND_VARIABLE] = str(len(self.all))
        self.all.append(Round(len(self.all), loader, SESSION.watcher(Loaders).use_of(loader)))

    def _round_of(self, batches: Any) -> Round | None:
        return self.last_of(getattr(batches, "_asrun_use", None))

    def last_of(self, use: LoaderUse | None) -> Round | None:
        return next((each for each in reversed(self.all) if each.use is use), None)

    @property
    def trained_on(self) -> list[Round]:
        return [each for each in self.all if each.is_trained_on]

    def is_for_training(self, loader: Any) -> bool:
        return any(each.loader is loader for each in self.trained_on)


def is_streamed(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def read(loader: Any, indices: Any) -> Any:
    """Make the batch of these examples in this process, as the loader would."""
    fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher
    reader = fetcher(loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last)
    return getattr(fetcher.fetch, "__wrapped__", fetcher.fetch)(reader, indices)


def samplers_of(loader: Any) -> list[Any]:
    """List a loader's batch sampler, and the samplers that it wraps."""
    found = [loader.batch_sampler]
    for sampler in found:
        inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
        found += [each for each in inner if each is not None and all(each is not known for known in found)]
    return found


def is_a_split(loader: Any) -> bool:
    """Tell whether a loader's sampler was given the rows to draw."""
    return any(hasattr(each, "indices") or isinstance(each, (list, range)) for each in samplers_of(loader))
