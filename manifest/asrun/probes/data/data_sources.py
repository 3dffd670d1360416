"""`datasets`: which datasets are loaded, how they are mixed and split, and what is kept on disk."""

import os
from collections import Counter
from collections.abc import Mapping, Sized
from pathlib import PurePath
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from asrun.instrument.evidence import emit, record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun_schema.probe_evidence.base import ProbeEvidence, effective
from asrun_schema.probe_evidence.sources import DataSource, PreparedFolder, SetSizes, Split
from asrun_verify.values.plain_data import publishable

_MOST_OF_A_KIND = 200
_emitted: Counter[str] = Counter()
_names: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()
_from_disk = 0


def _emit(evidence: ProbeEvidence, where: str = "datasets") -> None:
    _emitted[evidence.name] += 1
    if _emitted[evidence.name] <= _MOST_OF_A_KIND:
        emit(evidence, where)


def rows_of(data: Any) -> int | None:
    """Of a dataset, or of all its splits. None for a stream."""
    if isinstance(data, Mapping):
        counts = [rows_of(each) for each in data.values()]
        return None if None in counts else sum(filter(None, counts))
    return 0 if data is None else len(data) if isinstance(data, Sized) else None


def report_source(names: list[Any], data: Any) -> None:
    _emit(DataSource([publishable(os.fspath(name)) for name in names[:_MOST_OF_A_KIND]], rows_of(data)))


def report_sets(train: Any, held_out: Any) -> None:
    sizes = rows_of(train), rows_of(held_out)
    if sizes[0] and sizes[1] is not None:
        _emit(SetSizes(sizes[0], sizes[1]), "the trainer's datasets")


def loads_from_disk() -> int:
    return _from_disk


def files_in(data_files: Any) -> list[Any]:
    """`load_dataset` takes a path, a list, or either for each split."""
    if isinstance(data_files, Mapping):
        return [path for each in data_files.values() for path in files_in(each)]
    return [data_files] if isinstance(data_files, (str, os.PathLike)) else list(data_files or ())


def _install_loading(module: ModuleType) -> None:
    """`load_dataset` itself may have been imported by name before recording began."""
    wrap(module, "load_dataset_builder", _naming, DataSource)
    wrap(module.DatasetBuilder, "as_dataset", _loading, DataSource)
    wrap(module.DatasetBuilder, "as_streaming_dataset", _loading, DataSource)


def _naming(
    path: Any, name: Any = None, data_dir: Any = None, data_files: Any = None, *_: Any, **__: Any
) -> Watch:
    builder = yield
    _names[builder] = [path, *files_in(data_files)]


def _loading(builder: Any, *_: Any, **__: Any) -> Watch:
    data = yield
    if builder in _names:
        report_source(_names[builder], data)


def _install_dataset(module: ModuleType) -> None:
    wrap(module.Dataset, "train_test_split", _splitting, Split)
    wrap(module.Dataset, "load_from_disk", _reading_a_folder, PreparedFolder)
    wrap(module.Dataset, "save_to_disk", _writing_a_folder, PreparedFolder)


def _splitting(*_: Any, **__: Any) -> Watch:
    parts = yield
    _emit(Split(len(parts["train"]), len(parts["test"])))


def _folders(path: Any) -> list[str]:
    """A set of splits keeps each in a folder of its own."""
    return [publishable(part) for part in PurePath(os.path.abspath(path)).parts[-2:]]


def _reading_a_folder(dataset_path: Any, *_: Any, **__: Any) -> Watch:
    global _from_disk
    yield
    _from_disk += 1
    _emit(PreparedFolder(_folders(dataset_path), written=False))


def _writing_a_folder(_dataset: Any, dataset_path: Any, *_: Any, **__: Any) -> Watch:
    yield
    _emit(PreparedFolder(_folders(dataset_path), written=True))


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


HOOKS = [
    Hook("datasets.load", _install_loading, [DataSource]),
    Hook("datasets.arrow_dataset", _install_dataset, [Split, PreparedFolder]),
    Hook("datasets.combine", _install_mixing, effective("mix_strategy")),
]
