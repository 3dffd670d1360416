"""Watches the `datasets` library: what is loaded, how it is mixed and split, and what is kept on disk."""

import os
from collections import Counter
from collections.abc import Mapping, Sized
from pathlib import PurePath
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from asrun.instrument.evidence import emit, evidence_missing, record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import Watcher
from asrun_schema.probe_evidence.base import ProbeEvidence, effective
from asrun_schema.probe_evidence.sources import DataSource, PreparedFolder, SetSizes, Split
from asrun_verify.values.plain_data import publishable

_MOST_OF_A_KIND = 200
DatasetName = str | os.PathLike[str]


class DatasetLoads(Watcher):
    """Records the datasets that the process loads, splits, mixes and saves."""

    def __init__(self) -> None:
        self.from_disk = 0
        """This counts the datasets that `load_from_disk` has returned."""
        self._emitted: Counter[str] = Counter()
        self._names_by_builder: WeakKeyDictionary[Any, list[DatasetName]] = WeakKeyDictionary()

    def hooks(self) -> list[Hook]:
        return [
            Hook("datasets.load", self._install_loading, [DataSource]),
            Hook("datasets.arrow_dataset", self._install_dataset, [Split, PreparedFolder]),
            Hook("datasets.combine", _install_mixing, effective("mix_strategy")),
        ]

    def report_source(self, names: list[DatasetName], data: Any) -> None:
        """Record a dataset that was loaded, with all the names by which a config may refer to it."""
        published = [publishable(os.fspath(name)) for name in names]
        self._emit(DataSource(published, rows_of(data)))

    def report_sets(self, train: Any, held_out: Any) -> None:
        """Record the sizes of a trainer's training and evaluation sets, unless one is a stream."""
        train_rows, held_out_rows = rows_of(train), rows_of(held_out)
        if train_rows and held_out_rows is not None:
            self._emit(SetSizes(train_rows, held_out_rows), "the trainer's datasets")

    def _emit(self, evidence: ProbeEvidence, where: str = "datasets") -> None:
        self._emitted[evidence.name] += 1
        if isinstance(evidence, DataSource) or self._emitted[evidence.name] <= _MOST_OF_A_KIND:
            emit(evidence, where)
        else:
            evidence_missing([type(evidence)], f"only the first {_MOST_OF_A_KIND} datasets were looked at")

    def _install_loading(self, module: ModuleType) -> None:
        """Wrap what `load_dataset` calls, since the script may have imported it before recording began."""
        wrap(module, "load_dataset_builder", self._naming, DataSource)
        wrap(module.DatasetBuilder, "as_dataset", self._loading, DataSource)
        wrap(module.DatasetBuilder, "as_streaming_dataset", self._loading, DataSource)

    def _naming(
        self, path: Any, name: Any = None, data_dir: Any = None, data_files: Any = None, *_: Any, **__: Any
    ) -> Watch:
        builder = yield
        self._names_by_builder[builder] = [path, *files_in(data_files)]

    def _loading(self, builder: Any, *_: Any, **__: Any) -> Watch:
        data = yield
        if builder in self._names_by_builder:
            self.report_source(self._names_by_builder[builder], data)

    def _install_dataset(self, module: ModuleType) -> None:
        wrap(module.Dataset, "train_test_split", self._splitting, Split)
        wrap(module.Dataset, "load_from_disk", self._reading_a_folder, PreparedFolder)
        wrap(module.Dataset, "save_to_disk", self._writing_a_folder, PreparedFolder)

    def _splitting(self, *_: Any, **__: Any) -> Watch:
        parts = yield
        self._emit(Split(len(parts["train"]), len(parts["test"])))

    def _reading_a_folder(self, dataset_path: Any, *_: Any, **__: Any) -> Watch:
        yield
        self.from_disk += 1
        self._emit(PreparedFolder(_folders(dataset_path), written=False))

    def _writing_a_folder(self, _dataset: Any, dataset_path: Any, *_: Any, **__: Any) -> Watch:
        yield
        self._emit(PreparedFolder(_folders(dataset_path), written=True))


def rows_of(data: Any) -> int | None:
    """Count the rows of a dataset, or of all its splits. Return None for a stream."""
    if isinstance(data, Mapping):
        counts = [rows_of(each) for each in data.values()]
        return None if None in counts else sum(filter(None, counts))
    return 0 if data is None else len(data) if isinstance(data, Sized) else None


def files_in(data_files: Any) -> list[DatasetName]:
    """List the paths in `load_dataset`'s `data_files`, which is a path, a list, or either for each split."""
    if isinstance(data_files, Mapping):
        return [path for each in data_files.values() for path in files_in(each)]
    return [data_files] if isinstance(data_files, (str, os.PathLike)) else list(data_files or ())


def _folders(path: Any) -> list[str]:
    """Name a saved dataset's folder and its parent, because each split of a set has a subfolder."""
    return [publishable(part) for part in PurePath(os.path.abspath(path)).parts[-2:]]


def _install_mixing(module: ModuleType) -> None:
    wrap(module, "interleave_datasets", _interleaving, *effective("mix_strategy", "interleave_probs"))
    wrap(module, "concatenate_datasets", _joining, *effective("mix_strategy"))


def _interleaving(datasets: Any, probabilities: Any = None, *_: Any, **options: Any) -> None:
    if len(datasets) > 1:
        record_effective("mix_strategy", options.get("stopping_strategy", "first_exhausted"), "datasets")
        record_effective("interleave_probs", probabilities or [1 / len(datasets)] * len(datasets), "datasets")


def _joining(dsets: Any, *_: Any, **options: Any) -> None:
    if len(dsets) > 1 and not options.get("axis"):
        record_effective("mix_strategy", "concat", "datasets")
