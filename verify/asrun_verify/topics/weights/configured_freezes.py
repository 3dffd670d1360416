"""Finds the parameters that the run was configured to leave untrained, in whatever way it did so."""

from collections.abc import Iterator

from asrun_schema.probe_evidence.weights import Parameter
from asrun_schema.values import unpack
from asrun_verify.context.sources import Sources
from asrun_verify.settings.naming.tuning import FreezeRequest, freeze_request
from asrun_verify.topics.weights.model_parts import is_body, is_in_head, part_named, stacks_of


def configured_freezes(sources: Sources) -> dict[str, FreezeRequest]:
    """Return what each key that asks for a freeze is to freeze, by the key's name."""
    found = {each.name: freeze_request(each.name, unpack(each.value)) for each in sources.context.fields}
    return {name: request for name, request in found.items() if request is not None}


def tensors_meant(request: FreezeRequest, tensors: list[Parameter]) -> list[Parameter]:
    """List the tensors that a freeze stands for. There are none if asrun cannot tell which they are."""
    if isinstance(request, int):
        return list(_first_layers(request, tensors))
    return [tensor for word in request for tensor in _part(word, tensors)]


def _part(word: str, tensors: list[Parameter]) -> list[Parameter]:
    if word and (part := part_named(word, tensors)):
        return part.tensors
    body = [tensor for tensor in tensors if not is_in_head(tensor)]
    return body if (not word or is_body(word)) and len(body) < len(tensors) else []


def _first_layers(count: int, tensors: list[Parameter]) -> Iterator[Parameter]:
    """Yield the first layers of each stack, and the embeddings that come before the first stack."""
    stacks = list(stacks_of(tensors).values())
    if stacks:
        yield from tensors[: tensors.index(stacks[0][0][0])]
    yield from (tensor for stack in stacks for layer in stack[:count] for tensor in layer)


def modules_left_frozen(sources: Sources, modules: list[str]) -> list[str]:
    """List those of a model's modules that lie in a part which is configured to be frozen."""
    weights = [Parameter(f"{name}.weight", [], "", "", 0.0, "", "", True) for name in modules]
    requests = (each for each in configured_freezes(sources).values() if not isinstance(each, int))
    parts = (part_named(word, weights) for words in requests for word in words if word)
    return [tensor.name.removesuffix(".weight") for part in parts if part for tensor in part.tensors]
