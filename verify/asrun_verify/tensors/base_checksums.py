"""Identifies a base model by a checksum of all of each tensor, so that no edit lies outside it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from asrun_schema.probe_evidence.merges import TensorChecksum
from asrun_verify.artifacts.fingerprint import weight_files
from asrun_verify.storage.checksum import Checksum
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.in_parallel import in_parallel
from asrun_verify.tensors.names import Names, indices_of

if TYPE_CHECKING:
    from asrun_verify.tensors.source import TensorSource
Checksums = Mapping[str, TensorChecksum]
_WIDER = ("F64", "F32", "F16")
_AT_ONCE = 1 << 19


def checksums_of(files: Files, like: Checksums | None = None) -> dict[str, TensorChecksum]:
    """Read all of a folder's model and take its checksums. Raises `Unobserved` if it cannot be read.

    Those of the values rounded to bfloat16 are only needed against a copy in another dtype. They are left out
    where the model will be compared with `like`, and that has the same dtype.
    """
    from asrun_verify.tensors.source import tensors_of, tensors_of_file

    tensors = tensors_of(files) or {
        name: each for path in weight_files(files) for name, each in tensors_of_file(files, path).items()
    }

    def of_named(name: str) -> TensorChecksum:
        return _of_tensor(
            tensors[name], not (like and name in like and like[name].dtype == tensors[name].dtype)
        )

    return dict(zip(tensors, in_parallel(of_named, list(tensors)), strict=True))


def _of_tensor(tensor: "TensorSource", also_rounded: bool) -> TensorChecksum:
    from asrun_verify.readers.tensors.elements import decoded, rounded

    own, in_bfloat16, offset = Checksum(), Checksum(), 0
    also_rounded = also_rounded and tensor.dtype in _WIDER
    for start in range(0, tensor.size, _AT_ONCE):
        stop = min(start + _AT_ONCE, tensor.size)
        data = tensor.stored_bytes(start, stop) or tensor.values(start, stop).tobytes()
        own.add(data, offset)
        offset += len(data)
        if also_rounded:
            in_bfloat16.add(
                rounded(decoded(data, tensor.dtype), "BF16").view("<u2")[1::2].tobytes(), 2 * start
            )
    rounded_sum = f"{in_bfloat16.value:x}" if also_rounded else ""
    return TensorChecksum(tensor.dtype, list(tensor.shape), f"{own.value:x}", rounded_sum)


class Agreement(NamedTuple):
    """The tensors of a training's base, sorted by how another model's compare with them."""

    same: list[str]
    different: list[str]
    unknown: list[str]


def agreement(trained_on: Checksums, target: Checksums) -> Agreement:
    """Compare two models' checksums, under whatever names.

    A head or a table that only one of them has is left out. A layer's matrix that only one has is unknown.
    """
    result, names = Agreement([], [], []), Names({name: each.shape for name, each in target.items()})
    paired = set()
    for name, own in trained_on.items():
        if not (others := [name] if name in target else names.same(name)):
            others = [each for each in names.in_layer(name, own.shape) if each not in trained_on]
            others = [each for each in others if _is_same(own, target[each])][:1]
        paired.update(others)
        answers = {_is_same(own, target[each]) for each in others}
        if True in answers:
            result.same.append(name)
        elif answers == {False}:
            result.different.append(name)
        elif answers or _is_of_a_layer(name, own):
            result.unknown.append(name)
    result.unknown.extend(
        name for name, each in target.items() if name not in paired and _is_of_a_layer(name, each)
    )
    return result


def _is_of_a_layer(name: str, tensor: TensorChecksum) -> bool:
    return bool(indices_of(name)) and len(tensor.shape) in (2, 3)


def _is_same(first: TensorChecksum, second: TensorChecksum) -> bool | None:
    """Tell whether two tensors have the same values, or None if their dtypes or sizes leave that open."""
    if first.shape != second.shape:
        return None  # One of them is packed, or has rows for more tokens.
    if first.dtype == second.dtype:
        return first.checksum == second.checksum
    if _in_bfloat16(first) == _in_bfloat16(second) != "":
        return True
    return False if {first.dtype, second.dtype} == {"F32", "BF16"} else None  # float16 rounds in its own way.


def _in_bfloat16(tensor: TensorChecksum) -> str:
    return tensor.checksum if tensor.dtype == "BF16" else tensor.rounded
