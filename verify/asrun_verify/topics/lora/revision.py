"""Checks the revision of the base model: the one that was loaded, and the one that a saved adapter names."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.adapter import BaseRevision
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved

_COMMIT = re.compile(r"[0-9a-f]{7,40}")
_ANOTHER = BaseRevision("", "another", "", [], [])


def _is_among(revision: str, known: list[str]) -> bool:
    is_commit = _COMMIT.fullmatch(revision)
    return any(each == revision or (is_commit and each.startswith(revision)) for each in known)


def _has_the_weights(revision: Any, loaded: BaseRevision) -> bool:
    return _is_among(str(revision or "main"), [loaded.revision, *loaded.same_weights])


def _loaded(sources: Sources) -> BaseRevision:
    if not probes.maybe(sources, BaseRevision) and not sources.gap:
        raise NeverReached("the base model was not seen being loaded from the Hub or its cache")
    return probes.latest(sources, BaseRevision)


def _may_be_of_another_repository(judged: Judged[BaseRevision]) -> None:
    """Abstain on a bare `revision` that the model is not known to have: it may be a dataset's."""
    sources = judged.sources
    is_known = _is_among(str(sources.request), judged.evidence.other_weights)
    if not is_known and "model" not in sources.field.name:
        raise Unobserved(f"{judged.outcome.observed}; the key may be about another repository")


class RevisionLoaded(Check[BaseRevision], frozen=True):
    """The base model came from the configured branch, tag or commit, or one with the same weights."""

    id = "revision_loaded"
    rules_out = "A revision that never reached `from_pretrained`, so that the main branch was trained."
    cannot_see = "A branch that has moved on the Hub since it was cached."
    next_step = "Pass `revision` to the model's `from_pretrained`."
    excuses = (_may_be_of_another_repository,)
    is_final = finality.always

    def gather(self, sources: Sources) -> BaseRevision:
        if not sources.request:
            raise NotApplicable("nothing is configured")
        return _loaded(sources)

    def judge(self, request: Any, evidence: BaseRevision) -> Outcome:
        observed = f"the base model was loaded from {evidence.revision} (commit {evidence.commit[:12]})"
        return Outcome(_has_the_weights(request, evidence), observed)

    def failures(self, request: Any, evidence: BaseRevision) -> Iterable[Failure]:
        yield Failure("another revision", request, _ANOTHER)


class AdaptersBase(NamedTuple):
    """The revision of the base that was trained on, and the one that the saved adapter names, if any."""

    loaded: BaseRevision
    named: str | None

    def may_be_the_same(self) -> bool:
        """Tell whether a commit stands against a revision whose weights are unknown, and may be its head."""
        named = self.named or "main"
        is_pinned = _COMMIT.fullmatch(self.loaded.revision) or _COMMIT.fullmatch(named)
        return bool(is_pinned) and not _is_among(named, self.loaded.other_weights)


def _other_revision_was_not_cached(judged: Judged[AdaptersBase]) -> None:
    """Withhold the confirmation. It sets a gap, so that the warning stays."""
    if judged.outcome.warning:
        judged.sources.gap = (
            "only one of the two was on the training machine, so their weights may be the same"
        )


class AdapterRevision(Check[AdaptersBase], frozen=True):
    """The saved adapter names a revision of its base that has the weights which it was trained on.

    One that names none is loaded onto the main branch. Where a commit was trained on, and the main branch was
    not in the cache to be compared with it, that is a warning.
    """

    id = "adapter_revision"
    rules_out = "An adapter that was trained on one revision of its base, and is loaded onto another."
    cannot_see = "What is pushed to the base's repository later."
    next_step = (
        "Give the base's `revision` to the adapter's config as well, as in `LoraConfig(revision=...)`."
    )
    doubts = (_other_revision_was_not_cached,)

    def gather(self, sources: Sources) -> AdaptersBase:
        setting, directory = sources.field.setting, directory_of(sources)
        # One field takes the blame: the base's revision, or else the adapter's, or else the base itself.
        if setting != next(filter(sources.setting, ("revision", "lora.revision")), "base_model"):
            raise NotApplicable("another setting names the revision")
        path = directory.home + "adapter_config.json"
        config = directory.mapping(path)
        if not config or not probes.maybe(sources, BaseRevision):
            raise NotApplicable("no adapter was saved, or its base came from a folder")
        loaded, named = probes.latest(sources, BaseRevision), config.get("revision")
        if config.get("base_model_name_or_path") != loaded.repository:
            raise NotApplicable("the adapter names a folder, or another repository")
        if setting == "base_model" and _has_the_weights(named, loaded):
            raise NotApplicable("no revision is configured")
        sources.cite(f"file {path}")
        return AdaptersBase(loaded, None if named is None else str(named))

    def judge(self, request: Any, evidence: AdaptersBase) -> Outcome:
        loaded, named = evidence
        names = f"names the revision {named}" if named else "names no revision, and so is loaded onto main"
        if _has_the_weights(named, loaded):
            return Outcome(True, f"the adapter {names}, whose weights it was trained on")
        observed = f"the adapter {names}; it was trained on {loaded.revision}"
        may_agree = evidence.may_be_the_same()
        return Outcome(may_agree, observed, observed if may_agree else None)

    def failures(self, request: Any, evidence: AdaptersBase) -> Iterable[Failure]:
        yield Failure("an adapter that forgets its base's revision", request, AdaptersBase(_ANOTHER, None))
