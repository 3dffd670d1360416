"""Digests the values that stand for their content: paths, and arrays too large to write down."""

import codecs
import hashlib
import math
import os
from pathlib import Path
from typing import Any

from asrun.recorder.stamps import opaque
from asrun_schema.values import Content
from asrun_verify.errors import CannotJudge, Unreadable
from asrun_verify.readers.text import decode
from asrun_verify.values.plain_data import MOST_ITEMS, plain_data, publishable

_LARGEST_TEXT = 1 << 20


def recordable(value: Any, name: str = "", is_compared: bool = True) -> Any:
    """Convert a value that was handed to the library. Raises `OSError` for a path that cannot be read."""
    if isinstance(value, os.PathLike):
        return content_of(Path(value))
    if isinstance(shape := getattr(value, "shape", None), tuple) and math.prod(shape) > MOST_ITEMS:
        data = tensor_bytes(value) if hasattr(value, "detach") else value.tobytes()
        return Content(hashlib.sha256(data).hexdigest(), len(data))
    return plain_data(value, name, is_compared)


def tensor_bytes(tensor: Any) -> memoryview:
    import torch

    return memoryview(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())


def inode_of(path: Path) -> str:
    status = path.stat()
    return opaque(status.st_dev, status.st_ino)


def content_of(path: Path) -> Content:
    name, inode = publishable(path.name), inode_of(path)
    if path.is_dir():
        return _folder(path, name, inode)
    if not path.is_file():
        raise OSError(0, "not a regular file")
    digest, size, first = hashlib.sha256(), 0, b""
    with open(path, "rb") as file:
        while block := file.read(_LARGEST_TEXT):
            digest.update(block)
            size, first = size + len(block), first or block
    as_text = _text_digest(first) if size == len(first) else None
    return Content(digest.hexdigest(), size, name, None if as_text == digest.hexdigest() else as_text, inode)


def _text_digest(data: bytes) -> str | None:
    try:
        return Content.of_text(decode(data)).sha256
    except Unreadable:
        return None


def digest_with_lf(path: Path) -> str:
    """Return the digest of a file or a folder, as if its texts had been checked out with LF line ends and no
    BOM.
    """
    if path.is_dir():
        from asrun_verify.record.file_roles import artifact_id, role_of
        from asrun_verify.storage.tree import LocalTree

        return artifact_id(
            (each, digest_with_lf(path / each), role_of(each)) for each in LocalTree(path).sizes
        )
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        is_text = b"\0" not in file.peek(_LARGEST_TEXT)
        if is_text and file.peek(3).startswith(codecs.BOM_UTF8):
            file.read(3)
        while block := file.read(_LARGEST_TEXT):
            block += file.read(1) if block.endswith(b"\r") else b""
            digest.update(block.replace(b"\r\n", b"\n") if is_text else block)
    return digest.hexdigest()


def _folder(path: Path, name: str, inode: str) -> Content:
    from asrun_verify.record.seal import take_seal
    from asrun_verify.storage.scan import Scanner
    from asrun_verify.storage.tree import LocalTree

    try:
        seal = take_seal(Scanner(LocalTree(path)), shipped_only=True)
    except CannotJudge as error:
        raise OSError(0, str(error)) from None
    return Content(seal.artifact_id, sum(file.size for file in seal.files), name, inode=inode)
