"""The saved weights, read back from their files and compared with the model that was trained."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.weights import Overwritten, Parameter, Weights
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.saved_models import SavedModel, SavedTensor, may_hold_weights, plain_name
from asrun_verify.artifacts.weights import NAMES
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.tensors.saved_weights import exported_models, newest_checkpoints
from asrun_verify.tensors.trained_model import (
    Counterparts,
    Relation,
    TrainedModel,
    is_lora,
    relation,
    trained_model,
)
from asrun_verify.topics.weights.saved import SavedIsLive as FirstVersion  # noqa: F401 (for the index)
from asrun_verify.values.numbers import count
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


class ReadBack(NamedTuple):
    trained: TrainedModel | None
    saved: list[SavedModel]
    tied: list[str]
    """The files whose config ties the output head to the embedding."""
    resumed: bool


class Result(NamedTuple):
    agrees: bool
    observed: str
    doubt: str | None = None


class SavedIsTrained(Check[ReadBack], frozen=True):
    """The directory holds the model that was trained, with every part that was trained.

    Each tensor of its safetensors and `torch.save` files is sampled, and compared with the live model. An
    earlier step or an average counts if the run saved it and it lies near the path that the weights took. A
    merged adapter is compared with base plus adapter. Checkpoints count where nothing else was saved.
    """

    id = "saved_is_live"
    version = 2
    rules_out = (
        "Saving nothing, a newly built model or the base; a truncated file; another run's file; and a "
        "trained part that is left out, or lost on loading."
    )
    cannot_see = (
        "Other formats, quantised weights, files of one rank's shards, DoRA merges, and changes between "
        "the samples."
    )
    next_step = "Save the very model that was trained, after training; list whole modules in modules_to_save."

    def gather(self, sources: Sources) -> ReadBack:
        launch = sources.subject
        files = launch.files or launch.shared_files
        if files is None:
            raise NotApplicable("a later launch went on from this one")
        saved = launch.own_models or exported_models(files)
        if not any(model.tensors or model.damaged for model in saved):
            saved = saved + newest_checkpoints(files)
        if not any(model.tensors for model in saved) and any(map(may_hold_weights, launch.pruned)):
            raise Unobserved("the checkpoints that held the weights have been removed")
        tied = [model.path for model in saved if _ties_head(Directory(files), model)]
        resumed = bool(launch.launch and launch.launch.first_step)
        evidence = ReadBack(trained_model(launch.record, launch.siblings), saved, tied, resumed)
        if saved:
            sources.cite(f"file {listed((model.path for model in saved), 2)}")
        result = _compare(evidence)
        if result.agrees and evidence.trained is None:
            probes.latest(sources, Weights)  # It raises with the reason why they were not seen.
        if result.doubt:
            raise Unobserved(f"{result.observed}, but {result.doubt}")
        if overwritten := probes.maybe(sources, Overwritten):
            sources.gap = (
                f"the save after step {overwritten[0].step:,} overwrote the live weights, and the "
                "training went on from those"
            )
        return evidence

    def judge(self, request: Any, evidence: ReadBack) -> Outcome:
        return Outcome(*_compare(evidence)[:2])

    def failures(self, request: Any, evidence: ReadBack) -> Iterable[Failure]:
        assert evidence.trained
        start = evidence.trained.trail[0].values
        untrained = [
            SavedTensor(
                plain_name(p.name), "F32", tuple(p.shape), frozenset([p.before]), start.get(p.name, [])
            )
            for p in evidence.trained.parameters
        ]
        base = evidence._replace(saved=[SavedModel(["model.pt"], untrained)], resumed=False)
        yield Failure(
            "the untrained model", request, base._replace(trained=evidence.trained._replace(has_others=False))
        )
        yield Failure("a run that saved nothing", request, evidence._replace(saved=[]))


def _ties_head(directory: Directory, model: SavedModel) -> bool:
    """From version 5, transformers keeps a head that the file holds. Earlier loaders tie it regardless."""
    folder, _, name = model.path.rpartition("/")
    config = directory.mapping(f"{folder}/config.json".lstrip("/"))
    major = count(str(config.get("transformers_version")).partition(".")[0]) or 0
    kept = major >= 5 and any(tensor.name.endswith("lm_head.weight") for tensor in model.tensors)
    return config.get("tie_word_embeddings") is True and not name.startswith("adapter") and not kept


def _compare(evidence: ReadBack) -> Result:
    trained, saved = evidence.trained, evidence.saved
    if damaged := next((model.unread for model in saved if model.damaged), None):
        return Result(False, damaged)
    if not saved:
        elsewhere = [save.path for save in trained.saves if save.path] if trained else []
        went = f"; the run saved to {listed(dict.fromkeys(elsewhere), 2)}" if elsewhere else ""
        return Result(False, f"no weights in the directory{went}")
    if trained is None or not trained.changed:
        return Result(True, f"weights in {saved[0].path}", "no trained tensor was seen to change")
    if stale := _untrained_other(trained, saved):
        return Result(False, f"{stale.path} holds a second network's weights from before the training")
    related = [(relation(trained, model), model) for model in saved]
    # What `from_pretrained` loads must be right, whatever lies beside it.
    loaded = [pair for pair in related if pair[0] and _is_loaded_first(pair[1])]
    kind, best = max(loaded or related, key=lambda pair: pair[0])
    if kind in _SAME:
        return _whole(evidence, trained, [pair for pair in related if pair[0] in _SAME], related)
    return _not_matched(evidence, trained, kind, best)


def _untrained_other(trained: TrainedModel, saved: list[SavedModel]) -> SavedModel | None:
    """A copy from the start is no fault beside the trained one, as a target network or a first checkpoint."""
    found = trained.others_in({sample for model in saved for sample in model.samples})
    lost = [each.before for each in trained.others if each not in found]
    return next(
        (m for m in saved if lost and m.path not in trained.files.older and m.samples.issuperset(lost)), None
    )


def _is_loaded_first(model: SavedModel) -> bool:
    stem, _, suffix = model.path.partition(".")
    return stem.partition("-")[0] in _LOADED_FIRST and suffix in ("safetensors", "bin")


def _not_matched(evidence: ReadBack, trained: TrainedModel, kind: Relation, best: SavedModel) -> Result:
    is_new = [model for model in evidence.saved if model.path not in trained.files.older]
    unread = next((model.unread for model in is_new if model.unread), None)
    if kind is not Relation.UNTRAINED and trained.others_in(best.samples):
        return Result(True, f"{best.path} holds a network that was trained", _NOT_ALL)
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
        return Result(True, f"weights in {best.path}", unread or doubt)
    excuses = {
        "it may be the best of the launches before the resume": evidence.resumed and trained.saves,
        "it may be another network that the run trained": trained.has_others
        and kind is not Relation.UNTRAINED,
        unread: unread and not _is_loaded_first(best),
    }
    doubt_or_none = next((excuse for excuse, holds in excuses.items() if holds), None)
    return Result(bool(doubt_or_none), fault, doubt_or_none)


def _whole(
    evidence: ReadBack,
    trained: TrainedModel,
    good: list[tuple[Relation, SavedModel]],
    related: list[tuple[Relation, SavedModel]],
) -> Result:
    """Some file holds the trained model. Are all its trained parts there, and nothing that passes for it?"""
    kind, best = max(good, key=lambda pair: (_is_loaded_first(pair[1]), pair[0]))
    if best.path in evidence.tied and (head := _lost_head(trained, best)):
        return Result(
            False, f"{head} was trained, and config.json ties it to the embedding, so loading loses it"
        )
    observed = f"{best.path} holds {_SAME[kind]} ({counted(len(trained.changed), 'trained tensor')})"
    tensors = [tensor for _, model in related for tensor in model.tensors]
    if lost := _lost(trained, good, tensors):
        names = f"{counted(len(lost), 'trained tensor')} not saved: {listed((each.name for each in lost), 2)}"
        doubt = next((model.unread for _, model in related if model.unread), None)
        if _may_be_converted(trained, lost, tensors):
            doubt = "other tensors were, which may be those in another form"
        if trained.files.is_a_part:
            doubt = (
                f"the run saved the model in parts, and the rest is in {listed(trained.files.other_folders)}"
            )
        return Result(bool(doubt), names, doubt)
    for other, model in related:
        if other is Relation.UNTRAINED and _begins_a_series(model, good):
            continue
        if other in _WRONG and not trained.others_in(model.samples):
            return Result(True, observed, f"{model.path} holds {_WRONG[other]}")
        if other not in _SAME and _is_left_over(trained, model):
            return Result(
                True, observed, f"`from_pretrained` would load {model.path}, which an earlier run left"
            )
    found = trained.others_in({sample for tensor in tensors for sample in tensor.samples})
    return Result(
        True, observed, _NOT_ALL if trained.has_others and not 0 < len(found) == len(trained.others) else None
    )


def _begins_a_series(model: SavedModel, good: list[tuple[Relation, SavedModel]]) -> bool:
    """A loop that saves when the step is a multiple of its interval saves step 0 too."""
    series = {re.sub(r"\d+", "0", other.path) for _, other in good}
    return re.sub(r"(?<!\d)0+(?!\d)", "0", model.path) in series


def _is_left_over(trained: TrainedModel, model: SavedModel) -> bool:
    """A file whose weights this training began with is its base, which may rightly lie there."""
    began = {each.before for each in trained.parameters if len(each.shape) > 1}
    return _is_loaded_first(model) and model.path in trained.files.older and began.isdisjoint(model.samples)


def _lost(
    trained: TrainedModel, good: list[tuple[Relation, SavedModel]], tensors: list[SavedTensor]
) -> list[Parameter]:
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
    """Whether the tensors that the live model does not explain are large enough to hold a lost one."""
    known = {sample for each in trained.parameters for sample in (each.before, each.after)}
    merged = Counterparts(tensors)
    explained = {tensor.name for layer in trained.merged for tensor in merged.named(f"{layer}.weight")}
    explained |= {t.name for each in trained.changed if each not in lost for t in merged.of(each)}
    unknown = [t for t in tensors if t.shape and not t.samples & known]  # A lone number may be a loss.
    others = [t for t in unknown if t.name not in explained and ".running_" not in t.name]
    return sum(math.prod(tensor.shape) for tensor in others) >= min(math.prod(each.shape) for each in lost)


def _lost_head(trained: TrainedModel, saved: SavedModel) -> str | None:
    for each in trained.changed:
        if plain_name(each.name).endswith("lm_head.weight"):
            embeddings = [t for t in saved.tensors if list(t.shape) == each.shape and "lm_head" not in t.name]
            if embeddings and not any(each.after in tensor.samples for tensor in embeddings):
                return "lm_head"
    return None
