"""Tests that reading the dataset does not change it.

It applies to a dataset that is read by index. It reads the same batch with the same random draws before and
after other reads of it. If the two differ, it looks for the stored data that has changed.
"""

import math
import multiprocessing
import zlib
from typing import Any

import numpy as np
import torch

from asrun.rehearse.results import DoesNotApply
from asrun.rehearse.trial import generators
from asrun.rehearse.trial.loading import is_streamed, read
from asrun.rehearse.trial.run import Run
from asrun.rehearse.trial.tensors import digest, is_plain
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "dataset_unchanged"
_READS_BETWEEN = 3
_LONGEST_READ = 120


def run(run: Run) -> Rehearsed:
    loader = run.loader()
    if is_streamed(loader):
        raise DoesNotApply("the dataset is streamed")
    batches = iter(loader._index_sampler)
    indices = next(batches)
    others = next(batches, indices)
    # The first read may fill a cache. Other examples stand for edited ones, which the digest must tell apart.
    control = int(digest(read(loader, indices)) != digest(read(loader, others)))
    held = "reading a batch again with the same random draws gave the same batch"
    broken = (
        "reading a batch again with the same random draws gave another batch, and the stored data had changed"
    )
    measures = [Measure(held, broken, int(_has_changed(loader, indices)), 0, control)]
    if not measures[0].difference:
        return Rehearsed(ID, measures)
    before = _stored(loader.dataset)
    _has_changed(loader, indices)
    after = _stored(loader.dataset)
    changed = sum(
        _is_edited(before[key], after[key], len(loader.dataset)) for key in before.keys() & after.keys()
    )
    measures.append(
        Measure("each read of an example differs, and leaves the stored data as it was", "", changed, 0, 1)
    )
    return Rehearsed(ID, measures, may_be_meant=_design_behind(loader, indices, others))


def _design_behind(loader: Any, indices: Any, others: Any) -> str | None:
    """Say why the change may do no harm, or may be a state of the dataset and no edit of an example."""
    if loader.num_workers and not loader.persistent_workers:
        return "each epoch's workers begin with a fresh copy, unless the data is in shared memory"
    alone, afterwards = (_in_a_copy(loader, [indices] * times, others) for times in (0, _READS_BETWEEN))
    if alone is None or alone != afterwards:
        return "reading them also changes what other examples give, as a buffer of recent examples would"
    return None


def _in_a_copy(loader: Any, before: list[Any], indices: Any) -> str | None:
    """Digest a batch as a copy of this process reads it, after some others and with the draws of now."""

    def digest_after() -> str:
        torch.set_num_threads(1)  # The threads of the original do not come along.
        with generators.put_back(generators.used_by(loader.dataset, loader.collate_fn)):
            for each in before:
                read(loader, each)
        return digest(read(loader, indices))

    # A fork reseeds Python's own generator.
    draws = generators.Saved(generators.shared()[:1])
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def answer() -> None:
        draws.restore()
        sender.send(digest_after())

    copy = context.Process(target=answer, daemon=True)
    copy.start()
    sender.close()
    try:
        return str(receiver.recv()) if receiver.poll(_LONGEST_READ) else None
    except EOFError:
        return None
    finally:
        copy.kill()


def _has_changed(loader: Any, indices: Any) -> bool:
    used = generators.used_by(loader.dataset, loader.collate_fn)
    draws = generators.Saved(used)
    first = digest(read(loader, indices))
    for _ in range(_READS_BETWEEN):
        read(loader, indices)
    draws.restore()
    return digest(read(loader, indices)) != first


def _stored(dataset: Any) -> dict[int, tuple[Any, Any]]:
    """Describe each array, list and dictionary that the dataset holds, under its id."""
    found: dict[int, tuple[Any, Any]] = {}
    for each in generators.reachable([dataset], math.inf):
        is_writable = type(each) is np.ndarray and each.dtype != object and each.flags.writeable
        if is_plain(each) or is_writable:
            values = torch.as_tensor(
                each.detach().cpu() if is_plain(each) else np.ascontiguousarray(each).view("u1")
            )
            is_counts = each.ndim == 1 and "int" in str(each.dtype)
            found[id(each)] = (
                each,
                np.array(each.tolist()) if is_counts else zlib.crc32(digest(values).encode()),
            )
        elif type(each) in (list, dict):
            items = list(each.values() if type(each) is dict else each)
            is_counts = all(type(item) is int for item in items)
            found[id(each)] = each, np.array(items) if is_counts else _contents(items)
    return found


def _contents(items: list[Any]) -> list[object]:
    """Describe a container's items, apart from whole numbers, which may only count the reads."""
    return [item if type(item) in (str, float) else id(item) for item in items if type(item) is not int]


def _is_edited(before: tuple[Any, Any], after: tuple[Any, Any], rows: int) -> bool:
    """Tell whether stored values have changed in another way than a count of reads does."""
    first, second = before[1], after[1]
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return type(first) is not type(second) or first != second
    if first.shape != second.shape:
        return isinstance(before[0], list) and len(first) > 0
    steps = (second - first)[second != first]
    is_by_row = len(first) >= rows or (type(before[0]) is dict and all(type(key) is int for key in before[0]))
    return bool(
        len(steps) and not (is_by_row and (steps > 0).all() and not (steps % (_READS_BETWEEN + 2)).any())
    )
