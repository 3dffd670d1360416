"""Works out the ancestors of a training, and adds them to its record."""

from collections.abc import Iterator
from pathlib import Path

from asrun.chain.carrying import Carrier
from asrun.chain.inputs import Inputs
from asrun.chain.origins import Origins, Tensors, began_from
from asrun.chain.prepared import staleness
from asrun.chain.shares import Shares
from asrun.chain.step import rows_of
from asrun.chain.step_sources import makes_an_ancestor
from asrun.chain.touched import Touched, files_under
from asrun.publishing.destination import Destination
from asrun.recorder.spool import SpoolFolder
from asrun_schema import evidence as rows
from asrun_schema.manifest import PROVENANCE
from asrun_schema.probe_evidence.chain import Input
from asrun_verify.judging.crashes import raise_if_asked
from asrun_verify.record.file_roles import holds_a_model, is_weights, role_of
from asrun_verify.record.later_steps import is_a_step
from asrun_verify.settings.naming.paths import is_output


def add_inputs(destination: Destination, into: Path | None = None, only_its_folder: bool = False) -> None:
    """Work out what each training read, and copy the records of that into the folder, or else `into`.

    With `only_its_folder`, only the earlier records of the folder itself are looked at. That hashes no input.
    """
    by_command: dict[SpoolFolder, list[rows.Row]] = {}
    for each in destination.groups:
        if (spool_folder := each.first.spool_folder) not in by_command:
            try:
                found = _Training(destination, spool_folder, into).evidence(only_its_folder)
            except Exception as error:  # The training's own record is worth more than its inputs'.
                raise_if_asked(error)
                found = [rows.Trouble(Input.name, f"{type(error).__name__}: {error}"[:300], failed=True)]
            by_command[spool_folder] = found
        destination.inputs[each.id] = by_command[spool_folder]


class _Training:
    """Finds the inputs of one command's trainings that have a record. Its own checks cover the others."""

    def __init__(self, destination: Destination, spool_folder: SpoolFolder, into: Path | None) -> None:
        self._directory, self._touched = destination.directory, Touched(spool_folder)
        outputs = [self._directory, *destination.others, *destination.resumes_from]
        provenance, launches = (into or self._directory) / PROVENANCE, destination.groups
        self._carrier = Carrier(provenance, outputs, self._touched, [each.id for each in launches])
        self._inputs = Inputs(self._touched, self._directory, self._carrier)
        self._origins = Origins(self._touched, self._carrier)
        self._start = Tensors.at_the_start(e.record for e in launches if e.first.spool_folder is spool_folder)
        self._is_a_copy = into is not None

    def evidence(self, only_its_folder: bool) -> list[rows.Row]:
        paths = [] if only_its_folder else self._elsewhere()
        inherited: list[Input] = []
        for folder in dict.fromkeys(self._carrier.outputs):
            if shares := self._carrier.shares_in(folder):
                paths += self._in_place(folder, shares)
                inherited += self._inherited(folder, shares)
        read = list(self._inputs.records(paths))
        stale = [staleness(maker, self._inputs) for maker in self._carrier.makers]
        return list(rows_of([*read, *inherited, *filter(None, stale)]))

    def _elsewhere(self) -> list[Path]:
        """List the files of other folders that the training read, or from which its weights came."""
        touched = self._touched
        late = {*touched.read_late, *touched.given_to_programs}
        # The recorder itself hashes a file that a key names, which is no sign that the script read it.
        opened = [
            path
            for path, was_read in touched.watched.items()
            if was_read and path not in late and not (is_weights(path.name) and path in touched.suggested)
        ]
        read = [*filter(makes_an_ancestor, [*touched.read, *opened]), *touched.given]
        read += filter(self._is_prepared_data, [*touched.read_late, *touched.given_to_programs])
        places = {
            path: self._touched.recorded_place(path)
            for path in dict.fromkeys([*read, *late, *touched.suggested])
        }
        read = [path for path in read if not self._is_own(path, places[path])]
        known = [path for path in read if places[path] and is_weights(path.name)]
        unrecorded = [path for path, place in places.items() if not place and is_weights(path.name)]
        copies = self._origins.of_copies(path for path in read if not places[path])
        found = self._origins.of_tensors(self._start, [*known, *copies.values()], unrecorded + self._bases())
        undecided = (p for p in touched.named if self._cannot_be_told(p) and not self._is_own(p, places[p]))
        return [*read, *copies.values(), *found, *undecided]

    def _bases(self) -> list[Path]:
        """List the weights in the folders without a record from which a model may have been loaded."""
        touched = self._touched
        folders = {*touched.named, *(path.parent for path in touched.read if path.name == "config.json")}
        bare = (
            each
            for each in folders
            if (each / "config.json").is_file() and not self._touched.recorded_place(each)
        )
        return [path for folder in bare for path in folder.iterdir() if holds_a_model(path.name)]

    def _is_own(self, path: Path, place: tuple[Path, Path] | None) -> bool:
        outputs = self._carrier.outputs
        return place[0] in outputs if place else any(map(path.resolve().is_relative_to, outputs))

    def _is_prepared_data(self, path: Path) -> bool:
        """Tell whether a file that was read during the training is data that a recorded step made."""
        place = self._touched.recorded_place(path)
        if not place or not (shares := self._carrier.shares_in(place[0])) or not makes_an_ancestor(path):
            return False
        share = shares.of(place[1].relative_to(place[0]).as_posix())
        is_read = path.is_file() or path in self._touched.read_late
        return bool(is_read and share and is_a_step(share.maker.manifest) and not share.models)

    def _cannot_be_told(self, path: Path) -> bool:
        """Tell whether a key names a weights file that may have been loaded, where no content can show it."""
        touched = self._touched
        if not (is_weights(path.name) and touched.watched.get(path, True) and self._is_named_as_input(path)):
            return False
        return touched.is_older(path) and not (self._start.samples and self._origins.tensors_in(path))

    def _is_named_as_input(self, path: Path) -> bool:
        return not all(map(is_output, self._touched.keys_naming(path)))

    def _in_place(self, folder: Path, shares: Shares) -> Iterator[Path]:
        """Yield the files of an output folder that an earlier command made, and that were used.

        The weights have usually been overwritten since, so the earlier training's evidence speaks for them.
        """
        touched = self._touched
        opened = (
            path
            for path, was_read in touched.watched.items()
            if was_read and (path not in touched.named or self._is_named_as_input(path))
        )
        given = (file for path in touched.given for file in files_under(path))
        read = {path.resolve() for path in (*touched.read_first, *opened, *given)}
        for share in (each for each in shares.all if each.maker.manifest.seal):
            files = [folder / path for path in share.files if role_of(path) in ("shipped", "checkpoint")]
            if is_a_step(share.maker.manifest):
                yield from (path for path in files if path in read and makes_an_ancestor(path))
                continue
            weights = [path for path in files if is_weights(path.name)]
            loaded = [path for path in weights if path in read]
            if (verdict := began_from(share, self._start)) or (verdict is None and loaded):
                yield from loaded or weights

    def _inherited(self, folder: Path, shares: Shares) -> Iterator[Input]:
        """Yield the earlier runs whose models are still in the directory, and what an earlier record of this
        very command had found there."""
        shown = self._inputs.shown(folder)
        if folder == self._directory.resolve():
            yield from filter(None, (self._carrier.keep(share, shown) for share in shares.all))
        if self._carrier.is_its_own(shares.own) and not self._is_a_copy:
            yield from (e for e in shares.own.inputs if e.path == shown and e.record and not e.kept)
