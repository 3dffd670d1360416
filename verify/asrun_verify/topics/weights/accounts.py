"""Gathers the checksums of the saved models and of the live one, and matches them."""

from collections.abc import Iterator
from contextlib import suppress

from asrun_schema.probe_evidence.adapter import FrozenState
from asrun_schema.probe_evidence.checksums import Checksums, Copies
from asrun_schema.probe_evidence.weights import BaseModel, SaveCall, WeightTrail
from asrun_verify.artifacts.gguf_files import parts_by_model, read_model
from asrun_verify.artifacts.saved_models import SavedModel
from asrun_verify.context import probes
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import typed
from asrun_verify.record.file_roles import role_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.live.states import live_states
from asrun_verify.tensors.merged_in_training import merge_of
from asrun_verify.tensors.names import Names
from asrun_verify.tensors.saved_weights import exported_models
from asrun_verify.tensors.trained_model import Relation, TrainedModel, relation, trained_model
from asrun_verify.topics.weights.accounting import Accounts
from asrun_verify.topics.weights.holdings import trained_names
from asrun_verify.topics.weights.saved_comparison import ReadBack


def accounts_of(sources: Sources, read_back: ReadBack) -> Accounts:
    """Match each saved tensor with the live model. Failing that, the samples can still contradict."""
    launch, trained = sources.context, read_back.trained
    record, files = launch.record, launch.files or launch.shared_files
    if trained is None or files is None or not any(model.tensors for model in read_back.saved):
        return Accounts(read_back, gap="no checksums were compared")
    from asrun_verify.tensors.live.matching import Matcher  # It imports numpy, which takes long to load.

    models = _to_match(read_back, trained)
    try:
        live = live_states(record)
        merges = {model.path: merge for model in models if (merge := merge_of(record, model.path))}
        matcher = Matcher(live, trained_names(trained))
        matches = tuple(match for model in models for match in matcher.matches(files, model))
    except Unobserved as reason:
        return Accounts(read_back, gap=str(reason))
    gap = record.trouble(Checksums.name) or record.trouble(Copies.name) or record.failures.get(SaveCall.name)
    sources.gap = sources.gap or gap or _of_no_training(launch, trained) or _of_gguf(files, trained)
    feeding = frozenset(name for each in probes.maybe(sources.aside(), FrozenState) for name in each.feeding)
    earlier = tuple(_earlier_trails(launch))
    return Accounts(read_back, live, matches, merges, _base_of(sources), gap, feeding, earlier)


def _earlier_trails(launch: LaunchContext) -> Iterator[list[WeightTrail]]:
    """Yield the weight trails of the launches that this one continues. Its best model may be of theirs."""
    while launch.earlier:
        launch = launch.earlier
        yield typed([one.value for one in launch.record.seen.get(WeightTrail.name, [])], list[WeightTrail])


def _to_match(read_back: ReadBack, trained: TrainedModel) -> list[SavedModel]:
    """Choose all that the run exported, and of its checkpoints the last that holds trained weights."""
    own = [model for model in read_back.saved if model.tensors]
    exported = [model for model in own if role_of(model.path) != "checkpoint"]
    if exported:
        return [model for model in exported if model.path not in trained.files.older] or exported
    last = next((model for model in own[::-1] if relation(trained, model) >= Relation.ON_PATH), own[-1])
    return [model for model in own if model.path.rpartition("/")[0] == last.path.rpartition("/")[0]]


def _base_of(sources: Sources) -> Names:
    rows = {
        name: row for base in probes.maybe(sources.aside(), BaseModel) for name, row in base.tensors.items()
    }
    return Names({name: typed(row[1], list[int]) for name, row in rows.items() if len(row) > 1})


def _of_no_training(launch: LaunchContext, trained: TrainedModel) -> str | None:
    """Name a saved model that is like those of the command's trainings, and that none of them made."""
    if not (launch.own_models and launch.files):
        return None
    trainings = [trained, *filter(None, (trained_model(each) for each in launch.siblings))]
    trainings = [each._replace(saves=trained.saves) for each in trainings]
    final = {each.after for training in trainings for each in training.changed}
    for model in exported_models(launch.files):
        is_new = model.path not in trained.files.older and final.isdisjoint(model.samples)
        if (
            is_new
            and Relation.UNRELATED <= max(relation(each, model) for each in trainings) <= Relation.SIMILAR
        ):
            return f"{model.path} holds weights that none of the command's trainings made"
    return None


def _of_gguf(files: Files, trained: TrainedModel) -> str | None:
    """Name a GGUF model that the command wrote into the training's folder, where nothing compares it."""
    paths = (path for path in files.tree.sizes if role_of(path) == "shipped")
    for parts in parts_by_model(path for path in paths if path not in trained.files.older):
        with suppress(Unobserved):
            if read_model(files, parts).kind == "other":
                continue
        return f"{parts[0]} was not compared with the trained model; write it into a folder outside this one"
    return None
