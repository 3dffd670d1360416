"""Judges the records that a directory carries: those of what it was made from, and of what that was."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from asrun_schema.manifest import CARRIED_NOTES, Launch, Manifest
from asrun_schema.note import Correction
from asrun_schema.probe_evidence.chain import ChainStep, Input
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import Unreadable
from asrun_verify.judging import findings
from asrun_verify.judging.apply_notes import correct
from asrun_verify.judging.deaths import deaths
from asrun_verify.judging.experiments import apply_experiments
from asrun_verify.judging.judge import judge_field, merged
from asrun_verify.judging.load import launches_up_to
from asrun_verify.judging.rehearsals import apply_rehearsals
from asrun_verify.judging.unread import doubt_unread
from asrun_verify.notes.store import Keys, read_notes
from asrun_verify.record.evidence import typed
from asrun_verify.record.file_roles import holds_a_model
from asrun_verify.record.later_steps import carried_record
from asrun_verify.record.launches import read_manifest
from asrun_verify.storage.parts import Part
from asrun_verify.storage.tree import Tree
from asrun_verify.verdicts import Coverage, FieldReport, Finding, PairReport, Results, StepReport


def inputs_of(contexts: Sequence[LaunchContext]) -> list[Input]:
    seen = (typed(one.value, Input) for each in contexts for one in each.record.seen.get(Input.name, []))
    return list({(each.path, each.sha256, each.record, bool(each.kept)): each for each in seen}.values())


def _read_by(contexts: Sequence[LaunchContext]) -> list[Input]:
    """List what some launches read. A launch that they resumed is one of them, and so no input."""
    own = {each.launch.id for each in contexts if each.launch}
    read = (each for each in inputs_of(contexts) if not (each.kept or each.unread))
    return [each for each in read if own.isdisjoint(each.launches)]


def step_report(name: str, contexts: Sequence[LaunchContext], results: Results) -> StepReport:
    steps = [
        typed(one.value, ChainStep)
        for each in contexts[-1:]
        for one in each.record.seen.get(ChainStep.name, [])
    ]
    inputs, launch = _read_by(contexts), contexts[-1].launch if contexts else None
    confirmed = (field for field in results.fields if field.verdict == "confirmed")
    return StepReport(
        name,
        steps[0].kind if steps else "training" if launch else "unrecorded",
        results.manifest_digest or results.artifact_id or "",
        results.artifact_id,
        launch.identity.command if launch else [],
        {name_of(each): each.sha256 for each in inputs if not _is_a_part(each, inputs)},
        [each.step_id for each in inputs if each.record or each.errors or each.unjudged],
        Coverage.of(results.fields),
        sorted({name for field in confirmed for name in (field.name, field.setting) if name}),
        fields=[_as_judged(f, results.findings) for f in results.fields if _is_of_interest(f)],
        unrecorded=_unrecorded(inputs),
        input_folders=_folders_of_files(inputs),
    )


def _unrecorded(inputs: list[Input]) -> list[str]:
    """Name the models that came with no record. One that was traced to a record by content is among them."""
    bare = (each for each in inputs if not (each.record or each.unjudged))
    return [
        name_of(each)
        for each in bare
        if each.kind in ("model", "adapter") or (each.kind == "file" and holds_a_model(name_of(each)))
    ]


def _is_of_interest(field: FieldReport) -> bool:
    """Tell whether the user set a field, or it has a verdict that says something of the step."""
    return field.origin != "default" or field.verdict in ("confirmed", "contradicted")


def _as_judged(field: FieldReport, found: list[Finding]) -> FieldReport:
    """Copy a step's field without its figures, and with the contradictions that only its files showed."""
    pairs = [msgspec.structs.replace(pair, figures={}) for pair in field.pairs]
    errors = [each for each in found if each.field == field.name and each.verdict == "contradicted"]
    errors = [each for each in errors if each.severity == "error" and each.step is None]
    if field.verdict == "contradicted" or not errors:
        return msgspec.structs.replace(field, pairs=pairs)
    pairs += [PairReport(each.code, "contradicted", each.observed or each.message) for each in errors]
    return msgspec.structs.replace(field, verdict="contradicted", pairs=pairs, never_reached=False)


def _is_a_part(source: Input, inputs: list[Input]) -> bool:
    """Tell whether an input is a part of another, as a model's tokenizer is of the model."""
    folders = (each.path for each in inputs if each is not source and each.kind != "file")
    is_small = source.kind == "tokenizer" or source.path.endswith("/chat_template.jinja")
    return is_small and any(f"{source.path}/".startswith(f"{folder}/") for folder in folders)


def _folders_of_files(inputs: list[Input]) -> dict[str, str]:
    """Name, for each model file that was read, the recorded folder among the inputs that it lies in."""
    folders = {each.path: name_of(each) for each in inputs if each.record and each.kind != "file"}
    models = (each for each in inputs if each.kind == "file" and holds_a_model(name_of(each)))
    files = ((name_of(each), os.path.dirname(each.path)) for each in models)
    return {name: folders[folder] for name, folder in files if folder in folders}


def name_of(source: Input) -> str:
    name = os.path.basename(source.path)
    return f"the tokenizer in {name}" if source.kind == "tokenizer" else name


def of_step(step: StepReport, found: list[Finding]) -> Iterator[Finding]:
    """Yield a step's errors as errors of the chain."""
    for finding in found:
        if finding.severity == "error":
            where = f"{step.name} ({step.kind})"
            source = f"{where}: {finding.source}" if finding.source else where
            yield msgspec.structs.replace(
                finding, message=f"{where}: {finding.message}", source=source, step=step.id
            )


class Ancestry:
    """Judges each ancestor once, and gathers their steps and errors."""

    def __init__(self, stores: list[Tree], keys: Keys, known: set[str]) -> None:
        self._stores, self._keys, self.known = stores, keys, known
        self.steps: list[StepReport] = []
        """Oldest first."""
        self.findings: list[Finding] = []
        self.results: dict[str, Results] = {}
        """Those of each step, by its id."""

    def follow(self, contexts: Sequence[LaunchContext], trees: Sequence[Tree]) -> None:
        """Judge the ancestors of these launches. One of `trees` carries each one's record."""
        for source in _read_by(contexts):
            if source.step_id not in self.known:
                self.known.add(source.step_id)
                self._judge(source, name_of(source), trees)

    def judge_beside(self, source: Input, name: str, trees: Sequence[Tree]) -> None:
        """Judge an earlier run whose model is still in the directory, unless it is an ancestor as well."""
        if source.step_id not in self.known:
            self.known.add(source.step_id)
            count, found = len(self.steps), len(self.findings)
            self._judge(source, name, trees)
            for step in self.steps[count:]:
                step.place = "beside"
            for finding in self.findings[found:]:
                finding.next_step = (
                    f"An earlier run left {name} here. Make it again, or give each run a folder of its own."
                )

    def _judge(self, source: Input, name: str, trees: Sequence[Tree]) -> None:
        results = Results(
            "error",
            "recorded",
            source.path,
            artifact_id=source.sha256,
            manifest_digest=source.original or source.record,
        )
        stores = [*self._stores, *(Part.under(tree, f"{CARRIED_NOTES}/") for tree in trees)]
        results.notes, results.findings = read_notes(stores, source.sha256, self._keys)
        contexts = self._launches(source, trees, results) if source.record else []
        self.follow(contexts, trees)
        reports = (judge_field(asked, context) for context in contexts for asked in context.fields)
        results.fields = merged([report for report in reports if report])
        if contexts:
            doubt_unread(contexts[-1], results.fields)
            apply_experiments(results, contexts[-1], strict=False, required=())
            apply_rehearsals(results, contexts[-1])
        fields = {field.name: field for field in results.fields}
        for entry in results.notes:
            if entry.state == "standing" and isinstance(entry.note.statement, Correction):
                correct(fields, entry, entry.note.statement, source.sha256)
        results.findings += _errors(source, list(fields.values()), contexts)
        results.fields = list(fields.values())
        results.launches = [each.launch for each in contexts if each.launch]
        if contexts or results.findings or source.unjudged:
            step = step_report(name, contexts, results)
            step.unjudged, step.weights_gap = source.unjudged, source.weights_gap
            if step.weights_gap:
                step.confirmed = [each for each in step.confirmed if each != "weights"]
                step.fields = [
                    each for each in step.fields if (each.name, each.verdict) != ("weights", "confirmed")
                ]
            self.results[step.id] = results
            step.not_recomputed = _not_recomputed(source, results.fields)
            self.steps.append(step)
            self.findings += of_step(step, results.findings)

    def _launches(self, source: Input, trees: Sequence[Tree], results: Results) -> list[LaunchContext]:
        parts = [carried_record(tree, source.record or "") for tree in trees]
        part = next((part for part in parts if part.sizes), parts[0])
        found = read_manifest(part)
        if found is None or found[1] != source.record or _is_altered(found[0], part):
            results.findings.append(Finding("evidence-unreadable", "error", "its record is gone, or altered"))
            return []
        contexts: dict[str, LaunchContext] = {}
        for end in _ends(found[0], source):
            chain, problems = launches_up_to(found[0], end, part)
            contexts |= {each.launch.id: each for each in chain if each.launch}
            results.findings += [] if source.is_checkpoint else [*problems, *deaths(chain)]
        return list(contexts.values())


def _is_altered(manifest: Manifest, tree: Tree) -> bool:
    """Tell whether any carried evidence of a record differs from what its own seal says."""
    sealed = (file for file in (manifest.seal.files if manifest.seal else []) if file.role == "evidence")
    own = {path for launch in manifest.launches for path in launch.evidence} & tree.sizes.keys()
    try:
        return any(hashlib.sha256(tree.read(e.path)).hexdigest() != e.sha256 for e in sealed if e.path in own)
    except Unreadable:
        return True


def _ends(manifest: Manifest, source: Input) -> list[int]:
    def is_last(launch: Launch) -> bool:
        return all(other.continues != launch.id for other in manifest.launches if other.id in source.launches)

    return [at for at, each in enumerate(manifest.launches) if each.id in source.launches and is_last(each)]


def _errors(source: Input, fields: list[FieldReport], contexts: list[LaunchContext]) -> list[Finding]:
    """List an ancestor's errors: those that its evidence shows, and those that only its files showed.

    Of several trainings in one command, only the files could tell whose setting a key was.
    """
    contradicted = [field for field in fields if field.verdict == "contradicted"]
    found = [each for each in findings.of_fields(contradicted, strict=False) if each.severity == "error"]
    if sum(each.earlier is None for each in contexts) > 1:
        found = [each for each in found if each.code == "correction"]
    known = {(each.code, each.field) for each in found}
    ended = {"launch-failed", "training-died", "rank-missing"} if contexts else set()
    for error in source.errors:
        if (error.code, error.field) not in known and error.code not in ended:
            parts: dict[str, Any] = msgspec.structs.asdict(error)
            found.append(Finding(severity="error", source="found when it was read, with its files", **parts))
    return found


def _not_recomputed(source: Input, fields: list[FieldReport]) -> list[str]:
    done = {pair.check for field in fields for pair in field.pairs if pair.verdict != "unobserved"}
    return sorted(set(source.checks) - done)
