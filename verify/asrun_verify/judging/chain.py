"""Puts a directory's chain together: what it was made from, its own step, and those that added to it."""

import os

from asrun_verify.context.sources import LaunchContext
from asrun_verify.judging import findings
from asrun_verify.judging.ancestors import Ancestry, inputs_of, of_step, step_report
from asrun_verify.notes.store import Keys
from asrun_verify.record.file_roles import is_loaded, is_weights
from asrun_verify.record.later_steps import LaterStep
from asrun_verify.storage.tree import Tree
from asrun_verify.values.wording import listed
from asrun_verify.verdicts import Finding, Results

Judged = tuple[LaterStep, Results, list[LaunchContext]]


def add_chain(
    report: Results,
    contexts: list[LaunchContext],
    tree: Tree,
    later: list[Judged],
    stores: list[Tree],
    keys: Keys,
) -> None:
    known = {report.manifest_digest or "", *(step.digest for step, _, _ in later)}
    ancestry = Ancestry(stores, keys, known)
    ancestry.follow(inputs_of(contexts), [tree])
    own = step_report(os.path.basename(tree.location.rstrip("/")), contexts, report)
    own.place = "own"
    ancestry.steps.append(own)
    for step, results, launches in later:
        ancestry.follow(inputs_of(launches), [step.tree, tree])
        paths = [path for path in step.tree.sizes if not path.startswith("provenance/")]
        added = step_report(step.folder.rstrip("/") or listed(paths, 2), launches, results)
        added.place = "later"
        ancestry.steps.append(added)
        found = [f for f in results.findings if f.code != "file-changed" or f.path not in step.rewritten]
        ancestry.findings += of_step(added, [*found, *findings.crashes(results.fields)])
        if not step.folder:
            _account_for(step, paths, report, is_a_model=own.kind not in ("data", "other"))
    report.chain = ancestry.steps
    report.findings += ancestry.findings


def _account_for(step: LaterStep, paths: list[str], report: Results, is_a_model: bool) -> None:
    """Excuse the changed files that a later step wrote. It may write results again, and may not change the
    model that the first step made.
    """
    changed = {finding.path: finding for finding in report.findings if finding.code == "file-changed"}
    for path in (path for path in paths if path not in step.rewritten):
        if path in changed and not (is_a_model and (is_loaded(path) or is_weights(path))):
            changed[path].severity, changed[path].message = (
                "note",
                f"{path} was written again by a later step",
            )
        elif path in changed:
            changed[path].next_step = "A step may not change the model. Give it a directory of its own."
        elif is_a_model and is_loaded(path) and path in step.new:
            message = f"{path} was added by a later step, and a loader reads it"
            report.findings.append(Finding("file-added", "error", message, path=path))
