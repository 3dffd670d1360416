"""Puts a directory's chain together: what it was made from, its own step, and those that added to it."""

import os
import re

import msgspec

from asrun_schema.manifest import Seal
from asrun_verify.artifacts.saved_models import may_hold_weights
from asrun_verify.context.sources import LaunchContext
from asrun_verify.judging import findings
from asrun_verify.judging.ancestors import Ancestry, inputs_of, of_step, step_report
from asrun_verify.judging.inherited import inherit_gap, unchecked_ancestors, weights_gap, why_unjudged
from asrun_verify.notes.store import Keys
from asrun_verify.record.file_roles import holds_a_model, is_loaded, is_loaded_with, model_folders, role_of
from asrun_verify.record.later_steps import LaterStep
from asrun_verify.storage.tree import Tree
from asrun_verify.values.wording import listed
from asrun_verify.verdicts import Finding, Results, StepReport

Judged = tuple[LaterStep, Results, list[LaunchContext]]
_DESCRIBES_A_MODEL = r"(.*[_.-])?(config|h?params|model|weights|tokenizer)\.\w+|.*\.(py|jinja|tiktoken|model)"
_OF_THE_WHOLE = ("unexpected-manifest", "bad-signature", "manifest-altered", "correction", "note-damaged")
"""The findings that hold for every file of a directory, whichever step made it."""


class Chain:
    """Adds the other steps of a directory's chain to its report."""

    def __init__(
        self, report: Results, tree: Tree, seal: Seal | None, stores: list[Tree], keys: Keys
    ) -> None:
        self._report, self._tree, self._sealed = report, tree, seal.files if seal else []
        self._ancestry = Ancestry(stores, keys, {report.manifest_digest or ""})
        self._makers: dict[str, str] = {}
        """The id of the step that made each file, unless that is the directory's own."""

    def add(self, contexts: list[LaunchContext], later: list[Judged]) -> None:
        report, ancestry, tree = self._report, self._ancestry, self._tree
        ancestry.known |= {step.digest for step, _, _ in later}
        ancestry.follow(contexts, [tree])
        own = self._step(os.path.basename(tree.location.rstrip("/")), contexts, report)
        own.place = "own"
        for step, results, launches in later:
            self._add_later(step, results, launches, is_a_model=own.kind not in ("data", "other"))
        digests = {file.path: file.sha256 for file in self._sealed}
        resumed = {each.launch.id for each in contexts if each.launch}
        for source in (each for each in inputs_of(contexts) if resumed.isdisjoint(each.launches)):
            left = [path for path, sha256 in source.kept.items() if digests.get(path) == sha256]
            if left := [path for path in left if path not in self._makers]:
                ancestry.judge_beside(source, listed(left, 2), [tree])
                self._makers |= dict.fromkeys(left, source.step_id)
        report.chain = ancestry.steps
        report.findings += ancestry.findings

    def _step(self, name: str, contexts: list[LaunchContext], results: Results) -> StepReport:
        """Add a step whose files are at hand."""
        step = step_report(name, contexts, results)
        step.unjudged, step.weights_gap = why_unjudged(results), weights_gap(results.fields)
        inherit_gap(step, results, self._ancestry.steps)
        self._ancestry.steps.append(step)
        return step

    def _add_later(
        self, step: LaterStep, results: Results, launches: list[LaunchContext], is_a_model: bool
    ) -> None:
        self._ancestry.follow(launches, [step.tree, self._tree])
        paths = [path for path in step.tree.sizes if not path.startswith("provenance/")]
        added = self._step(step.folder.rstrip("/") or listed(paths, 2), launches, results)
        added.place, self._ancestry.results[added.id] = "later", results
        has_a_model = any(map(holds_a_model, paths))
        excused = {path for path in step.rewritten if not (has_a_model and _is_of_a_model(path))}
        found = [f for f in results.findings if f.code != "file-changed" or f.path not in excused]
        errors = list(of_step(added, [*found, *findings.crashes(results.fields)]))
        if step.has_failed and is_a_model and not has_a_model:  # An evaluation that crashes harms no model.
            errors = [msgspec.structs.replace(each, severity="warning") for each in errors]
        self._ancestry.findings += errors
        self._makers |= {step.folder + path: added.id for path in paths if path not in step.rewritten}
        if not step.folder:
            self._account_for(step, [path for path in paths if path not in step.rewritten], is_a_model)

    def _account_for(self, step: LaterStep, paths: list[str], is_a_model: bool) -> None:
        """Excuse the changed files that a later step wrote.

        It may write results again. It may not change the model that the first step made.
        """
        changed = {each.path: each for each in self._report.findings if each.code == "file-changed"}
        folders = model_folders(self._sealed)
        for path in paths:
            if path in changed and is_a_model and _is_of_a_model(path):
                changed[path].next_step = "A step may not change the model. Give it a directory of its own."
            elif path in changed:
                changed[path].severity = "note"
                changed[path].message = f"{path} was written again by a later step"
            elif is_a_model and path in step.new and is_loaded_with(path, folders):
                message = f"{path} was added by a later step, and a loader reads it"
                self._report.findings.append(Finding("file-added", "error", message, path=path))

    def narrow_to(self, path: str) -> None:
        """Leave in the report only the step that made this file, and what that descends from."""
        report, by_id = self._report, {step.id: step for step in self._report.chain}
        own = next(step for step in report.chain if step.place == "own")
        maker = by_id.get(self._makers.get(path, ""), own)
        ids = [maker.id]
        for each in ids:  # The list grows.
            ids += [parent for parent in by_id[each].parents if parent in by_id and parent not in ids]
        report.chain = [step for step in report.chain if step.id in ids]
        of_own = [each for each in report.findings if each.step is None]
        of_others = [each for each in report.findings if each.step in ids and each.step != maker.id]
        if maker is own:
            report.findings = of_own + of_others
            return
        results = self._ancestry.results[maker.id]
        report.findings = [each for each in of_own if each.path == path or each.code in _OF_THE_WHOLE]
        report.findings += [*results.findings, *of_others, *(of_step(own, of_own) if own.id in ids else ())]
        report.fields, report.launches = results.fields, results.launches
        for step in report.chain:
            step.place = "own" if step is maker else "earlier"

    def add_unchecked(self) -> None:
        """Report each ancestor that could not be judged, which keeps the directory from passing."""
        self._report.findings += unchecked_ancestors(self._report.chain)


def _is_of_a_model(path: str) -> bool:
    """Tell whether a file may be a part of a model, in any format. Texts, tables and pictures are not."""
    name = path.rpartition("/")[2]
    is_described = is_loaded(path) or is_loaded(name) or re.fullmatch(_DESCRIBES_A_MODEL, name)
    return role_of(path) not in ("log", "card") and bool(
        is_described or ("." in name and may_hold_weights(path))
    )
