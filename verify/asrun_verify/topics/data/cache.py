"""Whether cached examples are what this run would have encoded."""

import re
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.data import CacheHit, CacheUse
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.context import probes
from asrun_verify.context.probes import maybe
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable
from asrun_verify.settings.table import row_of
from asrun_verify.values.compare import same
from asrun_verify.values.wording import listed, shown


class Built(NamedTuple):
    cache: str
    under: Any
    """The field's value when the cache was built."""
    omitted: str | None
    """The field's name, if the key does not cover it."""
    stamped: bool


class CacheStamp(Check[list[Built]], frozen=True):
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

    def gather(self, sources: Sources) -> list[Built]:
        asked, found = sources.field, []
        names = {asked.name, asked.setting}
        for use in maybe(sources, CacheUse):
            keyed = bool(names & set(use.parts))
            if keyed or row_of(asked.setting).shapes_cache:
                sources.cite(f"the stamp of cache {use.cache}")
                built = use.built_under if use.reused else {asked.name: sources.request}
                values = [value for name, value in (built or {}).items() if name in names]
                omitted = None if keyed else asked.name
                found.append(Built(use.cache, next(iter(values), None), omitted, bool(values)))
        if not found:
            raise NotApplicable("no cache depends on it")
        return found

    def judge(self, request: Any, evidence: list[Built]) -> Outcome:
        warning = None
        for built in evidence:
            omits = f"; its key omits {built.omitted}" if built.omitted else ""
            if built.stamped and not same(built.under, request):
                return Outcome(
                    False, f"the reused cache {built.cache} was built under {shown(built.under)}{omits}"
                )
            if not built.stamped:
                warning = f"the reused cache {built.cache} does not say what it was built under{omits}"
            elif omits:
                warning = (
                    f"the key of cache {built.cache} omits {built.omitted}, so a change would go unnoticed"
                )
        return Outcome(True, "no reused cache was built under another value", warning)


class CacheFresh(FractionCheck, frozen=True):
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

    def gather(self, sources: Sources) -> Fraction:
        hits, setting = probes.every(sources, CacheHit), sources.field.setting
        for hit in hits:
            masks = [name for name in hit.differing if re.search("label|mask", name)]
            only_masks = len(masks) == len(hit.differing)
            mine = {"loss_mask": only_masks, "chat_template": hit.templated and not only_masks}.get(
                setting or "", True
            )
            if hit.differing and mine:
                return Fraction(
                    max(hit.differing.values()),
                    hit.rows,
                    f"cached examples differ in {listed(hit.differing)} from a fresh encoding",
                )
        return Fraction(0, sum(hit.rows for hit in hits), "cached examples differ from a fresh encoding")
