"""Checks that cached examples are what this run would have encoded."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.data import CacheHit, CacheUse, MapShard
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable
from asrun_verify.settings.table import row_of
from asrun_verify.topics.data.prepared import used_prepared_data
from asrun_verify.values.compare import same
from asrun_verify.values.wording import listed, shown


class KeyedCache(NamedTuple):
    """A cache that depends on the field, and what its stamp says of that field."""

    name: str
    reused: bool
    built_under: list[Any]
    """The field's value when the cache was built. The list is empty if the stamp does not have it."""
    omitted: str | None
    """The field's name, if the cache's key does not cover it."""


class CacheStamp(Check[list[KeyedCache]], frozen=True):
    """A cache that was keyed with `asrun.cache_key` was built under the same value of the field.

    A field that shapes the cache and is not among the key's parts is named, as a warning, even while
    the values agree.
    """

    id = "cache_stamp"
    guard = True
    rules_out = "Encodings made under another mask, template, tokenizer or data being reused."
    cannot_see = "A cache that was built without `asrun.cache_key`, or changed after it was stamped."
    next_step = "Pass the field to `asrun.cache_key`, and build the cache again."
    is_final = finality.always

    def gather(self, sources: Sources) -> list[KeyedCache]:
        field, caches = sources.field, []
        names = {field.name, field.setting}
        for use in probes.maybe(sources, CacheUse):
            is_in_key = bool(names & set(use.parts))
            if is_in_key or row_of(field.setting).shapes_cache:
                sources.cite(f"the stamp of cache {use.cache}")
                values = [value for name, value in (use.built_under or {}).items() if name in names]
                caches.append(
                    KeyedCache(use.cache, use.reused, values[:1], None if is_in_key else field.name)
                )
        if not caches:
            raise NotApplicable("no cache depends on it")
        return caches

    def judge(self, request: Any, evidence: list[KeyedCache]) -> Outcome:
        warning = None
        for name, reused, built_under, omitted in evidence:
            omits = f"; its key omits {omitted}" if omitted else ""
            if reused and not built_under:
                warning = f"the reused cache {name} does not say what it was built under{omits}"
            elif reused and not same(built_under[0], request):
                then = (
                    "with this setting unset" if built_under[0] is None else f"under {shown(built_under[0])}"
                )
                return Outcome(False, f"the reused cache {name} was built {then}{omits}")
            elif omitted:
                warning = f"the key of cache {name} omits {omitted}, so a change would go unnoticed"
        return Outcome(True, "no reused cache was built under another value", warning)


class CachedExamples(NamedTuple):
    """The examples that came from the cache of `datasets.map`, and the setting that they are judged for."""

    hits: list[CacheHit]
    setting: str | None


class CacheFresh(CountsFlaws[CachedExamples], frozen=True):
    """Examples that `datasets.map` took from its cache are what the function gives when it is run again.

    Eight examples are encoded again, twice, so that a random function is recognised.
    """

    id = "cache_fresh"
    guard = True
    tolerated = 0.0
    rules_out = "Examples cached under an older mask, template or function."
    cannot_see = "Changes that touch none of the first examples, and caches other than that of `map`."
    next_step = "Pass the file's content to the mapped function, not its name, or clear the cache."
    is_final = finality.always

    def gather(self, sources: Sources) -> CachedExamples:
        return CachedExamples(probes.every(sources, CacheHit), sources.field.setting)

    def count(self, request: Any, evidence: CachedExamples) -> Fraction:
        for hit in evidence.hits:
            if hit.differing and _concerns(evidence.setting, hit):
                what = f"cached examples differ in {listed(hit.differing)} from a fresh encoding"
                return Fraction(max(hit.differing.values()), hit.rows, what)
        total = sum(hit.rows for hit in evidence.hits)
        return Fraction(0, total, "cached examples differ from a fresh encoding")


def _concerns(setting: str | None, hit: CacheHit) -> bool:
    """Tell whether the columns that differ are ones that the setting shapes."""
    only_masks = all(re.search("label|mask", column) for column in hit.differing)
    if setting == "loss_mask":
        return only_masks
    if setting == "chat_template":
        return hit.templated and not only_masks
    return True


class MappedParts(NamedTuple):
    """The parts of the data that `datasets.map` took from its cache on rank 0, and those that it encoded."""

    cached: list[CacheHit]
    encoded: list[MapShard]


class CacheBypassed(CountsFlaws[MappedParts], frozen=True):
    """With the cache to be overwritten, `datasets.map` encoded the examples and took none from its cache."""

    id = "cache_bypassed"
    tolerated = 0.0
    rules_out = "Examples from an older cache, although a new one was configured."
    cannot_see = "Caches other than that of `map`."
    next_step = "Pass `load_from_cache_file=False` to the `map` that encodes."

    def gather(self, sources: Sources) -> MappedParts:
        if not sources.request:
            raise NotApplicable("the cache may be used")
        if used_prepared_data(sources) and not probes.maybe(sources, MapShard):
            raise NeverReached("the run loaded prepared data, which this key does not overwrite")
        cached = probes.by_rank(sources, CacheHit).get(0, []) if probes.maybe(sources, CacheHit) else []
        if cached and not probes.maybe(sources, MapShard):
            return MappedParts(cached, [])
        return MappedParts(cached, probes.by_rank(sources, MapShard).get(0, []))

    def count(self, request: Any, evidence: MappedParts) -> Fraction:
        cached, encoded = evidence
        return Fraction(len(cached), len(cached) + len(encoded), "parts of the data came from the cache")

    def failures(self, request: Any, evidence: MappedParts) -> Iterable[Failure]:
        cached = [CacheHit(shard.rows, {}, templated=False) for shard in evidence.encoded]
        yield Failure("a run that took them from the cache", request, MappedParts(cached, []))
