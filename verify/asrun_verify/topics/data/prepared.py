"""Checks that data which was prepared earlier is what this run would have prepared."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.sources import EncodedAgain, OwnTexts, PreparedFolder
from asrun_verify.checks import finality
from asrun_verify.checks.base import Failure, Judged
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved


def used_prepared_data(sources: Sources) -> bool:
    return any(not folder.written for folder in probes.maybe(sources, PreparedFolder))


class PreparedData(NamedTuple):
    """The uses of the configured folder, in order, and what the probes found in the data that was loaded."""

    folders: list[PreparedFolder]
    decoded: OwnTexts | None
    files: list[EncodedAgain]
    is_complete: bool = True
    """Whether every data file is among `files`, which is not certain if a probe or a rank is missing."""

    def decodes_wrongly(self) -> bool:
        return self.decoded is not None and self.decoded.differing > self.decoded.rows / 2

    def was_written_first(self) -> bool:
        return bool(self.folders) and self.folders[0].written


def _nothing_was_encoded_again(judged: Judged[PreparedData]) -> None:
    """Abstain on older data that could not be compared: its age alone is no fault."""
    data = judged.evidence
    if not (data.files or data.decodes_wrongly() or data.was_written_first()):
        trouble = judged.sources.context.record.trouble(EncodedAgain.name)
        raise Unobserved(trouble or "the data was prepared earlier, and asrun cannot encode it again")


class PreparedFresh(CountsFlaws[PreparedData], frozen=True):
    """The folder of prepared data was written by this run, or holds what this run would have encoded.

    Up to 24 examples of each local data file are encoded again by the framework, with this run's template,
    mask, length limit and tokenizer, and looked for in it. Rows that keep their text are also decoded, and
    compared with it. With `only_guards`, it looks at whatever was loaded, for a run that names no folder.
    """

    id = "prepared_fresh"
    tolerated = 0.05
    noted = 0.0
    rules_out = "Prepared data that was made from other data, or under another template, mask or tokenizer."
    cannot_see = (
        "A change to examples that were not sampled, and data that is in no local JSON or Parquet file."
    )
    next_step = "Delete the prepared data or name a new folder, and train again."
    is_final = finality.always
    excuses = doubts = (_nothing_was_encoded_again,)

    only_guards: bool = False

    def is_guard(self) -> bool:
        return self.only_guards

    def gather(self, sources: Sources) -> PreparedData:
        if self.only_guards:
            if sources.setting("prepared_data") or not probes.maybe(sources, PreparedFolder):
                raise NotApplicable("no prepared data was loaded, or it has a key of its own")
            return _loaded_data(sources, [])
        if not isinstance(sources.request, str):
            raise NotApplicable("no folder is named")
        name = PurePath(sources.request).name
        folders = [each for each in probes.every(sources, PreparedFolder) if name in each.folders]
        if not folders:
            raise Unobserved(f"the run was not seen to write or load {name}")
        was_only_written = all(each.written for each in folders)
        if was_only_written or (folders[0].written and not probes.maybe(sources, EncodedAgain)):
            return PreparedData(folders, None, [])
        return _loaded_data(sources, folders)

    def count(self, request: Any, evidence: PreparedData) -> Fraction:
        if evidence.decoded and evidence.decodes_wrongly():
            what = "prepared rows do not decode to their own text"
            return Fraction(evidence.decoded.differing, evidence.decoded.rows, what)
        if evidence.files:
            return _count_stale(evidence.files, evidence.is_complete)
        uses = len(evidence.folders)
        return Fraction(
            0 if evidence.was_written_first() else uses, uses, "datasets there are older than this run"
        )

    def failures(self, request: Any, evidence: PreparedData) -> Iterable[Failure]:
        if not (files := evidence.files):
            loaded = [replace(folder, written=False) for folder in evidence.folders]
            yield Failure("a folder that an earlier run wrote", request, evidence._replace(folders=loaded))
            return
        relabelled = [replace(file, other_labels=file.examples - file.missing) for file in files]
        yield Failure(
            "data that was prepared under another mask", request, evidence._replace(files=relabelled)
        )
        # A partial search that finds no example leaves a gap, so there this fault cannot be confirmed either.
        if any(file.whole for file in files):
            absent = [replace(file, missing=file.examples, other_labels=0) for file in files]
            yield Failure("data that holds none of these examples", request, evidence._replace(files=absent))


def _loaded_data(sources: Sources, folders: list[PreparedFolder]) -> PreparedData:
    decoded = next((each for each in probes.maybe(sources, OwnTexts) if each.rows), None)
    if decoded:
        sources.cite("seen in the rows loaded from disk")
    files = probes.maybe(sources, EncodedAgain) and probes.every(sources, EncodedAgain)
    data = PreparedData(folders, decoded, files, is_complete=not sources.gap)
    if not all(map(_compared_examples, files)):
        sources.gap = "no example of one dataset was found in the part of the prepared data that was searched"
    return data


def _compared_examples(file: EncodedAgain) -> int:
    """Count the examples that show anything. One that a partial search missed may be in the rest."""
    return file.examples if file.whole else file.examples - file.missing


def _count_stale(files: list[EncodedAgain], is_complete: bool) -> Fraction:
    """Count the stale examples of the worst file or, if it has none, those that no file explains."""
    worst = max(map(_count_stale_in, files), key=lambda each: each.flawed / max(1, each.total))
    if worst.flawed:
        return worst
    expected, prepared = sum(file.in_file or 0 for file in files), files[0].prepared
    if is_complete and all(file.whole and file.in_file for file in files) and prepared > expected:
        return Fraction(prepared - expected, prepared, "prepared examples are of other data")
    compared = sum(map(_compared_examples, files))
    return Fraction(0, compared, "examples that were encoded again differ from the prepared data")


def _count_stale_in(file: EncodedAgain) -> Fraction:
    missing = file.missing if file.whole else 0
    fault = "have loss on other tokens in" if file.other_labels > missing else "are not in"
    return Fraction(
        missing + file.other_labels,
        _compared_examples(file),
        f"examples of {file.source}, encoded as this run is configured, {fault} the prepared data",
    )
