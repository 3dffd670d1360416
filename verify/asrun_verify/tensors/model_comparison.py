"""Compares every tensor of a saved model with what it should be, and sums the result up as evidence."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from asrun_schema.probe_evidence.merges import Comparison, Mismatch, TensorGroup, UnmatchedGroup
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.errors import Unobserved
from asrun_verify.readers.tensors.elements import EPSILON
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.adapted import Expected, with_adapter
from asrun_verify.tensors.difference import Difference, compare, wrong_at_first
from asrun_verify.tensors.four_bits import went_through_four_bits
from asrun_verify.tensors.in_parallel import in_parallel
from asrun_verify.tensors.leftovers import Configs, is_tied, text_option, unaccounted
from asrun_verify.tensors.matching import Piece, match
from asrun_verify.tensors.names import indices_of, pattern_of
from asrun_verify.tensors.source import TensorSource, tensors_of
from asrun_verify.tensors.views import Stretch, slice_of

_PLAIN_FLOATS = ("F64", "F32", "F16", "BF16")


class Model(NamedTuple):
    """A model's or an adapter's tensors, and its config."""

    tensors: Mapping[str, TensorSource]
    config: Mapping[str, object]


def model_in(files: Files, folder: str = "") -> Model:
    """Open the model in a folder. Raises `Unobserved` if there is none, or its files cannot be read."""
    if not (tensors := tensors_of(files, folder, "model")):
        raise Unobserved(f"{files.tree.name} has no model weights")
    return Model(tensors, Directory(files).mapping(folder + "config.json"))


def adapter_in(files: Files, folder: str = "") -> Model:
    """Open the PEFT adapter in a folder. Raises `Unobserved` if there is none, or it cannot be read."""
    if not (tensors := tensors_of(files, folder, "adapter")):
        raise Unobserved(f"{files.tree.name} has no adapter")
    return Model(tensors, Directory(files).mapping(folder + "adapter_config.json"))


class Compared(NamedTuple):
    """The evidence of a comparison, and the names of the saved tensors that it found right."""

    evidence: Comparison
    right: list[str]


def compare_merge(found: Model, base: Model, adapter: Model) -> Compared:
    """Compare a merged model with its base plus its adapter."""
    if not adapter.config:
        raise Unobserved("the adapter has no adapter_config.json, which gives its scale")
    expected = with_adapter(
        base.tensors, adapter.tensors, adapter.config, found.tensors, is_tied(base.config)
    )
    return _Comparer(found, expected, Configs(found.config, base.config)).run()


def compare_copy(found: Model, source: Model, base: Model | None = None) -> Compared:
    """Compare a model with the one that it is a cast or a new save of.

    With the `base` that the source was trained from, also measure how much of the update was kept.
    """
    expected = Expected(dict(source.tensors))
    return _Comparer(found, expected, Configs(found.config, source.config), base).run()


class _Comparer:
    def __init__(self, found: Model, expected: Expected, configs: Configs, base: Model | None = None) -> None:
        self._found, self._expected, self._configs = found.tensors, expected, configs
        self._base = base.tensors if base else {}
        self._groups: dict[tuple[str, bool, bool], TensorGroup] = {}
        self._unmatched: dict[tuple[str, Mismatch], UnmatchedGroup] = {}
        self._dtypes: Counter[str] = Counter()
        self._not_right: set[str] = set()
        self._quantised = _quantised(configs)

    def run(self) -> Compared:
        expected, matching = self._expected, match(self._found, self._expected)
        pairs = [pair for found, wanted in matching.pairs if (pair := self._with_one_shape(found, wanted))]
        for (found, wanted), result in zip(pairs, in_parallel(self._measure, pairs), strict=True):
            if isinstance(result, Unobserved):
                expected.gaps = expected.gaps or [str(result)]
            if isinstance(result, Unobserved) or (result.wrong and wanted.whole in expected.unknown):
                self._note(found.whole, "unknown", wanted.whole)
            else:
                self._add(found, wanted, result)
        for name in matching.misnamed:
            self._note(name, "misnamed", name)
        for name, why in unaccounted(matching, expected, self._configs):
            self._note(name, why, matching.absent[name].whole if name in matching.absent else name)
        evidence = Comparison(
            list(self._groups.values()),
            list(self._unmatched.values()),
            next((dtype for dtype, _ in self._dtypes.most_common(1)), ""),
            expected.gaps,
            self._quantised,
            expected.changes_shared_matrix,
        )
        paired = dict.fromkeys(found.whole for found, _ in matching.pairs)
        return Compared(evidence, [name for name in paired if name not in self._not_right])

    def _note(self, name: str, why: Mismatch, source: str) -> None:
        new = UnmatchedGroup(name, 0, why, source in self._expected.before)
        self._unmatched.setdefault((pattern_of(name), why), new).tensors += 1
        self._not_right.add(name)

    def _with_one_shape(self, found: Piece, wanted: Piece) -> tuple[Piece, Piece] | None:
        """Return what can be compared of a pair, and note a difference in shape or in the kind of dtype."""
        ours, theirs = found.tensor, wanted.tensor
        if theirs.dtype in _PLAIN_FLOATS and ours.dtype not in _PLAIN_FLOATS:
            self._quantised = self._quantised or "the saved model is quantised"
        if ours.shape == theirs.shape:
            return found, wanted
        if not self._is_resized(ours, theirs):
            is_unknown = wanted.whole in self._expected.unknown
            self._note(found.whole, "unknown" if is_unknown else "reshaped", wanted.whole)
            return None
        self._note(found.whole, "resized", wanted.whole)
        rows = min(ours.shape[0], theirs.shape[0])
        return found._replace(tensor=slice_of(ours, 0, rows)), wanted._replace(
            tensor=slice_of(theirs, 0, rows)
        )

    def _measure(self, pair: tuple[Piece, Piece]) -> Difference | Unobserved:
        """Compare one pair, or return the reason why it cannot be. This runs on several threads."""
        found, wanted = pair
        base = self._base.get(wanted.whole)
        is_comparable = base is not None and base.shape == wanted.tensor.shape and base.dtype in EPSILON
        try:
            return compare(found.tensor, wanted.tensor, base if is_comparable else None)
        except Unobserved as reason:
            return reason

    def _add(self, found: Piece, wanted: Piece, difference: Difference) -> None:
        name, ours, theirs = found.whole, found.tensor, wanted.tensor
        is_adapted = wanted.whole in self._expected.before
        key = (pattern_of(name), difference.wrong > 0, is_adapted)
        group = self._groups.setdefault(key, TensorGroup(name, 0, 0, 0, is_adapted))
        group.tensors += 1
        group.elements += difference.elements
        group.wrong += difference.wrong
        group.moved += difference.moved
        group.update += difference.update
        group.along += difference.along
        if difference.wrong:
            self._not_right.add(name)
            if group.tensors == 1 and not self._quantised and went_through_four_bits(ours, theirs):
                self._quantised = "the base was loaded in four bits"
        elif is_adapted and not group.wrong_in_base:
            group.wrong_in_base = _wrong_in_base(wanted.before, ours, theirs, difference.through)
        self._dtypes[max(ours.dtype, difference.through or ours.dtype, key=_coarseness)] += ours.size

    def _is_resized(self, found: TensorSource, expected: TensorSource) -> bool:
        """Tell whether a tensor has a row for each token of a vocabulary that the new config gives."""
        sizes = [text_option(config, "vocab_size") for config in self._configs]
        if not (found.shape and expected.shape) or found.shape[1:] != expected.shape[1:]:
            return False
        return found.shape[0] == sizes[0] != sizes[1] and not indices_of(found.name)


def _wrong_in_base(
    base: TensorSource | None, found: TensorSource, expected: TensorSource, through: str | None
) -> int:
    """Put the base, saved as the found tensor was, through the same comparison: a merge that was skipped."""
    if base is None or base.size != found.size:
        return found.size
    for dtype in filter(None, (through, found.dtype)):
        base = base.loaded_as(dtype)
    with suppress(Unobserved):
        return wrong_at_first(Stretch(base, found.shape), expected)
    return 0


def _coarseness(dtype: str) -> float:
    return EPSILON.get(dtype, 0.0)


def _quantised(configs: Configs) -> str | None:
    """Say which of the two models its config calls quantised, if either."""
    for config, model in zip(configs, ("the saved model", "the model that was read"), strict=True):
        if text_option(config, "quantization_config") or config.get("quantization"):
            return f"{model} is quantised"
    return None
