"""Checks that a GGUF file has a given chat template or end token."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.values import Content
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable
from asrun_verify.topics.exports.gguf_models import cited_models
from asrun_verify.values.compare import same
from asrun_verify.values.wording import shown


class GgufTemplate(Check[list[str | None]], frozen=True):
    """The GGUF file has the chat template that the command names."""

    id = "gguf_template"
    rules_out = "A model that llama.cpp will prompt in another format, or with its fallback."
    cannot_see = "A template that the server is started with."
    next_step = "Put the trained template into the source's tokenizer, and convert again."

    def gather(self, sources: Sources) -> list[str | None]:
        if sources.request is None:
            raise NotApplicable("the source has no chat template")
        return [model.values.get("tokenizer.chat_template") for model in cited_models(sources)]

    def judge(self, request: Any, evidence: list[str | None]) -> Outcome:
        for text in evidence:
            if not isinstance(text, str):
                return Outcome(False, "a file with no chat template")
            if not any(same(request, form) for form in (text, text.strip(), text.strip() + "\n")):
                return Outcome(False, shown(Content.of_text(text)))
        return Outcome(True, "the same template")


class GgufEndTokens(Check[list[list[int]]], frozen=True):
    """The GGUF file ends a text or a turn at the source tokenizer's end token. Only older records have this
    check: `end_tokens_kept` has taken its place."""

    id = "gguf_end_tokens"
    rules_out = "A model that goes on after its answer, because the file names the base model's end token."
    cannot_see = "Tokens that llama.cpp takes for an end by their text, and stop strings of the server."
    next_step = "Make the source's tokenizer, config and generation config agree on it, and convert again."

    def gather(self, sources: Sources) -> list[list[int]]:
        if type(sources.request) is not int:
            raise NotApplicable("the source names no end token")
        keys = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom")]
        return [[model.values[key] for key in keys if key in model.values] for model in cited_models(sources)]

    def judge(self, request: Any, evidence: list[list[int]]) -> Outcome:
        ends = next((each for each in evidence if request not in each), evidence[0])
        return Outcome(
            request in ends, f"the end tokens {shown(ends)}" if ends else "a file with no end token"
        )

    def failures(self, request: Any, evidence: list[list[int]]) -> Iterable[Failure]:
        yield Failure("a file with no end token", request, [[] for _ in evidence])
