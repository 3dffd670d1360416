"""How the rows were encoded: the template, the cache, the workers and the files."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema import probe_evidence as seen
from asrun_schema.values import Content
from asrun_verify import sightings as probes
from asrun_verify.checks.artifacts.defaults import amount_of
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.probes.share import FewFlawed, Share
from asrun_verify.compare import as_content
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.shipped_tokenizer import tokenizer_config
from asrun_verify.subject import Sources
from asrun_verify.wording import counted, listed


def _digests(request: Any) -> set[str | None]:
    content = as_content(request)
    if content is None or (isinstance(request, str) and "{" not in request):
        raise NotApplicable("the request is not a template's text or file")
    return {content.sha256, content.text_sha256} - {None}


class Renderings(NamedTuple):
    rendered: list[seen.Template]
    """One for each template in each process."""
    known: list[seen.Template]


class TemplateRendered(Check[Renderings], frozen=True):
    """Every process that encoded rows rendered them with the requested template.

    A template with another digest counts if it renders some fixed conversations to the same text, as the
    variant that TRL swaps in does. If TRL's variant renders differently, that is a warning.
    """

    id = "template_rendered"
    rules_out = (
        "Workers with a tokenizer of their own, and a tokenizer that ships another template than was trained."
    )
    cannot_see = "Rows that are formatted by hand, or were encoded by another command."
    next_step = "Set the template on the tokenizer that encodes and on the one that is saved."

    def gather(self, sources: Sources) -> Renderings:
        _digests(sources.request)
        rendered = [one for one in probes.maybe(sources, seen.Template) if one.role == "rendered"]
        if not rendered:
            raise Unobserved(
                sources.subject.record.trouble(seen.Template.name) or "no process rendered a template"
            )
        return Renderings(
            rendered, [one for one in probes.every(sources, seen.Template) if one.role != "rendered"]
        )

    def judge(self, request: Any, evidence: Renderings) -> Outcome:
        digests = _digests(request)
        alike = {one.rendering for one in evidence.known if one.sha256 in digests} - {None}
        swapped = {one.sha256 for one in evidence.known if one.role == "swapped" and alike}
        other = [one for one in evidence.rendered if one.sha256 not in digests and one.rendering not in alike]
        if wrong := [one for one in other if one.sha256 not in swapped]:
            share = f"{len(wrong)} of {counted(len(evidence.rendered), 'encoding process')}"
            return Outcome(False, f"another template (sha256 {wrong[0].sha256[:12]}) in {share}")
        warning = "TRL trained with a variant of the template that renders differently" if other else None
        return Outcome(True, f"rendered with it in {counted(len(evidence.rendered), 'process')}", warning)

    def failures(self, request: Any, evidence: Renderings) -> Iterable[Failure]:
        stray = seen.Template("another", "another", "rendered")
        yield Failure(
            "a worker with another template", request, evidence._replace(rendered=[*evidence.rendered, stray])
        )


class TemplateInRows(FewFlawed, frozen=True):
    """Rows that this launch did not render hold the text that the requested template puts before an
    answer."""

    id = "template_in_rows"
    tolerated = 0.9
    noted = 0.9
    rules_out = "Rows that were encoded earlier under another template, or with another tokenizer."
    cannot_see = "Templates that differ only elsewhere, such as in a default system prompt."
    next_step = "Encode the rows again with the requested template and this tokenizer."

    def gather(self, sources: Sources) -> Share:
        digests = _digests(sources.request)
        markers = [one for one in probes.every(sources, seen.Markers) if one.sha256 in digests]
        rows, found = sum(one.rows for one in markers), sum(one.found for one in markers)
        rendered = any(one.role == "rendered" for one in probes.maybe(sources, seen.Template))
        if not rows or (not found and not rendered and sources.field.origin == "default"):
            raise Unobserved("the rows are not conversations in the tokenizer's template")
        if rendered and (not found or sources.field.origin == "default"):
            raise NotApplicable("the renderer was seen, and rows may be cut before the answer")
        return Share(rows - found, rows, "rows lack the template's text before an answer")


class CacheFresh(FewFlawed, frozen=True):
    """Rows that `datasets.map` took from its cache are what the function gives when it is run again.

    Eight rows are encoded again, twice, so that a random function is recognised.
    """

    id = "cache_fresh"
    guard = True
    tolerated = 0.0
    rules_out = "Rows cached under an older mask, template or function."
    cannot_see = "Changes that touch none of the first rows, and caches other than that of `map`."
    next_step = "Pass the file's content to the mapped function, not its name, or clear the cache."

    def gather(self, sources: Sources) -> Share:
        hits, setting = probes.every(sources, seen.CacheHit), sources.field.setting
        for hit in hits:
            masks = [name for name in hit.differing if re.search("label|mask", name)]
            only_masks = len(masks) == len(hit.differing)
            mine = {"loss_mask": only_masks, "chat_template": hit.templated and not only_masks}.get(
                setting or "", True
            )
            if hit.differing and mine:
                return Share(
                    max(hit.differing.values()),
                    hit.rows,
                    f"cached rows have other {listed(hit.differing)} than encoding gives now",
                )
        return Share(0, sum(hit.rows for hit in hits), "cached rows differ from what encoding gives now")


class EncodeWorkers(Check[int], frozen=True):
    """`datasets.map` cut the rows into the requested number of shards, each for a worker."""

    id = "encode_workers"
    rules_out = "A number of processes that never reached `map`."
    cannot_see = "A cache hit, where no worker runs."
    next_step = "Pass it to `map` as `num_proc`."

    def gather(self, sources: Sources) -> int:
        request, shards = amount_of(sources.request), probes.every(sources, seen.MapShard)
        most = 1 + max(shard.shard or 0 for shard in shards)
        if most < request and (
            probes.maybe(sources, seen.CacheHit) or max(shard.rows for shard in shards) < 2
        ):
            raise Unobserved("rows came from the cache, or were fewer than the workers")
        return most

    def judge(self, request: Any, evidence: int) -> Outcome:
        return Outcome(max(1, float(request)) == evidence, f"up to {counted(evidence, 'shard')} in a map")

    def failures(self, request: Any, evidence: int) -> Iterable[Failure]:
        yield Failure("more workers", evidence + 1, evidence)


class FileRead(Check[list[seen.Read]], frozen=True):
    """The run opened the file that the key names, or `datasets` loaded it."""

    id = "file_read"
    rules_out = "Data that was loaded from another file than the one that is named."
    cannot_see = "What was done with the content, and files that native code opens."
    next_step = "Pass the configured path to the code that loads the data."

    def gather(self, sources: Sources) -> list[seen.Read]:
        if not isinstance(sources.request, Content) or not sources.request.name:
            raise NotApplicable("it names no file")
        reads = probes.maybe(sources, seen.Read)
        is_data = sources.field.setting in ("train_data", "eval_data")
        if not self.judge(sources.request, reads).agrees and not (
            is_data and any(not read.named for read in reads)
        ):
            raise Unobserved(f"no Python code of the run was seen to open {sources.request.name}")
        return probes.every(sources, seen.Read)

    def judge(self, request: Any, evidence: list[seen.Read]) -> Outcome:
        if any(read.named and read.file == request.name for read in evidence):
            return Outcome(True, f"{request.name} was read")
        return Outcome(
            False, f"data from {listed(dict.fromkeys(r.file for r in evidence if not r.named))} instead"
        )

    def failures(self, request: Any, evidence: list[seen.Read]) -> Iterable[Failure]:
        yield Failure("a run that never read it", request, [])


class ShippedVocabulary(Check[tuple[seen.Vocabulary, seen.Vocabulary]], frozen=True):
    """The tokenizer that ships gives every token of the training tokenizer the same id, and ends with the
    same one."""

    id = "shipped_vocabulary"
    rules_out = (
        "A fresh base tokenizer that is saved, or handed to the trainer, for the one with added tokens."
    )
    cannot_see = "Merges and normalisers, and a tokenizer that has no tokenizer.json."
    next_step = "Save the very tokenizer that encoded the rows."

    def gather(self, sources: Sources) -> tuple[seen.Vocabulary, seen.Vocabulary]:
        files, trained = sources.files, probes.latest(sources, seen.Vocabulary)
        document = files.document("tokenizer.json")
        sources.cite("artifact tokenizer.json")
        own = document["model"]["vocab"]
        ids = dict(own) if isinstance(own, dict) else {piece[0]: index for index, piece in enumerate(own)}
        ids |= {token["content"]: token["id"] for token in document.get("added_tokens", [])}
        end = tokenizer_config(files).get("eos_token")
        end = end.get("content") if isinstance(end, dict) else end
        needed = trained.size + max(
            (t.beyond_vocabulary for t in probes.maybe(sources, seen.Tokens)), default=0
        )
        if trained.size < needed and max(ids.values()) + 1 < needed:
            trained = seen.Vocabulary(needed, "of ids that were fed", trained.end)
        # Tokens that are added after the training take nothing away from it.
        kept = {token: number for token, number in ids.items() if number < trained.size}
        return trained, seen.Vocabulary.of(kept, end or trained.end)

    def judge(self, request: Any, evidence: tuple[seen.Vocabulary, seen.Vocabulary]) -> Outcome:
        trained, shipped = evidence
        if trained.end and shipped.end != trained.end:
            return Outcome(False, f"it ships with {shipped.end} as its end, and trained with {trained.end}")
        same = "the same" if shipped.digest == trained.digest else "other"
        return Outcome(
            same != "other", f"{same} ids for {shipped.size:,} tokens shipped and {trained.size:,} trained"
        )

    def failures(self, request: Any, evidence: tuple[seen.Vocabulary, seen.Vocabulary]) -> Iterable[Failure]:
        yield Failure("another vocabulary", request, (evidence[0], seen.Vocabulary.of({}, evidence[1].end)))
