"""Decides what becomes of the records that a directory has, when another step writes into it."""

from pathlib import Path

from asrun.chain.copies import copy_record
from asrun.chain.lineage import inputs_in
from asrun.chain.touched import Touched
from asrun.publishing import own_files
from asrun.publishing.programs import is_a_retry, program_of
from asrun_schema.manifest import ANCESTORS, PROVENANCE, STEPS, Manifest
from asrun_schema.probe_evidence.chain import ChainStep, Input
from asrun_verify.errors import CannotJudge
from asrun_verify.record.evidence import LaunchRecord, typed
from asrun_verify.record.file_roles import holds_a_model
from asrun_verify.record.later_steps import LaterStep, is_a_step, later_steps
from asrun_verify.record.launches import last_record
from asrun_verify.settings.naming.paths import is_output
from asrun_verify.storage.tree import LocalTree


class EarlierRecords:
    """A directory's own record and its later steps, just after a command has written `written` there."""

    def __init__(
        self, tree: LocalTree, manifest: Manifest, digest: str, written: list[str], touched: Touched
    ) -> None:
        if manifest.seal is None:
            raise CannotJudge("it holds the record of a run that was never sealed")
        self._tree, self._manifest, self._digest, self._written = tree, manifest, digest, set(written)
        self._touched = touched
        record = last_record(manifest, tree) if is_a_step(manifest) else LaunchRecord([])
        self._steps = [step for step in later_steps(tree, manifest.seal)[0] if not step.folder]
        older = (typed(one.value, ChainStep).older for one in record.seen.get(ChainStep.name, []))
        self._made = _shipped(manifest).difference(*older)

    @property
    def is_replaced(self) -> bool:
        """Tell whether the new step becomes the directory's own record. If not, it is a later step.

        It does when it has made the model again, or has written or deleted the files of the first step. A
        second split beside the first replaces nothing, and nothing takes the place of a training's record.
        """
        rewritten, gone = self._made & self._written, self._made - self._tree.sizes.keys()
        is_redone = self._made <= rewritten | gone or bool(rewritten and gone)
        is_remade = is_redone or self._is_a_retry or any(map(holds_a_model, rewritten))
        return is_a_step(self._manifest) and is_remade

    @property
    def _is_a_retry(self) -> bool:
        """Tell whether the directory's own step failed, and has now been run again or written over."""
        last, command = self._manifest.launches[-1:], self._touched.launcher.identity.command
        is_again = any(each.exit_code and is_a_retry(each.identity.command, command, False) for each in last)
        return is_again or (any(each.exit_code for each in last) and not self._made.isdisjoint(self._written))

    def read_in_place(self) -> list[Path]:
        """List the recorded files that the command read, and then wrote again or deleted."""
        root, recorded = self._tree.root, self._made.union(*(_shipped(s.manifest) for s in self._steps))
        changed = {root / path for path in recorded if not self._is_untouched(path)}
        opened = (path for path, was_read in self._touched.watched.items() if was_read)
        return [path for path in map(Path.resolve, [*self._touched.read_first, *opened]) if path in changed]

    def unseen_in_place(self, inputs: list[Input]) -> list[Path]:
        """List the rewritten files that a step must have been made from, though it was not seen to read them.

        A model comes from a model. Data that had sources comes from itself if the step shows no other, or if
        another program than the one that made it names it, and not as an output.
        """
        touched, inputs = self._touched, [each for each in inputs if not (each.kept or each.unread)]
        others = [each for each in inputs if each.kind != "tokenizer" and not self._is_own(each)]
        has_a_model = any(each.kind in ("model", "adapter") or holds_a_model(each.path) for each in others)
        named = {touched.path_of(value) for key, (value, _) in touched.user_set.items() if not is_output(key)}
        named = {path.resolve() for path in named if path}
        found, program = [], program_of(touched.launcher.identity.command)
        for tree, manifest in [(self._tree, self._manifest), *((s.tree, s.manifest) for s in self._steps)]:
            made = self._made if manifest is self._manifest else _shipped(manifest)
            sources = inputs_in(last_record(manifest, tree)) if is_a_step(manifest) else []
            sources = [each for each in sources if each.seen or not self._is_own(each)]
            is_another = any(program_of(each.identity.command) != program for each in manifest.launches[-1:])
            for path in sorted(path for path in made if not self._is_untouched(path)):
                is_its_source = not others or (is_another and self._tree.root / path in named)
                if (not has_a_model) if holds_a_model(path) else (sources and is_its_source):
                    found.append(self._tree.root / path)
        return found

    def _is_own(self, source: Input) -> bool:
        return source.record in (self._digest, *(step.digest for step in self._steps))

    @property
    def lasting_steps(self) -> list[LaterStep]:
        """List the later steps that outlast the directory's own record.

        Their files are still there, and were not made from a model that has been replaced.
        """
        had_a_model = any(map(holds_a_model, self._made))
        return [
            step
            for step in self._steps
            if self._has_files_left(step.manifest)
            and _shipped(step.manifest) <= self._tree.sizes.keys()
            and not any(map(holds_a_model, _shipped(step.manifest) & self._written))
            and not (
                had_a_model
                and any(
                    each.record == self._digest for each in inputs_in(last_record(step.manifest, step.tree))
                )
            )
        ]

    def give_way(self, is_an_ancestor: bool) -> None:
        """Take out the directory's own record and the steps that do not last.

        They stay among the ancestors if the new step descends from them, or while any file that they describe
        is there. Otherwise they are deleted, with the records that they carried.
        """
        provenance, lasting = self._tree.root / PROVENANCE, {step.digest for step in self.lasting_steps}
        homes = {step.digest: self._tree.root / STEPS / step.manifest.launches[-1].id for step in self._steps}
        carried = [own_files.manifest_in(folder) for folder in (self._tree.root / ANCESTORS).glob("*")]
        described = [*(step.manifest for step in self._steps), *filter(None, carried)]
        is_needed = is_an_ancestor or any(map(self._is_untouched, self._made))
        if is_needed or any(map(self._has_files_left, described)):
            copy_record(self._tree, self._manifest, provenance)
            for step in (step for step in self._steps if step.digest not in lasting):
                copy_record(step.tree, step.manifest, provenance)
        else:
            own_files.remove(own_files.carried_files(provenance), provenance)
        for home in (self._tree.root / STEPS).glob("*"):
            if home not in (homes[digest] for digest in lasting):
                own_files.remove(
                    [*own_files.carried_files(home), *own_files.files_of_record(home)], provenance
                )
        # The manifest itself is replaced by rename, so that the directory is never without one.
        own_files.remove(own_files.files_of_record(provenance)[:-1], provenance)

    def _is_untouched(self, path: str) -> bool:
        return path in self._tree.sizes and path not in self._written

    def _has_files_left(self, manifest: Manifest) -> bool:
        files = manifest.seal.files if manifest.seal else []
        shipped = (file for file in files if file.role == "shipped" and self._is_untouched(file.path))
        return any(self._tree.sizes[file.path] == file.size for file in shipped)


def _shipped(manifest: Manifest) -> set[str]:
    return {file.path for file in manifest.seal.files if file.role == "shipped"} if manifest.seal else set()
