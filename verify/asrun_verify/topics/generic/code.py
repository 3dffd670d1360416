"""The code that ran, compared with the commit."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.manifest import Code
from asrun_schema.probe_evidence.inputs import IMPORTED_CODE, CommittedCode
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import typed
from asrun_verify.values.wording import counted, listed


class CleanTree(Check[Code], frozen=True):
    """The checkout has no modified or untracked file, so the commit identifies the code that is
    about to run.
    """

    id = "clean_tree"
    rules_out = "A launch of code that is in no commit."
    cannot_see = "Files that git ignores, and edits that are made between the check and the launch."
    next_step = (
        "Commit or ignore the files, or give a reason as `allow_dirty`: under [tool.asrun.preflight] in "
        "pyproject.toml, or under [preflight] in a policy file."
    )
    is_final = finality.always

    def gather(self, sources: Sources) -> Code:
        if sources.context.launch is None:
            raise Unobserved("the state of the git checkout was not recorded")
        code = sources.context.launch.identity.code
        if code.state == "unknown":
            raise Unobserved(f"the state of the checkout is unknown: {code.reason}")
        sources.cite("git")
        return code

    def judge(self, request: Any, evidence: Code) -> Outcome:
        if evidence.state != "clean":
            return Outcome(False, f"uncommitted: {listed(evidence.changed)}")
        return Outcome(True, "no modified or untracked file")

    def failures(self, request: Any, evidence: Code) -> Iterable[Failure]:
        yield Failure("an edited file", request, Code("dirty", evidence.commit))


class CodeVersions(NamedTuple):
    """The files that a run imported, and their versions in the commit."""

    imported: list[tuple[str, list[str]]]
    """Each file as it was imported: its path, and its git blob ids with and without CRLF."""
    committed: dict[str, str | None]
    """Each path's blob id in the commit. A path that is ignored, or as pip installed it, is left out."""
    changed: list[str]
    commits: set[str | None]


class ImportedCode(Check[CodeVersions], frozen=True):
    """Every source file that the run imported from its checkout is the commit's version of that file.

    Files are digested as they are imported, so commits that land during the run change nothing. An
    uncommitted file that the run did not import is a warning. What `pip install --target` put into the
    checkout counts as an installed package, until it is edited or committed.
    """

    id = "imported_code"
    rules_out = "A run of code that is in no commit, or of another commit than the recorded one."
    cannot_see = "Installed packages, files that git ignores, and files that are read but not imported."
    next_step = "Commit the files and train again, or keep the difference with the run."
    is_final = finality.always

    def gather(self, sources: Sources) -> CodeVersions:
        launch = sources.context.launch
        if launch is None:
            raise Unobserved("the directory has no record of the code that ran")
        code = launch.identity.code
        if code.commit is None:
            raise Unobserved(f"the commit is unknown: {code.reason}")
        if launch.identity.sampled == "save":
            sources.gap = (
                "the commit and the files were sampled at save time, and may have changed since launch"
            )
        if IMPORTED_CODE not in sources.context.record.seen:
            raise Unobserved("the run imported no file of its checkout")
        imported = [
            (path, blobs)
            for one in sources.observations(IMPORTED_CODE)
            for path, blobs in typed(one.value, dict[str, list[str]]).items()
        ]
        listings = [typed(one.value, CommittedCode) for one in sources.observations(CommittedCode.name)]
        committed = {path: blob for listing in listings for path, blob in listing.blobs.items()}
        if not (imported := [(path, blobs) for path, blobs in imported if path in committed]):
            raise Unobserved("every file that the run imported is installed, or ignored by git")
        return CodeVersions(imported, committed, code.changed, {listing.commit for listing in listings})

    def judge(self, request: Any, evidence: CodeVersions) -> Outcome:
        if evidence.commits != {request}:
            return Outcome(False, f"the checkout was at {listed(sorted(map(str, evidence.commits)))}")
        paths = {path for path, _ in evidence.imported}
        differ = {path for path, blobs in evidence.imported if evidence.committed[path] not in blobs}
        if differ:
            notes = [path + ("" if evidence.committed[path] else " (untracked)") for path in sorted(differ)]
            return Outcome(False, f"imported files differ from the commit: {listed(notes)}")
        untouched = [path for path in evidence.changed if path not in paths]
        warning = f"uncommitted at launch, though not imported: {listed(untouched)}" if untouched else None
        return Outcome(True, f"{counted(len(paths), 'imported file')} as committed", warning)

    def failures(self, request: Any, evidence: CodeVersions) -> Iterable[Failure]:
        edited = [(evidence.imported[0][0], ["edited"]), *evidence.imported[1:]]
        yield Failure("an edited file", request, evidence._replace(imported=edited))
