"""Describes a file that a trial wrote: it holds tensors, text, or both, as a checkpoint does."""

import hashlib
import os
import pickletools
import re
import zipfile
from contextlib import suppress
from typing import BinaryIO

from asrun.ablate.messages import Written

_LONGEST_TEXT = 1 << 20
_BYPRODUCT = re.compile(
    r"\.(pyc|lock|arrow|db|wandb)$|/(dataset_info|state)\.json$|^/dev/|/(torchelastic_|torchinductor_|pymp-)|tfevents"
    r"|/\.(nv|triton|asrun/|hydra/|cache/(?!huggingface))|/provenance/"
)
"""Files that libraries keep for themselves. The rows of a `datasets` cache are compared in memory."""
_VALUES = ("INT", "LONG", "FLOAT", "UNICODE", "STRING")


def describe(path: str, first_step: int) -> Written | None:
    if _BYPRODUCT.search(path):
        return None
    written = Written(path, "", os.stat(path).st_mtime_ns >= first_step)
    with open(path, "rb") as file:
        if zipfile.is_zipfile(file) and _read_archive(file, written):
            return written
        file.seek(0)
        head = file.read(_LONGEST_TEXT)
        written.digest = _digest(file, 0)
        if path.endswith(".safetensors") and len(head) > 8:
            end = 8 + int.from_bytes(head[:8], "little")
            written.tensors, written.text = _digest(file, end), _tokens(head[8:end])
        elif b"\0" in head:
            written.tensors = written.digest
        elif len(head) < _LONGEST_TEXT:
            written.text = head.decode("utf-8", "replace")
    return written


def _digest(file: BinaryIO, start: int) -> str:
    digest = hashlib.sha256()
    file.seek(min(start, os.fstat(file.fileno()).st_size))
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()[:16]


def _tokens(header: bytes) -> str:
    """Sort a safetensors header, whose metadata comes in any order and moves the padding."""
    return "\n".join(sorted(re.split(r"[{},]", header.decode("utf-8", "replace").strip())))


def _read_archive(file: BinaryIO, written: Written) -> bool:
    """Describe an archive of torch or numpy, less its own name and times. Returns False for any other."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        arrays = [each for each in entries if re.search(r"/data/\d+$|\.npy$", each.filename)]
        sums = repr([(each.CRC, each.file_size) for each in arrays]).encode()
        written.digest = hashlib.sha256(sums).hexdigest()[:16]
        written.tensors = written.digest if arrays else None
        pickles = [each for each in entries if each.filename.endswith("/data.pkl")]
        written.text = "\n".join(_values_in(archive.read(each)) or "" for each in pickles)
        return bool(arrays or pickles)
    return False


def _values_in(pickled: bytes) -> str | None:
    """List a pickle's plain values on one line, without unpickling it."""
    words = []
    with suppress(ValueError):
        for operation, value, _ in pickletools.genops(pickled):
            if operation.name in ("NEWTRUE", "NEWFALSE"):
                words.append(operation.name[3:].title())
            elif any(kind in operation.name for kind in _VALUES):
                words.append(str(value))
            elif isinstance(value, (bytes, bytearray)):
                words.append(hashlib.sha256(value).hexdigest()[:16])
        return " ".join(words).encode("utf-8", "replace").decode()
    return None
