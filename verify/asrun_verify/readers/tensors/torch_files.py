"""Reads what `torch.save` wrote, as plain data whose tensors are places in the file."""

import io
import math
import struct
from typing import Any, BinaryIO, NamedTuple

import msgspec

from asrun_verify.errors import Damaged, Unreadable
from asrun_verify.readers.tensors.pickles import LARGEST_PICKLE, Call, Symbol, plain, read_pickle
from asrun_verify.readers.tensors.safetensors import ITEM_BYTES, Tensor
from asrun_verify.readers.text import refuse_pointer

LARGEST_DIRECTORY = 32 << 20
"""Of a zip: room for some 400,000 members."""
_DTYPES = {
    "Double": "F64",
    "Float": "F32",
    "Half": "F16",
    "BFloat16": "BF16",
    "Long": "I64",
    "Int": "I32",
    "Short": "I16",
    "Char": "I8",
    "Byte": "U8",
    "Bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_SCALARS = {"F64": "<d", "F32": "<f", "I64": "<q", "I32": "<i"}
_MOST_AXES = 16
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_OTHER_FORMATS = (b"\x93NUMPY", b"\x89HDF", b"GGUF", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"/annex/objects/")


class SavedObject(NamedTuple):
    """Holds what `torch.save` wrote.

    A tensor in it is a `Tensor` with no name, or its value if it is a single number.
    """

    kind: str
    """The name of the saved object's class."""
    value: Any


def read_saved(file: BinaryIO, size: int, strided: bool = False) -> SavedObject:
    """Read what `torch.save` wrote. With `strided`, also locate the tensors that are transposed, sliced or
    channels-last.
    """
    head = file.read(128)
    refuse_pointer(head)
    file.seek(0)
    if head.startswith(b"PK"):
        return _Archive(file, size, strided).read()
    root, end = _read_unzipped(file, size, head)
    storages: dict[str, int] = {}
    saved = _saved(root, lambda call: _unzipped_value(call, storages))
    if (end := end + sum(storages.values())) > size:
        raise Damaged(f"truncated: its tensors need at least {end:,} bytes, and it has {size:,}")
    return saved


def _unzipped_value(call: Call, storages: dict[str, int]) -> Any:
    """Translate a call in the format of torch before 1.6, and note the bytes that its storage takes after the
    pickles: a count, and its elements.
    """
    match call.args:
        case (Call(args=(("storage", Symbol(name=kind), str(key), _, int(count), *_),)), *_):
            storages[key] = 8 + count * ITEM_BYTES[_DTYPES.get(kind.removesuffix("Storage"), "U8")]
    return "<tensor>" if call.name.startswith("_rebuild") else _value(call)


def _read_unzipped(file: BinaryIO, size: int, head: bytes) -> tuple[Any, int]:
    """Return the saved object, and where the pickles end."""
    stream = io.BytesIO(file.read(min(size, LARGEST_PICKLE)))
    try:
        root = read_pickle(stream)
        if (
            root == _LEGACY_MAGIC
        ):  # Before torch 1.6: two pickles describe the system, and a last the storages.
            root = [read_pickle(stream) for _ in range(4)][2]
        return root, stream.tell()
    except Damaged as error:
        is_other_format = head[8:9] == b"{" or head.startswith(_OTHER_FORMATS)
        if is_other_format or (head.startswith(b"\x80") and size > LARGEST_PICKLE):
            raise Unreadable("it is in a format that asrun does not read") from None
        raise error


def read_state(file: BinaryIO, size: int) -> list[Tensor]:
    """Return the named tensors of a saved state dict that lie in row-major order."""
    named = _state_in(read_saved(file, size).value).items()
    return [msgspec.structs.replace(each, name=str(name)) for name, each in named if isinstance(each, Tensor)]


def read_whole_state(file: BinaryIO, size: int) -> dict[str, Tensor | float | None]:
    """Return every tensor of a saved state dict, in whatever order its elements lie.

    One with no axes is given as its number, and one that cannot be read in place as None.
    """
    found: dict[str, Tensor | float | None] = {}
    for name, each in _state_in(read_saved(file, size, strided=True).value).items():
        if isinstance(each, (Tensor, int, float)) or each == "<tensor>":
            found[str(name)] = None if isinstance(each, str) else each
    return found


def _state_in(saved: Any) -> dict[Any, Any]:
    if isinstance(saved, (list, tuple)):
        saved = _nested_states(dict(enumerate(saved))) or None
    state = saved.get("state_dict", _nested_states(saved) or saved) if isinstance(saved, dict) else None
    if not isinstance(state, dict):
        raise Unreadable("it holds no state dict")
    if "<tensor>" in state.values() and not any(isinstance(value, Tensor) for value in state.values()):
        raise Unreadable("its tensors are compressed, or in the format of torch before 1.6")
    return state


def _nested_states(saved: dict[Any, Any]) -> dict[str, Any]:
    """Return the networks of a checkpoint such as `{"model": ..., "optimizer": ..., "step": ...}`."""
    return {
        f"{part}.{name}": value
        for part, state in saved.items()
        if isinstance(state, dict) and any(str(name).endswith("weight") for name in state)
        for name, value in state.items()
    }


def _saved(root: Any, special: Any) -> SavedObject:
    return SavedObject(root.name if isinstance(root, Call) else type(root).__name__, plain(root, special))


def _value(call: Call) -> Any:
    """Return the number that a call stands for, if it makes a NumPy scalar from a dtype and bytes."""
    match call:
        case Call("scalar", (Call(args=("f8" | "f4" | "i8" as code, *_)), Call(args=(str(data), *_)))):
            layout = {"f8": "<d", "f4": "<f", "i8": "<q"}[code]
            if len(data) == struct.calcsize(layout):
                return struct.unpack(layout, data.encode("latin-1", "replace"))[0]
    return None


class _Bounded:
    """Keeps `zipfile` from reading a directory of any size into memory."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.seek, self.tell, self.seekable = file, file.seek, file.tell, file.seekable
        self.most = LARGEST_DIRECTORY

    def read(self, count: int = -1) -> bytes:
        if count > self.most:
            raise Unreadable(f"its zip directory is over the limit of {LARGEST_DIRECTORY:,} bytes")
        return self.file.read(count)


class _Archive:
    def __init__(self, file: BinaryIO, size: int, strided: bool) -> None:
        self.file, self.size, self.strided = file, size, strided
        self.members: dict[str, Any] = {}

    def read(self) -> SavedObject:
        import zipfile
        import zlib

        bounded: Any = _Bounded(self.file)
        try:
            with zipfile.ZipFile(bounded) as archive:
                self.members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
                info = self.members.get("data.pkl")
                if info is None or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise Unreadable("a zip with no data.pkl, so not what torch.save writes")
                if info.file_size > LARGEST_PICKLE:
                    raise Unreadable(f"its pickle is over the limit of {LARGEST_PICKLE:,} bytes")
                bounded.most = LARGEST_PICKLE
                with archive.open(info) as member:
                    data = member.read(info.file_size)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError) as error:
            raise Damaged(f"a truncated or damaged zip: {error}") from None
        return _saved(read_pickle(io.BytesIO(data)), self._special)

    def _special(self, call: Call) -> Any:
        match call:
            case Call("_rebuild_parameter" | "_rebuild_parameter_with_state", (Call() as inner, *_)):
                call = inner
        if not call.name.startswith("_rebuild"):
            return _value(call)
        tensor = self._tensor(call.args)
        if tensor and not tensor.shape and tensor.dtype in _SCALARS:
            self.file.seek(tensor.start)
            return struct.unpack(_SCALARS[tensor.dtype], self.file.read(tensor.end - tensor.start))[0]
        return tensor or "<tensor>"

    def _tensor(self, args: tuple[Any, ...]) -> Tensor | None:
        """Locate a tensor in the file, or return None if it cannot be read in place."""
        if len(args) > _MOST_AXES or any(isinstance(a, (tuple, list)) and len(a) > _MOST_AXES for a in args):
            return None
        match args:
            case (Call(args=((_, Symbol(name=kind), str(key), *_),)), int(at), (*shape,), (*strides,), *rest):
                named = next((one.name for one in rest if isinstance(one, Symbol)), kind)
                dtype, info = _DTYPES.get(named.removesuffix("Storage")), self.members.get(f"data/{key}")
                if dtype and info and not info.compress_type and at >= 0 and _is_layout(shape, strides):
                    own = () if _is_dense(shape, strides) else tuple(strides)
                    base = self._data_start(info.header_offset)
                    start = base + at * ITEM_BYTES[dtype]
                    end = start + _extent(shape, strides) * ITEM_BYTES[dtype]
                    if end <= min(base + info.file_size, self.size) and (self.strided or not own):
                        return Tensor("", dtype, tuple(shape), start, end, own)
        return None

    def _data_start(self, header: int) -> int:
        self.file.seek(min(max(header, 0), self.size) + 26)
        lengths = self.file.read(4)
        return header + 30 + int.from_bytes(lengths[:2], "little") + int.from_bytes(lengths[2:], "little")


def _is_layout(shape: list[Any], strides: list[Any]) -> bool:
    return len(shape) == len(strides) and all(type(n) is int and n >= 0 for n in (*shape, *strides))


def _extent(shape: list[int], strides: list[int]) -> int:
    """Count the elements of the storage from a tensor's first to its last."""
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def _is_dense(shape: list[int], strides: list[int]) -> bool:
    return all(
        shape[axis] <= 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis in range(len(shape))
    )
