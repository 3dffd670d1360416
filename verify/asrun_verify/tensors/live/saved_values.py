"""Takes the checksums of saved tensors: as they are stored, and as they were before a conversion."""

import math
import struct
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from asrun_verify.artifacts.saved_models import Entry
from asrun_verify.readers.tensors.elements import rounded
from asrun_verify.readers.tensors.safetensors import ITEM_BYTES, Tensor
from asrun_verify.storage.checksum import Checksum, checksum_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.live.states import Content
from asrun_verify.tensors.source import StoredTensor

_AT_ONCE = 1 << 20
_BAND_BYTES = 64 << 20
"""The most of a transposed matrix that is held at a time."""
_NUMBERS = {float: {"F32": "<f", "F64": "<d"}, int: {"I64": "<q", "I32": "<i"}}


class SavedValues:
    """One tensor of a saved state dict. Reading it raises `Unobserved` if its file cannot be read."""

    def __init__(self, files: Files, entry: Entry) -> None:
        self.name, self.path, self._value = entry.name, entry.path, entry.value
        is_located = isinstance(entry.value, Tensor) and entry.value.dtype in ITEM_BYTES
        self._stored = (
            StoredTensor(files, entry.path, entry.value)
            if isinstance(entry.value, Tensor) and is_located
            else None
        )
        self.shape = self._stored.shape if self._stored else ()
        self.dtype = self._stored.dtype if self._stored else ""
        """Empty for a plain number, and for a tensor that cannot be read."""
        self.size = math.prod(self.shape)

    @property
    def is_number(self) -> bool:
        """Tell whether it is a single number, which may as well be a loss or a count of steps."""
        return isinstance(self._value, (int, float)) or (self._stored is not None and not self.shape)

    @cached_property
    def contents(self) -> list[Content]:
        """Give its dtype and checksum. A number has lost its dtype in reading, and so has several."""
        if self._stored:
            return [(self.dtype, self._as_stored(self._stored))]
        found = []
        for dtype, layout in _NUMBERS.get(type(self._value), {}).items():
            try:
                found.append((dtype, checksum_of(struct.pack(layout, self._value))))
            except (struct.error, OverflowError):
                continue
        return found

    def _as_stored(self, stored: StoredTensor) -> int:
        tensor, scan = stored.tensor, stored.files.scanner.done.get(stored.path)
        if scan and not scan.problem and not tensor.strides and (tensor.start, tensor.end) in scan.checksums:
            return scan.checksums[tensor.start, tensor.end]
        checksum = Checksum()
        for start, stop in self._ranges():
            checksum.add(stored.stored_bytes(start, stop) or b"", start * ITEM_BYTES[self.dtype])
        return checksum.value

    def rounded_to(self, dtype: str) -> int | None:
        """Return the checksum of a wide tensor's values in a 16-bit dtype, or None if it is not that."""
        if not self._stored or self.dtype != "F32" or dtype not in ("BF16", "F16"):
            return None
        checksum = Checksum()
        for start, stop in self._ranges():
            with np.errstate(all="ignore"):
                values = rounded(self._stored.values(start, stop), dtype)
                bits = (values.view("<u4") >> 16).astype("<u2") if dtype == "BF16" else values.astype("<f2")
            checksum.add(bits.tobytes(), 2 * start)
        return checksum.value

    def transposed(self) -> int | None:
        """Return the checksum that it has with its last two axes swapped."""
        if not self._stored or len(self.shape) < 2:
            return None
        checksum, (height, width), item = Checksum(), self.shape[-2:], ITEM_BYTES[self.dtype]
        band, rows = max(1, _BAND_BYTES // (height * item)), max(1, _AT_ONCE // width)
        for origin in range(0, self.size, height * width):
            for left in range(0, width, band):
                columns = np.empty((min(band, width - left), height), f"<u{item}")
                for top in range(0, height, rows):
                    stop = min(top + rows, height)
                    data = self._stored.stored_bytes(origin + top * width, origin + stop * width) or b""
                    columns[:, top:stop] = (
                        np.frombuffer(data, columns.dtype).reshape(-1, width)[:, left : left + band].T
                    )
                checksum.add(columns.reshape(-1).view(np.uint8).data, (origin + left * height) * item)
        return checksum.value

    def _ranges(self) -> Iterator[tuple[int, int]]:
        return ((start, min(start + _AT_ONCE, self.size)) for start in range(0, self.size, _AT_ONCE))
