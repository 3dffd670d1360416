"""Checks that rows loaded from disk, with their text beside their ids, still decode to that text."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Probe
from asrun.instrument.session import SESSION
from asrun.probes.data.data_sources import DatasetLoads
from asrun_schema.probe_evidence.sources import OwnTexts

_TEXT_COLUMN = re.compile(r"text|sentence\d?|messages|conversations?|prompt|completion|instruction|output")
_ROWS = 16
_WORD = re.compile(r"[a-z]{2,}")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _strings(item)


def _word_pairs(text: str) -> set[tuple[str, str]]:
    words = _WORD.findall(text.lower())
    return set(pairwise(words))


class OwnTextProbe(Probe):
    """Compares the pairs of neighbouring words in the first rows' texts with those of their decoded ids.

    Truncation, templates and normalisers all keep most pairs. Another vocabulary keeps none.
    """

    evidence = (OwnTexts,)

    def on_step(self) -> None:
        training = self.training
        training.stop_sending(self.on_step)
        if not SESSION.watcher(DatasetLoads).from_disk or training.tokenizer is None:
            return
        dataset = training.dataset() or (training.loader and training.loader.dataset())
        columns = getattr(dataset, "column_names", None) or []
        texts = list(filter(_TEXT_COLUMN.fullmatch, columns))
        if not texts or "input_ids" not in columns or not hasattr(dataset, "cache_files"):
            return
        seen = OwnTexts(0, 0)
        for row in dataset.with_format(None).take(min(_ROWS, len(dataset))):
            own = {pair for text in _strings([row[name] for name in texts]) for pair in _word_pairs(text)}
            fed = _word_pairs(training.tokenizer.decode(row["input_ids"], skip_special_tokens=True))
            if min(len(own), len(fed)) >= 4:
                seen.rows += 1
                seen.differing += len(own & fed) < min(len(own), len(fed)) / 5
        emit(seen, "the rows loaded from disk")
