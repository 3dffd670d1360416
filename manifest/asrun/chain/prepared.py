"""Whether the inputs of prepared data that a training loaded have changed since."""

import os
from contextlib import suppress
from pathlib import Path

from asrun.chain.inputs import Inputs, content_at, vocabulary
from asrun_schema.manifest import Manifest
from asrun_schema.probe_evidence.chain import Input, Staleness, Step
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import typed
from asrun_verify.record.launches import read_launches
from asrun_verify.storage.tree import LocalTree


def staleness(folder: Path, manifest: Manifest, inputs: Inputs) -> Staleness | None:
    """None unless the folder is the output of a step that prepared data."""
    records = read_launches(manifest, LocalTree(folder)).records
    seen = records[-1][1].seen if records else {}
    steps = [typed(one.value, Step) for one in seen.get(Step.name, [])]
    if not steps or steps[0].kind not in ("data", "other"):
        return None
    found = Staleness(folder.name, templates=steps[0].templates)
    for source in (typed(one.value, Input) for one in seen.get(Input.name, [])):
        if source.kind == "tokenizer":
            name, is_same = "the tokenizer", _has_vocabulary(inputs, source)
        elif source.kind in ("file", "folder"):
            path = Path(os.path.normpath(folder / os.path.expanduser(source.path)))
            name, is_same = path.name, _has_content(path, source, inputs)
        else:
            continue
        (found.unknown if is_same is None else found.same if is_same else found.changed).append(name)
    return found


def _has_vocabulary(inputs: Inputs, source: Input) -> bool | None:
    digests = []
    for folder in inputs.tokenizers:
        with suppress(Unobserved):
            digests.append(vocabulary(folder, source.size)[0])
    return source.sha256 in digests if digests else None


def _has_content(path: Path, source: Input, inputs: Inputs) -> bool | None:
    """A file may be edited for the next run while this one lasts. Other line ends are no other data."""
    try:
        content = content_at(path)
    except OSError:
        return None
    if {source.sha256, source.text_sha256} & ({content.sha256, content.text_sha256} - {None}):
        return True
    is_edited_since = inputs.touched.is_new(path) or inputs.touched.new_files(path)
    return None if is_edited_since else False
