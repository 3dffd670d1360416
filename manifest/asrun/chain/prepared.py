"""Tells whether the inputs of the prepared data that a training loaded have changed since."""

import os
from contextlib import suppress
from pathlib import Path

from asrun.chain.inputs import Inputs, content_at, vocabulary
from asrun.chain.lineage import Maker, inputs_in, step_in
from asrun_schema.probe_evidence.chain import Input, Staleness
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import LaunchRecord
from asrun_verify.record.later_steps import carried_record
from asrun_verify.record.launches import last_record, read_manifest
from asrun_verify.storage.tree import LocalTree


def staleness(maker: Maker, inputs: Inputs) -> Staleness | None:
    """Compare what a step read with what is there now. Returns None unless that step prepared data."""
    record = maker.record
    if not (step := step_in(record)) or step.kind not in ("data", "other"):
        return None
    found = Staleness(maker.folder.name, templates=step.templates)
    for (path, _), source in _sources(record, maker).items():
        if source.kind == "tokenizer":
            name, is_same = "the tokenizer", _has_vocabulary(inputs, source)
        elif source.kind in ("file", "folder"):
            name, is_same = path.name, _has_content(path, source, inputs)
        else:
            continue
        (found.unknown if is_same is None else found.same if is_same else found.changed).append(name)
    return found


def _sources(record: LaunchRecord, maker: Maker) -> dict[tuple[Path, str], Input]:
    """Give a step's inputs by their place and kind.

    One that worked in place also has those of the step before it, unless it read them again itself.
    """
    own: dict[tuple[Path, str], Input] = {}
    inherited: dict[tuple[Path, str], Input] = {}
    for source in (each for each in inputs_in(record) if not (each.kept or each.unread or each.unjudged)):
        path = Path(os.path.normpath(maker.folder / os.path.expanduser(source.path)))
        if path != maker.folder or source.kind == "tokenizer":
            own[path, source.kind] = source
        elif source.seen and source.record and (earlier := _record_of(source.record, maker)):
            inherited |= _sources(earlier, maker)
    return inherited | own


def _record_of(digest: str, maker: Maker) -> LaunchRecord | None:
    """Find an earlier record of the same folder: it is carried, or is still the folder's own."""
    whole = LocalTree(maker.folder)
    for tree in (carried_record(maker.tree, digest), carried_record(whole, digest), whole):
        if (found := read_manifest(tree)) and found[1] == digest:
            return last_record(found[0], tree)
    return None


def _has_vocabulary(inputs: Inputs, source: Input) -> bool | None:
    """Tell whether a tokenizer that the training read has the step's vocabulary. None means unknown."""
    digests = []
    for folder in inputs.tokenizers:
        with suppress(Unobserved):
            digests.append(vocabulary(folder, source.size)[0])
    return source.sha256 in digests if digests else None


def _has_content(path: Path, source: Input, inputs: Inputs) -> bool | None:
    """Tell whether a source still has its recorded content, whatever its line ends. None means unknown.

    A file that was edited since the command began is unknown, since the edit may be for the next run.
    """
    try:
        content = content_at(path)
    except OSError:
        return None
    if {source.sha256, source.text_sha256} & ({content.sha256, content.text_sha256} - {None}):
        return True
    is_edited_since = inputs.touched.is_new(path) or inputs.touched.new_files(path)
    return None if is_edited_since else False
