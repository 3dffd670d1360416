"""Tests that workers, epochs and steps do not repeat their random draws.

It applies where something is drawn. As each worker and each epoch begins, it reads the same examples a few
times, and notes what it got and the generators' states. Whatever changes from read to read is random, and
must not be the same in another worker or epoch.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from asrun.recorder.stamps import rank_and_world_size
from asrun.rehearse.results import DoesNotApply
from asrun.rehearse.trial import generators
from asrun.rehearse.trial.loading import ROUND_VARIABLE, Round, is_streamed
from asrun.rehearse.trial.module_calls import ModuleCall
from asrun.rehearse.trial.run import Run, Watch
from asrun.rehearse.trial.tensors import digest
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "draws_fresh"
_READS, _EXAMPLES, _WORKERS = 6, 2, 2
_FEWEST_DISTINCT = 5
"""With fewer outcomes than this among the reads, as of a flip, two workers might agree by chance."""
_ORDER, _FEWEST_IN_ORDER = 32, 12
"""So many indices of two epochs are compared. Fewer than the second number might be the same by chance."""


class Reads(msgspec.Struct):
    """What one worker got as it began one round."""

    round: int
    worker: int | None
    random: dict[str, str]
    """A digest of each series that changed from read to read, under a name for it."""


class Compared(NamedTuple):
    between: str
    repeated: str | None
    """What was the same in both."""


class Draws(Watch):
    """Has each reader of a dataset note its first draws, and notes those of the model's steps."""

    def __init__(self) -> None:
        self.of_steps: list[set[str]] = [set()]
        """For each step, the states of torch's generators before the forward passes that drew from them."""
        self._before: str | None = None

    def install(self, folder: str) -> None:
        self._folder = Path(folder)
        fetchers = torch.utils.data._utils.fetch
        for kind, first in (
            (fetchers._MapDatasetFetcher, _by_index),
            (fetchers._IterableDatasetFetcher, _of_a_stream),
        ):
            kind.fetch = self._noting(kind.fetch, first)

    def _noting(self, fetch: Any, first: Any) -> Any:
        @functools.wraps(fetch)
        def noting(fetcher: Any, indices: Any) -> Any:
            if hasattr(fetcher, "_asrun_has_begun"):
                return fetch(fetcher, indices)
            fetcher._asrun_has_begun, worker = True, torch.utils.data.get_worker_info()
            number, worker_id = int(os.environ.get(ROUND_VARIABLE, -1)), worker.id if worker else None
            if rank_and_world_size()[0] or (worker_id or 0) >= _WORKERS:
                return fetch(fetcher, indices)
            batch, found = first(functools.partial(fetch, fetcher), fetcher, indices)
            path = self._folder / f"draws.{number}.{worker_id}"
            path.write_bytes(msgspec.json.encode(Reads(number, worker_id, found)))
            return batch

        return noting

    def reads(self, of: Round) -> dict[int | None, Reads]:
        found = {}
        for path in self._folder.glob(f"draws.{of.number}.*"):
            with suppress(msgspec.DecodeError):  # A worker is writing it.
                reads = msgspec.json.decode(path.read_bytes(), type=Reads)
                found[reads.worker] = reads
        return found

    def entering(self, call: ModuleCall) -> None:
        if call.is_outermost and self._before is None and torch.is_grad_enabled():
            self._before = _of_torch()

    def before_backward(self, run: Run, losses: list[Any]) -> None:
        if self._before and self._before != _of_torch():
            self.of_steps[-1].add(self._before)
        self._before = None

    def after_step(self, run: Run) -> None:
        # The passes of one step may share their draws by design, as those of sharpness-aware training do.
        self.of_steps.append(set())
        if noted := [reads for first in run.rounds.trained_on[:1] for reads in self.reads(first).values()]:
            run.design.data_is_random = any(reads.random for reads in noted)


def _of_torch() -> str:
    return generators.digest_of(*generators.shared()[2:])


def _by_index(fetch: Any, fetcher: Any, indices: Any) -> tuple[Any, dict[str, str]]:
    found: dict[str, str] = {}
    with suppress(Exception):  # A dataset may take other keys than the first whole numbers.
        used = generators.used_by(fetcher.dataset, fetcher.collate_fn)
        names = ["the batch", *_names(used)]
        fixed = list(range(min(_EXAMPLES, len(indices)))) if fetcher.auto_collation else 0
        with generators.put_back(used):
            reads = [(digest(fetch(fixed)), *map(generators.digest_of, used)) for _ in range(_READS)]
        series = zip(names, zip(*reads, strict=True), strict=True)
        if len({batch for batch, *_ in reads}) > 1:  # Or else the draws only serve something such as a log.
            found = {name: digest(each) for name, each in series if len(set(each)) >= _FEWEST_DISTINCT}
    return fetch(indices), found


def _names(used: list[Any]) -> Iterator[str]:
    yield from ("Python's `random`", "`numpy.random`", "torch's generator")
    for number, each in enumerate(used[3:]):
        yield f"a {type(each).__name__} of its own" + " " * number


def _of_a_stream(fetch: Any, _fetcher: Any, indices: Any) -> tuple[Any, dict[str, str]]:
    batch = fetch(indices)
    return batch, {"the batch": digest(batch)}


def run(run: Run) -> Rehearsed:
    watch = run.watch(Draws)
    compared = [*_of_the_dataset(run, watch), *_of_the_order(run), *_of_the_model(watch)]
    if not compared:
        raise DoesNotApply("no loader drew in two workers or epochs, and the model drew nothing")
    repeated = [each for each in compared if each.repeated]
    held = f"other draws were made {' and '.join(dict.fromkeys(each.between for each in compared))}"
    broken = "; ".join(f"{each.repeated} {each.between}" for each in repeated)
    # Two that began with a copy of one generator would each count.
    return Rehearsed(ID, [Measure(held, broken, len(repeated), 0, len(compared))])


def _of_the_dataset(run: Run, watch: Draws) -> Iterator[Compared]:
    rounds = run.rounds.trained_on
    if not rounds:
        return
    first = watch.reads(rounds[0])
    if 0 in first and 1 in first:
        yield from _compared(first[0], first[1], "in workers 0 and 1")
    for later in rounds[1:2]:
        if not is_streamed(later.loader) and later.use.examples == rounds[0].use.examples:
            second = watch.reads(later)
            for worker in sorted(first.keys() & second.keys(), key=str)[:1]:
                yield from _compared(first[worker], second[worker], "in the first two epochs")


def _compared(first: Reads, second: Reads, between: str) -> Iterator[Compared]:
    if names := [name for name in first.random if name in second.random]:
        same = [name.strip() for name in names if first.random[name] == second.random[name]]
        sources = [name for name in same if name != "the batch"]
        what = f"made the same draws from {sources[0]}" if sources else "gave the same batches"
        yield Compared(between, f"the dataset or its collator {what}" if same else None)


def _of_the_order(run: Run) -> Iterator[Compared]:
    for first, second in combinations(run.rounds.trained_on[:2], 2):
        if first.use.order == second.use.order == "random":
            one, other = first.first_indices(_ORDER), second.first_indices(_ORDER)
            if min(len(set(one)), len(set(other))) >= _FEWEST_IN_ORDER:
                yield Compared(
                    "in the first two epochs", "the sampler drew the same order" if one == other else None
                )


def _of_the_model(watch: Draws) -> Iterator[Compared]:
    if len(drawing := [each for each in watch.of_steps if each]) > 1:
        is_same = any(first & second for first, second in combinations(drawing, 2))
        yield Compared("in different steps", "the model made the same draws" if is_same else None)
