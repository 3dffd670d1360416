"""Compares data that was encoded earlier and loaded from disk with what this run would encode."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from asrun.instrument.batches import Array
from asrun.instrument.evidence import emit, evidence_missing
from asrun.instrument.session import SESSION
from asrun.probes.data.dataset_cache import DatasetCache
from asrun_schema.probe_evidence.sources import EncodedAgain
from asrun_verify.values.plain_data import publishable

_EXAMPLES_A_FILE = 24
_LARGEST_READ_WHOLE = 64 << 20
_FIRST_RECORDS = 2000
_MOST_TOKENS_SEARCHED = 500_000_000


class DataFile(NamedTuple):
    """Describes a file of examples that the run is configured to train on."""

    name: str
    """This is the name that the user gave it."""
    path: str
    encode: Callable[[Any], dict[str, list[Any]]]
    """This turns a `Dataset` of its records into token columns, as this run is configured."""
    first: int | None = None
    """This is how many of its records the run takes, if not all."""
    whole: bool = True
    """This tells whether the prepared data is meant to hold each of those records once."""


class _EncodedExample(NamedTuple):
    """Holds the token ids and the labels of one example, as the bytes of 32-bit integers."""

    ids: bytes
    labels: bytes


class _EncodedFile(NamedTuple):
    """Holds a sample of a data file, as this run would encode it."""

    column: str
    """This is the column of the ids, such as `input_ids` or `chosen_input_ids`."""
    examples: list[_EncodedExample]
    records: int | None
    """This counts the records that the run takes from the file, if they were all read."""


class _PreparedMatches(NamedTuple):
    """Holds what a search of the prepared data found."""

    labels_by_ids: dict[bytes, set[bytes]]
    texts: int
    """This counts the texts that were searched."""
    searched_all: bool


def compare(files: Sequence[DataFile], prepared: Sequence[Any]) -> None:
    """Encode a sample of each file again, and record how much of it the `prepared` splits hold."""
    with SESSION.watcher(DatasetCache).encoding_again(), _no_logging():
        samples = [(file, _encoded(file)) for file in files]
    for file, sample in samples:
        name = publishable(file.name)
        if sample is None or not sample.examples:
            evidence_missing([EncodedAgain], f"{name} could not be encoded again")
            continue
        examples = sample.examples
        matches = _search({each.ids for each in examples}, sample.column, prepared)
        found, whole = matches.labels_by_ids, file.whole and matches.searched_all
        missing = sum(each.ids not in found for each in examples)
        relabelled = sum(each.ids in found and each.labels not in found[each.ids] for each in examples)
        emit(
            EncodedAgain(name, len(examples), missing, relabelled, whole, sample.records, matches.texts),
            "the prepared data",
        )


@contextmanager
def _no_logging() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)


def _records(path: str) -> tuple[list[dict[str, Any]], bool]:
    """Return the records of a local file, or its first ones, and whether those are all."""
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


def _encoded(file: DataFile) -> _EncodedFile | None:
    """Encode a sample of a file's records. Return None if they give no token ids, or random ones.

    They are encoded twice, so that a random encoding is not taken for a stale one.
    """
    from datasets import Dataset

    records, are_all = _records(file.path)
    records = records[: file.first]
    chosen = records[:: -(-len(records) // _EXAMPLES_A_FILE) or 1]
    table = {key: [each.get(key) for each in chosen] for key in dict.fromkeys(k for r in chosen for k in r)}
    first, second = (dict(file.encode(Dataset.from_dict(table))) if chosen else {} for _ in range(2))
    column = next((name for name in first if name.endswith("input_ids")), "")
    labels = column.replace("input_ids", "labels")
    if not column or any(first.get(name) != second.get(name) for name in (column, labels)):
        return None
    pairs = zip(first[column], first.get(labels) or first[column], strict=True)
    in_file = len(records) if are_all or len(records) == file.first else None
    return _EncodedFile(column, [_EncodedExample(_bytes(ids), _bytes(kept)) for ids, kept in pairs], in_file)


def _bytes(ids: Any) -> bytes:
    return np.asarray(ids, np.int32).tobytes()


def _search(wanted: set[bytes], column: str, splits: Sequence[Any]) -> _PreparedMatches:
    """Search the prepared splits for the wanted token ids, and collect the labels that each has there."""
    found: dict[bytes, set[bytes]] = {}
    lengths, texts, tokens = [len(ids) // 4 for ids in wanted], 0, 0
    for rows in (rows for split in splits for rows in split.data.table.to_batches(1000)):
        if tokens > _MOST_TOKENS_SEARCHED:
            return _PreparedMatches(found, texts, searched_all=False)
        if column not in rows.schema.names or not len(rows):
            continue
        ids, starts, ends = _texts(rows, column)
        name = column.replace("input_ids", "labels")
        labels = rows[name].flatten().to_numpy() if name in rows.schema.names else ids
        texts, tokens = texts + int((ends - starts > 1).sum()), tokens + len(ids)
        for index in np.flatnonzero(np.isin(ends - starts, lengths)):
            if (text := _bytes(ids[starts[index] : ends[index]])) in wanted:
                found.setdefault(text, set()).add(_bytes(labels[starts[index] : ends[index]]))
    return _PreparedMatches(found, texts, searched_all=True)


def _texts(rows: Any, column: str) -> tuple[Array, Array, Array]:
    """Return all ids of the rows, and where each text starts and ends in them.

    In a packed row, a text starts wherever the position ids start again.
    """
    ids = rows[column].flatten().to_numpy()
    starts = np.cumsum([0, *rows[column].value_lengths().to_pylist()[:-1]])
    if column == "input_ids" and "position_ids" in rows.schema.names:
        starts = np.union1d(starts, np.flatnonzero(rows["position_ids"].flatten().to_numpy() == 0))
    return ids, starts, np.append(starts[1:], len(ids))
