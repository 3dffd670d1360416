"""Checks conversations as they were fed: a template that is known by name, and the turns with loss."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.sources import EncodedAgain
from asrun_schema.probe_evidence.tokens import NamedTemplate, Turns
from asrun_schema.values import Content
from asrun_verify.artifacts.tokenizer import saved_templates
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.data.prepared import used_prepared_data
from asrun_verify.values.wording import counted

_ASKING_ROLES = frozenset(["user", "human"])
_ANSWERING_ROLES = frozenset(["assistant", "gpt", "model"])


def turns_fed(sources: Sources) -> Turns:
    """Add up the turns of the texts that each rank was fed, or raise `Unobserved`."""
    reports = probes.every(sources, Turns)
    return Turns(*(sum(getattr(each, name) for each in reports) for name in Turns.__struct_fields__))


def has_turns(sources: Sources) -> bool:
    """Tell whether most texts are conversations whose turns could be told apart."""
    reports = probes.maybe(sources, Turns)
    texts, answered = sum(each.texts for each in reports), sum(each.with_answer for each in reports)
    return any(each.turns for each in reports) and answered > texts / 2


class FormattedTexts(NamedTuple):
    """The template that the framework encoded with, and how many of the texts are in its format."""

    template: str
    found: int
    texts: int


def _prepared_data_may_have_another_opening(judged: Judged[FormattedTexts]) -> None:
    """Abstain on prepared data that begins otherwise, unless encoding its source again gave the same."""
    sources = judged.sources
    if used_prepared_data(sources) and (turns := turns_fed(sources)).other_opening == turns.texts:
        again = probes.maybe(sources, EncodedAgain)
        if not any(each.examples > each.missing for each in again):
            raise Unobserved(
                f"{judged.outcome.observed}, but none begins as the template does by default, so their "
                "system prompt may be the data's own or another template's"
            )


class TemplateFed(Check[FormattedTexts], frozen=True):
    """The texts that were fed hold the text that the framework's template of that name puts before an
    answer. Data that was prepared earlier must also begin as the template does, or be encoded again."""

    id = "template_fed"
    rules_out = "Examples that were encoded earlier under another template, or with another tokenizer."
    cannot_see = "Templates that differ only after an answer, or in the turns of tools."
    next_step = "Delete the prepared data, so that the examples are encoded with the configured template."
    doubts = (_prepared_data_may_have_another_opening,)

    def gather(self, sources: Sources) -> FormattedTexts:
        if sources.setting("stage") == "pt":
            raise NeverReached("pre-training feeds plain text, and uses no template")
        named, turns = probes.latest(sources, NamedTemplate), turns_fed(sources)
        if turns.texts == turns.cut:
            raise Unobserved("the length limit cut every text before its answer")
        return FormattedTexts(named.template, turns.with_answer, turns.texts - turns.cut)

    def judge(self, request: Any, evidence: FormattedTexts) -> Outcome:
        template, found, texts = evidence
        if template != request:
            return Outcome(False, f"the template {template}")
        return Outcome(found > texts / 2, f"{found:,} of {counted(texts, 'text')} in that format")

    def failures(self, request: Any, evidence: FormattedTexts) -> Iterable[Failure]:
        yield Failure("texts in another format", request, evidence._replace(found=0))


class SavedFormat(NamedTuple):
    """The framework's template, as a probe compared it with the tokenizer's, and where that one is saved."""

    named: NamedTemplate
    path: str | None


class TemplateShips(Check[SavedFormat], frozen=True):
    """The saved tokenizer's chat template puts the same text before an answer as the framework's template.

    Where no tokenizer is saved, the base model's will be used, and one that differs is a warning. So is
    another default system prompt, since a caller may always give the one that was trained with.
    """

    id = "template_ships"
    guard = True
    rules_out = "A model that is trained in one format, and will be prompted in another."
    cannot_see = "Differences after an answer, or in the turns of tools."
    next_step = "Choose the template that the tokenizer has, or replace the tokenizer's before you ship it."

    def gather(self, sources: Sources) -> SavedFormat:
        directory, named = directory_of(sources), probes.latest(sources, NamedTemplate)
        if named.alike is None:
            raise NotApplicable("the tokenizer has no chat template that could be rendered")
        saved = saved_templates(directory.files, directory.home).get("default")
        if saved and Content.of_text(saved.text).sha256 != named.tokenizers:
            raise Unobserved(f"{saved.path} is not the template that the training's tokenizer had")
        return SavedFormat(named, saved.path if saved else None)

    def judge(self, request: Any, evidence: SavedFormat) -> Outcome:
        alike, path = bool(evidence.named.alike), evidence.path
        observed = f"{'the same' if alike else 'another'} format in {path or 'the base tokenizer'}"
        warning = None if alike or path else "the base model's own chat template renders another format"
        if alike and evidence.named.opens_alike is False:
            observed = f"the same text before an answer in {path or 'the base tokenizer'}"
            warning = (
                f"the chat template in {path or 'the base tokenizer'} begins a conversation otherwise than "
                f"{evidence.named.template} does, as with another default system prompt"
            )
        return Outcome(alike or not path, observed, warning)


def _conversations(sources: Sources) -> Turns:
    if not has_turns(sources):
        raise Unobserved("the turns of the texts that were fed could not be told apart")
    return turns_fed(sources)


def _stage_trains_the_last_answer(judged: Judged[Turns]) -> None:
    if not judged.evidence.earlier_with_loss and judged.sources.setting("stage", "sft") != "sft":
        raise NotApplicable("a preference is about the last answer")


class HistoryMasked(Check[Turns], frozen=True):
    """Answers before a conversation's last carry loss if, and only if, the history is not to be masked."""

    id = "history_masked"
    rules_out = "Loss on every answer where only the last was meant, or the reverse."
    cannot_see = "Conversations whose turns cannot be told apart."
    next_step = "Delete the prepared data, so that the examples are encoded with the configured mask."
    excuses = (_stage_trains_the_last_answer,)

    def gather(self, sources: Sources) -> Turns:
        turns = _conversations(sources)
        if not turns.earlier:
            raise NeverReached("no conversation had more than one answer")
        return turns

    def judge(self, request: Any, evidence: Turns) -> Outcome:
        share = evidence.earlier_with_loss / evidence.earlier
        observed = f"loss on {evidence.earlier_with_loss:,} of {counted(evidence.earlier, 'earlier answer')}"
        return Outcome((share < 0.25) == bool(request), observed)


class RolesTrained(Check[Turns], frozen=True):
    """The user's turns and the assistant's carry loss if, and only if, their role is listed."""

    id = "roles_trained"
    rules_out = "A list of roles that was ignored, or that names none which the data has."
    cannot_see = "System and tool turns."
    next_step = "Use the roles' names as they are after mapping, and prepare the data again."

    def gather(self, sources: Sources) -> Turns:
        if sources.setting("train_on_inputs") or not isinstance(sources.request, list):
            raise NeverReached("every turn is to carry loss")
        return _conversations(sources)

    def judge(self, request: Any, evidence: Turns) -> Outcome:
        prompts, answers, turns = evidence.prompts_with_loss, evidence.answers_with_loss, evidence.turns
        agrees = (prompts > turns / 2) != _ASKING_ROLES.isdisjoint(request)
        agrees &= (answers > turns / 4) != _ANSWERING_ROLES.isdisjoint(request) or prompts > turns / 2
        return Outcome(
            agrees, f"loss on {prompts:,} prompts and {answers:,} answers of {counted(turns, 'turn')}"
        )

    def failures(self, request: Any, evidence: Turns) -> Iterable[Failure]:
        other = [*request, "user"] if _ASKING_ROLES.isdisjoint(request) else [*set(request) - _ASKING_ROLES]
        yield Failure("the other choice for the user's turns", other, evidence)
