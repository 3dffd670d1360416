"""A GGUF file, against the model that it was made from."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.chain import Converted
from asrun_schema.values import Content
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.exports.gguf_models import Model, models_in, name_in_gguf
from asrun_verify.values.compare import same
from asrun_verify.values.wording import counted, listed, shown

_ROUNDING = {"F32": 2**-9, "F16": 2**-9, "BF16": 2**-7, "Q8_0": 0.03}
_COARSE = 0.7
"""Of any other type, relative to the values. Unrelated ones are √2 apart."""
_TOO_COARSE = ("IQ1", "IQ2", "TQ", "Q2")


def _models(sources: Sources) -> list[Model]:
    models = models_in(sources.files)
    for model in models:
        sources.cite(f"file {model.path}")
    return models


class Tensors(NamedTuple):
    compared: int
    wrong: list[str]
    missing: list[str]
    damage: str | None = None


class GgufTensors(Check[Tensors], frozen=True):
    """Each matrix of the source is in the GGUF file, with its shape, and begins with its values, to within
    what the type rounds away. Types coarser than Q8_0 are decoded by llama.cpp's `gguf` package, if it is
    installed."""

    id = "gguf_tensors"
    rules_out = "A file that is cut short, lacks a layer or a head, or holds another model."
    cannot_see = (
        "Values past the first 32 of a matrix, a difference that quantising hides, the order of rows, and "
        "tensors that are stacked or named otherwise than Llama's."
    )
    next_step = "Convert again from the folder that was meant, and read the converter's warnings."

    def gather(self, sources: Sources) -> Tensors:
        try:
            models = _models(sources)
        except Unobserved as reason:
            if not any(path.endswith(".gguf") for path in sources.files.damaged):
                raise
            return Tensors(0, [], [], str(reason))
        source = probes.latest(sources, Converted)
        found = [self._of_one(sources, source, model) for model in models]
        return max(found, key=lambda each: len(each.wrong + each.missing))

    def _of_one(self, sources: Sources, source: Converted, model: Model) -> Tensors:
        keeps_names = any(name in model.tensors for name in source.tensors)
        names = {name: name if keeps_names else name_in_gguf(name) for name in source.tensors}
        compared, wrong, absent = 0, [], []
        for name, (shape, values) in source.tensors.items():
            if (own := names[name]) is None or own not in model.tensors:
                is_tied = own == "output.weight" and [v for _, v in source.tensors.values()].count(values) > 1
                absent += [own] if own and not is_tied else []
            elif len(shape) == 2:
                tensor, head = model.tensors[own][1], model.head(sources.files, own)
                is_told = bool(values and head) and not tensor.type.startswith(_TOO_COARSE)
                compared += is_told
                if tensor.shape[1:] != tuple(shape[1:]) or (
                    is_told and not _alike(values, head, tensor.type)
                ):
                    wrong.append(own)
        others = [name for name in model.tensors if name not in names.values() and "rope_f" not in name]
        missing = [name for name in absent if not any(_is_beside(name, other) for other in others)]
        matrices = sum(len(shape) > 1 for shape, _ in source.tensors.values())
        if not wrong and not any(own in model.tensors for own in names.values()):
            raise Unobserved("asrun does not know this architecture's names in GGUF")
        if compared < 0.9 * matrices - 1:
            sources.gap = f"{matrices - compared:,} others could not be decoded or matched"
        return Tensors(compared, wrong, missing)

    def judge(self, request: Any, evidence: Tensors) -> Outcome:
        if evidence.damage:
            return Outcome(False, evidence.damage)
        if evidence.missing:
            return Outcome(False, f"a file without {listed(evidence.missing, 3)}")
        if evidence.wrong:
            return Outcome(False, f"other values or shapes than the source's in {listed(evidence.wrong, 2)}")
        return Outcome(True, f"the source's values in {counted(evidence.compared, 'tensor')}")

    def failures(self, request: Any, evidence: Tensors) -> Iterable[Failure]:
        yield Failure("a file without a layer", request, evidence._replace(missing=["one"]))


def _alike(wanted: list[float], found: list[float], kind: str) -> bool:
    size = min(len(wanted), len(found))
    apart, length = math.dist(wanted[:size], found[:size]), math.hypot(*wanted[:size])
    return apart <= _ROUNDING.get(kind, _COARSE) * length + (1e-6 if kind in _ROUNDING else 0.01)


def _is_beside(name: str, other: str) -> bool:
    """Whether a tensor with no known source lies in the same layer, and so may be this one."""
    return name.split(".")[:2] == other.split(".")[:2] if name.startswith("blk.") else "blk." not in other


class GgufQuantization(Check[list[Counter[str]]], frozen=True):
    """At least a third of the matrices that can take the type that was asked for have it. A mix such as
    Q4_K_M gives some a finer one, and rows that do not divide into its blocks get another."""

    id = "gguf_quantization"
    rules_out = "A file that was left in 16 bits, or quantised to another type than its command says."
    cannot_see = "The difference between the S, M and L mixes of one type."
    next_step = "Quantise again, and check which argument the tool takes the type from."

    def gather(self, sources: Sources) -> list[Counter[str]]:
        asked = str(sources.request).upper()
        block = 1 if asked in ("F32", "F16", "BF16") else 32 if asked[-2:] in ("_0", "_1", "NL") else 256
        found = [
            Counter(
                t.type for _, t in model.tensors.values() if len(t.shape) > 1 and t.shape[-1] % block == 0
            )
            for model in _models(sources)
        ]
        if not any(found):
            raise NeverReached(f"no matrix has rows that divide into blocks of {block}")
        return found

    def judge(self, request: Any, evidence: list[Counter[str]]) -> Outcome:
        asked = str(request).upper()
        family = "IQ" if asked.startswith("IQ") else asked[:4]

        def share(types: Counter[str]) -> float:
            return sum(n for kind, n in types.items() if kind.startswith(family)) / max(1, types.total())

        best = max(evidence, key=share)
        return Outcome(
            share(best) >= 1 / 3, listed(f"{n:,} matrices in {kind}" for kind, n in best.most_common())
        )

    def failures(self, request: Any, evidence: list[Counter[str]]) -> Iterable[Failure]:
        yield Failure("another type", request, [Counter(["F64"])])


class GgufTemplate(Check[list[str | None]], frozen=True):
    """The GGUF file has the chat template that was named, or else that of its source."""

    id = "gguf_template"
    rules_out = "A model that llama.cpp will prompt in another format, or with its fallback."
    cannot_see = "A template that the server is started with."
    next_step = "Put the trained template into the source's tokenizer, and convert again."

    def gather(self, sources: Sources) -> list[str | None]:
        if sources.request is None:
            raise NotApplicable("the source has no chat template")
        return [model.values.get("tokenizer.chat_template") for model in _models(sources)]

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
        return [[model.values[key] for key in keys if key in model.values] for model in _models(sources)]

    def judge(self, request: Any, evidence: list[list[int]]) -> Outcome:
        ends = next((each for each in evidence if request not in each), evidence[0])
        return Outcome(
            request in ends, f"the end tokens {shown(ends)}" if ends else "a file with no end token"
        )

    def failures(self, request: Any, evidence: list[list[int]]) -> Iterable[Failure]:
        yield Failure("a file with no end token", request, [[]])
