"""Properties of the data that is fed."""

from asrun_verify.topics.rehearsal.measures import RehearsalCheck


class _OfTheData(RehearsalCheck, frozen=True):
    """Judges a test whose difference is a count or a share of cases, which has no rounding."""

    is_relative, smallest, otherwise = False, 0.5, "train_data"


class DatasetUnchanged(_OfTheData, frozen=True):
    """Reading the same examples again with the same random draws gives the same batch, or else leaves the
    data that the dataset stores as it was. It is a warning where the reads also change other examples, as
    with a buffer of recent ones, or where each epoch's workers read a fresh copy.
    """

    id = "dataset_unchanged"
    rules_out = (
        "A dataset or collator that edits its stored examples in place, so that each epoch differs more."
    )
    cannot_see = "A change that only the first read makes, and a streamed dataset."
    next_step = "Copy the example before you change it, in `__getitem__`, the transform and the collator."


class DrawsFresh(_OfTheData, frozen=True):
    """Whatever is random in the training differs between workers, between the first two epochs and between
    steps: what the dataset and the collator draw, the order of the examples, and what the model draws. The
    workers of a streamed dataset give different batches.
    """

    id = "draws_fresh"
    rules_out = "A generator that is copied into each worker, or seeded again with the same seed."
    cannot_see = "Draws that begin to repeat after the second epoch."
    next_step = (
        "Seed each generator of the dataset and the collator from `get_worker_info().seed` in "
        "`worker_init_fn`, split a "
        "streamed dataset by `get_worker_info().id`, call the sampler's `set_epoch`, and seed "
        "torch only once."
    )


class RanksDiffer(_OfTheData, frozen=True):
    """Ranks that each hold the model give it different rows, whether or not those come from a DataLoader.
    Rows that are only nearly the same, with other or unknown targets, are a warning, and so are the same
    targets alone."""

    id = "ranks_differ"
    rules_out = "Data that is not split among the ranks."
    cannot_see = "Unsplit data that each rank shuffles in its own way."
    next_step = (
        "Use a DistributedSampler, or give each rank its own part of the data or its own seed for sampling."
    )


class EveryRowFed(_OfTheData, frozen=True):
    """No row of the training set is left out of every epoch by the samplers of all ranks, unless another
    loader takes it. Such rows are a warning.
    """

    id = "every_row_fed"
    is_error = False
    rules_out = "`drop_last` without shuffling, and a sampler for more ranks than there are."
    cannot_see = "Rows beyond the length that the dataset states, and a streamed dataset."
    next_step = "Shuffle, keep the last batch, or give the sampler the true number of ranks."


class EvaluationRepeats(_OfTheData, frozen=True):
    """The same evaluation examples make the same batch, and that batch gives the same result and changes
    nothing in the model. Targets that are drawn along with the inputs, as for a masked language model, and
    noise that is no dropout and persists in evaluation mode, do not count. A difference is a warning.
    """

    id = "evaluation_repeats"
    is_error, otherwise = False, "eval_data"
    rules_out = "Augmentation, dropout or batch norm's updates in evaluation."
    cannot_see = (
        "An evaluation with no DataLoader, and a loop's own that follows neither the start nor an epoch."
    )
    next_step = "Give evaluation its own transform and collator, and call `model.eval()` before it."
