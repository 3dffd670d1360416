"""Checks a GGUF file's quantisation, chat template and end tokens."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from asrun_schema.values import Content
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable
from asrun_verify.topics.exports.gguf_models import cited_models
from asrun_verify.values.compare import same
from asrun_verify.values.wording import listed, shown


class GgufQuantization(Check[list[Counter[str]]], frozen=True):
    """At least a third of the matrices that can take the configured type have it. A mix such as
    Q4_K_M gives some a finer one, and rows that do not divide into its blocks get another."""

    id = "gguf_quantization"
    rules_out = "A file that was left in 16 bits, or quantised to another type than its command says."
    cannot_see = "The difference between the S, M and L mixes of one type."
    next_step = "Quantise again, and check which argument the tool takes the type from."

    def gather(self, sources: Sources) -> list[Counter[str]]:
        """Count by type, in each model, the matrices whose rows divide into the configured type's blocks."""
        configured = str(sources.request).upper()
        block = (
            1
            if configured in ("F32", "F16", "BF16")
            else 32
            if configured[-2:] in ("_0", "_1", "NL")
            else 256
        )
        found = [
            Counter(
                t.type for _, t in model.tensors.values() if len(t.shape) > 1 and t.shape[-1] % block == 0
            )
            for model in cited_models(sources)
        ]
        if not any(found):
            raise NeverReached(f"no matrix has rows that divide into blocks of {block}")
        return found

    def judge(self, request: Any, evidence: list[Counter[str]]) -> Outcome:
        configured = str(request).upper()
        family = "IQ" if configured.startswith("IQ") else configured[:4]

        def share(types: Counter[str]) -> float:
            return sum(n for kind, n in types.items() if kind.startswith(family)) / max(1, types.total())

        best = max(evidence, key=share)
        return Outcome(
            share(best) >= 1 / 3, listed(f"{n:,} matrices in {kind}" for kind, n in best.most_common())
        )

    def failures(self, request: Any, evidence: list[Counter[str]]) -> Iterable[Failure]:
        other = "F32" if str(request).upper() == "F16" else "F16"
        left = [Counter({other: types.total()}) for types in evidence]
        yield Failure(f"a file that was left in {other}", request, left)


class GgufTemplate(Check[list[str | None]], frozen=True):
    """The GGUF file has the chat template that was named, or else that of its source."""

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
    """The GGUF file ends a text or a turn at the source tokenizer's end token."""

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
