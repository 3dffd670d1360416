"""Counts the tokens that carry loss in encoded rows, stored as Arrow, Parquet or JSON lines."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from asrun_verify.errors import Unreadable
from asrun_verify.readers.documents import read_json
from asrun_verify.readers.text import refuse_pointer

IGNORED_LABEL = -100
SUFFIXES = (".arrow", ".parquet", ".jsonl")
_MASKS = ("assistant_masks", "completion_mask", "loss_mask")
_COLUMNS = ("labels", "attention_mask", *_MASKS)
_LONGEST_LINE = 256 << 20


class TokenCounts(msgspec.Struct):
    """Counts the tokens over all rows. A causal model never predicts a row's first token."""

    rows: int = 0
    tokens: int = 0
    supervised: int = 0
    first_supervised: int = 0

    def add(self, other: "TokenCounts") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


def count_tokens(file: BinaryIO, _size: int) -> TokenCounts | None:
    """Count a table's tokens, or return None if it has neither labels nor a mask."""
    head = file.read(128)
    refuse_pointer(head)
    file.seek(0)
    is_arrow = head[:4] in (b"PAR1", b"ARRO", b"\xff\xff\xff\xff")
    tally = TokenCounts()
    for row in _arrow_rows(file, head) if is_arrow else _json_rows(file):
        try:
            kept = _supervised(row)
            if kept is None:
                return None
            tokens = sum(row["attention_mask"]) if row.get("attention_mask") else len(kept)
            first = row["attention_mask"].index(1) if tokens and tokens != len(kept) else 0
        except (TypeError, ValueError, AttributeError, OverflowError):  # Such columns are not masks.
            return None
        tally.add(TokenCounts(bool(tokens), tokens, sum(kept), sum(kept[first : first + 1])))
    return tally if tally.rows else None


def _supervised(row: Any) -> list[bool] | None:
    if not isinstance(row, dict):
        return None
    if row.get("labels") is not None:
        labels = row["labels"]
        numeric = isinstance(labels, list) and all(type(label) is int for label in labels[:1])
        return [label != IGNORED_LABEL for label in labels] if numeric else None
    masks = [row[name] for name in _MASKS if row.get(name) is not None]
    return [all(flags) for flags in zip(*masks, strict=False)] if masks else None


def _json_rows(file: BinaryIO) -> Iterator[Any]:
    for index, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
        try:
            if line.strip():
                yield read_json(line)
        except Unreadable as error:
            raise Unreadable(f"row {index}: {error}") from None


def _arrow_rows(file: BinaryIO, head: bytes) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Unreadable("counting its tokens needs pyarrow: install asrun's `data` extra") from None
    try:
        if head.startswith(b"PAR1"):
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
        elif head.startswith(b"ARRO"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            if not (names := [name for name in _COLUMNS if name in batch.schema.names]):
                return
            wanted = batch.select(names)
            wanted.validate(full=True)  # pyarrow trusts a file's offsets, and would read out of bounds.
            for start in range(0, len(wanted), 256):
                yield from wanted.slice(start, 256).to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise Unreadable(str(error)) from None
