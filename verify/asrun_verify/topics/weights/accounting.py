"""Accounts for every tensor of the trained model in the saved files, and for every saved tensor."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from asrun_schema.probe_evidence.weights import WeightTrail
from asrun_verify.artifacts.saved_models import SavedModel, plain_name
from asrun_verify.tensors.live.states import LiveStates
from asrun_verify.tensors.live.training_path import is_on_path
from asrun_verify.tensors.names import Names, pattern_of
from asrun_verify.tensors.trained_model import Relation, TrainedModel, is_lora
from asrun_verify.topics.weights.holdings import Holding, holding, trained_names
from asrun_verify.topics.weights.lost_buffers import lost_buffers
from asrun_verify.topics.weights.saved_comparison import ReadBack, SavedComparison, compare, is_loaded_first
from asrun_verify.values.wording import counted, listed

if TYPE_CHECKING:
    from asrun_verify.tensors.live.matching import Match, Unmatched
    from asrun_verify.tensors.merged_in_training import Merged


class Accounts(NamedTuple):
    """The saved models, and how each of their tensors compares with the live model's."""

    read_back: ReadBack
    live: LiveStates | None = None
    matches: "tuple[Match, ...]" = ()
    merges: "Mapping[str, Merged]" = {}
    """By path, how each saved model without the trained adapter compares with base plus adapter."""
    base: Names = Names({})
    """The tensors of the base model that the training loaded."""
    gap: str | None = None
    """Why no checksums could be compared."""
    feeding: frozenset[str] = frozenset()
    """The frozen normalisation layers whose results were seen to reach a trained layer."""
    earlier_trails: tuple[list[WeightTrail], ...] = ()
    """The weight trails of the launches that this one continues."""


class _Problem(NamedTuple):
    message: str
    is_fault: bool = False
    warning: str | None = None
    lacks_a_part: bool = False


def account(evidence: Accounts) -> SavedComparison:
    """Judge whether the saved files hold the trained model, in every element.

    The samples say what a file resembles, and whether it lies on the path of the training. Only the
    checksums confirm it.
    """
    trained = evidence.read_back.trained
    if trained is None or evidence.live is None:
        sampled = compare(evidence.read_back)
        return sampled._replace(doubt=(sampled.doubt or evidence.gap) if sampled.agrees else None)
    books = _Books(evidence, trained, evidence.live)
    sampled, problems = compare(books.under_live_names()), list(books.problems())
    if not sampled.agrees:
        return sampled
    if fault := next((each for each in problems if each.is_fault), None):
        return SavedComparison(False, fault.message, lacks_a_part=fault.lacks_a_part)
    warning = next((each.warning for each in problems if each.warning), None)
    if sampled.doubt and not (problems and books.has_other_values):
        return sampled._replace(warning=warning)
    if problems:
        return SavedComparison(True, f"weights in {books.main_path}", problems[0].message, warning)
    return SavedComparison(True, books.described())


class _Books:
    """Holds the state dicts that have a part in the trained model, and chooses those that stand for it."""

    def __init__(self, evidence: Accounts, trained: TrainedModel, live: LiveStates) -> None:
        self._evidence, self._trained, self._live = evidence, trained, live
        self._changed = trained_names(trained)
        self._final_samples = {each.after for each in trained.changed}
        every = (self._with_its_merge(holding(match, trained, live)) for match in evidence.matches)
        self._holdings = [each for each in every if self._has_a_part(each)]
        self._chosen = self._choose()
        self._held = {name for each in self._chosen for name in each.held}
        self.has_other_values = any(t.counterpart for e in self._chosen for t in e.unmatched)
        paths = [each.path for each in self._chosen] or [each.path for each in evidence.read_back.saved]
        self.main_path = paths[0] if paths else ""

    def _with_its_merge(self, held: Holding) -> Holding:
        """Count the tensors that a merge accounts for: the adapted ones, and the base's own."""
        if (merge := self._evidence.merges.get(held.path)) is None:
            return held
        right = Names({each.name: () for each in held.unmatched if each.name in merge.right})
        of_the_base = {
            name
            for name in held.match.state.tensors.keys() - held.held
            if merge.stands_for(name) or (name not in self._changed and right.same(name))
        }
        of_the_base |= {
            t.counterpart for t in held.unmatched if t.counterpart and t.name in merge.right
        } - self._changed
        unmatched = [each for each in held.unmatched if each.name not in merge.right]
        return held._replace(held=held.held | of_the_base, unmatched=unmatched)

    def _has_a_part(self, held: Holding) -> bool:
        """Tell whether a state dict has trained tensors, or some that differ from them in few places."""
        tensors = held.match.state.tensors
        if held.copied_at is not None and not held.is_clean and all(each.given for each in held.unmatched):
            return self._is_alone(held)  # It is just what a save was given, such as a lagging target network.
        if any(name in self._changed or tensors[name].kind == "outside" for name in held.held):
            return True
        unmatched = {plain_name(each.name) for each in held.unmatched if not each.given}
        return any(t.name in unmatched and t.samples & self._final_samples for t in held.match.model.tensors)

    def _is_alone(self, held: Holding) -> bool:
        return not any(
            each.found & self._changed for each in self._evidence.matches if each is not held.match
        )

    def _choose(self) -> list[Holding]:
        """Choose the state dict that stands for the model, with those that hold its other parts."""

        def rank(each: Holding) -> tuple[bool, bool, int, bool, int]:
            count = len(each.held & self._changed)
            is_loaded = bool(count) and is_loaded_first(each.match.model)
            return is_loaded, bool(count) and self._is_sound(each), count, each.copied_at is None, each.step

        chosen: list[Holding] = []
        held: set[str] = set()
        for each in sorted(self._holdings, key=rank, reverse=True):
            if not chosen or (each.step == chosen[0].step and held.isdisjoint(each.held & self._changed)):
                chosen.append(each)
                held |= each.held
        # A frozen part may have a file or a state dict of its own.
        for match in self._evidence.matches if chosen else ():
            if (
                not (match.unmatched or match.misplaced or match.found & (held | self._changed))
                and match.found
            ):
                chosen.append(Holding(match, match.found, None, [], []))
                held |= match.found
        return chosen

    def _is_sound(self, held: Holding) -> bool:
        merge = self._evidence.merges.get(held.path)
        return held.is_clean and not (merge and (merge.fault or merge.gap))

    def under_live_names(self) -> ReadBack:
        """Return the samples, with what the checksums have shown of which tensor is which."""
        names: dict[str, dict[str, str]] = {}
        relations: dict[str, Relation] = {}
        for each in self._holdings:
            own = each.match.live_names | {
                t.name: t.counterpart for t in each.match.unmatched if t.counterpart in each.held
            }
            names.setdefault(each.path, {}).update(
                {plain_name(a): plain_name(b or a) for a, b in own.items()}
            )
            if each.path in self._evidence.merges:
                relations[each.path] = Relation.MERGED
            elif each.copied_at is None and each.held & self._changed:
                relations[each.path] = Relation.FINAL if each.match.state.is_final else Relation.ON_PATH
        for each in self._chosen:
            if each.path not in names:
                relations[each.path] = Relation.OTHER
        read_back = self._evidence.read_back
        saved = [_renamed(model, names.get(model.path, {})) for model in read_back.saved]
        return read_back._replace(saved=saved, known=relations, held=frozenset(self._held))

    def problems(self) -> Iterator[_Problem]:
        if not self._chosen:
            yield _Problem("none of its tensors has the checksum of a trained one")
            return
        chosen = set(map(id, self._chosen))
        for each in self._chosen:
            yield from self._of_what_it_holds(each)
        yield from self._of_what_is_missing()
        for each in self._holdings:
            if id(each) not in chosen:
                yield from (_Problem(problem.message) for problem in self._of_what_it_holds(each))
                tensors = each.match.state.tensors
                lacking = tensors.keys() - each.held
                # An average of the parameters leaves the buffers to the model that is saved with it.
                beside = {name for other in self._holdings if other.path == each.path for name in other.held}
                lacking -= {name for name in beside & lacking if tensors[name].kind == "buffer"}
                if holes := self._holes(each.held, lacking):
                    yield _Problem(f"{each.path} lacks {listed(holes, 2)}")

    def _of_what_it_holds(self, held: Holding) -> Iterator[_Problem]:
        path, merge = held.path, self._evidence.merges.get(held.path)
        if merge and (reason := merge.fault or merge.gap):
            yield _Problem(f"{path} holds {reason}" if merge.fault else reason, bool(merge.fault))
        if held.misplaced:
            where = listed(sorted(held.misplaced), 2)
            yield _Problem(f"{path} has tensors under the names of others: {where}", is_fault=True)
        differing = [each for each in held.unmatched if self._was_compared(held, each)]
        frozen = [each.name for each in differing if self._is_wrong_frozen_tensor(held, each)]
        if frozen:
            what = f"{counted(len(frozen), 'frozen tensor')} than the training had: {listed(frozen, 2)}"
            yield _Problem(f"{path} has other values in {what}", is_fault=True)
        if self._was_watched(held) and (altered := [each.name for each in differing if not each.given]):
            what = f"{counted(len(altered), 'tensor')} than the run saved: {listed(altered, 2)}"
            yield _Problem(f"{path} has other values in {what}", is_fault=True)
        if names := [each.name for each in held.unmatched]:
            what = f"{counted(len(names), 'tensor')} that the trained model does not: {listed(names, 2)}"
            yield _Problem(f"{path} has {what}")
        if edited := sorted(held.match.state.edited & held.match.found):
            yield _Problem(f"the script changed {listed(edited, 2)} after the last optimizer step")
        elif strays := self._off_the_path(held):
            what = "values that are neither a state of the training nor an average of such states"
            yield _Problem(f"the script saved {listed(strays, 2)} with {what}")

    def _off_the_path(self, held: Holding) -> list[str]:
        """Name the followed matrices that the script replaced with values which the training never had."""
        shown = {name: v for name, v in held.match.state.replaced.items() if name in held.match.found}
        if held.copied_at is not None:
            copies = (given.copy for each in held.match.unmatched for given in each.given)
            shown |= {copy.of: copy.values for copy in copies if copy.values}
        trails = [*self._evidence.earlier_trails, self._trained.trail]
        return sorted(name for name, values in shown.items() if not is_on_path(trails, name, values))

    def _was_compared(self, held: Holding, tensor: "Unmatched") -> bool:
        """Tell whether a tensor stands in the place of a live one whose checksum is known in its dtype."""
        sums = held.match.state.sums.get(tensor.counterpart or "", {})
        return tensor.counterpart not in held.held and tensor.dtype in sums

    def _is_wrong_frozen_tensor(self, held: Holding, tensor: "Unmatched") -> bool:
        """Tell whether a frozen parameter differs, where neither a merge nor an average explains it."""
        name = tensor.counterpart or ""
        if name in self._changed or held.match.state.tensors[name].kind != "parameter":
            return False
        is_rounded = any(each.copy.of and each.copy.distance <= each.copy.size / 256 for each in tensor.given)
        is_adapter = any(map(is_lora, self._trained.changed)) and held.path not in self._evidence.merges
        return self._changed <= self._held and not is_rounded and not is_adapter

    def _was_watched(self, held: Holding) -> bool:
        """Tell whether the checksums of all that the run wrote to this file are known."""
        is_known = (
            not self._live.is_sharded and not self._evidence.gap and held.path not in self._evidence.merges
        )
        return is_known and set(held.match.model.paths) <= set(self._trained.files.written)

    def _of_what_is_missing(self) -> Iterator[_Problem]:
        tensors = self._chosen[0].match.state.tensors
        missing = [
            name for name in dict.fromkeys([*tensors, *sorted(self._changed)]) if name not in self._held
        ]
        trained = [name for name in missing if name in self._changed]
        # PEFT keeps the frozen original of a module that it trains a copy of, and a merge drops it.
        replaced = {plain_name(name) for name in self._held if ".modules_to_save." in name}
        frozen = [
            name
            for name in missing
            if name not in self._changed and tensors[name].kind != "outside"
            if plain_name(name.replace(".original_module.", ".")) not in replaced
        ]
        may_be_there = self._trained.files.is_a_part or any(
            model.unread for model in self._evidence.read_back.saved
        )
        may_be_there |= self._changed.isdisjoint(self._held)  # Only another network was saved.
        is_lost = not may_be_there and not any(each.unmatched for each in self._evidence.matches)
        if trained:
            yield _Problem(
                f"{counted(len(trained), 'trained tensor')} not saved: {listed(trained, 2)}",
                is_lost,
                lacks_a_part=True,
            )
        lost = (
            None if may_be_there else lost_buffers(self._live, frozen, self._changed, self._evidence.feeding)
        )
        if lost and lost.is_fault and is_lost:
            yield _Problem(lost.message, is_fault=True)
        if frozen and not self._is_the_base(frozen):
            what = f"{counted(len(frozen), 'tensor')} of the model that did not train: {listed(frozen, 2)}"
            frozen_held = {
                name
                for name in self._held - self._changed
                if name in tensors and tensors[name].kind == "parameter"
            }
            holes = self._holes(frozen_held, {name for name in frozen if tensors[name].kind == "parameter"})
            yield _Problem(
                f"the saved weights lack {what}", is_lost and bool(holes), lost.message if lost else None
            )
        outside = {
            name
            for name, each in tensors.items()
            if each.kind == "outside" and max(each.shape, default=1) > 1
        }
        if outside & self._held and outside - self._held:
            yield _Problem("a network that was trained beside the model was saved only in part")

    def _is_the_base(self, missing: list[str]) -> bool:
        """Tell whether what was not saved is all of a base that was loaded, and that has not changed."""
        tensors = self._chosen[0].match.state.tensors
        if not self._live.moved_buffers.isdisjoint(missing):
            return False
        frozen = {each.name for each in self._trained.parameters if "t" not in each.role}
        is_adapter_file = self.main_path.rpartition("/")[2].startswith("adapter_model")
        if is_adapter_file or not frozen & self._held:
            if is_adapter_file or any(map(is_lora, self._trained.changed)):
                return True
            parameters = [tensors[name] for name in missing if tensors[name].kind == "parameter"]
            return bool(parameters) and all(
                each.loaded or self._evidence.base.same(each.name, each.shape) for each in parameters
            )
        return False

    @staticmethod
    def _holes(held: set[str], missing: set[str]) -> list[str]:
        """List the missing tensors whose module is held, or whose like in another layer is."""
        patterns, modules = set(map(pattern_of, held)), {name.rpartition(".")[0] for name in held}
        return sorted(
            n for n in missing if pattern_of(n) in patterns or n.rpartition(".")[0] in modules - {""}
        )

    def described(self) -> str:
        main = self._chosen[0]
        paths = listed(dict.fromkeys(each.path for each in self._chosen), 2)
        if merge := self._evidence.merges.get(main.path):
            return f"{paths} holds {merge.observed}"
        if main.copied_at is not None:
            what = f"the average or earlier state of the trained weights that was saved at step {main.step:,}"
        elif main.match.state.replaced:
            what = f"an average or earlier state that was put into the model after step {main.step:,}"
        elif main.match.state.is_final:
            what = "the weights from the end of the training"
        else:
            what = f"the weights as they were saved at step {main.step:,}"
        verb = "holds" if len({each.path for each in self._chosen}) == 1 else "hold"
        return f"{paths} {verb} {what} (every element of {counted(len(self._held), 'tensor')})"


def _renamed(model: SavedModel, names: dict[str, str]) -> SavedModel:
    return model._replace(
        tensors=[each._replace(name=names.get(each.name, each.name)) for each in model.tensors]
    )
