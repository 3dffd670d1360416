"""Finds the parts of a model: its numbered layers, and what a word such as `backbone` or `llm` stands for."""

import re
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from asrun_schema.probe_evidence.weights import Parameter
from asrun_verify.artifacts.saved_models import plain_name

_BODY = r"backbone|base|base_model|body|trunk|encoder|feature(s|_extractor|_encoder|_net)?|pretrained"
_HEAD = r"(\w*_)?heads?|fc\d?|classifier|pre_classifier|score|cls|pooler|qa_outputs|out(put)?|regressor"
_NAMES_OF_ONE_PART = [
    r"llm?|language(_model|_tower)?|text_model|llama|llm_backbone",
    r"vit|vis(ion|ual)(_(tower|model|encoder|backbone))?|(image|img)_(encoder|tower|model)|vpm",
    r"text(_(encoder|tower|model))?",
    r"audio(_(encoder|tower|model))?|speech_encoder",
    r"aligner|(mm_|multi_modal_|vision_)?projector|mm_mlp_adapter|connector|merger|resampler|mlp1",
    r"(word_|token_|tok_|input_)?emb(ed)?(ding)?s?|embed_(tokens|in)|wte|shared",
    r"feature_(extractor|encoder)",
    r"head|classifier|fc|score|lm_head",
    r"backbone|body|trunk|features",
]
_OFTEN_UNUSED = re.compile(r"pooler|pos(ition)?_?emb|mask_token")


Stack = list[list[Parameter]]
"""The parameters of each layer in a list of numbered layers."""


class ModelPart(NamedTuple):
    """The modules that a word may stand for."""

    places: list[list[Parameter]]
    """The tensors of each module that may be meant."""
    by_name: bool
    """Whether the model has the word itself, and not another word for the same."""

    @property
    def tensors(self) -> list[Parameter]:
        return [tensor for place in self.places for tensor in place]


def is_body(word: str) -> bool:
    """Tell whether the word may mean all of a model but its head."""
    return bool(re.fullmatch(_BODY, word))


def is_in_head(tensor: Parameter) -> bool:
    """Tell whether a tensor belongs to a head, which may lie inside a wrapper but not in a numbered layer."""
    outer = takewhile(lambda module: not module.isdigit(), plain_name(tensor.name).lower().split("."))
    return any(re.fullmatch(_HEAD, module) for module in outer)


def _places(tensors: list[Parameter], pattern: str) -> list[list[Parameter]]:
    """Return the tensors of each of the outermost modules whose names match.

    Deeper ones are left out, because an `encoder` inside a text model is not the model's own.
    """
    places: dict[str, list[Parameter]] = {}
    for tensor in tensors:
        name = f".{plain_name(tensor.name).lower()}."
        if match := re.search(rf"\.({pattern})\.", name):
            places.setdefault(name[: match.end()], []).append(tensor)
    depth = min((place.count(".") for place in places), default=0)
    return [
        found for place, found in places.items() if place.count(".") == depth and len(found) < len(tensors)
    ]


def part_named(word: str, tensors: list[Parameter]) -> ModelPart | None:
    """Find a part by its module's whole name, then by a usual other name, then by a word in its name."""
    own = re.escape(word.lower().strip(".")) + "(ding)?s?"
    others = "|".join(names for names in _NAMES_OF_ONE_PART if re.fullmatch(names, word))
    for pattern in filter(None, (own, others, rf"(\w+_)?{own}\d*(_\w+)?")):
        if places := _places(tensors, pattern):
            return ModelPart(places, pattern == own)
    return None


def was_held(tensor: Parameter) -> bool:
    """Tell whether a tensor stayed because it was not trained.

    In half precision a norm's weights stay although they are trained, so a stepped vector does not count.
    """
    return not tensor.moved and (len(tensor.shape) > 1 or not {"o", "n"} <= set(tensor.role))


def held_tensors(tensors: list[Parameter], word: str = "") -> list[Parameter]:
    """List the tensors that were not trained.

    Those that many models leave unused or fixed, such as a pooler's, count only if `word` may mean them.
    """
    counts_all = re.search("pool|pos|emb|mask", word)
    return [t for t in tensors if was_held(t) and (counts_all or not _OFTEN_UNUSED.search(t.name))]


def stacks_of(tensors: list[Parameter]) -> dict[str, Stack]:
    """Group the numbered layers that have parameters, in order, by the module that lists them."""
    stacks: dict[str, dict[str, list[Parameter]]] = {}
    for tensor in tensors:
        if match := re.search(r"(?:^|\.)(\d{1,9})\.", tensor.name):
            stacks.setdefault(tensor.name[: match.start()], {}).setdefault(match[1], []).append(tensor)
    return {name: [layers[n] for n in sorted(layers, key=int)] for name, layers in stacks.items()}


def modules_of(inside: list[Parameter], every: list[Parameter]) -> set[str]:
    """Name the modules whose parameters are all among `inside`, to find their buffers by."""

    def above(tensors: Iterable[Parameter]) -> set[str]:
        return {t.name[: dot.start()] for t in tensors for dot in re.finditer(r"\.", t.name)}

    names = {tensor.name for tensor in inside}
    return above(inside) - above(tensor for tensor in every if tensor.name not in names)
