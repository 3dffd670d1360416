"""Decides from a GGUF file's measurements which tensors are wrong, and which could not be judged."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from asrun_schema.probe_evidence.exports import ConvertedFile, ConvertedTensor
from asrun_verify.tensors.gguf.limits import limits_of
from asrun_verify.values.wording import counted, listed

PLAIN_TYPES = ("F64", "F32", "F16", "BF16", "I8", "I16", "I32", "I64")
_UNRELATED = 0.3
"""A tensor that is further than this from its source is no damaged or differently trained copy of it."""
_ORDER_OR_VALUE = {"paired", "regrouped", "plus one", "exponent", "reshaped"}


class _Convention(NamedTuple):
    """What llama.cpp's own code for an architecture expects to have been done to the tensors."""

    pairs_rotary_rows: bool = False
    adds_one_to_norms: bool = False


_CONVENTIONS = {
    "llama": _Convention(pairs_rotary_rows=True),
    **dict.fromkeys(("gemma", "gemma2", "gemma3"), _Convention(adds_one_to_norms=True)),
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "phi3"), _Convention()),
}
"""The content shows what was done in any architecture. In these, it is also known whether that was right."""


def fits(tensor: ConvertedTensor, file: ConvertedFile) -> bool:
    """Tell whether a tensor was compared, and all of it is within its type's rounding of its source."""
    if tensor.match != "compared":
        return tensor.match == "copied"
    found, limits = tensor.distances, limits_of(tensor.type, file.has_importance_matrix)
    if found.wrong or found.broken or limits is None:
        return tensor.type in PLAIN_TYPES and not (found.wrong or found.broken)
    return found.whole <= limits.whole and found.block <= limits.block and found.element <= limits.element


def _is_unmeasured(tensor: ConvertedTensor) -> bool:
    """Tell whether nothing is known against a tensor whose type cannot be decoded, or has no limits."""
    has_limits = tensor.type in PLAIN_TYPES or limits_of(tensor.type) is not None
    is_sound = not (tensor.distances.broken or tensor.distances.wrong)
    return tensor.match == "undecoded" or (tensor.match == "compared" and is_sound and not has_limits)


def _misfits(file: ConvertedFile) -> list[ConvertedTensor]:
    return [t for t in file.tensors if not (fits(t, file) or _is_unmeasured(t) or t.match == "unmatched")]


def _role(tensor: ConvertedTensor) -> str:
    return re.sub(r"blk\.\d+\.", "blk.", tensor.name)


def _transformed(file: ConvertedFile) -> list[ConvertedTensor]:
    """List the misfits that a converter may have transformed in a way that asrun does not know.

    A converter treats a tensor alike in every layer, and leaves most matrices as they are. A quantiser
    transforms nothing, and what the converter does to the common architectures is known.
    """
    misfits = _misfits(file)
    if (
        file.architecture in _CONVENTIONS
        or file.source.endswith(".gguf")
        or 2 * len(misfits) > len(file.tensors)
    ):
        return []
    is_foreign = [
        each
        for each in misfits
        if each.match == "misshapen"
        or (each.match == "compared" and each.distances.whole > _UNRELATED and not each.distances.broken)
    ]
    every, foreign = Counter(map(_role, file.tensors)), Counter(map(_role, is_foreign))
    return [each for each in is_foreign if foreign[_role(each)] == every[_role(each)] and "blk." in each.name]


def fault_of(file: ConvertedFile) -> str | None:
    """Say what is wrong with a file's tensors, if anything is."""
    if file.lost:
        return f"a file without {listed(file.lost, 3)}"
    excused = {tensor.name for tensor in _transformed(file)}
    wrong = [tensor for tensor in _misfits(file) if tensor.name not in excused]
    for title, names in (
        ("another tensor's values", [each.name for each in wrong if each.match == "misplaced"]),
        (
            f"a shape that {file.source} cannot give",
            [each.name for each in wrong if each.match == "misshapen"],
        ),
        ("zeros, NaN or infinities", [each.name for each in wrong if each.distances.broken]),
        (f"values beyond rounding of {file.source}", [each.name for each in wrong]),
    ):
        if names:
            return f"{title} in {listed(names, 2)}"
    if file.scales and abs(file.scales[1] - file.scales[0]) > 1e-4 * abs(file.scales[0]):
        return "an adapter that llama.cpp scales by {1:g}, and that trained with {0:g}".format(*file.scales)
    return next(_against_convention(file), None) or next(_unlike_other_layers(file), None)


def _arranged(file: ConvertedFile) -> list[ConvertedTensor]:
    return [tensor for tensor in file.tensors if tensor.changes is not None and fits(tensor, file)]


def _against_convention(file: ConvertedFile) -> Iterator[str]:
    convention = _CONVENTIONS.get(file.architecture)
    if not (convention and file.is_loadable) or file.source.endswith(".gguf"):
        return
    for tensor in _arranged(file):
        done, needed = _ORDER_OR_VALUE.intersection(tensor.changes or []), set()
        if convention.adds_one_to_norms and tensor.name.endswith("norm.weight"):
            needed = {"plus one"}
        elif convention.pairs_rotary_rows and re.search(r"attn_[qk]\.(?!.*lora_a)", tensor.name):
            needed = {"paired"}
        if "transposed" in (tensor.changes or []) and not re.search("_exps|embd.*lora", tensor.name):
            done.add("transposed")
        if done != needed:
            need = f"llama.cpp's {file.architecture} needs it {_words(needed)}"
            yield f"{tensor.name} {_words(done)}, where {need}"


def _unlike_other_layers(file: ConvertedFile) -> Iterator[str]:
    by_role: dict[str, list[ConvertedTensor]] = defaultdict(list)
    for tensor in _arranged(file):
        by_role[_role(tensor)].append(tensor)
    for first, *others in by_role.values():
        for other in (each for each in others if each.changes != first.changes):
            ways = (f"{each.name} {_words(each.changes or [])}" for each in (first, other))
            yield "layers that were converted differently: " + ", but ".join(ways)


def _words(changes: Iterable[str]) -> str:
    spelled = {"paired": "with its rotary halves interleaved", "exponent": "as an exponential"}
    return " and ".join(spelled.get(each, each) for each in sorted(changes)) or "as it is in the source"


def gaps_of(file: ConvertedFile) -> Iterator[str]:
    """Say what could not be judged in a file that has no fault."""
    if types := sorted({tensor.type for tensor in file.tensors if _is_unmeasured(tensor)}):
        yield f"asrun or the installed `gguf` package does not know how to compare {listed(types)}"
    if names := [tensor.name for tensor in _transformed(file)]:
        yield f"{listed(names, 2)} may have been transformed in a way that asrun does not know"
    if names := [tensor.name for tensor in file.tensors if tensor.match == "unmatched"]:
        yield f"no source was found for {listed(names, 2)}"
    if file.left_out:
        yield f"no file has {counted(len(file.left_out), 'tensor')} of the source, such as {file.left_out[0]}"
