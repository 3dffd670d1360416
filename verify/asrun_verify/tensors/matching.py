"""Pairs each tensor of a saved model with the one that it should be, by name and then by content."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from asrun_verify.errors import Unobserved
from asrun_verify.tensors.adapted import Expected
from asrun_verify.tensors.adapter_parts import part_of
from asrun_verify.tensors.difference import is_equal
from asrun_verify.tensors.experts import matrices_in
from asrun_verify.tensors.names import Names, indices_of
from asrun_verify.tensors.source import TensorSource
from asrun_verify.tensors.views import Stretch, item_of, slice_of

_GLANCE = 1024
"""How many elements tell a likely counterpart from the others. The pair is then compared in full."""
_WRAPPERS = ("base_model.model.", "_orig_mod.", "module.", ".base_layer.", ".modules_to_save.")


class Piece(NamedTuple):
    """A tensor, or one expert's matrix in it."""

    tensor: TensorSource
    whole: str
    """The name of the tensor that it is, or is cut from."""
    before: TensorSource | None = None
    """The base's values, if an adapter changes it."""


class Matching(NamedTuple):
    """The counterparts in two models, and what is left of each."""

    pairs: list[tuple[Piece, Piece]]
    """The found tensor, and the expected one."""
    extra: dict[str, Piece]
    absent: dict[str, Piece]
    misnamed: list[str]
    """The found tensors that have the right content under a name that a loader would misread."""


def match(found: Mapping[str, TensorSource], expected: Expected) -> Matching:
    """Find each tensor's counterpart. Equal names pair, and among the rest content does."""
    ours = {name: Piece(tensor, name) for name, tensor in found.items()}
    theirs = {name: Piece(each, name, expected.before.get(name)) for name, each in expected.tensors.items()}
    pairs = [(ours.pop(name), theirs.pop(name)) for name in found if name in theirs]
    ours, theirs = _cut_like(ours, theirs), _cut_like(theirs, ours)
    names = Names({name: each.tensor.shape for name, each in theirs.items()})
    renamed = []
    for name in [name for name in ours if not part_of(name)]:
        alike = (each for each in names.in_layer(name, ours[name].tensor.shape) if each in theirs)
        if own := next(
            (each for each in alike if begins_alike(ours[name].tensor, theirs[each].tensor)), None
        ):
            pairs.append((ours.pop(name), theirs.pop(own)))
            renamed.append((own, name))
    for name in [name for name in ours if not part_of(name)]:
        likeliest = names.likeliest(name, ours[name].tensor.shape) or ""
        is_adapted = indices_of(name) and likeliest in theirs and theirs[likeliest].before is not None
        if own := next(
            (each for each in names.same(name) if each in theirs), likeliest if is_adapted else None
        ):
            pairs.append((ours.pop(name), theirs.pop(own)))
    wrapped = [name for own, name in renamed if any(_has(name, each) > _has(own, each) for each in _WRAPPERS)]
    misnamed = dict.fromkeys([*wrapped, *(pair.found_as for pair in names.misplaced(renamed))])
    return Matching(pairs, ours, theirs, list(misnamed))


def _has(name: str, wrapper: str) -> bool:
    return wrapper in name if wrapper.startswith(".") else name.startswith(wrapper)


def begins_alike(found: TensorSource, expected: TensorSource) -> bool:
    """Tell whether two tensors of one shape have the same first elements, to within rounding."""
    with suppress(Unobserved):
        shape = (min(found.size, _GLANCE),)
        return found.shape == expected.shape and is_equal(Stretch(found, shape), Stretch(expected, shape))
    return False


def _cut_like(pieces: dict[str, Piece], others: dict[str, Piece]) -> dict[str, Piece]:
    """Cut each stack of experts into its matrices, where the other model holds them apart."""
    apart = {(indices_of(name), each.tensor.shape) for name, each in others.items()}
    result = {}
    for name, piece in pieces.items():
        shape, words = piece.tensor.shape, matrices_in(name)
        height = shape[1] // len(words) if len(shape) == 3 and shape[1] % len(words) == 0 else 0
        if not (height and shape[0] <= len(others) and ((*indices_of(name), 0), (height, shape[2])) in apart):
            result[name] = piece
            continue
        for index in range(shape[0]):
            for place, word in enumerate(words):
                tensor, before = (
                    each and slice_of(item_of(each, index), place * height, (place + 1) * height)
                    for each in (piece.tensor, piece.before)
                )
                assert tensor
                result[f"{name.rpartition('.')[0]}.{index}.{word}.weight"] = Piece(tensor, name, before)
    return result
