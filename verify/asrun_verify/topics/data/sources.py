"""The datasets that define the job: which were loaded, how much of them, and what was held out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.data import CacheHit, MapShard
from asrun_schema.probe_evidence.sources import DataSource, EncodedAgain, PreparedFolder, SetSizes, Split
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.values.wording import counted, listed

_FROM_DISK = "the run loaded prepared data, and not the datasets themselves"


def _used_prepared_data(sources: Sources) -> bool:
    return any(not each.written for each in probes.maybe(sources, PreparedFolder))


class DatasetsLoaded(Check[dict[str, int | None]], frozen=True):
    """Each dataset that is named was loaded, and had examples.

    Where prepared data took their place, examples of each must be found in it.
    """

    id = "datasets_loaded"
    rules_out = "A dataset that another key outranks, or that is empty."
    cannot_see = "Examples that are dropped after loading, and columns that are mapped wrongly."
    next_step = "Look for another key that names data, and for a filter that leaves nothing."
    is_final = finality.always

    def gather(self, sources: Sources) -> dict[str, int | None]:
        if not isinstance(sources.request, list) or not sources.request:
            raise NotApplicable("no dataset is named")
        if not all(isinstance(name, str) for name in sources.request):
            raise Unobserved("not every dataset is given by a name or a path")
        loaded = {name: each.rows for each in probes.maybe(sources, DataSource) for name in each.names}
        if loaded.keys() >= set(sources.request) or not _used_prepared_data(sources):
            probes.every(sources, DataSource)
            return loaded
        found = [each for each in probes.maybe(sources, EncodedAgain) if each.missing < each.examples]
        loaded |= {each.source: each.in_file for each in found}
        if absent := [name for name in sources.request if name not in loaded]:
            raise Unobserved(f"{_FROM_DISK}; no example of {listed(absent)} was found in it")
        probes.every(sources, EncodedAgain)
        if any(each.missing and each.whole for each in found):
            sources.gap = "the prepared data lacks some of their examples"
        return loaded

    def judge(self, request: Any, evidence: dict[str, int | None]) -> Outcome:
        if absent := [name for name in request if evidence.get(name, 0) == 0]:
            return Outcome(False, f"no example from {listed(absent)}")
        sizes = (
            name + (f" ({counted(rows, 'example')})" if (rows := evidence[name]) else "") for name in request
        )
        return Outcome(True, listed(sizes))


class SampleLimit(Check[int], frozen=True):
    """The largest dataset was cut to the configured number of examples."""

    id = "sample_limit"
    rules_out = "A limit on the examples that was ignored."
    cannot_see = "A stream."
    next_step = "Look for prepared data that was made under another limit."

    def gather(self, sources: Sources) -> int:
        limit = amount_of(sources.request)
        if _used_prepared_data(sources):
            sizes = [each.in_file for each in probes.maybe(sources, EncodedAgain) if not each.missing]
            if not sizes or None in sizes or max(filter(None, sizes)) == limit:
                raise Unobserved(_FROM_DISK)
        else:
            named = sources.setting("datasets")
            names = set(map(str, named if isinstance(named, list) else []))
            own = [each for each in probes.every(sources, DataSource) if names & set(each.names[:1])]
            sizes = [each.rows for each in own]
        if not (largest := max(filter(None, sizes), default=0)):
            raise Unobserved("the datasets' sizes were not seen")
        if largest < limit:
            raise NeverReached(f"no dataset reached the limit; the largest had {counted(largest, 'example')}")
        return largest

    def judge(self, request: Any, evidence: int) -> Outcome:
        return Outcome(evidence == float(request), f"{counted(evidence, 'example')} in the largest dataset")


class Parts(NamedTuple):
    train: int
    held_out: int
    splits: int = 1
    """Each is rounded by itself."""


class HeldOutShare(Check[list[Parts]], frozen=True):
    """The validation set is the configured share, or number, of the examples, to within rounding."""

    id = "held_out_share"
    rules_out = "A validation split that was ignored, as when prepared data keeps an older one."
    cannot_see = "A stream, and prepared data whose rows are packed."
    next_step = "Prepare the data again, and check that no other key names an evaluation set."

    def gather(self, sources: Sources) -> list[Parts]:
        """The trainer's sets come first. Packing or filtering may have changed them since the split."""
        if amount_of(sources.request) <= 0:
            raise NotApplicable("nothing is to be held out")
        splits = next(iter(probes.by_rank(sources, Split).values())) if probes.maybe(sources, Split) else []
        given = probes.maybe(sources, SetSizes)[:1] if splits else [probes.latest(sources, SetSizes)]
        parts = [Parts(each.train, each.held_out, max(1, len(splits))) for each in given]
        parts += [Parts(each.train, each.held_out) for each in splits]
        if not splits and not self.judge(sources.request, parts).agrees:
            if parts[0].held_out and sources.setting("packing"):
                raise Unobserved("the sets were packed after they were split")
            if sources.setting("eval_data") or not _used_prepared_data(sources):
                raise Unobserved("no split was seen, and the framework may have made it in its own way")
        return parts

    def judge(self, request: Any, evidence: list[Parts]) -> Outcome:
        size = float(request)
        for train, held_out, splits in evidence:
            wanted = size if size >= 1 else size * (train + held_out)
            if held_out and abs(held_out - wanted) <= splits * (size < 1):
                return Outcome(True, f"{held_out:,} of {counted(held_out + train, 'example')} held out")
        train, held_out, _ = evidence[0]
        return Outcome(False, f"{held_out:,} of {counted(held_out + train, 'example')} held out")

    def failures(self, request: Any, evidence: list[Parts]) -> Iterable[Failure]:
        yield Failure("a run that held nothing out", request, [Parts(evidence[0].train, 0)])


class CacheBypassed(FractionCheck, frozen=True):
    """With the cache to be overwritten, `datasets.map` encoded the examples and took none from its cache."""

    id = "cache_bypassed"
    tolerated = 0.0
    rules_out = "Examples from an older cache, although a new one was asked for."
    cannot_see = "Caches other than that of `map`."
    next_step = "Pass `load_from_cache_file=False` to the `map` that encodes."

    def gather(self, sources: Sources) -> Fraction:
        if not sources.request:
            raise NotApplicable("the cache may be used")
        if _used_prepared_data(sources) and not probes.maybe(sources, MapShard):
            raise NeverReached("the run loaded prepared data, which this key does not overwrite")
        hits = probes.by_rank(sources, CacheHit).get(0, []) if probes.maybe(sources, CacheHit) else []
        only_hits = hits and not probes.maybe(sources, MapShard)
        mapped = [] if only_hits else probes.by_rank(sources, MapShard).get(0, [])
        return Fraction(len(hits), len(hits) + len(mapped), "parts of the data came from the cache")
