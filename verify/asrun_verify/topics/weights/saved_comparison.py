"""Compares samples of the saved models with the trained one, and with the path that its weights took."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from asrun_schema.probe_evidence.weights import Parameter
from asrun_verify.artifacts.saved_models import SavedModel, SavedTensor, plain_name
from asrun_verify.artifacts.weights import NAMES
from asrun_verify.tensors.trained_model import (
    Counterparts,
    Relation,
    TrainedModel,
    is_lora,
    relation,
)
from asrun_verify.values.wording import counted, listed

_LOADED_FIRST = {name.partition(".")[0] for names in NAMES.values() for name in names}
_SAME = {
    Relation.FINAL: "the weights from the end of the training",
    Relation.MERGED: "the base model plus the trained adapter",
    Relation.ON_PATH: "an earlier state, an average or a rounded copy of the trained weights",
}
_WRONG = {
    Relation.UNTRAINED: "the weights from before the training",
    Relation.UNRELATED: "weights that are unrelated to the trained ones, as a newly built model's are",
}
_NOT_ALL = "the run trained another network too, such as a critic or a head, and no file was seen to hold it"
_OTHER_STAYED = (
    "an optimizer also held weights outside this model, such as a head, that were not seen to change"
)


class ReadBack(NamedTuple):
    """The model that a launch trained, and the models that were read back from its directory."""

    trained: TrainedModel | None
    saved: list[SavedModel]
    tied: list[str]
    """The files whose config ties the output head to the embedding."""
    resumed: bool
    known: Mapping[str, Relation] = {}
    """By path, what a comparison of every element has shown a model to be. A frozen part is `OTHER`."""
    held: frozenset[str] = frozenset()
    """The live tensors that such a comparison has found."""


class SavedComparison(NamedTuple):
    """Whether the saved models hold the trained one, and what was seen."""

    agrees: bool
    observed: str
    doubt: str | None = None
    """Why an agreement does not show that they do."""
    warning: str | None = None
    lacks_a_part: bool = False
    """Whether the fault is that some of the trained tensors were not saved."""


class _Related(NamedTuple):
    """A saved model, and what it is to the trained one."""

    kind: Relation
    model: SavedModel


def compare(evidence: ReadBack) -> SavedComparison:
    """Find the saved model that is closest to the trained one, and judge whether all of it was saved."""
    trained, saved = evidence.trained, evidence.saved
    if damaged := next((model.unread for model in saved if model.damaged), None):
        return SavedComparison(False, damaged)
    if not saved:
        elsewhere = [save.path for save in trained.saves if save.path] if trained else []
        went = f"; the run saved to {listed(dict.fromkeys(elsewhere), 2)}" if elsewhere else ""
        return SavedComparison(False, f"no weights in the directory{went}")
    if trained is None or not trained.changed:
        return SavedComparison(True, f"weights in {saved[0].path}", "no trained tensor was seen to change")
    if stale := _untrained_other(trained, saved):
        return SavedComparison(
            False, f"{stale.path} holds a second network's weights from before the training"
        )
    related = [_Related(_relation(evidence, trained, model), model) for model in saved]
    # What `from_pretrained` loads must be right, whatever lies beside it.
    loaded = [pair for pair in related if pair.kind and is_loaded_first(pair.model)]
    kind, best = max(loaded or related, key=lambda pair: pair.kind)
    if kind in _SAME:
        return _whole(evidence, trained, [pair for pair in related if pair.kind in _SAME], related)
    return _not_matched(evidence, trained, kind, best)


def _relation(evidence: ReadBack, trained: TrainedModel, model: SavedModel) -> Relation:
    """Say what a saved model is. The samples can still show that the live model had left its path."""
    known = evidence.known.get(model.path)
    if known is not None and known in (Relation.MERGED, Relation.OTHER):
        return known
    sampled = relation(trained, model)
    return known if known and sampled in (Relation.OTHER, Relation.SIMILAR) else sampled


def _untrained_other(trained: TrainedModel, saved: list[SavedModel]) -> SavedModel | None:
    """Find a file that holds another trained network's first weights, where no file holds its trained ones.

    A copy from the start is no fault beside the trained one: it may be a target network or checkpoint 0.
    """
    found = trained.others_in({sample for model in saved for sample in model.samples})
    lost = [each.before for each in trained.others if each not in found]
    return next(
        (m for m in saved if lost and m.path not in trained.files.older and m.samples.issuperset(lost)), None
    )


def is_loaded_first(model: SavedModel) -> bool:
    """Tell whether the file has a name that `from_pretrained` looks for."""
    stem, _, suffix = model.path.partition(".")
    return stem.partition("-")[0] in _LOADED_FIRST and suffix in ("safetensors", "bin")


def _not_matched(
    evidence: ReadBack, trained: TrainedModel, kind: Relation, best: SavedModel
) -> SavedComparison:
    """Judge a directory in which no file holds the trained model. `best` is the one that comes closest."""
    is_new = [model for model in evidence.saved if model.path not in trained.files.older]
    unread = next((model.unread for model in is_new if model.unread), None)
    if kind is not Relation.UNTRAINED and trained.others_in(best.samples):
        return SavedComparison(True, f"{best.path} holds a network that was trained", _NOT_ALL)
    if kind in _WRONG:
        fault = f"{best.path} holds {_WRONG[kind]}"
    elif not is_new or (kind and best.path in trained.files.older):
        fault = f"{best.path} was there before this run, and does not hold its weights"
    elif kind and not trained.saves and not trained.merged:
        fault = f"{best.path} does not hold the weights of this run, which saved none"
    elif kind and trained.saved_to(best) and not trained.wrote(best) and not trained.merged:
        fault = f"{best.path} was replaced after this run had saved it, and does not hold its weights"
    else:
        doubt = "they are not the trained ones as they were, as after a conversion or an average"
        return SavedComparison(True, f"weights in {best.path}", unread or doubt)
    excuses = {
        "it may be the best of the launches before the resume": evidence.resumed and trained.saves,
        "it may be another network that the run trained": trained.has_others
        and kind is not Relation.UNTRAINED,
        unread: unread and not is_loaded_first(best),
    }
    doubt_or_none = next((excuse for excuse, holds in excuses.items() if holds), None)
    return SavedComparison(bool(doubt_or_none), fault, doubt_or_none)


def _whole(
    evidence: ReadBack,
    trained: TrainedModel,
    good: list[_Related],
    related: list[_Related],
) -> SavedComparison:
    """Judge a directory in which the `good` files hold the trained model.

    Every trained part must be there, and no other file may pass for the model.
    """
    kind, best = max(good, key=lambda pair: (is_loaded_first(pair.model), pair.kind))
    if best.path in evidence.tied and (head := _lost_head(trained, best)):
        return SavedComparison(
            False, f"{head} was trained, and config.json ties it to the embedding, so loading loses it"
        )
    observed = f"{best.path} holds {_SAME[kind]} ({counted(len(trained.changed), 'trained tensor')})"
    tensors = [tensor for _, model in related for tensor in model.tensors]
    if lost := [each for each in _lost(trained, good, tensors) if each.name not in evidence.held]:
        names = f"{counted(len(lost), 'trained tensor')} not saved: {listed((each.name for each in lost), 2)}"
        doubt = next((model.unread for _, model in related if model.unread), None)
        if _may_be_converted(trained, lost, tensors):
            doubt = "other tensors were, which may be those in another form"
        if trained.files.is_a_part:
            doubt = (
                f"the run saved the model in parts, and the rest is in {listed(trained.files.other_folders)}"
            )
        return SavedComparison(bool(doubt), names, doubt, lacks_a_part=True)
    if stray := next((model for other, model in related if _is_a_stray_adapter(trained, other, model)), None):
        return SavedComparison(
            False, f"`from_pretrained` would load {stray.path}, an adapter that this run did not train"
        )
    for other, model in related:
        if other is Relation.UNTRAINED and _begins_a_series(model, good):
            continue
        if other in _WRONG and not trained.others_in(model.samples):
            return SavedComparison(True, observed, f"{model.path} holds {_WRONG[other]}")
        if other not in _SAME and _is_left_over(trained, model):
            return SavedComparison(
                True, observed, f"`from_pretrained` would load {model.path}, which an earlier run left"
            )
    if trained.has_others and not trained.others:
        return SavedComparison(True, observed, _OTHER_STAYED)
    found = trained.others_in({sample for tensor in tensors for sample in tensor.samples})
    return SavedComparison(
        True, observed, _NOT_ALL if trained.has_others and len(found) < len(trained.others) else None
    )


def _begins_a_series(model: SavedModel, good: list[_Related]) -> bool:
    """Tell whether the file is number 0 of a series that holds the trained model.

    A loop that saves when the step is a multiple of its interval saves step 0 too.
    """
    series = {re.sub(r"\d+", "0", other.path) for _, other in good}
    return re.sub(r"(?<!\d)0+(?!\d)", "0", model.path) in series


def _is_a_stray_adapter(trained: TrainedModel, kind: Relation, model: SavedModel) -> bool:
    """Tell whether a loader would take an adapter that this training neither began with nor saved."""
    is_adapter = is_loaded_first(model) and model.path.startswith("adapter")
    return is_adapter and kind not in _SAME and trained.is_stranger_to(model)


def _is_left_over(trained: TrainedModel, model: SavedModel) -> bool:
    """Tell whether an earlier run left this file where a loader will take it.

    A file whose weights this training began with is its base, which may rightly lie there.
    """
    began = {each.before for each in trained.parameters if len(each.shape) > 1}
    return is_loaded_first(model) and model.path in trained.files.older and began.isdisjoint(model.samples)


def _lost(trained: TrainedModel, good: list[_Related], tensors: list[SavedTensor]) -> list[Parameter]:
    """List the trained parameters that no file holds: as they ended, on their way there, or merged."""
    samples, kinds = {sample for tensor in tensors for sample in tensor.samples}, {kind for kind, _ in good}
    on_path = Counterparts(t for kind, model in good if kind is Relation.ON_PATH for t in model.tensors)
    in_merge = {name for layer in trained.merged for name in (f"{layer}.lora_A.", f"{layer}.lora_B.")}
    return [
        each
        for each in trained.changed
        if each.after not in samples
        and not on_path.of(each)
        and not (Relation.MERGED in kinds and is_lora(each) and each.name.startswith(tuple(in_merge)))
    ]


def _may_be_converted(trained: TrainedModel, lost: list[Parameter], tensors: list[SavedTensor]) -> bool:
    """Tell whether the tensors that the live model does not explain are large enough to hold a lost one."""
    known = {sample for each in trained.parameters for sample in (each.before, each.after)}
    merged = Counterparts(tensors)
    explained = {tensor.name for layer in trained.merged for tensor in merged.named(f"{layer}.weight")}
    explained |= {t.name for each in trained.changed if each not in lost for t in merged.of(each)}
    unknown = [t for t in tensors if t.shape and not t.samples & known]  # A lone number may be a loss.
    others = [t for t in unknown if t.name not in explained and ".running_" not in t.name]
    return sum(math.prod(tensor.shape) for tensor in others) >= min(math.prod(each.shape) for each in lost)


def _lost_head(trained: TrainedModel, saved: SavedModel) -> str | None:
    """Name the output head if it was trained apart from the embedding, so that tying the two loses it."""
    for each in trained.changed:
        if plain_name(each.name).endswith("lm_head.weight"):
            embeddings = [t for t in saved.tensors if list(t.shape) == each.shape and "lm_head" not in t.name]
            if embeddings and not any(each.after in tensor.samples for tensor in embeddings):
                return "lm_head"
    return None
