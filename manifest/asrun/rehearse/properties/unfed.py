"""Tests that every row of the training set is fed.

It applies where a sampler draws from a dataset of known length. It draws several epochs of indices on all
ranks, and looks for rows that each of them leaves out.
"""

from typing import Any

import numpy as np

from asrun.rehearse.results import DoesNotApply
from asrun.rehearse.trial import generators
from asrun.rehearse.trial.loading import is_a_split, is_streamed, samplers_of
from asrun.rehearse.trial.run import Run
from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed

ID = "every_row_fed"
_EPOCHS = 3
_MOST_ROWS = 2_000_000


def share(run: Run) -> list[Any]:
    """Mark the rows that this rank draws in each of a few epochs."""
    loader = run.loader()
    use = run.rounds.trained_on[0].use
    if is_streamed(loader) or use.examples is None or use.is_endless or not loader._auto_collation:
        raise DoesNotApply("the loader draws no epochs of indices from a dataset of known length")
    if use.examples > _MOST_ROWS:
        raise DoesNotApply(f"the dataset has over {_MOST_ROWS:,} rows")
    if is_a_split(loader):
        raise DoesNotApply("the sampler was given the rows to draw")
    others = [each for each in run.rounds.loaders if each.dataset is loader.dataset]
    if any(each.batch_sampler is not loader.batch_sampler and is_a_split(each) for each in others):
        raise DoesNotApply("other loaders take parts of the same dataset")
    drawn = []
    with generators.put_back(generators.used_by(loader.batch_sampler)):
        for epoch in range(_EPOCHS):
            marked = np.zeros(use.examples, bool)
            stating = [each for each in samplers_of(loader) if type(getattr(each, "epoch", None)) is int]
            before = [each.epoch for each in stating]
            for each in stating:
                each.epoch += epoch
            for indices in loader.batch_sampler:
                if not all(isinstance(index, (int, np.integer)) for index in indices):
                    raise DoesNotApply("the sampler draws something else than indices")
                marked[list(indices)] = True
            for each, value in zip(stating, before, strict=True):
                each.epoch = value
            drawn.append(np.packbits(marked))
    return drawn


def run(run: Run) -> Rehearsed:
    by_rank, total = run.of_ranks(ID), run.rounds.trained_on[0].use.examples or 0
    if len({len(each[0]) for each in by_rank}) > 1:
        raise DoesNotApply("each rank has a dataset of its own")
    epochs = np.unpackbits(np.bitwise_or.reduce(np.array(by_rank)), axis=1)[:, :total].astype(bool)
    is_fixed = (epochs == epochs[0]).all()
    unfed = int((~epochs[0]).sum()) if is_fixed else 0
    held = (
        f"each epoch draws all {total:,} rows" if is_fixed else "each epoch leaves other rows out, by chance"
    )
    broken = f"the same {unfed:,} of {total:,} rows are left out of every epoch"
    # A sampler that always dropped one batch would leave that many out.
    return Rehearsed(
        ID, [Measure(held, broken, unfed, 0, max(run.rounds.trained_on[0].use.sizes, default=1))]
    )
