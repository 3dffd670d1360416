"""Checks the chat template that encoded the examples, and the one that is saved."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.chain import Staleness
from asrun_schema.probe_evidence.tokens import Template, TemplateMarkers
from asrun_schema.values import Content
from asrun_verify.artifacts.tokenizer import SavedTemplate, saved_templates, tokenizer_paths
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.compare import as_content, same
from asrun_verify.values.wording import counted, shown


class ShippedTemplate(Check[list[SavedTemplate]], frozen=True):
    """The saved tokenizer has the configured chat template, white space at its ends aside."""

    id = "shipped_template"
    guard = True
    rules_out = "A model that was trained with one template and will be prompted with another."
    cannot_see = "Which template the examples were encoded with."
    next_step = "Set `tokenizer.chat_template` on the tokenizer that is saved."

    def gather(self, sources: Sources) -> list[SavedTemplate]:
        request, directory = sources.request, directory_of(sources)
        is_text = isinstance(request, str) and ("{{" in request or "{%" in request)
        if not (is_text or isinstance(request, Content)):
            raise NotApplicable("the configured value is not the text of a chat template")
        templates = list(saved_templates(directory.files, directory.home).values())
        if not templates and not tokenizer_paths(directory.files, directory.home):
            raise NotApplicable("no tokenizer was saved")
        for template in templates:
            sources.cite(f"file {template.path}")
        return templates

    def judge(self, request: Any, evidence: list[SavedTemplate]) -> Outcome:
        request = request.strip() if isinstance(request, str) else request
        for text, path in evidence:
            if any(same(request, form) for form in (text, text.strip(), text.strip() + "\n")):
                return Outcome(True, f"the same in {path}")
        if not evidence:
            return Outcome(False, "a tokenizer saved with no chat template")
        return Outcome(False, f"{shown(Content.of_text(evidence[0].text))} in {evidence[0].path}")


def _digests(request: Any) -> set[str | None]:
    """Return the digests that the configured template is known by, or raise `NotApplicable`."""
    content = as_content(request)
    if content is None or (isinstance(request, str) and "{" not in request):
        raise NotApplicable("the configured value is not a template's text or file")
    return {content.sha256, content.text_sha256} - {None}


class Renderings(NamedTuple):
    """The chat templates that the run's processes used."""

    rendered: list[Template]
    """The templates that were applied, with one entry for each template in each process."""
    known: list[Template]
    """The templates that were only read, swapped in, or named by a dataset."""

    def of_datasets(self) -> set[str]:
        return {one.sha256 for one in self.known if one.role == "of_a_dataset"}


def _datasets_name_their_own(judged: Judged[Renderings]) -> None:
    others = judged.evidence.of_datasets() - _digests(judged.sources.request)
    if all(one.sha256 in others for one in judged.evidence.rendered):
        raise Unobserved(f"{judged.outcome.observed}, but each dataset names a template of its own")


class TemplateRendered(Check[Renderings], frozen=True):
    """Every process that encoded examples rendered them with the configured template.

    A template with another digest counts if it renders some fixed conversations to the same text, as the
    variant that TRL swaps in does. If TRL's variant renders differently, that is a warning. Where the
    tokenizer has several templates by name, as one for tool calls, each of them counts.
    """

    id = "template_rendered"
    rules_out = (
        "Workers with a tokenizer of their own, and a tokenizer that is saved with a different template "
        "from the one used in training."
    )
    cannot_see = "Examples that are formatted by hand, or were encoded by another command."
    next_step = "Set the template on the tokenizer that encodes and on the one that is saved."
    is_final = finality.always
    doubts = (_datasets_name_their_own,)

    def gather(self, sources: Sources) -> Renderings:
        _digests(sources.request)
        rendered = [one for one in probes.maybe(sources, Template) if one.role == "rendered"]
        if not rendered:
            trouble = sources.context.record.trouble(Template.name)
            raise Unobserved(trouble or "no process applied a chat template")
        known = [one for one in probes.every(sources, Template) if one.role != "rendered"]
        return Renderings(rendered, known)

    def judge(self, request: Any, evidence: Renderings) -> Outcome:
        digests = _digests(request)
        alike = {one.rendering for one in evidence.known if one.sha256 in digests} - {None}
        swapped = {one.sha256 for one in evidence.known if one.role == "swapped" and alike}
        named = {one.sha256 for one in evidence.known if one.role == "named"}
        digests |= evidence.of_datasets() | (named if named & digests else set())
        other = [one for one in evidence.rendered if one.sha256 not in digests and one.rendering not in alike]
        if wrong := [one for one in other if one.sha256 not in swapped]:
            share = f"{len(wrong)} of {counted(len(evidence.rendered), 'encoding process')}"
            return Outcome(False, f"another template (sha256 {wrong[0].sha256[:12]}) in {share}")
        warning = "TRL trained with a variant of the template that renders differently" if other else None
        return Outcome(True, f"rendered with it in {counted(len(evidence.rendered), 'process')}", warning)

    def failures(self, request: Any, evidence: Renderings) -> Iterable[Failure]:
        stray = Template("another", "another", "rendered")
        yield Failure(
            "a worker with another template", request, evidence._replace(rendered=[*evidence.rendered, stray])
        )


_NO_CONVERSATIONS = "the examples are not conversations in the tokenizer's template"


class MarkedExamples(NamedTuple):
    """The examples that were fed, and how many hold the template's text before an answer."""

    rows: int
    found: int
    was_rendered: bool
    """Whether this launch was seen to apply a template."""
    cut: int
    """Those of the examples without the text that reach the length limit."""
    opened: int | None = None
    """Those that begin with the template's default system prompt, or with none if it has none."""
    without_system: int = 0
    """Those with no system turn, although the template always writes one."""


def _answers_may_be_cut_off(judged: Judged[MarkedExamples]) -> None:
    if judged.evidence.was_rendered and not judged.evidence.found:
        raise NotApplicable(
            "the template was seen being applied, and examples may be truncated before the answer"
        )


def _data_may_be_plain_text(judged: Judged[MarkedExamples]) -> None:
    """Abstain if no example is in a template that the tokenizer merely came with."""
    if judged.sources.field.origin == "default" and not judged.evidence.found:
        raise Unobserved(_NO_CONVERSATIONS)


def _system_turn_may_be_left_out_on_purpose(judged: Judged[MarkedExamples]) -> None:
    """Abstain if only the system turn is missing, under a template that the tokenizer merely came with."""
    is_chosen = judged.sources.field.origin != "default" and not judged.evidence.was_rendered
    if not is_chosen and judged.would_agree(judged.evidence._replace(without_system=0)):
        raise Unobserved(judged.outcome.observed)


def _system_prompt_may_be_another_templates(judged: Judged[MarkedExamples]) -> None:
    """Abstain if no example shows the template's own opening, and nothing saw it being applied."""
    if judged.evidence.opened == 0 and not judged.evidence.was_rendered:
        prepared = {each for stamp in probes.maybe(judged.sources, Staleness) for each in stamp.templates}
        if prepared.isdisjoint(_digests(judged.sources.request)):
            raise Unobserved(
                "no example begins as the template does by default, so their system prompt may be the "
                "data's own or another template's"
            )


def _some_may_be_in_another_format(judged: Judged[MarkedExamples]) -> None:
    rows, found, was_rendered, cut, *_ = judged.evidence
    if rows > found + cut and not was_rendered:
        raise Unobserved(f"{judged.outcome.observed}, and may be plain text or in another template")


class TemplateInRows(CountsFlaws[MarkedExamples], frozen=True):
    """Examples that this launch did not render hold the text that the configured template puts before an
    answer. Only those that were cut at the length limit may lack it. Some must also begin as the
    template does, with its default system prompt if it has one."""

    id = "template_in_rows"
    tolerated = 0.9
    noted = 0.9
    rules_out = "Examples that were encoded earlier under another template, or with another tokenizer."
    cannot_see = "Templates that differ only after an answer, or in the turns of tools."
    next_step = "Encode the examples again with the configured template and this tokenizer."
    is_final = finality.if_fair_sample_all_flawed
    excuses = (_answers_may_be_cut_off, _data_may_be_plain_text, _system_turn_may_be_left_out_on_purpose)
    doubts = (_some_may_be_in_another_format, _system_prompt_may_be_another_templates)

    def gather(self, sources: Sources) -> MarkedExamples:
        digests = _digests(sources.request)
        markers = [one for one in probes.every(sources, TemplateMarkers) if one.sha256 in digests]
        was_rendered = any(one.role == "rendered" for one in probes.maybe(sources, Template))
        if not (rows := sum(one.rows for one in markers)):
            raise Unobserved(_NO_CONVERSATIONS)
        if was_rendered and sources.field.origin == "default":
            raise NotApplicable("nothing is configured, and the template was seen being applied")
        found, cut = sum(one.found for one in markers), sum(one.cut for one in markers)
        sought = [one.opened for one in markers if one.opened is not None]
        opened, without_system = sum(sought) if sought else None, sum(one.without_system for one in markers)
        return MarkedExamples(rows, found, was_rendered, cut, opened, without_system)

    def count(self, request: Any, evidence: MarkedExamples) -> Fraction:
        rows, found, *_ = evidence
        if evidence.without_system > rows - found:
            return Fraction(
                evidence.without_system, rows, "examples lack the template's default system prompt"
            )
        return Fraction(rows - found, rows, "examples lack the template's text before an answer")

    def failures(self, request: Any, evidence: MarkedExamples) -> Iterable[Failure]:
        yield Failure("examples in another format", request, evidence._replace(found=0, without_system=0))
