"""Runs an instrument over outputs and known-answer inputs. Only numbers and digests are kept."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from asrun.api.annotate import read_history
from asrun.measurements import instruments
from asrun_verify.context import measurements
from asrun_verify.context.measurements import Cited, MeasuredResults, Named, Results, Statistic
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.notes.store import Location
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.model_identity import weights_digest
from asrun_verify.topics.measurements.gate import Gate
from asrun_verify.values.plain_data import members_of, plain_data, publishable
from asrun_verify.verdicts import Verdict


@dataclass(frozen=True)
class Measurement:
    """Holds what `measure` returns. It can be another measurement's `baseline`."""

    name: str
    figure: float
    verdict: Verdict
    note: str | None = None
    """The note's id, when it was written as one."""
    _text: str = field(default="", repr=False)
    _source: Cited | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return self.verdict == "confirmed"

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True, kw_only=True)
class Method:
    """Holds the keyword arguments of `measure`."""

    corpus: Location | tuple[str, Iterable[Any]]
    instrument: Callable[[Any], Any] | Location
    outputs: Iterable[Any] | None = None
    results: Iterable[Any] | None = None
    statistic: Statistic = "mean"
    figure: float | None = None
    gate: Gate | None = None
    good: Iterable[Any] = ()
    bad: Iterable[Any] = ()
    baseline: Measurement | Location | tuple[Location, str] | None = None
    repeats: Iterable[Iterable[Any]] = ()
    regimes: Mapping[str, Iterable[Any]] = field(default_factory=dict)
    production: Mapping[str, Sequence[Any]] | None = None
    model: Location | None = None
    calibrated_on: Location | None = None


def read(name: str, method: Method, notes: Location | None = None) -> MeasuredResults:
    """Take a measurement. Raises `CannotJudge`, with a message that holds none of the corpus's text."""
    if (method.outputs is None) == (method.results is None):
        raise CannotJudge("give either outputs, for the instrument to read, or the results that it gave")
    if method.statistic not in measurements.STATISTICS:
        raise CannotJudge(f"the statistic must be one of {', '.join(measurements.STATISTICS)}")
    try:
        return _read(name, method, notes)
    except Unobserved as error:
        raise CannotJudge(str(error)) from None
    except OSError as error:
        raise CannotJudge(f"{error.filename}: {error.strerror}") from None


def _read(name: str, method: Method, notes: Location | None) -> MeasuredResults:
    corpus, instrument = _corpus(method.corpus), instruments.identify(method.instrument)
    baseline = _baseline(name, method.baseline, notes)
    reader = method.instrument if method.results is None else lambda result: result
    results = results_of(reader, method.outputs if method.results is None else method.results, "the outputs")
    repeats = [results_of(reader, again, "a repeat") for again in method.repeats]
    regimes = {axis: [*map(plain_data, values)] for axis, values in method.regimes.items()}
    if not results:
        raise CannotJudge("there is no item to measure")
    for what, values in [*(("a repeat", again) for again in repeats), *regimes.items()]:
        if len(values) != len(results):
            raise CannotJudge(f"{what} has {len(values):,} items, and the measurement {len(results):,}")
    good = results_of(method.instrument, method.good, "good")
    bad = results_of(method.instrument, method.bad, "bad")
    models = _model(method.model), _model(method.calibrated_on)
    return MeasuredResults(
        corpus, instrument, method.statistic, results, good, bad, repeats, regimes, *models, baseline
    )


def results_of(instrument: Any, inputs: Any, what: str) -> Results:
    if isinstance(inputs, (str, bytes, Mapping)) or not hasattr(inputs, "__iter__"):
        raise CannotJudge(f"{what} must be a list of inputs, not one {type(inputs).__name__}")
    results = []
    for index, item in enumerate(inputs):
        if not callable(instrument):
            raise CannotJudge(f"the instrument must be callable, for asrun to run it on {what}")
        try:
            result = instrument(item)
        except Exception as error:
            raise CannotJudge(
                f"the instrument raised {type(error).__name__} on item {index} of {what}"
            ) from error
        results.append(_number(result, f"item {index} of {what}"))
    return results


def _number(result: Any, where: str) -> bool | float | None:
    if hasattr(result, "item") and all(extent == 1 for extent in getattr(result, "shape", ())):
        result = result.item()
    if result is None or isinstance(result, bool):
        return result
    if isinstance(result, (int, float)):
        return float(result)
    raise CannotJudge(f"the result for {where} is a {type(result).__name__}, not a number, a bool or None")


def _corpus(corpus: Any) -> Named:
    if isinstance(corpus, (str, os.PathLike)):
        return instruments.named_by_content(Path(corpus))
    if not (isinstance(corpus, tuple) and len(corpus) == 2 and isinstance(corpus[0], str)):
        raise CannotJudge("a corpus is a path, or a pair of its name and its items")
    digest, count = hashlib.sha256(), 0
    for count, item in enumerate(corpus[1], 1):  # noqa: B007
        digest.update(json.dumps(item, sort_keys=True, default=_as_data).encode() + b"\n")
    if not count:
        raise CannotJudge(f"the corpus {corpus[0]} has no item; an iterator can be read only once")
    return Named(publishable(corpus[0]), digest.hexdigest())


def _as_data(item: Any) -> Any:
    if hasattr(item, "tolist"):
        return item.tolist()
    if isinstance(item, bytes):
        return item.hex()
    if (members := members_of(item)) is not None:
        return dict(members)
    raise CannotJudge(f"the content of a {type(item).__name__} in the corpus cannot be told; pass its file")


def _model(place: Location | None) -> Named | None:
    if place is None:
        return None
    files = Files(open_tree(place))
    return Named(os.path.basename(files.tree.location.rstrip("/")), weights_digest(files))


def _baseline(name: str, baseline: Any, notes: Location | None) -> Cited | None:
    if baseline is None:
        return None
    if not isinstance(baseline, Measurement):
        place, name = baseline if isinstance(baseline, tuple) else (baseline, name)
        return source_in(place, name, notes)
    if baseline._source is None:
        raise CannotJudge(f"its baseline, {baseline.name}, could not be measured")
    return _alone(baseline._source)


def source_in(directory: Location, name: str, notes: Location | None = None) -> Cited:
    """Find the latest measurement of that name in effect for an artifact: in a note, or else in its run."""
    artifact, history = read_history(directory, notes)
    own = [entry for entry in history.notes if entry.note.artifact_id == artifact.id]
    found = [*measurements.in_run(artifact.tree, artifact.id), *measurements.in_notes(own)]
    if named := [each for each in found if each.name == name]:
        return _alone(named[-1])
    has = ", ".join(dict.fromkeys(each.name for each in found)) or "none"
    raise CannotJudge(f"{directory} has no measurement named {name}; it has {has}")


def _alone(source: Cited) -> Cited:
    """Drop a reading's own baseline, or a chain of comparisons would carry every earlier reading along."""
    return msgspec.structs.replace(source, reading=msgspec.structs.replace(source.reading, baseline=None))
