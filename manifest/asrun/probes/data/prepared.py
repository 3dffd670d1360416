"""Data that was encoded earlier and loaded from disk, held against what this run would encode."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from asrun.instrument.evidence import emit, evidence_missing
from asrun.probes.data.dataset_cache import aside
from asrun_schema.probe_evidence.sources import EncodedAgain
from asrun_verify.values.plain_data import publishable

_EXAMPLES_A_FILE = 24
_MOST_FILES = 16
_LARGEST_READ_WHOLE = 64 << 20
_FIRST_RECORDS = 2000
_MOST_TOKENS_SEARCHED = 500_000_000
Example = tuple[bytes, bytes]
"""Its ids and its labels."""


class DataFile(NamedTuple):
    name: str
    """As the user names it."""
    path: str
    encode: Callable[[Any], dict[str, list[Any]]]
    """From a `Dataset` of its records to token columns, as this run is configured."""
    first: int | None = None
    """How many of its records the run takes."""
    whole: bool = True
    """Whether the prepared data is meant to hold each of those once."""


def compare(files: Sequence[DataFile], prepared: Sequence[Any]) -> None:
    """`prepared` are the splits that were loaded."""
    with aside(), _no_logging():
        encoded = [(file, *_encoded(file)) for file in files[:_MOST_FILES]]
    for file, column, examples, in_file in encoded:
        if not examples:
            evidence_missing([EncodedAgain], f"{publishable(file.name)} could not be encoded again")
            continue
        found, texts, searched_all = _search({ids for ids, _ in examples}, column, prepared)
        missing = sum(ids not in found for ids, _ in examples)
        others = sum(ids in found and labels not in found[ids] for ids, labels in examples)
        name, whole = publishable(file.name), file.whole and searched_all
        emit(EncodedAgain(name, len(examples), missing, others, whole, in_file, texts), "the prepared data")


@contextmanager
def _no_logging() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)


def _records(path: str) -> tuple[list[dict[str, Any]], bool]:
    """The records of a local file, or its first ones, and whether those are all."""
    if not os.path.isfile(path) or not path.endswith((".json", ".jsonl", ".parquet")):
        return [], False
    is_small = os.path.getsize(path) <= _LARGEST_READ_WHOLE
    if path.endswith(".parquet"):
        from pyarrow.parquet import ParquetFile

        with ParquetFile(path) as table:
            head = next(table.iter_batches(_FIRST_RECORDS)).to_pylist()
            return head, len(head) == table.metadata.num_rows
    with open(path, "rb") as file:
        if file.peek(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
            return (json.load(file), True) if is_small else ([], False)
        lines = islice(filter(bytes.strip, file), None if is_small else _FIRST_RECORDS)
        return list(map(json.loads, lines)), is_small


def _encoded(file: DataFile) -> tuple[str, list[Example], int | None]:
    """Twice, so that an encoding which is random is not taken for a stale one."""
    from datasets import Dataset

    records, are_all = _records(file.path)
    records = records[: file.first]
    chosen = records[:: -(-len(records) // _EXAMPLES_A_FILE) or 1]
    table = {key: [each.get(key) for each in chosen] for key in dict.fromkeys(k for r in chosen for k in r)}
    first, second = (dict(file.encode(Dataset.from_dict(table))) if chosen else {} for _ in range(2))
    column = next((name for name in first if name.endswith("input_ids")), "")
    labels = column.replace("input_ids", "labels")
    if not column or any(first.get(name) != second.get(name) for name in (column, labels)):
        return "", [], None
    pairs = zip(first[column], first.get(labels) or first[column], strict=True)
    in_file = len(records) if are_all or len(records) == file.first else None
    return column, [(_bytes(ids), _bytes(kept)) for ids, kept in pairs], in_file


def _bytes(ids: Any) -> bytes:
    return np.asarray(ids, np.int32).tobytes()


def _search(
    wanted: set[bytes], column: str, splits: Sequence[Any]
) -> tuple[dict[bytes, set[bytes]], int, bool]:
    """The labels of each wanted text that is there, the number of texts, and whether all were searched."""
    found: dict[bytes, set[bytes]] = {}
    lengths, texts, tokens = [len(ids) // 4 for ids in wanted], 0, 0
    for rows in (rows for split in splits for rows in split.data.table.to_batches(1000)):
        if tokens > _MOST_TOKENS_SEARCHED:
            return found, texts, False
        if column not in rows.schema.names or not len(rows):
            continue
        ids, starts, ends = _texts(rows, column)
        name = column.replace("input_ids", "labels")
        labels = rows[name].flatten().to_numpy() if name in rows.schema.names else ids
        texts, tokens = texts + int((ends - starts > 1).sum()), tokens + len(ids)
        for index in np.flatnonzero(np.isin(ends - starts, lengths)):
            if (text := _bytes(ids[starts[index] : ends[index]])) in wanted:
                found.setdefault(text, set()).add(_bytes(labels[starts[index] : ends[index]]))
    return found, texts, True


def _texts(rows: Any, column: str) -> tuple[Any, Any, Any]:
    """All the ids, and where each text starts and ends. In a packed row the position ids start again."""
    ids = rows[column].flatten().to_numpy()
    starts = np.cumsum([0, *rows[column].value_lengths().to_pylist()[:-1]])
    if column == "input_ids" and "position_ids" in rows.schema.names:
        starts = np.union1d(starts, np.flatnonzero(rows["position_ids"].flatten().to_numpy() == 0))
    return ids, starts, np.append(starts[1:], len(ids))
