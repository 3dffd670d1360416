"""Checks the datasets that define the job: which were loaded, how much of them, and what was held out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.sources import DataSource, EncodedAgain, SetSizes, Split
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.data.prepared import used_prepared_data
from asrun_verify.values.wording import counted, listed

_FROM_DISK = "the run loaded prepared data, and not the datasets themselves"


class LoadedDatasets(NamedTuple):
    """The datasets that were loaded, or were recognised in prepared data."""

    rows: dict[str, int | None]
    """The number of examples by the dataset's name, or None where they were not counted."""
    from_prepared_data: bool


def _may_be_in_prepared_data(judged: Judged[LoadedDatasets]) -> None:
    absent = [name for name in judged.sources.request if name not in judged.evidence.rows]
    if absent and judged.evidence.from_prepared_data:
        raise Unobserved(f"{_FROM_DISK}; no example of {listed(absent)} was found in it")


class DatasetsLoaded(Check[LoadedDatasets], frozen=True):
    """Each dataset that is named was loaded, and had examples.

    Where prepared data took their place, examples of each must be found in it.
    """

    id = "datasets_loaded"
    rules_out = "A dataset that another key outranks, or that is empty."
    cannot_see = "Examples that are dropped after loading, and columns that are mapped wrongly."
    next_step = "Look for another key that names data, and for a filter that leaves nothing."
    is_final = finality.always
    excuses = (_may_be_in_prepared_data,)

    def gather(self, sources: Sources) -> LoadedDatasets:
        if not isinstance(sources.request, list) or not sources.request:
            raise NotApplicable("no dataset is named")
        if not all(isinstance(name, str) for name in sources.request):
            raise Unobserved("not every dataset is given by a name or a path")
        rows = {name: each.rows for each in probes.maybe(sources, DataSource) for name in each.names}
        if rows.keys() >= set(sources.request) or not used_prepared_data(sources):
            probes.every(sources, DataSource)  # This cites them, and raises if none was seen.
            return LoadedDatasets(rows, from_prepared_data=False)
        files = probes.maybe(sources, EncodedAgain) and probes.every(sources, EncodedAgain)
        found = [file for file in files if file.missing < file.examples]
        if any(file.missing and file.whole for file in found):
            sources.gap = "the prepared data lacks some of their examples"
        return LoadedDatasets(rows | {file.source: file.in_file for file in found}, from_prepared_data=True)

    def judge(self, request: Any, evidence: LoadedDatasets) -> Outcome:
        if absent := [name for name in request if evidence.rows.get(name, 0) == 0]:
            return Outcome(False, f"no example from {listed(absent)}")
        sizes = (
            name + (f" ({counted(rows, 'example')})" if (rows := evidence.rows[name]) else "")
            for name in request
        )
        return Outcome(True, listed(sizes))


class LargestDataset(NamedTuple):
    rows: int
    from_prepared_data: bool


def _limit_was_not_reached(judged: Judged[LargestDataset]) -> None:
    if (rows := judged.evidence.rows) < amount_of(judged.sources.request):
        raise NeverReached(f"no dataset reached the limit; the largest had {counted(rows, 'example')}")


def _size_comes_from_the_limit(judged: Judged[LargestDataset]) -> None:
    """Abstain on prepared data: the examples were counted under this run's limit, not under the data's."""
    if judged.evidence.from_prepared_data:
        raise Unobserved(_FROM_DISK)


class SampleLimit(Check[LargestDataset], frozen=True):
    """The largest dataset was cut to the configured number of examples."""

    id = "sample_limit"
    rules_out = "A limit on the examples that was ignored."
    cannot_see = "A stream."
    next_step = "Look for prepared data that was made under another limit."
    excuses = (_limit_was_not_reached,)
    doubts = (_size_comes_from_the_limit,)

    def gather(self, sources: Sources) -> LargestDataset:
        amount_of(sources.request)
        if from_prepared_data := used_prepared_data(sources):
            sizes = [each.in_file for each in probes.maybe(sources, EncodedAgain) if not each.missing]
            if not sizes or None in sizes:
                raise Unobserved(_FROM_DISK)
        else:
            named = sources.setting("datasets")
            names = set(map(str, named if isinstance(named, list) else []))
            sizes = [each.rows for each in probes.every(sources, DataSource) if names & set(each.names[:1])]
        if not (largest := max(filter(None, sizes), default=0)):
            raise Unobserved("the datasets' sizes were not seen")
        return LargestDataset(largest, from_prepared_data)

    def judge(self, request: Any, evidence: LargestDataset) -> Outcome:
        observed = f"{counted(evidence.rows, 'example')} in the largest dataset"
        return Outcome(evidence.rows == float(request), observed)


class SplitSizes(NamedTuple):
    """The examples of a training set and of its validation set."""

    train: int
    held_out: int
    splits: int = 1
    """The number of splits that the sets were joined from, each of which was rounded by itself."""

    def fits(self, size: float) -> bool:
        """Tell whether the validation set has that size, which is a share below 1 and a number otherwise."""
        if size >= 1:
            return self.held_out == size
        return self.held_out > 0 and abs(self.held_out - size * (self.train + self.held_out)) <= self.splits


def _split_was_not_seen(judged: Judged[list[SplitSizes]]) -> None:
    """Abstain if only the trainer's sets were seen, unless they come unchanged from prepared data."""
    sources = judged.sources
    if probes.maybe(sources, Split):
        return
    if judged.evidence[0].held_out and sources.setting("packing"):
        raise Unobserved("the sets were packed after they were split")
    if sources.setting("eval_data") or not used_prepared_data(sources):
        raise Unobserved("no split was seen, and the framework may have made it in its own way")


class HeldOutShare(Check[list[SplitSizes]], frozen=True):
    """The validation set is the configured share, or number, of the examples, to within rounding."""

    id = "held_out_share"
    rules_out = "A validation split that was ignored, as when prepared data keeps an older one."
    cannot_see = "A stream, and prepared data whose rows are packed."
    next_step = "Prepare the data again, and check that no other key names an evaluation set."
    excuses = (_split_was_not_seen,)

    def gather(self, sources: Sources) -> list[SplitSizes]:
        """List the sizes of the trainer's sets, and then those of each split.

        Both count, because packing or filtering may have changed the sets since they were split.
        """
        if amount_of(sources.request) <= 0:
            raise NotApplicable("nothing is to be held out")
        splits = next(iter(probes.by_rank(sources, Split).values())) if probes.maybe(sources, Split) else []
        given = probes.maybe(sources, SetSizes)[:1] if splits else [probes.latest(sources, SetSizes)]
        sizes = [SplitSizes(each.train, each.held_out, max(1, len(splits))) for each in given]
        return sizes + [SplitSizes(each.train, each.held_out) for each in splits]

    def judge(self, request: Any, evidence: list[SplitSizes]) -> Outcome:
        fitting = [sizes for sizes in evidence if sizes.fits(float(request))]
        train, held_out, _ = (fitting or evidence)[0]
        return Outcome(bool(fitting), f"{held_out:,} of {counted(held_out + train, 'example')} held out")

    def failures(self, request: Any, evidence: list[SplitSizes]) -> Iterable[Failure]:
        train, held_out, _ = evidence[0]
        yield Failure("a run that held nothing out", request, [SplitSizes(train + held_out, 0)])
